import contextlib
import gc
import os
import signal
import time
from pathlib import Path

import numpy
import ray
import torch

import raywei
from raywei.admin.status import describe_domain
from raywei.carriers import plasma
from raywei.cluster.coordinator_client import NAMESPACE
from testkit.helpers import IDENTITY, MIB, OBJECT_STORE_BYTES, eventually, persisted, producer, runtime, save, scripted


def pattern(mebibytes, seed=0):
    return torch.arange(mebibytes * MIB // 4, dtype=torch.int32) + seed


def save_pattern(folder, mebibytes, seed=0):
    return save(folder, {"w": pattern(mebibytes, seed)})


@ray.remote(num_cpus=0)
class Rank:
    def __init__(self, root):
        os.environ["RAYWEI_ROOT"] = self.root = root

    def pid(self):
        return os.getpid()

    def load(self, source, **options):
        self.lease = raywei.load(source, **options)
        return self.lease.report.outcome, self.lease.carrier

    def call(self, function):
        return function(self.lease.tensors)

    def resolve(self, marks, gate=None, timeout=600.0):
        """Resolve with a producer that leaves its pid in `marks`, and stops midway until `gate` exists."""

        def write(writer):
            producer().write(writer)
            Path(marks, str(os.getpid())).touch()
            while gate and not os.path.exists(gate):
                time.sleep(0.02)

        resolution = runtime(self.root, wait=raywei.WaitPolicy(timeout)).resolve(IDENTITY, producer=scripted(write))
        self.lease = resolution.lease
        return resolution.report.outcome, self.lease.carrier


def coordinators():
    found = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == NAMESPACE:
            with contextlib.suppress(ValueError):  # it ended after it was listed
                found.append(ray.get_actor(actor["name"], NAMESPACE))
    return found


def status(root):
    return describe_domain(str(root))


def coordinator_pid(root):
    (coordinator,) = eventually(lambda: status(root)["coordinators"])
    return coordinator["pid"]


def kill_coordinator(root, *, for_good):
    pid = coordinator_pid(root)
    if for_good:
        ray.kill(*coordinators())
    else:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: pid not in [coordinator["pid"] for coordinator in status(root)["coordinators"]])


def in_plasma(root):
    return {artifact["key"] for artifact in status(root)["artifacts"] if artifact["in_plasma"]}


def listed_copies(root, key=""):
    """An evicted artifact's copy stays listed until the coordinator's next sweep."""
    return [plasma.read_copy(str(sidecar)) for sidecar in persisted(root).glob(f"raywei/plasma/v*{key}?*")]


def spoil_copy(root):
    (copy,) = listed_copies(root)
    flip_in_plasma(copy)


def flip_in_plasma(copy, offset=5000):
    with plasma.opened(copy.memory, "r+b", plasma.raylet_pid()) as (fd, _):
        place = copy.files[0][0].offset + offset
        os.pwrite(fd, bytes([os.pread(fd, 1, place)[0] ^ 1]), place)


def churn():
    """Overwrite all of plasma that is free. Returns how many bytes that was."""
    gc.collect()
    time.sleep(1.5)  # for the raylet to free what is free
    size, held = 4 * MIB, []
    junk = numpy.full(size - 4096, 0xAB, numpy.uint8)
    while len(held) * size < OBJECT_STORE_BYTES:
        array = ray.get(ray.put(junk))
        if not mapped_file(array.ctypes.data).startswith("/dev/shm/"):
            break  # plasma is full, and Ray went to disk
        held.append(array)
    return len(held) * size


def mapped_file(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return " ".join(line.split()[5:])
    return None
