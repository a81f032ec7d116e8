"""Which artifacts a `--model` option stands for: a name or a pattern, and perhaps `@revision`."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Collection

from raywei.admin.revisions import ModelChoice, StoredModel
from raywei.contracts.failures import bad_argument
from raywei.contracts.text import nearest_name
from raywei.sources.uris import as_source
from raywei.store.labels import VERSION_SCHEME, SourceName

# Nobody writes a set of one plain character as a pattern, but folders are often named like `run[1]`.
_ONE_CHARACTER_SET = re.compile(r"\[(\w)\]")
_HUB_REPO = re.compile(r"[\w.-]+/[\w.-]+")
_MOST_LISTED = 8


def choose_model(text: str, stored: Collection[StoredModel]) -> tuple[ModelChoice, str | None]:
    """Return what `text` selects among the `stored` models. If that is nothing, also say what there is instead."""
    if not text.strip():  # an unset shell variable, and every folder's name begins with it
        raise bad_argument("--model is empty.")
    name, revision = _split(text, known := {one.model for one in stored})
    choice = ModelChoice(_models(name, revision, known), revision)
    if not choice.models:
        return choice, _nearest(name, known)
    named = [one for one in stored if one.model in choice.models]
    commits = {commit for one in named for commit in choice.commits_in(one)}
    if revision and len(commits) > 1 and not any(revision in one.branches for one in named):
        raise bad_argument(f"{revision} begins {len(commits)} commits of {name}. Give more of its digits.")
    return choice, _other_revisions(name, revision, named) if revision and not commits else None


def _split(text: str, known: Collection[str]) -> tuple[str, str | None]:
    """Take the revision off, unless the @ is part of a folder's name or of a bucket's credentials."""
    if (source := SourceName(text.rstrip("/"))).version:
        return source.model, source.version
    name, mark, revision = text.rpartition("@")
    is_bucket = re.match(r"\s*\w+:/", text) and not text.startswith(VERSION_SCHEME)
    if not (mark and name) or is_bucket or os.path.lexists(text) or _names_matching(text, known):
        return text, None
    if not revision:
        raise bad_argument(f"--model {text} lacks a commit, a branch or a version after its @.")
    return name, revision


def _models(name: str, revision: str | None, known: Collection[str]) -> frozenset[str]:
    """A published name needs no scheme. If a Hub model has that name too, only a number after it means the former."""
    found = _names_matching(name, known)
    if "://" in name or name.startswith(("/", ".", "~")) or (found and not (revision or "").isdecimal()):
        return found
    return _names_matching(VERSION_SCHEME + name, known) or found


def _names_matching(model: str, known: Collection[str]) -> frozenset[str]:
    """Return the `known` names that match. `model` is a pattern only if it is no known name and no existing path."""
    is_relative, path = model.startswith((".", "~")), os.path.realpath(os.path.expanduser(model))
    name = (path if is_relative else _plain_name(model)).rstrip("/")
    # A pipeline's components are named by their subfolders.
    for spelling in (name, path) if os.path.lexists(name) else (name,):
        if literal := frozenset(one for one in known if f"{one}/".startswith(f"{spelling}/")):
            return literal
    if os.path.lexists(name):
        return frozenset()
    pattern = _ONE_CHARACTER_SET.sub(r"[[]\1]", model if is_relative else name)
    return frozenset(fnmatch.filter(known, _absolute_pattern(pattern) if is_relative else pattern))


def _plain_name(model: str) -> str:
    return model if model.startswith(VERSION_SCHEME) else str(as_source(model))


def _absolute_pattern(pattern: str) -> str:
    """Make a pattern absolute, escaping any glob characters in the names of the working and home folders."""
    parts = pattern.rstrip("/").split("/")
    plain = next((number for number, part in enumerate(parts) if glob.escape(part) != part), len(parts))
    return os.path.join(glob.escape(os.path.realpath(os.path.expanduser("/".join(parts[:plain])))), *parts[plain:])


def _nearest(name: str, known: Collection[str]) -> str:
    """Compare last parts only, since the models of one organisation or folder all begin alike."""
    name = _plain_name(name).rstrip("/")
    wholes = sorted({*known, *(found[0] for one in known if (found := _HUB_REPO.match(one)))})
    last_parts = {os.path.basename(one).lower().replace("-", "_"): one for one in wholes}
    nearest = nearest_name(os.path.basename(name), last_parts)
    hint = f"The nearest name is {last_parts[nearest]}." if nearest else "`raywei status` shows the names."
    return f"No artifact is named {name}. {hint}"


def _other_revisions(name: str, revision: str, named: list[StoredModel]) -> str:
    shown = {commit[:7] for one in named for commit in one.commits} | {b for one in named for b in one.branches}
    ordered = sorted(shown, key=lambda one: (len(one), one))
    listed = ", ".join(ordered[-_MOST_LISTED:]) + " and more" * (len(ordered) > _MOST_LISTED)
    hint = f"It is stored at {listed}." if listed else "Its artifacts record no commit or version."
    return f"No artifact of {name} is at {revision}. {hint}"
