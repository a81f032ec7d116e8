"""A load returns before its artifact is on disk, and a program sees no difference."""

import hashlib
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import ray
import torch

import raywei
from raywei.admin import maintenance
from raywei.carriers import plasma
from raywei.settings import Settings
from raywei.store import unpersisted
from raywei.store.domain import change_policy, read_domain
from raywei.store.paths import StorePaths
from raywei.store.tensor_file import TensorFile
from raywei.transfer.remote_store import RemoteStore
from testkit.coordinator_hooks import hold_persistence
from testkit.helpers import (
    FULL,
    MIB,
    OBJECT_STORE_BYTES,
    assert_same,
    eventually,
    leftovers,
    persisted,
    published,
    python,
    run,
    runtime,
    save,
    weights,
)
from testkit.peer import vllm_omni
from tests.on_ray.cluster import (
    churn,
    coordinator_pid,
    coordinators,
    flip_in_plasma,
    in_plasma,
    kill_coordinator,
    listed_copies,
    pattern,
    save_pattern,
    status,
)


@pytest.fixture
def gate(root, tmp_path):
    """The root's coordinator persists nothing until this file is removed."""
    raywei.load(save(tmp_path / "first", weights())).close()
    maintenance.evict(maintenance.ArtifactFilter(), False, read_domain(str(root)))
    (path := tmp_path / "gate").touch()
    ray.get(coordinators()[0].__ray_call__.remote(hold_persistence, path))
    yield path
    path.unlink(missing_ok=True)


def is_sound(root, identity):
    return runtime(root).store.inspect_artifact(identity, validation=FULL).status == "hit"


def test_leases_come_first_and_their_manifest_waits_for_the_disk(root, tmp_path, gate):
    first, second = (raywei.load(save_pattern(tmp_path / "model", 20) if n else tmp_path / "model") for n in (1, 0))
    assert [(one.report.outcome, one.carrier) for one in (first, second)] == [
        ("local_production", "plasma"),
        ("local_hit", "plasma"),
    ]
    first.tensors["w"].add_(1)
    assert (torch.equal(second.tensors["w"], pattern(20)), published(root)) == (True, [])
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(getattr, first, "manifest"), pool.submit(getattr, second, "provenance")]
        assert not wait(asked, 0.3).done
        gate.unlink()
        manifest, provenance = (one.result() for one in asked)
    assert manifest.tensors[0].sha256 == hashlib.sha256(pattern(20).numpy()).hexdigest()
    later = raywei.load(tmp_path / "model")
    assert (later.manifest, later.provenance.backing_fingerprint) == (manifest, provenance.backing_fingerprint)
    assert provenance.artifact_content_sha256 == manifest.artifact_content_sha256
    assert {lease["key"] for lease in status(root)["leases"]} == in_plasma(root) == {first.identity.key}
    assert len(listed_copies(root, first.identity.key)) == 1

    omni = vllm_omni()
    identity = omni.WeightArtifactIdentity.from_dict(first.identity.to_dict())
    with (
        runtime(root, api=omni, integrity=omni.IntegrityPolicy(omni.ValidationLevel.FULL_CHECKSUM))
        .resolve(identity)
        .lease as theirs
    ):
        assert torch.equal(theirs.tensors["w"], pattern(20))


@pytest.mark.parametrize(("name", "value"), [("WAIT_FOR_DISK", "1"), ("VALIDATION", "full_checksum")])
def test_a_setting_makes_a_load_wait_for_its_files(root, tmp_path, gate, monkeypatch, name, value):
    monkeypatch.setenv(f"RAYWEI_{name}", value)
    lease = raywei.load(save_pattern(tmp_path / "model", 1))
    assert (lease.carrier, published(root)) == ("plasma", [lease.identity.key])


