import json
import os
import signal
from unittest import mock

import pytest
import ray
import torch
import torch.distributed as dist

import raywei
from raywei import Cohort
from raywei.cluster.coordinator_client import end_coordinators
from raywei.consensus.round import Round
from testkit.cluster import call, gate, key_of, resolve, results
from testkit.helpers import cli, eventually, leftovers, runtime, save, weights
from testkit.peer import identity_of

GROUP = "group_cohort"
STEPS = 7  # of a cold round: offer, look, elect, look again, produce, seal, publish


def resolve_with_gloo(name, rendezvous, rank, by_group):
    def collective():
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    try:
        cohort = Cohort.from_process_group() if by_group else Cohort(rendezvous.name, rank, 2)
        return resolve(name, rank, size=2, scope=GROUP, cohort=cohort, during=collective)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("by_group", [(False, False), (True, True), (True, False)])
def test_of_two_cold_cohorts_that_use_a_collective_exactly_one_produces(ranks, tmp_path, name, by_group):
    seen = results(
        [call(ranks[n], resolve_with_gloo, name, tmp_path / f"r{n // 2}", n % 2, by_group[n // 2]) for n in range(4)]
    )
    assert [found.right for found in seen] == [True] * 4
    assert sorted([[(found.produced, found.outcome) for found in pair] for pair in (seen[:2], seen[2:])]) == [
        [(False, "remote_import")] * 2,
        [(True, "local_production")] * 2,
    ]


def test_a_warm_and_a_cold_member_do_not_hang_while_a_third_replica_holds_a_lease(cluster, ranks, tmp_path, name):
    results(call(ranks[0], resolve, name, 0, size=2))
    third = runtime(cluster.nodes[0].root, carrier="file").resolve(identity_of(raywei, name, 0, 2)).lease
    before = third.provenance.publication_id
    seen = results([call(ranks[n], resolve_with_gloo, name, tmp_path / "r", n, False) for n in range(2)])
    assert [found[:4] for found in seen] == [("local_hit", True, None, True), ("local_production", True, None, True)]
    assert before in (cluster.nodes[0].root / f"artifacts/{third.identity.key}/READY.json").read_text()


def park_at_each_step(folder):
    """Make the member of the cohort `<name>-<step>` stop before that step, or for the last, just after its vote."""
    gather, post, append = Round.gather, Round._post, Round._append

    def park(round, step):
        if round._cohort.endswith(f"-{step}"):
            gate(f"{folder}/{step}")()

    async def parking_gather(self, **facts):
        park(self, self._step)
        return await gather(self, **facts)

    async def parking_post(self, facts):
        await post(self, facts)
        if self._step == STEPS - 1:
            park(self, STEPS)

    async def parking_append(self, kind, **facts):  # the leader's vote is the verdict
        await append(self, kind, **facts)
        if self.state.committed:
            park(self, STEPS)

    mock.patch.multiple(Round, gather=parking_gather, _post=parking_post, _append=parking_append).start()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "rank"), [("member", 1), ("member", 0), ("node", 2), ("node", 0), ("coordinators", 0)]
)
def test_a_kill_at_each_step_of_a_round(cluster, ranks, add_node, start_rank, tmp_path, name, victim, rank):
    """One cohort per step. The victim is a member of each; as rank 0 it also holds each one's term."""
    node = add_node() if victim == "node" else cluster.nodes[3]
    members = [*ranks[:3]]
    members[rank] = start_rank(node)
    results(call(members[rank], park_at_each_step, tmp_path))

    def start(step, timeout):
        cohort = f"{name}-{step}"
        options = {"size": 3, "scope": GROUP, "timeout": timeout}
        return [call(members[n], resolve, cohort, n, cohort=Cohort(cohort, n, 3), **options) for n in range(3)]

    # Once the roster is sealed, the death itself must end the round. Before, a replacement may come.
    rounds = [start(step, 600) for step in range(1, STEPS + 1)]
    eventually(lambda: len(list(tmp_path.glob("[0-9]"))) == STEPS)
    rounds.insert(0, start(0, 600 if victim == "coordinators" else 10))
    eventually((tmp_path / "0").exists)
    if victim == "coordinators":
        assert end_coordinators()
        for path in tmp_path.glob("[0-9]"):
            path.unlink()
        assert [[found.right for found in results(calls)] for calls in rounds] == [[True] * 3] * len(rounds)
        return
    cluster.kill(node) if victim == "node" else os.kill(int((tmp_path / "0").read_text()), signal.SIGKILL)

    for step, calls in enumerate(rounds):
        seen = results([calls[n] for n in range(3) if n != rank])
        ((outcome, right, failure),) = {found[:3] for found in seen}
        if step == STEPS:
            assert (outcome, right) == ("local_production", True)
        else:
            assert (outcome, f"rank {rank} " in failure.message) == ("canonical_fallback", True), (step, failure)

    members[rank] = ranks[3]
    for calls in [start(step, 60) for step in range(STEPS + 1)]:
        assert [found.right for found in results(calls)] == [True] * 3
    eventually(lambda: not any(leftovers(node.root) for node in cluster.nodes))


@pytest.mark.slow
def test_a_cohort_starts_again_over_the_dead_who_had_joined(cluster, ranks, start_rank, name):
    def join(actor, rank):
        return call(actor, resolve, name, rank, size=3, scope=GROUP, cohort=Cohort(name, rank, 3))

    def open_rounds():
        status = json.loads(cli("status", "--address", cluster.address, "--json").stdout)
        return [(c["id"], [m["rank"] for m in c["members"]], c["missing_ranks"]) for c in status["cohorts"]]

    doomed = start_rank(cluster.nodes[0])
    for rank in (0, 1):
        join(doomed, rank)
    eventually(lambda: open_rounds() == [(name, [0, 1], [2])])
    assert f"Cohort {name} waits for rank 2" in cli("status", "--address", cluster.address).stdout
    ray.kill(doomed)
    assert [found.right for found in results([join(ranks[n + 1], n) for n in (2, 1, 0)])] == [True] * 3
    assert all((cluster.nodes[n + 1].root / "artifacts" / key_of(name, n, 3)).exists() for n in range(3))


def test_a_member_with_no_usable_store_makes_all_fall_back(ranks, tmp_path, name):
    def load(rank):
        lease = raywei.load(tmp_path, root="/proc/none" if rank else None, cohort=Cohort(name, rank, 2))
        return lease.carrier, lease.carrier_reason

    save(tmp_path, weights(sum(name.encode())))
    ((carrier, reason),) = set(results([call(ranks[rank], load, rank) for rank in range(2)]))
    assert (carrier, reason.startswith("Rank 1 of"), "/proc/none" in reason) == ("private", True, True)
