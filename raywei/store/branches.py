"""The commit that each Hub branch had when this node last resolved it, so that the commands need not ask the Hub."""

from __future__ import annotations

from typing import NamedTuple

from raywei.store import files
from raywei.store.metadata_cache import MetadataCache, name_of
from raywei.store.paths import StorePaths

_PREFIX = "branch.v1."


class Branch(NamedTuple):
    repo: str
    name: str  # a tag's too
    commit: str
    previous: str | None

    def covers(self, model: str) -> bool:
        """Whether `model`, as a label names it, is this repository or one of its subfolders."""
        return f"{model}/".startswith(f"{self.repo}/")


def record_branch(metadata: MetadataCache, source: object, revision: str | None, commit: str | None) -> None:
    """Record what a revision resolved to, if it is a Hub branch or tag. A prewarm passes that on to its nodes."""
    repo, name = str(source), str(revision or "main")
    if commit is None or "://" in repo or commit.startswith(name):
        return
    sidecar = _PREFIX + name_of((repo, name))
    known = Branch(*stored) if (stored := metadata.here(sidecar)) else None
    if known and known.commit == commit:
        metadata.used[sidecar] = stored
    else:
        metadata.adopt({sidecar: [*Branch(repo, name, commit, known.commit if known else None)]})


def known_branches(paths: StorePaths) -> list[Branch]:
    names = (name for name in files.list_folder(paths.sources) if name.startswith(_PREFIX))
    branches = (Branch(*stored) for name in names if (stored := files.read_sidecar(f"{paths.sources}/{name}")))
    return sorted(branches, key=lambda branch: (branch.name != "main", branch.name))
