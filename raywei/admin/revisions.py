"""Which commit or version an artifact was made from, and whether that is the current one. It never asks the Hub."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from raywei.store.branches import Branch, known_branches
from raywei.store.labels import made_at, read_label
from raywei.store.paths import StorePaths
from raywei.store.recency import last_used


class Revisions:
    """Describes the artifacts of one store, for one command."""

    def __init__(self, paths: StorePaths) -> None:
        self._paths = paths

    def name(self, key: str) -> dict[str, Any]:
        """Return the label's fields, and the artifact's revisions. `current` is None if this store cannot tell."""
        label = read_label(self._paths, key)
        source, branches = label.source, list[Branch]()
        if label.commits and not source.version:
            branches = [branch for branch in self._branches if branch.covers(source.model)]
        current = [branch.commit for branch in branches]
        revision = next((commit for commit in current if commit in label.commits), source.commit)
        return {
            **{field: getattr(label, field) for field in ("name", "dtype", "tp_size", "tp_rank", "part")},
            "revision": revision,
            "revisions": list(label.commits),
            "branches": [branch.name for branch in branches if branch.commit in label.commits],
            "current": revision in current if current else None,
        }

    def describe(self, key: str) -> dict[str, Any]:
        paths = self._paths
        times = {"made": made_at(paths, key, read_label(paths, key)), "last_used": last_used(paths, key) or None}
        return self.name(key) | times

    @cached_property
    def _branches(self) -> list[Branch]:
        return known_branches(self._paths)
