"""Pins: a pinned artifact is never evicted, and its coordinator keeps it in plasma."""

import os

from raywei.contracts.config import StorageClass
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.paths import StorePaths


def pin(domain: Domain, key: str, plasma_share: float) -> None:
    """Pin an artifact. Hold its lock meanwhile, so that it is not evicted first."""
    in_memory = domain.descriptor.storage_class is StorageClass.TMPFS
    files.write_sidecar(domain.paths.pin(key), None if in_memory else plasma_share, durable=True)


def unpin(domain: Domain, key: str) -> None:
    files.remove_file(domain.paths.pin(key))
    files.remove_file(domain.paths.recency)  # which leaves pinned artifacts out


def is_kept(paths: StorePaths, key: str) -> bool:
    """Whether it holds a current or recent version, which has no source to be made from again."""
    return os.path.lexists(f"{paths.kept}/{key}")


def is_held(paths: StorePaths, key: str) -> bool:
    return os.path.lexists(paths.pin(key)) or is_kept(paths, key)
