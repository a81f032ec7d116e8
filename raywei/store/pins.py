"""Pins: a pinned artifact is never evicted, and its coordinator keeps it in plasma."""

from raywei.contracts.config import StorageClass
from raywei.store import files
from raywei.store.domain import Domain


def pin(domain: Domain, key: str, plasma_share: float) -> None:
    """Pin an artifact. Hold its lock meanwhile, so that it is not evicted first."""
    in_memory = domain.descriptor.storage_class is StorageClass.TMPFS
    files.write_sidecar(domain.paths.pin(key), None if in_memory else plasma_share, durable=True)


def unpin(domain: Domain, key: str) -> None:
    files.remove_file(domain.paths.pin(key))
    files.remove_file(domain.paths.recency)  # which leaves pinned artifacts out