def test_all_that_needs_the_files_waits_for_what_a_load_has_just_made(root, tmp_path, gate):
    lease, domain = raywei.load(model := save_pattern(tmp_path / "model", 1)), read_domain(str(root))
    everything, identity = maintenance.ArtifactFilter(), lease.identity
    calls = [
        lambda: runtime(root).resolve(identity).report.outcome == "local_hit",
        lambda: raywei.load(model, carrier="file").report.outcome == "local_hit",
        lambda: raywei.prewarm(model).ok,
        lambda: RemoteStore(str(tmp_path / "remote"), 60).push(domain, identity.key, force=False)[0],
        lambda: [row["state"] for row in maintenance.verify(everything, False, Settings(), domain)] == ["sound"],
        lambda: [row["kept_because"] for row in maintenance.evict(everything, True, domain)] == ["leased"],
        lambda: is_sound(root, identity),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        asked = [pool.submit(call) for call in calls]
        assert [(one["key"], one["state"]) for one in status(root)["artifacts"]] == [(identity.key, "temporary")]
        assert not any(one.done() for one in asked)
        gate.unlink()
        assert [one.result() for one in asked] == [True] * len(calls)


def test_room_is_reserved_before_the_lease_and_counts_against_the_limits(root, tmp_path, gate):
    change_policy(read_domain(str(root)), {"max_store_bytes": 3 * MIB, "eviction": "none"})
    lease = raywei.load(save_pattern(tmp_path / "a", 2), mode="required")
    with pytest.raises(raywei.HostWeightError) as caught:
        raywei.load(save_pattern(tmp_path / "b", 2, 1), mode="required")
    assert (caught.value.failure.code, published(root)) == ("store_limit_exceeded", [])
    gate.unlink()
    assert published(persisted(root)) == [lease.identity.key]


def test_a_later_write_error_leaves_leases_and_their_manifests_whole(root, tmp_path, gate):
    lease = raywei.load(model := save_pattern(tmp_path / "model", 9), mode="required")
    lease.tensors["w"][0] = -1
    gate.write_text("fail")
    assert (published(persisted(root)), leftovers(root)) == ([], [])
    churn()
    assert torch.equal(lease.tensors["w"][1:], pattern(9)[1:])
    assert lease.manifest.tensors[0].sha256 == hashlib.sha256(pattern(9).numpy()).hexdigest()
    logs = ray._private.worker.global_worker.node.get_logs_dir_path()
    (log,) = [name for name in os.listdir(logs) if name.endswith(f"-{coordinator_pid(root)}.err")]
    with open(f"{logs}/{log}") as lines:
        assert f"could not write {lease.identity.key[:12]} to disk" in lines.read()
    gate.unlink()
    assert raywei.load(model).manifest == lease.manifest


def test_a_copy_that_is_damaged_before_it_is_persisted_never_reaches_the_disk(root, tmp_path, gate):
    key = raywei.load(model := save_pattern(tmp_path / "model", 1)).identity.key
    flip_in_plasma(plasma.PlasmaCopy.from_json(unpersisted.read(StorePaths(root), key).copy))
    gate.unlink()
    assert (published(persisted(root)), leftovers(root)) == ([], [])
    assert torch.equal(raywei.load(model).tensors["w"], pattern(1))


def test_after_the_coordinators_death_an_artifact_is_whole_if_it_was_leased_and_else_absent(root, tmp_path, gate):
    leased, dropped = (raywei.load(save_pattern(tmp_path / str(seed), 9, seed)) for seed in range(2))
    dropped.close()
    kill_coordinator(root, for_good=False)
    assert (is_sound(root, leased.identity), published(persisted(root))) == (True, [leased.identity.key])
    eventually(lambda: not leftovers(root))
    with pytest.raises(raywei.HostWeightError, match="never reached the disk"):
        _ = dropped.manifest
    assert raywei.load(tmp_path / "1").report.outcome == "local_production"


def test_an_artifact_that_outgrows_plasma_midway_ends_in_files(root, tmp_path, monkeypatch):
    monkeypatch.setattr("raywei.checkpoint.streaming.FILE_BYTES", MIB)
    monkeypatch.setenv("RAYWEI_PLASMA_SHARE", str(2.5 * MIB / OBJECT_STORE_BYTES))
    lease = raywei.load(save(tmp_path, tensors := {f"w{seed}": pattern(1, seed) for seed in range(4)}))
    assert (lease.carrier, published(root), is_sound(root, lease.identity)) == ("file", [lease.identity.key], True)
    assert_same(lease.tensors, tensors)


def test_plasma_is_not_filled_past_the_memory_that_is_free(root, tmp_path, gate):
    def have_no_memory(_):
        from raywei.carriers import plasma_cache

        real = plasma_cache.PlasmaCache._touched_and_available
        plasma_cache.available_memory = lambda: MIB
        plasma_cache.PlasmaCache._touched_and_available = lambda self: (0, real(self)[1])  # as in a new store

    ray.get(coordinators()[0].__ray_call__.remote(have_no_memory))
    lease = raywei.load(save_pattern(tmp_path / "model", 2))
    assert (lease.carrier, "cgroup has 1.0 MiB free" in lease.carrier_reason) == ("file", True)


@pytest.mark.slow
def test_as_many_files_and_segments_as_a_terabyte_has_need_few_descriptors(root, tmp_path, monkeypatch, gate):
    def shrink(_=None, patch=setattr):
        from raywei.carriers import plasma
        from raywei.store import pieces

        patch(plasma, "SEGMENT_BYTES", 4096)
        patch(pieces, "PIECE_BYTES", 4096)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    tensors = {f"w{seed:04}": torch.arange(7800, dtype=torch.int32) + seed for seed in range(1100)}
    model, limits = save(tmp_path / "model", tensors), resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr("raywei.checkpoint.streaming.FILE_BYTES", 1)
    gate.unlink()
    ray.get(coordinators()[0].__ray_call__.remote(shrink))
    try:
        shrink(patch=monkeypatch.setattr)
        for _ in range(2):  # first from the producer, and then from the files
            with raywei.load(model, mode="required", carrier="plasma") as lease:
                assert_same(lease.tensors, tensors)
                _ = lease.manifest  # waits for the files for as long as they make progress
            (copy,) = listed_copies(root, lease.identity.key)
            assert (len(copy.files), len(copy.segments)) == (1100, 8800)
            ray.get(coordinators()[0].suspect.remote(lease.identity.key))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert is_sound(root, lease.identity)


@pytest.mark.slow
def test_a_ray_that_ends_with_its_driver_loses_no_artifact(root, tmp_path):
    code = """
        import json, os, sys, time, ray, raywei
        from raywei.cluster import ray_private
        from raywei.cluster.coordinator_client import NAMESPACE

        def load(source):
            key = raywei.load(source).identity.key
            return os.path.exists(f"{os.environ['RAYWEI_ROOT']}/artifacts/{key}")

        def slow_down(_):
            from raywei.store.persistence import SealedDraft
            real = SealedDraft.persist
            SealedDraft.persist = lambda *arguments: time.sleep(3) or real(*arguments)

        with ray_private.loopback_only_start():
            ray.init("local", num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
        in_a_task = ray.get(ray.remote(load).remote(sys.argv[1]))
        (name,) = ray.util.list_named_actors(all_namespaces=True)
        ray.get(ray.get_actor(name["name"], NAMESPACE).__ray_call__.remote(slow_down))
        print(json.dumps([in_a_task, load(sys.argv[2])]))
    """
    models = [save_pattern(tmp_path / str(seed), 1, seed) for seed in range(2)]
    assert json.loads(run(python(code, *models)).splitlines()[-1]) == [True, False]
    assert len(published(root)) == 2
    assert [raywei.load(model).report.outcome for model in models] == ["local_hit"] * 2


def test_a_limit_waits_for_the_last_load_and_then_evicts_it(root, tmp_path, gate):
    change_policy(read_domain(str(root)), {"max_store_bytes": 3 * MIB, "eviction": "lru"})
    raywei.load(save_pattern(tmp_path / "a", 2)).close()
    with ThreadPoolExecutor() as pool:
        second = pool.submit(raywei.load, save_pattern(tmp_path / "b", 2, 1), mode="required")
        assert not wait([second], 0.5).done
        gate.unlink()
        assert [second.result().identity.key] == published(persisted(root))


def test_the_drafts_of_one_production_share_the_budget(root, tmp_path, monkeypatch, gate):
    monkeypatch.setenv("RAYWEI_PLASMA_SHARE", str(3 * MIB / OBJECT_STORE_BYTES))
    lease = raywei.load(save_pattern(tmp_path / "model", 4), tp_size=2, tp_plan={"w": 0})
    assert (lease.carrier, len(unpersisted.keys(StorePaths(root))), len(published(root))) == ("plasma", 1, 1)


def test_a_production_that_differs_from_its_unpersisted_twin_is_refused(root, tmp_path, gate):
    lease = raywei.load(save_pattern(tmp_path / "model", 1))
    real = TensorFile.write_bytes
    with (
        mock.patch.object(unpersisted, "await_persistence"),  # as after a time-out
        mock.patch.object(TensorFile, "write_bytes", lambda *args: real(*args[:3], memoryview(bytes(len(args[3]))))),
        pytest.raises(raywei.HostWeightError) as caught,
    ):
        raywei.load(tmp_path / "model", carrier="file", mode="required")
    assert (caught.value.failure.code, published(root), lease.carrier) == ("identity_collision", [], "plasma")
