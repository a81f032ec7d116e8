"""Cohorts with no Ray: threads that agree through the store, and processes that agree through their group."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import raywei
from raywei import Cohort
from raywei.cluster.kv import KVError
from raywei.consensus.kv_stores import FileKVStore
from raywei.store.paths import StorePaths
from testkit.helpers import (
    IDENTITY,
    assert_same,
    ending,
    eventually,
    leftovers,
    llama,
    producer,
    publish,
    published,
    python,
    runtime,
    save,
    weights,
)
from testkit.peer import identity_of
from tests.checkpoint.test_tensor_parallel import llama_shard
from tests.sources.test_hub import (
    REPO,
    hub,  # noqa: F401
)

GROUP = raywei.CoordinationScope.GROUP_COHORT


def together(count, member):
    """Each member's result or error."""
    with ThreadPoolExecutor(count) as pool:
        return [future.exception() or future.result() for future in [pool.submit(member, n) for n in range(count)]]


def shard(rank, size=2):
    return identity_of(raywei, rank=rank, size=size)


def group_producer(rank, barrier, tensors=None, size=2, **spec):
    """It cannot finish unless all its peers are producing too, as with a collective."""
    made = producer(tensors or weights(rank), shard(rank, size), coordination_scope=GROUP, **spec)
    write = made.write
    made.write = lambda writer: (barrier.wait(20), write(writer), barrier.wait(20))
    return made


def resolve_as_group(runtimes, producers, name="replica"):
    size = len(producers)
    return together(
        size,
        lambda n: runtimes[n].resolve(
            producers[n].spec.outputs[0], producer=producers[n], cohort=Cohort(name, n, size)
        ),
    )


def cause(resolutions):
    """The one failure that all report."""
    assert [resolution.lease for resolution in resolutions] == [None] * len(resolutions)
    ((outcome, failure),) = {(r.report.outcome, r.report.attempts[-1].failure) for r in resolutions}
    return outcome, failure.code, failure.message


def test_of_two_cold_cohorts_one_produces_and_then_the_same_ids_start_again(root):
    barriers = [threading.Barrier(2) for _ in range(2)]
    producers = [[group_producer(rank, barrier) for rank in range(2)] for barrier in barriers]
    for outcome in ("local_production", "local_hit"):
        cohorts = together(2, lambda n: resolve_as_group([runtime(root)] * 2, producers[n], f"replica-{n}"))
        for cohort in cohorts:
            for rank, resolution in enumerate(cohort):
                assert resolution.report.outcome in (outcome, "local_hit")
                assert_same(resolution.lease.tensors, weights(rank))
        assert sorted([made.runs for made in cohort] for cohort in producers) == [[0, 0], [1, 1]]
    assert leftovers(root) == []


def test_a_warm_member_runs_its_producer_for_the_cold_one_and_stores_nothing(root):
    publish(root, weights(0), shard(0))
    third, barrier = runtime(root).resolve(shard(0)).lease, threading.Barrier(2)
    producers = [group_producer(rank, barrier) for rank in range(2)]
    write, staged = producers[0].write, []
    producers[0].write = lambda writer: (write(writer), staged.extend(root.glob(f"raywei/staging/{shard(0).key}*")))
    warm, cold = resolve_as_group([runtime(root)] * 2, producers)
    assert (warm.report.outcome, cold.report.outcome, staged) == ("local_hit", "local_production", [])
    assert warm.lease.provenance.publication_id == third.provenance.publication_id


@pytest.mark.parametrize(
    "other", [weights(5), {"a": weights()["a"]}, weights() | {"d": torch.ones(1)}, weights() | {"b": torch.ones(5)}]
)
def test_a_warm_member_that_would_write_other_tensors_stops_all(root, other):
    publish(root, weights(0), shard(0))
    barrier = threading.Barrier(2)
    producers = [group_producer(0, barrier, other), group_producer(1, barrier)]
    assert cause(resolve_as_group([runtime(root)] * 2, producers))[:2] == ("failed", "identity_collision")
    assert (published(root), leftovers(root), barrier.broken) == ([shard(0).key], [], False)


def test_a_member_whose_store_is_full_still_sees_its_collectives_through(root):
    limited, barrier = runtime(root, capacity=raywei.CapacityPolicy(max_artifact_bytes=10_000)), threading.Barrier(2)
    producers = [group_producer(0, barrier), group_producer(1, barrier, {"big": torch.ones(10_000)})]
    outcome, code, message = cause(resolve_as_group([limited] * 2, producers))
    assert (outcome, code, barrier.broken) == ("canonical_fallback", "artifact_too_large", False)
    assert message.startswith("Rank 1 of the cohort replica: ")
    assert published(root) == leftovers(root) == []


def test_members_that_share_an_identity_share_an_artifact(root):
    barrier = threading.Barrier(3)
    resolutions = resolve_as_group([runtime(root)] * 3, [group_producer(0, barrier) for _ in range(3)])
    assert len({resolution.lease.provenance.publication_id for resolution in resolutions}) == 1


