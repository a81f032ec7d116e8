"""A warm attach in a domain that is full, being scrubbed, or importing, beside the same attach in an idle one."""

import gc
import os
import resource
import statistics
import time
from pathlib import Path

import ray
import torch

import raywei
from benchmarks.common import GIB, save_checkpoint, show, spread, verdict
from raywei.store.domain import change_policy, read_domain
from testkit.cluster import call, started
from testkit.helpers import eventually, producer, runtime
from testkit.peer import identity_of

CROWD, ATTACHES = 1000, 30
_held = []


def attach(checkpoint: Path, root: Path, only_while: Path | None = None) -> list[float]:
    """Spread over time, so that the coordinator's periodic work falls on some."""
    seconds = []
    while len(seconds) < ATTACHES if only_while is None else any(only_while.iterdir()):
        begun = time.perf_counter()
        lease = raywei.load(checkpoint, root=root)
        seconds.append(time.perf_counter() - begun)
        assert (lease.carrier, lease.report.outcome) == ("plasma", "local_hit")
        del lease
        time.sleep(0.04)
    return seconds


def crowd(root: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    own = runtime(root, "required", carrier="file")
    for number in range(CROWD):
        identity = identity_of(raywei, f"crowd{number}")
        _held.append(own.resolve(identity, producer=producer({"w": torch.ones(1024)}, identity)).lease)


def load(checkpoint: Path, root: Path, carrier: str) -> raywei.WeightArtifactIdentity:
    with raywei.load(checkpoint, root=root, carrier=carrier) as lease:
        return lease.identity


def import_again(identity: raywei.WeightArtifactIdentity, root: Path) -> None:
    with raywei.load(identity, root=root, carrier="file") as lease:
        assert lease.report.outcome == "remote_import"
    gc.collect()
    assert runtime(root).store.cleanup(identity) is None


def run(scratch: Path, repeats: int) -> None:
    checkpoint, other = save_checkpoint(scratch / "checkpoint", 256), save_checkpoint(scratch / "other", 256)
    empty, full = scratch / "empty", scratch / "full"
    idle, busy = {}, {"import": []}

    def settled(root: Path) -> list[float]:
        os.sync()
        time.sleep(7)  # for the coordinator to notice a policy, and for earlier work to end
        return [seconds for _ in range(repeats) for seconds in ray.get(call(rank, attach, checkpoint, root))]

    with started(scratch / "cluster", 5 * GIB) as cluster:
        near, far = cluster.add(), cluster.add()
        rank, neighbour, sender = near.start_rank(), near.start_rank(), far.start_rank()
        large = ray.get(call(sender, load, other, far.root, "file"))
        ray.get(call(rank, load, checkpoint, empty, "plasma"))
        idle["import"] = settled(empty)
        for _ in range(repeats):
            importing, staging = call(neighbour, import_again, large, empty), empty / "raywei/staging"
            eventually(lambda staging=staging: any(staging.iterdir()))
            busy["import"] += ray.get(call(rank, attach, checkpoint, empty, staging))
            ray.get(importing)

        idle["scrub"] = settled(empty)
        change_policy(read_domain(str(empty)), {"scrub_bytes_per_second": 32 << 20})
        busy["scrub"] = settled(empty)
        change_policy(read_domain(str(empty)), {"scrub_bytes_per_second": 0})

        ray.get(call(rank, load, checkpoint, full, "plasma"))
        idle["crowded"] = settled(full)
        ray.get(call(neighbour, crowd, full))
        busy["crowded"] = settled(full)

    cases = {
        f"{CROWD:,} artifacts and {CROWD:,} leases": ("crowded", 1.5),
        "During a scrub at the default rate": ("scrub", 2),
        "During an import of 1 GiB": ("import", 2),
    }
    rows = {}
    for title, (name, target) in cases.items():
        ratio = statistics.median(busy[name]) / statistics.median(idle[name])
        judged = verdict(f"{ratio:.2f}x, target {target}x", ratio <= target)
        rows[title] = [spread(busy[name], 1e3), spread(idle[name], 1e3), judged]
    show("Repeated attach of 1 GiB in 256 tensors", ["ms", "Idle just before, ms", "Ratio"], rows)
