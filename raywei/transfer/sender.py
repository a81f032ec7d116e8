"""The coordinator's side of a transfer: describing an artifact to a peer, and putting pieces of it in plasma."""

from __future__ import annotations

import contextlib
import mmap
from collections import Counter
from pickle import PickleBuffer
from typing import Any, NamedTuple

from raywei.contracts.failures import FailureCode, HostWeightError, remote_error
from raywei.store import files, scrub, validation
from raywei.store.artifact import open_artifact
from raywei.store.domain import Domain, open_domain, read_domain
from raywei.store.eviction import record_use
from raywei.store.paths import MANIFEST, MARKER, StorePaths

_LOCK_SECONDS = 5.0


class ArtifactDescription(NamedTuple):
    fingerprint: str
    manifest: bytes
    marker: bytes
    label: Any


class Sender:
    """Its methods block, so the coordinator runs them in threads."""

    def __init__(self, paths: StorePaths) -> None:
        self._paths = paths
        self.sent: Counter[str] = Counter()  # bytes, by key

    def describe(self, key: str) -> ArtifactDescription:
        with (
            files.disk_errors(self._paths.root),
            open_artifact(self._domain(), key, _LOCK_SECONDS) as artifact,
            artifact.lock,
        ):
            manifest, marker = (files.read_bounded(f"{artifact.folder}/{name}") for name in (MANIFEST, MARKER))
            record_use(artifact.lock)
            label = files.read_sidecar(self._paths.label(key))
            return ArtifactDescription(artifact.scan.fingerprint, manifest, marker, label)

    def piece(
        self, key: str, fingerprint: str, name: str, offset: int, length: int, in_plasma: list[memoryview] | None
    ) -> list[Any]:
        """Put a piece in plasma. The ref is in a list so that Ray does not resolve it. The receiver verifies it."""
        import ray

        folder = self._paths.artifact(key)
        with files.disk_errors(folder):
            found = validation.scan(folder, trusted_only=False)
            if found.fingerprint != fingerprint or name not in found.payloads:
                raise remote_error(FailureCode.REMOTE_MISS, f"{folder} has changed.")
            if in_plasma:  # its files' page cache was dropped, and should stay so
                data = in_plasma[list(found.payloads).index(name)]
            else:
                with open(f"{folder}/{name}", "rb") as file:
                    mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                mapping.madvise(mmap.MADV_SEQUENTIAL)
                data = memoryview(mapping)
        return [ray.put(PickleBuffer(data[offset : offset + length]))]

    def recheck(self, key: str) -> None:
        """Deny the artifact if its files are really corrupt. A peer's report may be the network's fault."""
        with contextlib.suppress(HostWeightError):
            scrub.recheck(self._domain(), key)

    def _domain(self) -> Domain:
        """Open the domain. A root that other users can write to is never sent from, whatever its own users accept."""
        read_domain(self._paths.root)  # which fails where opening would create it
        return open_domain(self._paths.root)
