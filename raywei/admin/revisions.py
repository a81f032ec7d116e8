"""Which commit or version an artifact was made from, and whether that is the current one. It never asks the Hub."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from raywei.store import pins
from raywei.store.branches import Branch, known_branches
from raywei.store.labels import VERSION_SCHEME, SourceName, made_at, read_label
from raywei.store.paths import StorePaths
from raywei.store.recency import last_used
from raywei.transfer.names import current_numbers

_SHORTEST_COMMIT = 4


class StoredModel(NamedTuple):
    """What `--model` can select an artifact by."""

    model: str
    commits: tuple[str, ...]
    branches: tuple[str, ...]  # that were at one of the commits when its node last resolved them

    @classmethod
    def of(cls, named: dict[str, Any]) -> StoredModel:
        """`named` is what `Revisions.name` returned."""
        return cls(SourceName(named["name"] or "").model, tuple(named["revisions"]), tuple(named["branches"]))


class ModelChoice(NamedTuple):
    models: frozenset[str]
    revision: str | None = None

    def matches(self, stored: StoredModel) -> bool:
        return stored.model in self.models and (self.revision is None or bool(self.commits_in(stored)))

    def commits_in(self, stored: StoredModel) -> list[str]:
        """Return those of an artifact's commits that the revision may stand for."""
        if (revision := self.revision) is None or revision in stored.branches:
            return list(stored.commits)
        if stored.model.startswith(VERSION_SCHEME) or len(revision) < _SHORTEST_COMMIT:
            return [commit for commit in stored.commits if commit == revision]
        return [commit for commit in stored.commits if commit.startswith(revision.lower())]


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
        if source.version and (number := self._numbers.get(source.published_name)) is not None:
            current = [str(number)]
        revision = next((commit for commit in current if commit in label.commits), source.version or source.commit)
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
        return self.name(key) | times | {"kept": pins.is_kept(paths, key)}

    @cached_property
    def _branches(self) -> list[Branch]:
        return known_branches(self._paths)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return current_numbers(self._paths)
