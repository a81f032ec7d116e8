"""Remembering that an artifact is too large, so that its waiters do not each produce it to find that out."""

from __future__ import annotations

import time

from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage, fail
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.metadata_cache import MetadataCache

_REMEMBERED_SECONDS = 86400.0


class Refusals:
    """A refusal holds for a day, and only where the limits are those that caused it."""

    def __init__(self, domain: Domain) -> None:
        self._domain, self._metadata = domain, MetadataCache(domain.paths.sources)

    def remember(self, key: str, failure: HostWeightFailure) -> None:
        if failure.code is FailureCode.ARTIFACT_TOO_LARGE:
            self._metadata.share(
                f"too-large.{key}", {"time": time.time(), "limits": self._limits(), "message": failure.message}
            )

    def raise_if_refused(self, key: str) -> None:
        for refusal in self._metadata.shared(f"too-large.{key}"):
            if time.time() - refusal["time"] < _REMEMBERED_SECONDS and refusal["limits"] == self._limits():
                raise fail(ResolutionStage.CAPACITY, FailureCode.ARTIFACT_TOO_LARGE, refusal["message"], retryable=True)

    def _limits(self) -> list[int | None]:
        return [files.MAX_JSON_BYTES, self._domain.reread().limits.max_artifact_bytes]