def test_one_members_miss_takes_the_others_leases(root):
    publish(root, identity=shard(0))
    resolutions = together(2, lambda n: runtime(root).resolve(shard(n), cohort=Cohort("c", n, 2)))
    assert cause(resolutions)[:2] == ("canonical_fallback", "producer_unavailable")
    assert runtime(root).store.cleanup(shard(0)) is None


@pytest.mark.parametrize(
    ("seats", "odd", "difference"),
    [
        ([(0, 3), (1, 3), (2, 3)], {"mode": "required"}, "mode is preferred on rank 0 and required on rank 2"),
        ([(0, 2), (1, 2)], {"production": raywei.ProductionPolicy(False)}, "allow_local_build is True on rank 0"),
        ([(0, 2), (1, 3)], {}, "size is 2 on rank 0 and 3 on rank 1"),
        ([(0, 3), (1, 3), (1, 3)], {}, "rank 1 is claimed by process"),
    ],
)
def test_a_difference_is_named_to_all(root, monkeypatch, seats, odd, difference):
    monkeypatch.setattr("raywei.consensus.round._STRAGGLER_SECONDS", 0.5)
    publish(root)

    def member(number):
        time.sleep(0.1 * number)
        options = odd if number == len(seats) - 1 else {}
        return runtime(root, **options).resolve(identity_of(raywei), cohort=Cohort("c", *seats[number]))

    outcome, code, message = cause(together(len(seats), member))
    assert (outcome, code, difference in message) == ("failed", "cohort_policy_mismatch", True), message


def test_a_missing_member_is_named(root):
    publish(root)
    waiting = runtime(root, wait=raywei.WaitPolicy(1))
    resolutions = together(2, lambda n: waiting.resolve(identity_of(raywei), cohort=Cohort("c", 2 * n, 4)))
    assert cause(resolutions) == (
        "canonical_fallback",
        "active_build_timeout",
        "The cohort c waited 1 s for rank 1, rank 3.",
    )
    assert resolutions[0].report.attempts[-1].result == "timeout"


@pytest.mark.parametrize("late_joins_first", [False, True])
def test_a_late_ranks_first_call_never_pairs_with_the_others_second(root, late_joins_first):
    identities, gave_up = [identity_of(raywei, name) for name in ("encoder", "unet")], threading.Event()
    for identity in identities:
        publish(root, identity=identity)

    def member(rank):
        own, outcomes = runtime(root, wait=raywei.WaitPolicy(2)), []
        if rank:
            gave_up.wait(30)
        for identity in identities:
            time.sleep(0.3 * (gave_up.is_set() and rank != late_joins_first))
            outcomes.append(own.resolve(identity, cohort=Cohort(f"late-{late_joins_first}", rank, 2)).report.outcome)
            gave_up.set()
        return outcomes

    assert together(2, member) == [["canonical_fallback", "local_hit"]] * 2


def test_a_kv_store_that_cannot_be_used_ends_in_a_fallback(root):
    publish(root)
    (root / "raywei/boards").touch()
    resolution = runtime(root).resolve(identity_of(raywei), cohort=Cohort("c", 0, 1))
    assert ending(resolution) == ("canonical_fallback", "domain_unavailable")


def test_publishing_after_load_as_a_group(root):
    barrier, phase = threading.Barrier(2), raywei.LookupPhase.POST_LOAD_ONLY

    def member(rank, allowed=(True, True)):
        made = group_producer(rank, barrier, lookup_phase=phase)
        own = runtime(root, production=raywei.ProductionPolicy(allow_post_load_publish=allowed[rank]))
        return own.publish_after_load(shard(rank), producer=made, cohort=Cohort("c", rank, 2))

    mixed = together(2, lambda rank: member(rank, (True, False)))
    assert [report.failure.code for report in mixed] == ["cohort_policy_mismatch"] * 2
    assert [report.outcome for report in together(2, lambda n: member(n, (False, False)))] == ["policy_disabled"] * 2
    for outcome in ("published", "already_present"):
        assert [report.outcome for report in together(2, member)] == [outcome] * 2


def load_as_cohort(source, odd, **options):
    def member(rank):
        arguments = {"source": source, "tp_size": 2, "tp_rank": rank, **options} | (odd if rank else {})
        return raywei.load(**arguments, cohort=Cohort("c", rank, 2))

    return together(2, member)


def test_load_gives_all_leases_or_all_the_ordinary_load(root, tmp_path):
    tensors, config = llama()
    model = save(tmp_path / "model", tensors, config=config)
    assert [lease.carrier for lease in load_as_cohort(model, {})] == ["file"] * 2
    held = raywei.load(model, tp_size=2, tp_rank=1)
    (root / f"deny/{held.identity.key}.json").write_text("{}")  # so rank 1 can neither lease it nor replace it
    for rank, lease in enumerate(load_as_cohort(model, {})):
        assert (lease.carrier, "Rank 1 of the cohort c" in lease.carrier_reason) == ("private", True)
        assert_same(lease.tensors, llama_shard(tensors, 2, rank, kv_heads=2))
    assert [error.failure.code for error in load_as_cohort(model, {}, mode="required")] == ["active_lease"] * 2


