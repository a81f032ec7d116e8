"""What runs in the guest. Each check prints one line of facts, which tests/system/test_guest.py judges."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import re
import signal
import struct
import subprocess
import traceback
from pathlib import Path
from unittest import mock

import torch

import raywei
from raywei.admin.numa_residency import measure_residency
from raywei.cluster import ray_private
from raywei.coordinator.integrity import examine
from raywei.numa import binding, syscalls
from raywei.settings import Settings
from raywei.store.domain import read_domain
from raywei.store.verity import enable
from testkit.peer import DictProducer, identity_of

MIB = 1 << 20
DISK, MEMORY = Path("/run/disk"), Path("/dev/shm")
IDENTITY = identity_of(raywei)
WEIGHTS = {"w": torch.arange(2 * MIB, dtype=torch.int32)}
VERITY = raywei.IntegrityPolicy(raywei.ValidationLevel.FS_VERITY)


def runtime(root, node=None, *, prefault=True, verify=True, **config):
    kind = raywei.StorageClass.TMPFS if root.is_relative_to(MEMORY) else raywei.StorageClass.DISK
    domain = raywei.StorageDomainPolicy(root, storage_class=kind)
    if node is not None:
        domain = raywei.StorageDomainPolicy(root, raywei.StorageScope.NUMA, node, kind, prefault, verify)
    return raywei.HostWeightRuntime(raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.PREFERRED, domain, **config))


def resolve(root, node=None, *, produce=True, **options):
    return runtime(root, node, **options).resolve(
        IDENTITY, producer=DictProducer(raywei, IDENTITY, WEIGHTS) if produce else None
    )


def shares(address, length):
    """The share of all pages on node 0 and on node 1, by a move_pages that is not raywei's."""
    pages = range(-(-address // 4096) * 4096, address + length - 4095, 4096)
    found = (ctypes.c_int * len(pages))()
    arguments = (ctypes.c_long(0), ctypes.c_long(len(pages)), (ctypes.c_void_p * len(pages))(*pages), None, found, 0)
    assert ctypes.CDLL(None).syscall(279, *arguments) == 0
    return [list(found).count(node) / len(pages) for node in range(2)]


def facts(resolution):
    lease, failure = resolution.lease, resolution.report.attempts[-1].failure
    seen = {"outcome": resolution.report.outcome, "code": failure and failure.code}
    if lease is not None:
        tensor = lease.tensors["w"]
        seen |= {"right": torch.equal(tensor, WEIGHTS["w"]), "shares": shares(tensor.data_ptr(), tensor.nbytes)}
        seen |= {"carrier": lease.carrier, "reason": lease.carrier_reason, "level": lease.provenance.validation_level}
    return seen


def drop_caches():
    os.sync()
    for path in DISK.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_child(work):
    """Its facts, or the signal that ended it."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, json.dumps(work()).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    status = os.waitpid(pid, 0)[1]
    with open(reading) as answer:
        return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else json.load(answer)


def files():
    """This process runs on node 0 throughout, so whatever lies on node 1 was put there."""
    seen = {}
    for name, root in (("ext4", DISK / "files"), ("tmpfs", MEMORY / "files")):
        seen[name] = [facts(resolve(root, "numa1")), facts(resolve(root, "numa0"))]
    drop_caches()
    seen["uncached"] = [facts(resolve(DISK / "files", "numa1")), facts(resolve(DISK / "files", "numa0"))]
    return seen


def misplaced():
    root = DISK / "misplaced"
    seen = {"unplaced": facts(resolve(root, "numa1", prefault=False))}
    holder = resolve(root, "numa1", prefault=False, verify=False)
    facts(holder)  # which maps every page, so that none can be moved
    seen |= {"held": facts(resolve(root, "numa1")), "status": measure_residency(read_domain(f"{root}/numa1"))}
    del holder
    return seen | {"freed": facts(resolve(root, "numa1")), "after": measure_residency(read_domain(f"{root}/numa1"))}


def locating():
    def by_affinity():
        os.sched_setaffinity(0, {1})
        return binding.own_node()

    def bound():
        node = raywei.bind_to_numa(1)
        own = torch.ones(MIB)
        seen = facts(resolve(DISK / "files", "node"))
        return [node, [*os.sched_getaffinity(0)], shares(own.data_ptr(), own.nbytes)[1], seen["shares"][1]]

    def in_cpuset():
        subprocess.run(
            "mkdir /run/cg && mount -t cgroup -o cpuset none /run/cg && mkdir /run/cg/a", shell=True, check=True
        )
        for name, value in (("cpuset.cpus", 1), ("cpuset.mems", 0), ("cgroup.procs", os.getpid())):
            Path("/run/cg/a", name).write_text(str(value))
        return [binding.own_node(), syscalls.obstacle(1), facts(resolve(DISK / "files", "node"))["shares"]]

    return {"affinity": in_child(by_affinity), "bound": in_child(bound), "cpuset": in_child(in_cpuset)}


def verity():
    root, late = DISK / "verity", DISK / "late"
    file = root / "artifacts" / IDENTITY.key / "model.safetensors"
    seen = {"published": facts(resolve(root, integrity=VERITY))}
    try:
        open(file, "r+b").close()
    except OSError as fault:
        seen["write"] = errno.errorcode[fault.errno]

    def as_another_user():
        os.setuid(1000)
        held = resolve(late)
        leased = facts(resolve(late, integrity=VERITY))
        del held
        return [leased, facts(resolve(late, integrity=VERITY)), facts(resolve(late / "new", integrity=VERITY))]

    late.mkdir(0o700)
    os.chown(late, 1000, 1000)
    seen["late"] = in_child(as_another_user)

    # The disk goes bad under the file.
    drop_caches()
    with open("/dev/vda", "r+b", buffering=0) as disk, open(file, "rb") as opened:
        block = struct.unpack("i", fcntl.ioctl(opened, 1, struct.pack("i", 1000)))[0]  # FIBMAP
        os.pwrite(disk.fileno(), b"\xff", block * 4096 + 3)
        os.fsync(disk.fileno())
    seen["read"] = in_child(lambda: facts(resolve(root, integrity=VERITY)))
    seen["verify"] = examine(read_domain(str(root)), IDENTITY.key, lambda _: None, Settings()).state
    seen["rebuilt"] = facts(resolve(root, integrity=VERITY))

    # Other bytes take the file's place, under an fs-verity of their own.
    data = file.read_bytes()
    file.unlink()
    file.write_bytes(data[:-1] + b"\xff")
    enable(str(file.parent))
    return seen | {"swapped": resolve(root, integrity=VERITY, produce=False).report.attempts[0].failure.code}


@contextlib.contextmanager
def slow_ray():
    """The real GCS, raylet and plasma. Under emulation Ray's agents start too late, and nothing here uses them."""
    import ray.cluster_utils

    def without_agents(command, *arguments, **options):
        words = [re.sub(r"(agent_command=).*", rf"\1/bin/sh {agent}", word) for word in command]
        if found := re.search(r"--node-id=(\w+) .*--session-dir=(\S+)", " ".join(command)):
            for number, name in enumerate(ports):
                Path(found[2], f"{name}_{found[1]}").write_text(str(40000 + number))
        return start(words, *arguments, **options)

    start, agent = ray._private.services.start_ray_process, DISK / "agent"
    agent.write_text("exec /bin/sleep 9999")
    ports = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
    options = {name: 40000 + number for number, name in enumerate(ports)}
    options |= {"no_monitor": True, "include_log_monitor": False, "include_dashboard": False}
    os.environ |= {"RAY_enable_metrics_collection": "0", "RAY_worker_register_timeout_seconds": "300"}
    os.environ |= {"RAY_health_check_timeout_ms": "120000"}
    with ray_private.loopback_only_start(), mock.patch("ray._private.services.start_ray_process", without_agents):
        cluster = ray.cluster_utils.Cluster()
        cluster.add_node(num_cpus=0, object_store_memory=80 * MIB, **options)
        ray.init(cluster.address, log_to_driver=False)
    yield ray


def plasma():
    os.sched_setaffinity(0, {0, 1})
    with slow_ray() as ray:
        root, nodes = DISK / "plasma", ("numa1", "numa0")
        stores = [runtime(root, node).store for node in nodes]
        for start in [store._client().submit("ping") for store in stores]:
            start.result()
        os.sched_setaffinity(0, {0})
        # Plasma's pages are now all on node 0, and this process keeps them mapped.
        junk = [ray.get(ray.put(torch.ones(8 * MIB, dtype=torch.uint8).numpy())) for _ in range(6)]
        seen = {"before": [min(shares(array.ctypes.data, array.nbytes)[0] for array in junk if array.sum())]}
        del junk
        for node in nodes:
            seen[node] = facts(resolve(root, node))
            seen[node]["status"] = measure_residency(read_domain(f"{root}/{node}"))[IDENTITY.key]
    return seen


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {0})
    for check in (files, misplaced, locating, verity, plasma):
        try:
            print(f"\nFACTS {check.__name__} {json.dumps(check())}")
        except BaseException:
            traceback.print_exc()
    os._exit(0)  # the guest is switched off, with its Ray
