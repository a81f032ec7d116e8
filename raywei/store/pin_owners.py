"""Who set each pin, so that a prewarm can move its own pins to a new commit or version, and leave all others.

The owners lie beside the pins, whose files every release reads. A pin with no record of owners was set by hand.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator

from raywei.store import files, locks, pins
from raywei.store.domain import Domain
from raywei.store.paths import StorePaths

BY_HAND = "by hand"


def pin(domain: Domain, key: str, plasma_share: float, owner: str = BY_HAND) -> None:
    """Pin an artifact. Hold its lock meanwhile, so that it is not evicted first."""
    with _locked(domain.paths):
        _write(domain.paths, key, _owners(domain.paths, key) | {owner})  # first, or a crash would leave it for good
        pins.pin(domain, key, plasma_share)


def unpin(domain: Domain, key: str) -> None:
    """Take the pin off, whoever set it."""
    pins.unpin(domain, key)
    files.remove_file(f"{_folder(domain.paths)}/{key}")


def pinned_by(paths: StorePaths, owner: str) -> list[str]:
    return [key for key in files.list_folder(_folder(paths)) if owner in _owners(paths, key)]


def release(domain: Domain, owner: str, *, but: Collection[str] = ()) -> None:
    """End the owner's pins, except those on the keys `but`. An artifact that another owner pinned too stays pinned."""
    with _locked(domain.paths):
        for key in pinned_by(domain.paths, owner):
            if key in but:
                continue
            if others := _owners(domain.paths, key) - {owner}:
                _write(domain.paths, key, others)
            else:
                unpin(domain, key)


@contextlib.contextmanager
def making_way(domain: Domain, owner: str, plasma_share: float) -> Iterator[None]:
    """End the owner's pins, and set them again if the block fails."""
    before = pinned_by(domain.paths, owner)
    with files.disk_errors(domain.paths.pins):
        release(domain, owner)
    try:
        yield
    except BaseException:
        for key in before:
            if os.path.lexists(domain.paths.artifact(key)):
                with contextlib.suppress(OSError):
                    pin(domain, key, plasma_share, owner)
        raise


def _owners(paths: StorePaths, key: str) -> set[str]:
    if not os.path.lexists(paths.pin(key)):
        return set()
    return set(files.read_sidecar(f"{_folder(paths)}/{key}") or [BY_HAND])


def _write(paths: StorePaths, key: str, owners: set[str]) -> None:
    files.write_sidecar(f"{_folder(paths)}/{key}", sorted(owners), durable=True)


def _folder(paths: StorePaths) -> str:
    return f"{paths.own}/pin-owners"


def _locked(paths: StorePaths) -> contextlib.AbstractContextManager[None]:
    return locks.best_effort_lock(f"{paths.locks}/pins.lock")
