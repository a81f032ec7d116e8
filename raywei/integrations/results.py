"""What a library's loader tells a prewarm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raywei.contracts.reports import ResolutionOutcome
from raywei.sources.hub_api import Access


class SourceRead(NamedTuple):
    """The files that a loader read beside the weights. A prewarm has each node read them ahead of time."""

    source: str
    commit: str | None
    subfolder: str | None
    access: Access
    fingerprinted: Sequence[str]
    fetched: Sequence[str]
    known_metadata: Mapping[str, Any]  # what was learnt from the Hub
    revision: str | None = None  # as it was asked for
    content: str | None = None  # tells a folder, a bucket or a version from what may later take its place
    headers: str | None = None  # see `integrations.vllm.offline`


class LoadResult(NamedTuple):
    """The artifacts that a loader published or found, and the files that it read."""

    outcomes: dict[tuple[str | None, str], ResolutionOutcome]  # by node and key, in rank order
    readings: tuple[SourceRead, ...]
    environment: Mapping[str, str] | None = None  # in which it ran; None if the result may not be reused

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key for _, key in self.outcomes))