def test_one_members_bad_input_is_an_error_on_all(tmp_path):
    tensors, config = llama()
    model = save(tmp_path / "model", tensors, config=config)
    tuned = save(tmp_path / "tuned", {name: tensor + 1 for name, tensor in tensors.items()}, config=config)
    for odd, words in [
        ({"source": tmp_path / "absent"}, "does not exist"),
        ({"dtype": "int3"}, "dtype must be"),
        ({"carrier": "pigeon"}, "Bad setting"),
        ({"dtype": "bf16"}, "dtype is as-saved on rank 0 and torch.bfloat16 on rank 1"),
        ({"source": tuned}, "the checkpoint's fingerprint is"),
    ]:
        errors = load_as_cohort(model, odd)
        assert [isinstance(error, ValueError) and words in str(error) for error in errors] == [True] * 2, errors


def test_a_branch_that_moves_while_a_cohort_starts_is_one_commit_for_all(hub, root, tmp_path):  # noqa: F811
    def member(rank):
        if rank:
            eventually(lambda: len(list(root.glob("raywei/sources/*"))) >= 3)
            hub.push(REPO, save(tmp_path / "tuned", weights(1)))
        return raywei.load(REPO, cohort=Cohort("c", rank, 2))

    for lease in together(2, member):
        assert_same(lease.tensors, weights())
    assert_same(raywei.load(REPO).tensors, weights(1))


@pytest.mark.parametrize("warm", [True, False])
def test_a_member_that_loses_the_store_falls_back_only_if_it_has_not_voted_yes(tmp_path, monkeypatch, warm):
    model, real = save(tmp_path / "model", weights()), FileKVStore.put
    if warm:
        raywei.load(model).close()

    def put(self, key, value, **options):
        if isinstance(value, dict) and value["kind"] in ("pass", "abort"):
            raise KVError("it broke")
        real(self, key, value, **options)

    monkeypatch.setattr(FileKVStore, "put", put)
    (result,) = together(1, lambda _: raywei.load(model, cohort=Cohort("c", 0, 1)))
    assert "cannot learn the verdict" in str(result) if warm else result.carrier == "private"


def test_old_rounds_are_swept(root, monkeypatch):
    publish(root)

    def start(name):
        assert ending(runtime(root).resolve(identity_of(raywei), cohort=Cohort(name, 0, 1))) == ("local_hit", None)
        return {key.split("/")[1] for key in FileKVStore(StorePaths(root)).items("journal/")}

    old, later = start("old"), time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert not old & start("new")
    assert old < start("old")


@pytest.mark.parametrize("arguments", [("", 0, 1), ("c", 1, 1), ("c", -1, 1), ("c", 0, "2"), ("c", 0, 1, "world")])
def test_a_cohort_is_checked(arguments):
    with pytest.raises(ValueError, match="Cohort"):
        Cohort(*arguments)


def test_a_process_group_agrees_with_no_ray_and_no_shared_root(tmp_path):
    code = """
        import json, sys, torch, torch.distributed as dist, raywei
        from testkit.helpers import producer, runtime
        from tests.consensus.test_cohort import GROUP, shard
        rank, folder = int(sys.argv[1]), sys.argv[2]
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
            print(store.port, flush=True)
        else:
            store = dist.TCPStore("127.0.0.1", int(sys.argv[3]), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        made = producer({}, shard(rank), coordination_scope=GROUP)
        def write(writer, plain=made.write):
            made.tensors = {"sum": torch.tensor([rank + 1.0])}
            dist.all_reduce(made.tensors["sum"])
            plain(writer)
        made.write, seen = write, []
        alone, own = [dist.new_group([n]) for n in range(2)][rank], f"{folder}/{rank}"
        for root, group in [(own, None), (own, None), (own, alone), ("/proc/none" if rank else own, None)]:
            found = runtime(root).resolve(shard(rank), producer=made, cohort=raywei.Cohort.from_process_group(group))
            seen.append([found.report.outcome, found.lease and found.lease.tensors["sum"].item()])
        print(json.dumps([seen, "ray" in sys.modules]))
    """
    first = subprocess.Popen(python(code, 0, tmp_path), stdout=subprocess.PIPE, text=True)
    second = subprocess.Popen(
        python(code, 1, tmp_path, int(first.stdout.readline())), stdout=subprocess.PIPE, text=True
    )
    expected = [["local_production", 3.0], ["local_hit", 3.0], ["local_hit", 3.0], ["canonical_fallback", None]]
    assert [json.loads(member.communicate(timeout=120)[0]) for member in (first, second)] == [[expected, False]] * 2


def test_a_process_groups_store_does_not_grow_with_its_calls(root):
    import torch.distributed as dist

    publish(root)
    store, sizes = dist.HashStore(), []
    groups = [type("Group", (), {"get_group_store": lambda _: store})() for _ in range(3)]
    for _ in range(6):
        found = together(3, lambda rank: runtime(root).resolve(IDENTITY, cohort=Cohort("c", rank, 3, groups[rank])))
        assert [one.report.outcome for one in found] == ["local_hit"] * 3
        sizes.append(store.num_keys())
    assert max(sizes) <= 7  # a head, three joins, two slips and a verdict
