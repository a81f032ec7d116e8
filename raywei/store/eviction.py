"""Freeing a domain's disk: stale staging, then what is invalid, then the least recently used artifacts."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from raywei import metrics
from raywei.contracts.failures import HostWeightError
from raywei.contracts.progress import Task, readable_size
from raywei.store import files, locks, publication
from raywei.store.domain import Domain
from raywei.store.paths import MARKER, StorePaths
from raywei.store.presence import present

log = logging.getLogger("raywei")

Kind = Literal["staging", "quarantined", "denied", "ready"]
Hold = Literal["leased", "pinned", "being built"]

_ORDER = ("staging", "quarantined", "denied", "ready")


class Candidate(NamedTuple):
    kind: Kind
    key: str
    path: str
    size: int
    last_used: float
    hold: Hold | None = None  # why it must stay


def note_use(lock: locks.FileLock) -> None:
    """The time of an artifact's lock file is its last use."""
    with contextlib.suppress(OSError):
        os.utime(lock.fd, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses


def note_leases(paths: StorePaths, keys: set[str]) -> None:
    """A long lease is a use until it ends."""
    for key in keys:
        with contextlib.suppress(OSError):
            # To one who waits to replace it, or for a paused publisher, that would look like progress.
            if not (os.path.lexists(paths.denial(key)) or locks.is_locked(paths.artifact_lock(key), exclusively=True)):
                os.utime(paths.artifact_lock(key))


def candidates(domain: Domain) -> list[Candidate]:
    """All that takes room, but for what is being written, in the order in which it would go."""
    paths = domain.paths
    found = [*_stale_staging(paths)]
    for name in files.list_folder(paths.quarantine):
        found.append(_leftover("quarantined", f"{paths.quarantine}/{name}"))
    pinned = set(files.list_folder(paths.pins))
    for key in files.list_folder(paths.artifacts):
        if len(key) == 64:
            kind: Kind = "denied" if os.path.lexists(paths.denial(key)) else "ready"
            size, used = files.tree_size(paths.artifact(key)), last_used(paths, key)
            hold: Hold | None = "pinned" if key in pinned else None
            hold = hold or ("leased" if locks.is_locked(paths.artifact_lock(key)) else None)
            found.append(Candidate(kind, key, paths.artifact(key), size, used, hold))
    return sorted(found, key=lambda candidate: (_ORDER.index(candidate.kind), candidate.last_used))


def last_used(paths: StorePaths, key: str) -> float:
    return max(_time_of(paths.artifact_lock(key)), _time_of(f"{paths.artifact(key)}/{MARKER}"))


def evict(domain: Domain, candidate: Candidate) -> Hold | None:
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


def choose(found: list[Candidate], needed: int, wanted: int, recent: float) -> list[Candidate]:
    """What to evict so as to free the `needed` bytes, and the `wanted` ones if they are more.

    Nothing of use goes for a need that cannot be met. For a wish that cannot be met, only what is not `recent` goes,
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


def free_up(domain: Domain, needed: int, wanted: int, recent: float) -> list[Candidate]:
    """Evict by `choose`, and return what is left."""
    found, task = candidates(domain), Task("Making room")
    note_leases(domain.paths, {candidate.key for candidate in found if candidate.hold == "leased"})
    while chosen := choose(found, needed, wanted, recent):
        for candidate in chosen:
            task.advance()
            hold = evict(domain, candidate)
            found.remove(candidate)
            if hold is not None:  # since it was looked at, so the choice must be made again
                found.append(candidate._replace(hold=hold))
                break
            needed, wanted = needed - candidate.size, wanted - candidate.size
        else:
            break
    return found


def sweep_abandoned(domain: Domain) -> None:
    """Remove all that dead processes left: staging folders, tickets, lease records and half-written files."""
    paths = domain.paths
    for candidate in _stale_staging(paths):
        evict(domain, candidate)
    present(paths.leases)
    inner = [f"{of}/{name}" for of in (paths.own, paths.boards) for name in files.list_folder(of)]
    for folder in {paths.root, paths.deny, paths.own, paths.sources, *inner}:
        files.remove_partials(folder)


def _stale_staging(paths: StorePaths) -> Iterator[Candidate]:
    for name in files.list_folder(paths.tmp):
        key = name.partition(".")[0]
        if len(key) == 64 and not locks.is_locked(paths.build_lock(key)):
            yield _leftover("staging", f"{paths.tmp}/{name}")
    staged = files.list_folder(paths.staging)  # listed first: a ticket is always older than its folders
    tickets = {ticket.name for ticket in present(paths.tickets)}
    for name in staged:
        if name.partition(".")[2] not in tickets:
            yield _leftover("staging", f"{paths.staging}/{name}")


def _leftover(kind: Kind, path: str) -> Candidate:
    return Candidate(kind, os.path.basename(path).partition(".")[0], path, files.tree_size(path), _time_of(path))


def _time_of(path: str) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0.0
