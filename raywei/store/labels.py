"""Readable names for artifacts, whose keys hold none."""

from __future__ import annotations

import os
import re
import time
from typing import Any, NamedTuple

from raywei.contracts.identity import RuntimeWeightLayout, WeightArtifactIdentity
from raywei.store import files, unpersisted
from raywei.store.paths import MARKER, StorePaths

PUBLISHED = "published"  # the dtype of a version's own artifacts
VERSION_SCHEME = "raywei://"

_PARTS = {"pipeline": "stage", "experts": "experts", "hsdp": "shard"}
_VERSION = re.compile(r"(raywei://[^@]+)@([0-9]+)(/.*)?")
_MOST_COMMITS = 32


class SourceName(NamedTuple):
    """What a load read: its label, and its Hub commit or version number if it has one."""

    name: str
    commit: str | None = None

    @property
    def model(self) -> str:
        """The name without a version's number."""
        return f"{match[1]}{match[3] or ''}" if (match := _VERSION.fullmatch(self.name)) else self.name

    @property
    def version(self) -> str | None:
        return match[2] if (match := _VERSION.fullmatch(self.name)) else None

    @property
    def published_name(self) -> str:
        """The name under which a version was published."""
        return self.name.removeprefix(VERSION_SCHEME).partition("@")[0]

    @property
    def at_commit(self) -> SourceName:
        """The same, with `commit` as the number in a version's name. Equal versions share one artifact and label."""
        match = _VERSION.fullmatch(self.name)
        return self._replace(name=f"{match[1]}@{self.commit}{match[3] or ''}") if match and self.commit else self

    def __str__(self) -> str:
        return f"{self.name}@{self.commit[:7]}" if self.commit and not self.version else self.name


class ArtifactLabel(NamedTuple):
    name: str | None = None
    dtype: str | None = None
    tp_size: int | None = None
    tp_rank: int | None = None
    part: str | None = None
    # A key depends on the weights alone, so an artifact serves every commit that has them. The latest seen is last.
    commits: tuple[str, ...] = ()
    made: float | None = None

    @property
    def source(self) -> SourceName:
        return SourceName(self.name or "", self.commits[-1] if self.commits else None)

    def lacks(self, source: SourceName) -> bool:
        """Whether `source` is another commit of the same model."""
        return bool(source.commit) and source.commit not in self.commits and source.model == self.source.model


_TYPES = {"name": str, "dtype": str, "tp_size": int, "tp_rank": int, "part": str, "made": float}


def read_label(paths: StorePaths, key: str) -> ArtifactLabel:
    """Return the label, with None for what it lacks. Another release or another cluster may have written it."""
    stored: Any = files.read_sidecar(paths.label(key))
    if not isinstance(stored, dict):
        return ArtifactLabel()
    label = ArtifactLabel(**{name: stored[name] for name, kind in _TYPES.items() if type(stored.get(name)) is kind})
    commits = stored["commits"] if isinstance(stored.get("commits"), list) else []
    known = (label.source.version, *commits)
    return label._replace(commits=tuple(dict.fromkeys(one for one in known if one and isinstance(one, str))))


def has_label(paths: StorePaths, identity: WeightArtifactIdentity, source: SourceName | None = None) -> bool:
    """Whether the artifact has a label, to which `source` would add nothing."""
    label = read_label(paths, identity.key)
    return label.name is not None and not (source and label.lacks(source))


def write_label(
    paths: StorePaths,
    identity: WeightArtifactIdentity,
    name: str,
    dtype: str,
    *,
    replace: bool = True,
    commit: str | None = None,
) -> None:
    """Write the name that `raywei ls` shows for an artifact.

    An import may begin before the producer has written it, or its load may have been interrupted. So an importer
    and a hit write one too, and do not `replace`. They only add their `commit`.
    """
    key, layout, source = identity.key, identity.layout, SourceName(name, commit)
    label = old = read_label(paths, key)
    if replace or old.name is None:
        commits = old.commits if old.source.model == source.model else ()
        label = ArtifactLabel(
            name, dtype, layout.tensor_parallel_size, layout.tensor_parallel_rank, part_of(layout), commits
        )
    if label.lacks(source) or label is not old:
        _save(paths, key, label._replace(made=old.made), source)


def add_commit(paths: StorePaths, key: str, source: SourceName) -> None:
    """Record that the artifact serves this commit too, if it is of that model."""
    if (label := read_label(paths, key)).lacks(source):
        _save(paths, key, label, source)


def made_at(paths: StorePaths, key: str, label: ArtifactLabel) -> float | None:
    """When the artifact was made. For a label that does not say, it is when this store got it."""
    return label.made or files.modified(f"{paths.artifact(key)}/{MARKER}") or None


def _save(paths: StorePaths, key: str, label: ArtifactLabel, source: SourceName) -> None:
    if unpersisted.exists(paths, key) or os.path.lexists(paths.artifact(key)):
        commits = (*label.commits, source.commit) if source.commit and label.lacks(source) else label.commits
        label = label._replace(commits=commits[-_MOST_COMMITS:], made=made_at(paths, key, label) or time.time())
        files.write_sidecar(paths.label(key), label._asdict())


def part_of(layout: RuntimeWeightLayout) -> str | None:
    """Say which stage, experts and shard a layout holds, as in "stage 1 of 2"."""
    parts = layout.metadata.to_value() if layout.name == "sharded" else {}
    return (
        ", ".join(f"{word} {' of '.join(map(str, parts[kind]))}" for kind, word in _PARTS.items() if kind in parts)
        or None
    )
