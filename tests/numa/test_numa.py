"""NUMA domains on any host. tests/system/test_guest.py places real pages on two nodes."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import raywei
from raywei.admin.numa_residency import measure_residency
from raywei.numa import binding, syscalls, topology
from raywei.store.domain import read_domain
from testkit.helpers import (
    IDENTITY,
    assert_same,
    ending,
    exit_code,
    fork,
    llama,
    overwrite,
    producer,
    publish,
    published,
    save,
    scripted,
    weights,
)
from tests.commands import command
from tests.store.test_capacity import tensors

HERE = topology.memory_nodes()[0]


def on_node(root, node, **options):
    domain = raywei.StorageDomainPolicy(root, raywei.StorageScope.NUMA, f"numa{node}", **options)
    return raywei.HostWeightRuntime(raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.PREFERRED, domain))


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The files of a host whose nodes 0 and 1 have memory, 2 has only a CPU, and 3 only memory. It has three GPUs."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")

    write("sys/devices/system/node/online", "0-3")
    write("sys/devices/system/node/has_memory", "0-1,3")
    write("proc/self/status", "Mems_allowed_list:\t0-3")
    distances = ("10 21 32 14", "21 10 12 32", "32 12 10 32", "14 32 32 10")
    for node, cpus in enumerate(("0-3,8", "4-7", "9", "")):
        write(f"sys/devices/system/node/node{node}/cpulist", cpus)
        write(f"sys/devices/system/node/node{node}/distance", distances[node])
    for minor, (address, node) in enumerate((("0000:1a:00.0", 0), ("0000:8b:00.0", 1), ("0000:c1:00.0", -1))):
        write(f"proc/driver/nvidia/gpus/{address}/information", f"GPU UUID: \t GPU-{minor}f\nDevice Minor: \t {minor}")
        write(f"sys/bus/pci/devices/{address}/numa_node", str(node))
        write(f"dev/nvidia{minor}", "")
    for name, folder in (("SYSFS", "sys"), ("PROC", "proc"), ("DEV", "dev")):
        monkeypatch.setattr(topology, name, str(tmp_path / folder))
    monkeypatch.setattr(binding, "_first_seen_on", None)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    return write


@pytest.mark.parametrize(
    ("gpus", "cpus", "named", "node"),
    [
        ("1", {0}, None, 1),
        ("GPU-1", {0}, None, 1),
        ("0", {4}, None, 0),
        ("0,1", {4, 5}, None, 1),  # GPUs on two nodes say nothing
        ("2", {8}, None, 0),  # nor does one whose node is unknown
        ("", {9}, None, 1),  # the nearest node with memory
        ("1", {4}, 0, 0),
        ("0", {0}, 2, 1),
    ],
)
def test_a_rank_finds_its_node(host, monkeypatch, gpus, cpus, named, node):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    assert binding.own_node(named) == node


def test_a_container_numbers_only_the_gpus_that_it_has(host, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (tmp_path / "dev/nvidia0").unlink()
    assert binding.own_node() == 1


def test_a_rank_that_may_run_anywhere_keeps_to_one_domain(host, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(syscalls, "current_cpu", iter([5, 0]).__next__)
    assert [binding.own_node(), binding.own_node()] == [1, 1]


def test_a_cpuset_and_forbidden_calls_are_explained(host, monkeypatch):
    assert topology.rank_nodes() == [0, 1]
    assert "no NUMA node 7" in syscalls.obstacle(7)
    host("proc/self/status", "Mems_allowed_list:\t1")
    assert (topology.rank_nodes(), binding.own_node(0)) == ([1], 1)
    assert "cpuset" in syscalls.obstacle(0)

    def forbidden(name, *_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM), name)

    monkeypatch.setattr(syscalls, "_call", forbidden)
    assert "SYS_NICE" in syscalls.obstacle(1)


def test_where_the_calls_are_forbidden_it_loads_and_cannot_verify(host, root, monkeypatch, caplog):
    def forbidden(name, *_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM), name)

    monkeypatch.setattr(syscalls, "_call", forbidden)
    raywei.store.numa_domains._warn_once.cache_clear()
    found = on_node(root, 1, numa_prefault=True).resolve(IDENTITY, producer=producer(tensors(1)))
    assert_same(found.lease.tensors, tensors(1))
    assert "SYS_NICE" in caplog.text
    assert measure_residency(read_domain(str(root / "numa1"))) == {IDENTITY.key: None}
    assert ending(on_node(root, 1, verify_numa_residency=True).resolve(IDENTITY)) == ("failed", "unsupported")


def test_the_variable_turns_it_on_and_the_pages_are_measured(root, tmp_path, monkeypatch):
    for name, value in (("SCOPE", "numa"), ("NUMA_NODE", HERE), ("VERIFY_NUMA_RESIDENCY", 1)):
        monkeypatch.setenv(f"RAYWEI_{name}", str(value))
    lease = raywei.load(save(tmp_path / "model", tensors(3)), mode="required")
    assert_same(lease.tensors, tensors(3))
    assert (published(root), published(root / f"numa{HERE}")) == ([], [lease.identity.key])
    assert measure_residency(read_domain(str(root / f"numa{HERE}"))) == {lease.identity.key: 1.0}


def test_pages_that_lie_elsewhere_are_reported_and_the_artifact_stays_valid(root):
    found = on_node(root, 99, verify_numa_residency=True).resolve(IDENTITY, producer=producer(tensors(1)))
    assert ending(found) == ("canonical_fallback", "numa_placement_invalid")
    assert ending(on_node(root, 99).resolve(IDENTITY)) == ("local_hit", None)


def test_sockets_that_ask_at_once_produce_once_with_no_ray(root):
    start, runs = threading.Barrier(6), []

    def resolve(number):
        own = on_node(root, number % 2)
        start.wait(60)
        return own.resolve(IDENTITY, producer=scripted(lambda writer: runs.append(producer().write(writer))))

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(resolve, range(6)))
    assert len(runs) == 1
    for resolution in found:
        assert_same(resolution.lease.tensors, weights())
    assert sorted({each.lease.provenance.provider_id or "" for each in found}) == ["", "numa"]
    assert published(root / "numa0") == published(root / "numa1") == [IDENTITY.key]


def test_a_root_keeps_its_artifacts_when_numa_is_turned_on(root):
    publish(root)
    assert ending(on_node(root, 0).resolve(IDENTITY)) == ("remote_import", None)


def test_a_sibling_that_cannot_be_read_is_denied_and_fails_no_load(root, monkeypatch):
    def bad_sector(*_):
        raise OSError(errno.EIO, "Input/output error")

    on_node(root, HERE).resolve(IDENTITY, producer=producer())
    monkeypatch.setattr("raywei.store.files.read_uncached", bad_sector)
    assert on_node(root, HERE + 1).resolve(IDENTITY, producer=producer()).report.outcome == "local_production"
    assert (root / f"numa{HERE}/deny/{IDENTITY.key}.json").exists()


def test_a_corrupt_sibling_is_not_copied_and_is_repaired_from_the_other(root):
    on_node(root, 0).resolve(IDENTITY, producer=producer()).lease.close()
    overwrite(root / "numa0/artifacts" / IDENTITY.key / "model.safetensors", -1, b"\xff")
    found = on_node(root, 1).resolve(IDENTITY, producer=producer())
    assert ending(found) == ("local_production", None)
    assert [row["state"] for row in command("verify")["artifacts"]] == ["repaired", "sound"]
    assert_same(on_node(root, 0).resolve(IDENTITY).lease.tensors, weights())


def test_a_cohort_meets_across_sockets_with_no_ray(root, tmp_path, monkeypatch):
    checkpoint, config = llama()
    source = save(tmp_path / "model", checkpoint, config=config)
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")

    def member(rank):
        os.environ["RAYWEI_NUMA_NODE"] = str(rank)
        cohort = raywei.Cohort("replica", rank, 2)
        assert raywei.load(source, tp_size=2, tp_rank=rank, cohort=cohort, mode="required").carrier == "file"

    assert [exit_code(pid) for pid in [fork(lambda rank=rank: member(rank)) for rank in range(2)]] == [0, 0]
    assert sorted(len(published(root / f"numa{node}")) for node in range(2)) == [1, 2]


def test_prewarm_fills_each_domain(host, root, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")
    report = raywei.prewarm(save(tmp_path / "model", weights()))
    assert [(result.root, result.artifacts[0].outcome) for result in report.results] == [
        (str(root / "numa0"), "local_production"),
        (str(root / "numa1"), "remote_import"),
    ]


def test_a_copy_that_was_made_before_its_original_was_named_gets_a_name(root, tmp_path, monkeypatch):
    source = save(tmp_path / "model", weights())
    key = raywei.load(source).identity.key
    (root / "raywei/labels" / key).unlink()
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")
    assert raywei.load(source).report.outcome == "remote_import"
    assert [row["root"] for row in command("pin", "--model", source)["artifacts"]] == [str(root / f"numa{HERE}")]


def test_a_rank_whose_cpuset_is_far_from_its_gpu_still_starts(host, monkeypatch, caplog):
    def outside_the_cpuset(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(os, "sched_setaffinity", outside_the_cpuset)
    monkeypatch.setattr(syscalls, "prefer", (preferred := []).append)
    monkeypatch.setattr(binding, "_bound", None)
    assert (raywei.bind_to_numa(), preferred) == (1, [1])
    assert "cpuset" in caplog.text
    with pytest.raises(ValueError, match="cpuset"):
        raywei.bind_to_numa(1)


def test_binding(root, monkeypatch):
    with pytest.raises(ValueError, match="no NUMA node 99"):
        raywei.bind_to_numa(99)

    def bind():
        assert raywei.bind_to_numa(HERE) == binding.own_node() == HERE
        assert os.sched_getaffinity(0) <= topology.cpus_of(HERE)

    assert exit_code(fork(bind)) == 0
    domain = raywei.StorageDomainPolicy(root, raywei.StorageScope.NUMA, "left")
    config = raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.PREFERRED, domain)
    assert ending(raywei.HostWeightRuntime(config).resolve(IDENTITY)) == ("failed", "invalid_config")
