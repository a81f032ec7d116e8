"""What must hold for each piece of work, and what must be gone afterwards."""

import collections
import contextlib
import os
import time

from ray._private import internal_api, state

from raywei.cluster.protocol.cohort import UNKNOWN_VERDICT
from tests.chaos.faults import TIMEOUT

# A load may meet a silent process at each of its steps, and a paused holder of the turn to make room has 10 s.
DEADLINE = 10 * TIMEOUT + 10
PREWARM_DEADLINE = DEADLINE + 60  # which its nodes get for starting

# What the faults explain. Any other failure is raywei tripping over itself.
_EXPLAINED = {
    *"active_build_timeout production_timeout producer_unavailable domain_unavailable".split(),
    *"enospc insufficient_capacity active_lease local_miss".split(),
}
_INVALID = {"artifact_denied", "checksum_mismatch", "manifest_corrupt", "manifest_incompatible"}


def in_time(job):
    limit = PREWARM_DEADLINE if job.kind == "prewarm" else DEADLINE
    assert job.seconds < limit, f"{job} has waited for {limit:g} s."


def result_of(job, corrupted):
    result = job.result
    assert not isinstance(result, str), f"{job} raised:\n{result}"
    if failure := result.failure:
        was_corrupted = failure.code in _INVALID and any(key[:12] in failure.message for key in corrupted)
        lost_its_node = job.kind == "prewarm" and failure.message.startswith("No node has the label")
        assert failure.code in _EXPLAINED or was_corrupted or lost_its_node, f"{job} failed with {failure}."
        falls_back = job.kind not in ("load", "cohort") or result.outcome != "raised"
        assert falls_back or failure.details == UNKNOWN_VERDICT, f"{job} did not fall back after {failure}."
    # full_checksum answers for the bytes at the time of the load.
    damaged_since = job.rank.site.damaged.get((result.key, result.carrier), 0) > job.leased_after
    assert result.right or damaged_since, f"{job} has wrong bytes: {result}."


def one_verdict(cohort):
    ended = [job.result for job in cohort if job.result and job.result.outcome != "killed"]
    verdicts = {bool(one.key) for one in ended if not (one.failure and one.failure.details == UNKNOWN_VERDICT)}
    assert len(verdicts) < 2, f"The verdict of {cohort[0]} is split: {ended}."


def left_in(site):
    """Leases, tickets, and half-written folders and files."""
    paths = site.paths
    left = [
        f"{of}/{name}" for of in (paths.leases, paths.tickets, paths.staging, paths.tmp) for name in site.listed(of)
    ]
    return [*left, *map(str, site.root.rglob("*.partial"))]


def left_open_by_coordinators(site):
    """Once the store is empty, so that the scrub has nothing to read."""
    found = site.holders(site.paths.coordinators)
    held = [path for one in found for path in descriptors(one["pid"]) if not path.endswith(one["name"])]
    left = [f"a coordinator's descriptor of {path}" for path in held if path.startswith(site.paths.root)]
    return left if found else [f"{site.name} has no coordinator to look at"]


def descriptors(pid):
    """How many lead to each file, and to pipes. Ray opens sockets as it likes."""
    found = collections.Counter()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/{pid}/fd/{fd}")
            found["pipe" if target.startswith("pipe:") else target] += 1
    return found


def left_open(rank):
    """Ray keeps one descriptor of plasma's memory, once it has used it."""
    found = descriptors(rank.pid)
    allowed = {**rank.first_descriptors, **{name: 1 for name in found if name.startswith("/dev/shm/")}}
    ours = (str(rank.site.root.parent.parent), "/dev/shm/", "/proc/", "pipe")
    return [
        f"{count} descriptors of {name} in {rank}"
        for name, count in found.items()
        if name.startswith(ours) and "/session_" not in name and count > allowed.get(name, 0)
    ]


def left_in_plasma(sites):
    usage = internal_api.get_memory_info_reply(state.state).store_stats
    notes = [f"{site.paths.plasma}/{name}" for site in sites for name in site.listed(site.paths.plasma)]
    return notes + [f"{usage.num_local_objects} objects in plasma"] * bool(usage.num_local_objects)


def age(site):
    """raywei takes a file with no lock on it for abandoned only after a minute, which is not worth waiting for."""
    patterns = ("**/*.partial", "raywei/leases/*", "raywei/tickets/*", "raywei/plasma/*")
    for path in [path for pattern in patterns for path in site.root.glob(pattern)]:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path, (time.time() - 120,) * 2)
