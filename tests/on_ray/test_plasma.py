import ctypes
import gc
import mmap
import os
import signal
import tempfile
from pathlib import Path

import numpy
import pytest
import ray
import torch

import raywei
from raywei.store import files
from testkit.helpers import (
    FULL,
    IDENTITY,
    MIB,
    OBJECT_STORE_BYTES,
    assert_same,
    eventually,
    exit_code,
    fork,
    overwrite,
    persisted,
    producer,
    publish,
    python,
    run,
    runtime,
    save,
    weights,
)
from testkit.peer import identity_of
from tests.on_ray.cluster import (
    churn,
    coordinator_pid,
    coordinators,
    in_plasma,
    kill_coordinator,
    mapped_file,
    pattern,
    save_pattern,
    spoil_copy,
    status,
)
from tests.store.test_writer import every_dtype


def cached_pages(path):
    with open(path, "rb") as file:
        mapping = numpy.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), numpy.uint8)
    pages = numpy.zeros(-(-len(mapping) // mmap.PAGESIZE), numpy.uint8)
    assert ctypes.CDLL(None).mincore(mapping.ctypes, ctypes.c_size_t(len(mapping)), pages.ctypes) == 0
    return int((pages & 1).sum())


def test_tensors_lie_in_plasma_and_the_node_holds_one_copy(root, tmp_path):
    lease = raywei.load(save_pattern(tmp_path, 16))
    assert (lease.carrier, lease.carrier_reason) == ("plasma", None)
    assert torch.equal(lease.tensors["w"], pattern(16))
    assert mapped_file(lease.tensors["w"].data_ptr()).startswith("/dev/shm/plasma")
    assert lease.tensors["w"].data_ptr() % 64 == 0
    assert cached_pages(next(persisted(root).glob("artifacts/*/*.safetensors"))) == 0
    assert "libtorch" not in Path(f"/proc/{coordinator_pid(root)}/maps").read_text()


def test_many_small_files_of_every_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr("raywei.checkpoint.streaming.FILE_BYTES", 100)
    monkeypatch.setenv("RAYWEI_VALIDATION", "full_checksum")
    lease = raywei.load(save(tmp_path, every_dtype()))
    assert (lease.carrier, len(lease.mapped_regions) > 5) == ("plasma", True)
    assert_same(lease.tensors, every_dtype())
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in lease.tensors.values())


def test_a_write_in_one_rank_reaches_no_other(tmp_path, start_ranks):
    model, (writer, reader) = save_pattern(tmp_path, 8), start_ranks(2)
    assert [carrier for _, carrier in ray.get([rank.load.remote(model) for rank in (writer, reader)])] == ["plasma"] * 2
    assert ray.get(writer.call.remote(lambda tensors: torch.equal(tensors["w"].add_(1), pattern(8, 1))))
    assert ray.get(reader.call.remote(lambda tensors: torch.equal(tensors["w"], pattern(8))))
    for carrier in ("plasma", "file"):
        assert torch.equal(raywei.load(model, carrier=carrier).tensors["w"], pattern(8))


def test_the_ledger_survives_the_coordinator_and_forgets_a_killed_holder(root, tmp_path, start_ranks):
    model, (holder,) = save_pattern(tmp_path, 1), start_ranks(1)
    identity = raywei.load(model).identity
    ray.get(holder.load.remote(model))
    pid, store = ray.get(holder.pid.remote()), runtime(root).store
    kill_coordinator(root, for_good=False)
    coordinator_pid(root)
    (lease,) = status(root)["leases"]
    assert (lease["pid"], lease["key"], lease["carrier"]) == (pid, identity.key, "plasma")
    assert store.cleanup(identity).code == "active_lease"

    os.kill(pid, signal.SIGKILL)
    eventually(lambda: status(root)["leases"] == [])
    eventually(lambda: store.cleanup(identity) is None)  # the kernel frees a dying process's locks one by one
    eventually(lambda: not list(root.glob("raywei/plasma/*")))


def test_a_new_coordinator_adopts_leased_copies_and_stages_others_again(root, tmp_path):
    held, dropped = (save_pattern(tmp_path / str(seed), 8, seed) for seed in (0, 1))
    lease = raywei.load(held)
    raywei.load(dropped).close()
    persisted(root)
    before = {path.name: files.read_sidecar(str(path)) for path in root.glob(f"raywei/plasma/*{lease.identity.key}*")}
    kill_coordinator(root, for_good=True)
    churn()
    again = raywei.load(dropped)
    assert (again.report.outcome, again.carrier) == ("local_hit", "plasma")
    assert torch.equal(again.tensors["w"], pattern(8, 1))
    assert raywei.load(held).carrier == "plasma"
    assert [files.read_sidecar(f"{root}/raywei/plasma/{name}") for name in before] == list(before.values()) != []


def test_artifacts_and_the_coordinator_outlive_the_job_that_made_them(root, tmp_path, cluster):
    code = "import raywei, sys; print(raywei.load(sys.argv[1]).carrier)"
    model = save_pattern(tmp_path, 4)
    assert run(python(code, model), env=os.environ | {"RAYWEI_ADDRESS": cluster}).strip() == "plasma"
    pid, (note,) = coordinator_pid(root), persisted(root).glob("raywei/plasma/*")
    staged = note.read_bytes()
    churn()
    lease = raywei.load(model)
    assert (lease.report.outcome, lease.carrier) == ("local_hit", "plasma")
    assert (coordinator_pid(root), note.read_bytes()) == (pid, staged)
    assert torch.equal(lease.tensors["w"], pattern(4))


def test_a_too_small_object_store_falls_back_to_files_and_says_so(tmp_path, caplog):
    model = save_pattern(tmp_path, 130)
    lease = raywei.load(model)
    assert (lease.carrier, lease.report.outcome) == ("file", "local_production")
    assert "130.0 MiB, and raywei's share of the 256.0 MiB object store is 128.0 MiB" in lease.carrier_reason
    assert [lease.carrier_reason in record.getMessage() for record in caplog.records] == [True]
    assert torch.equal(lease.tensors["w"], pattern(130))
    with pytest.raises(raywei.HostWeightError, match="object store") as caught:
        raywei.load(model, carrier="plasma", mode="required")
    assert caught.value.failure.code == "insufficient_capacity"


def test_an_object_store_that_others_have_filled_falls_back_to_files(tmp_path):
    churn()
    others = [ray.get(ray.put(numpy.ones(20 * MIB, numpy.uint8))) for _ in range(11)]
    lease = raywei.load(save_pattern(tmp_path, 60))
    assert (lease.carrier, "object store is full" in lease.carrier_reason) == ("file", True)
    del others


def test_the_budget_evicts_by_least_recent_use_and_spares_leases(root, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_PLASMA_SHARE", str(25 * MIB / OBJECT_STORE_BYTES))
    models = [save_pattern(tmp_path / str(seed), 8, seed) for seed in range(4)]
    oldest = raywei.load(models[0])
    keys = [oldest.identity.key] + [raywei.load(model).identity.key for model in models[1:3]]
    raywei.load(models[1]).close()
    persisted(root)
    newest = raywei.load(models[3])
    assert in_plasma(persisted(root)) == {keys[0], keys[1], newest.identity.key}

    with raywei.load(models[1]):
        assert "24.0 MiB leased or pinned" in raywei.load(models[2]).carrier_reason
    assert torch.equal(raywei.load(models[2], carrier="plasma", mode="required").tensors["w"], pattern(8, 2))


def test_idle_copies_leave_and_then_so_does_the_coordinator(root, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_IDLE_SECONDS", "1")
    models = [save_pattern(tmp_path / str(seed), 40, seed) for seed in range(2)]
    lease = raywei.load(models[0])
    raywei.load(models[1]).close()
    eventually(lambda: in_plasma(root) == {lease.identity.key})
    lease.close()
    eventually(lambda: not status(root)["coordinators"])
    assert churn() > OBJECT_STORE_BYTES - 20 * MIB
    assert raywei.load(models[0]).carrier == "plasma"


def test_a_store_in_memory_is_not_copied_again(tmp_path, caplog):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        lease = raywei.load(save_pattern(tmp_path, 1), root=root)
        assert (lease.carrier, lease.carrier_reason, caplog.records) == ("file", "the store is already in memory", [])
        assert raywei.load(tmp_path, root=root, carrier="plasma").carrier == "plasma"
    eventually(lambda: not coordinators())  # its root is gone


def test_a_damaged_file_is_not_hidden_by_its_copy(root):
    checked = runtime(root, integrity=raywei.IntegrityPolicy(FULL))
    overwrite(publish(root) / "model.safetensors", -1, b"\x7f")
    assert checked.resolve(IDENTITY).report.attempts[0].failure.code == "checksum_mismatch"
    lease = checked.resolve(IDENTITY, producer=producer()).lease
    assert lease.carrier == "plasma"
    assert_same(lease.tensors, weights())


def test_a_damaged_copy_is_dropped_and_its_file_is_not_blamed(root, tmp_path, monkeypatch):
    model = save_pattern(tmp_path, 1)
    raywei.load(model).close()
    spoil_copy(root)
    monkeypatch.setenv("RAYWEI_VALIDATION", "full_checksum")
    leases = [raywei.load(model) for _ in range(2)]
    assert [(lease.report.outcome, lease.carrier) for lease in leases] == [
        ("local_hit", "file"),
        ("local_hit", "plasma"),
    ]
    assert all(torch.equal(lease.tensors["w"], pattern(1)) for lease in leases)


def test_leases_leave_no_descriptor_behind(tmp_path):
    model = save_pattern(tmp_path, 1)
    raywei.load(model).close()

    def descriptors():
        targets = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
        return sum("socket:" in t or "pipe:" in t or "plasma" in t or str(tmp_path) in t for t in targets)

    before = descriptors()
    leases = [raywei.load(model) for _ in range(50)]
    assert descriptors() < before + 50 + 10
    del leases
    assert descriptors() <= before + 2  # Ray may have connected to something meanwhile


def test_a_forked_child_does_not_use_its_parents_ray(tmp_path):
    def load():
        lease = raywei.load(tmp_path)
        assert (lease.carrier, lease.tensors["a"].tolist()) == ("file", weights()["a"].tolist())

    save(tmp_path, weights())
    assert exit_code(fork(load)) == 0


def test_an_async_actor_can_load(root, tmp_path):
    @ray.remote(num_cpus=0)
    class Replica:
        async def load(self):
            return raywei.load(tmp_path, root=root).carrier

    save(tmp_path, weights())
    assert ray.get(Replica.remote().load.remote()) == "plasma"


def test_a_lease_that_is_dropped_ends_without_the_garbage_collector(root, tmp_path):
    def use(seed, **options):
        lease = raywei.load(save(tmp_path / str(seed), weights(seed)), **options)
        assert [entry["key"] for entry in status(root)["leases"]] == [lease.identity.key]

    gc.disable()
    try:
        use(0)
        use(1, cohort=raywei.Cohort("c", 0, 1))
        assert status(root)["leases"] == []
    finally:
        gc.enable()


def test_a_runtime_that_joins_by_address_reaches_its_coordinator_in_each_call(root, cluster):
    code = """
        import sys, ray, raywei
        from testkit.helpers import runtime
        from testkit.peer import identity_of
        own = runtime(sys.argv[1])
        for name in "ab":
            print(own.resolve(identity_of(raywei, name, 0, 1)).lease.carrier, ray.is_initialized())
    """
    for name in "ab":
        identity = identity_of(raywei, name, 0, 1)
        runtime(root, carrier="file").resolve(identity, producer=producer(identity=identity))
    assert run(python(code, root), env=os.environ | {"RAYWEI_ADDRESS": cluster}).splitlines() == ["plasma False"] * 2


def test_a_call_to_a_coordinator_after_the_connection_has_ended_starts_no_ray(root, cluster):
    code = """
        import sys, ray
        from raywei.cluster import connection, ray_private
        from raywei.cluster.coordinator_client import CoordinatorClient
        connection.connect(sys.argv[1])
        client = CoordinatorClient(ray_private.connected_node(), sys.argv[2], "id", 1)
        connection.disconnect()
        ray.init = lambda *_, **__: sys.exit("it called ray.init")
        print(client.submit("ping").exception())
    """
    assert "has left the Ray cluster" in run(python(code, cluster, root))
