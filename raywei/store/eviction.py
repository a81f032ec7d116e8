"""Freeing a domain's disk: stale staging, then what is invalid, then the least recently used artifacts."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from raywei import metrics
from raywei.common.progress import ProgressTask, readable_size
from raywei.contracts.failures import HostWeightError
from raywei.store import files, leftovers, locks, pins, publication, recency, unpersisted
from raywei.store.domain import Domain
from raywei.store.keys import is_key
from raywei.store.liveness import live_records
from raywei.store.paths import StorePaths
from raywei.store.recency import last_used

log = logging.getLogger("raywei")

Kind = Literal["staging", "quarantined", "denied", "ready"]
Hold = Literal["leased", "pinned", "being built"]

_ORDER = ("staging", "quarantined", "denied", "ready")


class EvictionCandidate(NamedTuple):
    kind: Kind
    key: str
    path: str
    size: int
    last_used: float
    hold: Hold | None = None  # why it must stay


def record_use(lock: locks.FileLock) -> None:
    """Record a use of an artifact, as the modification time of its lock file."""
    with contextlib.suppress(OSError):
        os.utime(lock.fd, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses


def record_leases(paths: StorePaths, keys: set[str]) -> None:
    """Record a use of each leased artifact, since a lease counts as a use until it ends."""
    for key in keys:
        with contextlib.suppress(OSError):
            # To one who waits to replace it, or for a paused publisher, that would look like progress.
            if not (os.path.lexists(paths.denial(key)) or locks.is_locked(paths.artifact_lock(key), exclusively=True)):
                os.utime(paths.artifact_lock(key))


def candidates(domain: Domain) -> list[EvictionCandidate]:
    """List all that takes room, except what is being written, in the order of eviction."""
    paths = domain.paths
    stored = [candidate_of(paths, key) for key in files.list_folder(paths.artifacts) if len(key) == 64]
    return sorted([*_unpublished(paths), *stored], key=_order)


def evict(domain: Domain, candidate: EvictionCandidate) -> Hold | None:
    """Remove it, or say why it must stay after all."""
    paths, key = domain.paths, candidate.key
    if candidate.kind == "quarantined" or candidate.path.startswith(paths.staging):
        files.remove_tree(candidate.path)
        return None
    try:
        lock = locks.acquire(paths.build_lock(key), exclusive=True, timeout=0)
    except HostWeightError:
        return "being built"
    with lock:
        if candidate.kind == "staging":
            files.remove_tree(candidate.path)
            return None
        try:
            if not publication.remove(domain, key, unless_pinned=True):
                return "pinned"
        except HostWeightError:
            return "leased"
    metrics.count_eviction("file", candidate.size)
    log.info("Evicted %s, %s, from %s.", key[:12], readable_size(candidate.size), paths.root)
    return None


def choose(found: list[EvictionCandidate], needed: int, wanted: int, recent: float) -> list[EvictionCandidate]:
    """Choose what to evict to free the `needed` bytes, and the `wanted` ones if they are more.

    If `needed` cannot be freed, nothing of use goes. If only `wanted` cannot, only what is not `recent` goes,
    or a disk that others have filled would leave no two models cached at once.
    """
    free = [candidate for candidate in found if candidate.hold is None]
    most = sum(candidate.size for candidate in free)
    chosen, freed = [], 0
    for candidate in free:
        useful = candidate.kind == "ready"
        if freed >= max(needed, wanted) or (useful and most < needed):
            break
        if useful and most < wanted and freed >= needed and candidate.last_used > recent:
            break
        chosen.append(candidate)
        freed += candidate.size
    return chosen


def free_up(domain: Domain, needed: int, wanted: int, recent: float, store_bytes: int) -> bool:
    """Evict by `choose`, and say whether anything went."""
    task, kept, evicted = ProgressTask("Making room"), set[str](), False
    while chosen := choose(_shortlist(domain.paths, needed, wanted, recent, store_bytes, kept), needed, wanted, recent):
        for candidate in chosen:
            task.advance()
            if evict(domain, candidate) is not None or os.path.lexists(candidate.path):
                kept.add(candidate.path)  # it was taken since it was looked at, so the choice must be made again
                break
            needed, wanted, evicted = needed - candidate.size, wanted - candidate.size, True
            store_bytes -= candidate.size
        else:
            break
    return evicted


def _shortlist(
    paths: StorePaths, needed: int, wanted: int, recent: float, store_bytes: int, kept: set[str]
) -> list[EvictionCandidate]:
    """Return the first of `candidates`, enough for `choose` to decide as it would from all of them."""
    denied = {name.removesuffix(".json") for name in files.list_folder(paths.deny)}
    invalid = [candidate_of(paths, key) for key in denied if is_key(key) and os.path.lexists(paths.artifact(key))]
    found = [one for one in sorted([*_unpublished(paths), *invalid], key=_order) if one.path not in kept]
    free = sum(candidate.size for candidate in found if candidate.hold is None)
    with contextlib.closing(recency.oldest_first(paths)) as keys:
        while free < max(needed, wanted) and (key := next(keys, None)):
            if key in denied or paths.artifact(key) in kept:
                continue
            found.append(candidate := candidate_of(paths, key))
            free += candidate.size if candidate.hold is None else 0
            if free >= needed and wanted > store_bytes and candidate.last_used > recent:
                break
    record_leases(paths, {candidate.key for candidate in found if candidate.hold == "leased"})
    return found


def sweep_abandoned(domain: Domain) -> None:
    """Remove the staging folders and liveness files of dead processes, and now and then all leftovers."""
    unpersisted.sweep(paths := domain.paths)
    for candidate in _stale_staging(paths):
        evict(domain, candidate)
    for name in _of_dead_sessions(paths, paths.drafts):
        files.remove_tree(f"{paths.drafts}/{name}")
    live_records(domain.paths.leases)
    leftovers.sweep_if_due(domain.paths)


def _order(candidate: EvictionCandidate) -> tuple[int, float]:
    return _ORDER.index(candidate.kind), candidate.last_used


def candidate_of(paths: StorePaths, key: str) -> EvictionCandidate:
    kind: Kind = "denied" if os.path.lexists(paths.denial(key)) else "ready"
    hold: Hold | None = "pinned" if pins.is_held(paths, key) else None
    hold = hold or ("leased" if locks.is_locked(paths.artifact_lock(key)) else None)
    return EvictionCandidate(
        kind, key, paths.artifact(key), files.tree_size(paths.artifact(key)), last_used(paths, key), hold
    )


def _unpublished(paths: StorePaths) -> Iterator[EvictionCandidate]:
    yield from _stale_staging(paths)
    for name in files.list_folder(paths.quarantine):
        yield _leftover("quarantined", f"{paths.quarantine}/{name}")


def _stale_staging(paths: StorePaths) -> Iterator[EvictionCandidate]:
    for name in files.list_folder(paths.tmp):
        key = name.partition(".")[0]
        if len(key) == 64 and not locks.is_locked(paths.build_lock(key), exclusively=True):
            yield _leftover("staging", f"{paths.tmp}/{name}")
    for name in _of_dead_sessions(paths, paths.staging):
        if not unpersisted.exists(paths, name.partition(".")[0]):  # else it is the coordinator's now
            yield _leftover("staging", f"{paths.staging}/{name}")


def _of_dead_sessions(paths: StorePaths, folder: str) -> list[str]:
    names = files.list_folder(folder)  # listed first: a session's file is always older than what it writes
    sessions = {session.name for session in live_records(paths.sessions)}
    return [name for name in names if name.partition(".")[2] not in sessions]


def _leftover(kind: Kind, path: str) -> EvictionCandidate:
    return EvictionCandidate(
        kind, os.path.basename(path).partition(".")[0], path, files.tree_size(path), files.modified(path)
    )
