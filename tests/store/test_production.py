"""Producers with no Ray: races, kills, time-outs and bundles, in real processes."""

import os
import signal
import time

import pytest
import torch

import raywei
from raywei.store.domain import change_policy
from raywei.store.install import Installation
from raywei.store.production import Production
from testkit.helpers import (
    IDENTITY,
    MIB,
    assert_same,
    ending,
    eventually,
    exit_code,
    fork,
    leftovers,
    overwrite,
    producer,
    publish,
    published,
    runtime,
    save,
    scripted,
    weights,
)
from testkit.peer import identity_of

RANKS = [identity_of(raywei, rank=rank, size=3) for rank in range(3)]
IMPATIENT = {"wait": raywei.WaitPolicy(0.5)}


class Bundle:
    def __init__(self, seed=0, written=RANKS):
        mode, scope = raywei.ProductionSourceMode.CHECKPOINT_STREAM, raywei.CoordinationScope.ARTIFACT_BUNDLE
        self.spec = raywei.WeightProductionSpec("test.producer", tuple(RANKS), mode, scope)
        self.seed, self.written = seed, written

    def produce(self, writer):
        for rank, identity in enumerate(self.written):
            producer(weights(self.seed + rank)).write(writer.output(identity))
        return raywei.ProductionMetadata("manifest/1", "restorer/1")


def stuck_builder(root, before=lambda: None):
    """A process that has begun to write, and goes no further."""

    def write(writer):
        before()
        writer.open_tensor_file("m.safetensors", [raywei.TensorWriteSpec("a", (9,), torch.float32)])
        time.sleep(120)

    pid = fork(lambda: runtime(root).resolve(IDENTITY, producer=scripted(write)))
    eventually(lambda: list(root.glob("tmp/*/m.safetensors")))
    return pid


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    exit_code(pid)


def test_racing_processes_create_one_root_and_run_one_producer(root, tmp_path):
    def write(writer):
        (tmp_path / f"ran-{os.getpid()}").touch()
        time.sleep(0.3)
        producer().write(writer)

    def race():
        assert_same(runtime(root).resolve(IDENTITY, producer=scripted(write)).lease.tensors, weights())

    assert [exit_code(pid) for pid in [fork(race) for _ in range(8)]] == [0] * 8
    assert len(list(tmp_path.glob("ran-*"))) == 1


def test_a_stalled_builder_is_named_and_a_killed_one_is_replaced(root):
    builder = stuck_builder(root)
    try:
        waited = runtime(root, **IMPATIENT).resolve(IDENTITY, producer=producer())
        assert ending(waited) == ("canonical_fallback", "active_build_timeout")
        assert f"process {builder}" in waited.report.attempts[-1].failure.message
    finally:
        kill(builder)
    assert_same(runtime(root).resolve(IDENTITY, producer=producer()).lease.tensors, weights())
    assert leftovers(root) == []


def test_a_builders_forks_do_not_keep_its_lock(root, tmp_path):
    builder = stuck_builder(root, before=lambda: fork(lambda: eventually((tmp_path / "done").exists)))
    kill(builder)
    resolution = runtime(root, **IMPATIENT).resolve(IDENTITY, producer=producer())
    (tmp_path / "done").touch()
    assert resolution.report.outcome == "local_production"


def slow_producer(seconds):
    def write(writer):
        with writer.open_tensor_file("m.safetensors", [raywei.TensorWriteSpec("a", (40,), torch.float32)]) as file:
            for row in range(40):
                time.sleep(seconds / 40)
                file.write_rows("a", row, torch.ones(1))

    return scripted(write)


def test_a_slow_builder_that_progresses_is_waited_for(root):
    builder, mine = fork(lambda: runtime(root).resolve(IDENTITY, producer=slow_producer(3))), producer()
    eventually(lambda: leftovers(root))
    resolution = runtime(root, wait=raywei.WaitPolicy(1)).resolve(IDENTITY, producer=mine)
    assert (resolution.report.outcome, mine.runs, exit_code(builder)) == ("local_production", 0, 0)


def test_an_interrupt_cleans_up(root):
    def write(writer):
        producer().write(writer)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runtime(root).resolve(IDENTITY, producer=scripted(write))
    assert published(root) == leftovers(root) == []
    assert runtime(root, **IMPATIENT).resolve(IDENTITY, producer=producer()).lease


def test_a_process_with_no_liveness_file_stages_nothing_for_a_sweep_to_take(root):
    domain = runtime(root).store.domain
    (installation := Installation(domain, IDENTITY.key, 1, session_id="unwritten")).prepare()
    with pytest.raises(raywei.HostWeightError, match="no lock file could be created") as caught:
        Production(domain, IDENTITY, producer(), 1).write(installation)
    assert (caught.value.failure.retryable, leftovers(root)) == (True, [])


def test_a_bundle_publishes_every_output(root):
    assert runtime(root).resolve(RANKS[1], producer=Bundle()).report.outcome == "local_production"
    for rank, identity in enumerate(RANKS):
        assert_same(runtime(root).resolve(identity).lease.tensors, weights(rank))


def test_a_bundle_that_omits_an_output_publishes_none(root):
    assert ending(runtime(root).resolve(RANKS[0], producer=Bundle(written=RANKS[:2]))) == ("failed", "producer_failed")
    assert published(root) == leftovers(root) == []


def test_a_bundle_fills_its_gap_beside_leased_outputs(root, monkeypatch):
    monkeypatch.setattr("raywei.store.publication._LEASE_WAIT_SECONDS", 0.1)
    leases = [runtime(root).resolve(rank, producer=Bundle()).lease for rank in RANKS[:2]]
    (root / "artifacts" / RANKS[1].key).chmod(0o1555)  # invalid too, and it cannot be replaced yet
    assert runtime(root).store.cleanup(RANKS[2]) is None
    assert_same(runtime(root).resolve(RANKS[2], producer=Bundle()).lease.tensors, weights(2))
    assert runtime(root).resolve(RANKS[0]).lease.provenance.publication_id == leases[0].provenance.publication_id


def test_other_content_under_one_key_is_a_collision(root):
    publish(root, weights(0), RANKS[0])
    assert ending(runtime(root).resolve(RANKS[1], producer=Bundle(seed=7))) == ("failed", "identity_collision")
    assert published(root) == [RANKS[0].key]
    assert [path.name.split(".")[:2] for path in root.glob("quarantine/*")] == [[RANKS[0].key, "identity_collision"]]
    assert_same(runtime(root).resolve(RANKS[0]).lease.tensors, weights(0))


def test_one_output_is_rebuilt_in_room_for_one(root, tmp_path):
    model = save(tmp_path / "model", {"w": torch.arange(MIB, dtype=torch.float32)})
    options = {"tp_size": 4, "tp_plan": {"w": "replicate"}, "mode": "required"}
    leases = [raywei.load(model, tp_rank=rank, **options) for rank in range(4)]
    store = runtime(root).store
    change_policy(store.domain, {"max_store_bytes": 17 * MIB})
    leases[2].close()
    assert store.cleanup(leases[2].identity) is None
    assert torch.equal(raywei.load(model, tp_rank=2, **options).tensors["w"], leases[0].tensors["w"])


def test_a_damaged_output_is_not_taken_for_a_collision(root):
    overwrite(publish(root, weights(0), RANKS[0]) / "model.safetensors", -1, b"\x7f")
    assert_same(runtime(root).resolve(RANKS[1], producer=Bundle()).lease.tensors, weights(1))
