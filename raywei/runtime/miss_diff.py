"""Saying how a missed identity differs from the nearest one that is stored, and what to do about it."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import HostWeightStore
from raywei.contracts.records import EMPTY, CanonicalJson
from raywei.contracts.reports import StoreResult, StoreStatus
from raywei.contracts.text import plain
from raywei.store.branches import known_branches
from raywei.store.filesystem import FilesystemStore
from raywei.store.identities import stored_identities
from raywei.store.labels import PUBLISHED, ArtifactLabel, SourceName, read_label
from raywei.store.paths import StorePaths

log = logging.getLogger("raywei")

_BY_CONTENT = "content"  # the built-in producers' model_id, which says nothing
COMPILE_CACHE = "compile-cache"
_SECTIONS = ("source", "representation", "adaptation", "layout", "component", "producer")  # likeliest causes first
_OWN_NAMES = re.compile(r"dtype|model_id|revision|producer_id|\w+_parallel_\w+")  # which need no section's
# By producer: what `raywei prewarm --for` calls it, and what a user does.
PURPOSES = {
    "raywei.checkpoint": ("tensors", "raywei.load"),
    "raywei.transformers": ("transformers", "transformers"),
    "raywei.diffusers": ("diffusers", "diffusers"),
    "raywei.vllm": ("vllm", "vLLM"),
}
_FLAGS = {("representation", "dtype"): "--dtype", ("layout", "tensor_parallel_size"): "--tp"}
_MOST_SHOWN = 6
_ABSENT: Any = object()


class Difference(NamedTuple):
    path: tuple[str, ...]
    stored: Any
    wanted: Any

    def __str__(self) -> str:
        field = self.path[1] if len(self.path) == 2 and _OWN_NAMES.fullmatch(self.path[1]) else ".".join(self.path)
        before, after = _brief(self.stored), _brief(self.wanted)
        if before == after:  # such as 1 and "1", or two that begin alike
            before, after = json.dumps(self.stored)[-200:], json.dumps(self.wanted)[-200:]
        return f"{field}: {before} → {after}"

    def to_dict(self) -> dict[str, Any]:
        sides = {"stored": self.stored, "wanted": self.wanted}
        return {"field": ".".join(self.path)} | {side: value for side, value in sides.items() if value is not _ABSENT}


def explain_miss(
    found: StoreResult, store: HostWeightStore, identity: WeightArtifactIdentity, source: SourceName | None
) -> StoreResult:
    """Add to a miss how `identity` differs from the nearest stored one. Any other result is returned unchanged."""
    if found.status is not StoreStatus.MISS or found.failure or not isinstance(store, FilesystemStore):
        return found
    try:
        failure = _near_miss(store.domain.paths, identity, source)
    except Exception:
        log.debug("Cannot find the artifact nearest to %s", identity.key[:12], exc_info=True)
        return found
    return StoreResult(StoreStatus.MISS, failure=failure) if failure else found


def is_near_miss(failure: HostWeightFailure) -> bool:
    return failure.code is FailureCode.LOCAL_MISS and failure.details != EMPTY


def is_expected(near_miss: HostWeightFailure) -> bool:
    """Whether it is the first load of a new version, which is no cause for a warning."""
    return bool(near_miss.details.to_value().get("is_new_version"))


def _near_miss(
    paths: StorePaths, identity: WeightArtifactIdentity, source: SourceName | None
) -> HostWeightFailure | None:
    wanted, identities = identity.to_dict(), stored_identities(paths)
    related = {
        key: [one for section in _SECTIONS for one in _differences((section,), stored[section], wanted[section])]
        for key, stored in identities.items()
        if _is_related(stored, wanted, read_label(paths, key), source)
    }
    if not related or identity.key in identities:  # it was published just now
        return None
    key, differences = min(related.items(), key=lambda item: _distance(item[1]))
    if identity.component.name == COMPILE_CACHE and [one.path for one in differences] == [("source", "revision")]:
        return None  # its next generation
    differences.sort(key=lambda difference: "metadata" in difference.path)
    label, stored = read_label(paths, key), identities[key]
    details: dict[str, Any] = {"nearest": key, "differences": [one.to_dict() for one in differences]}
    nearest = f"{key[:12]} ({label.source})" if label.name else key[:12]
    # The loader comes first, since two loaders may fingerprint one checkpoint differently, as they do a sharded one.
    if advice := _other_purpose(stored, wanted):
        message = f"{identity.key[:12]} is not stored: {nearest} {advice}"
    elif source and label.name and stored["source"] != wanted["source"]:
        message = f"{identity.key[:12]} is not stored: {_other_weights(paths, key, label, source)}"
        message += _other_options(differences)
        details |= {"is_new_version": True} if source.version else {}
    else:
        shown = [*map(str, differences[:_MOST_SHOWN])]
        shown += [f"and {len(differences) - _MOST_SHOWN} more"] * (len(differences) > _MOST_SHOWN)
        message = f"{identity.key[:12]} is not stored, and differs from {nearest} in {'; '.join(shown)}."
        message += _other_options(differences) if wanted["producer"]["producer_id"] in PURPOSES else ""
    return HostWeightFailure(
        ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, True, plain(message), CanonicalJson.from_value(details)
    )


def _is_related(
    stored: dict[str, Any], wanted: dict[str, Any], label: ArtifactLabel, source: SourceName | None
) -> bool:
    theirs, ours = stored["source"], wanted["source"]
    if theirs["model_id"] != ours["model_id"] or label.dtype == PUBLISHED:
        return False
    if ours["model_id"] != _BY_CONTENT:  # a model's other components were never meant to serve for this one
        return bool(stored["component"]["name"] == wanted["component"]["name"])
    # Other weights count only under the same name, since every fine-tune of a model has its architecture.
    return theirs["fingerprint"] == ours["fingerprint"] or bool(source and label.source.model == source.model)


def _other_weights(paths: StorePaths, key: str, label: ArtifactLabel, source: SourceName) -> str:
    """Say why a name stands for other weights than those of the artifact `key`."""
    had, commit = label.source.commit, source.commit
    if not (had and commit):
        return f"the weights in {source.name} have changed since {key[:12]} was made, or are another variant's."
    if commit in label.commits:
        return f"{key[:12]} was made from other files of {source}, such as another variant's."
    if source.version:
        return f"this node has version {had} of {source.model}, and not yet {commit}."
    for branch in known_branches(paths):
        if branch.covers(source.model) and branch.commit == commit and (old := branch.previous) in label.commits:
            moved = f"{branch.name} moved from {old!s:.7} to {commit:.7} in {branch.repo}."
            return f"{moved} Prewarm it again, or stay on the old commit with revision={old}."
    return f"this node has {source.name} at {had:.7}, and not at {commit:.7}. Prewarm it with `--revision {commit}`."


def _other_purpose(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    theirs, ours = (PURPOSES.get(identity["producer"]["producer_id"]) for identity in (stored, wanted))
    if not (theirs and ours) or theirs == ours:
        return None
    return f"was prewarmed or loaded for {theirs[0]}; {ours[1]} needs `--for {ours[0]}`."


def _other_options(differences: list[Difference]) -> str:
    """Say how a prewarm would make the wanted artifact, where its options can."""
    wanted = {difference.path: difference.wanted for difference in differences}
    options = [f"{flag} {wanted[path]}" for path, flag in _FLAGS.items() if path in wanted]
    if options := [option.replace("torch.", "") for option in options if re.search(r" (torch\.|[0-9]+$)", option)]:
        return f" A prewarm for this load needs `{' '.join(options)}`, and the load's other arguments."
    if ("producer", "implementation_fingerprint") in wanted:
        return " Prewarm with the same versions of the libraries as this process has."
    return ""


def _distance(differences: list[Difference]) -> tuple[bool, int]:
    """Rank an artifact of the same weights nearer than any of other weights."""
    return any(difference.path[0] == "source" for difference in differences), len(differences)


def _differences(path: tuple[str, ...], stored: Any, wanted: Any) -> Iterator[Difference]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for name in {**wanted, **stored}:
            before, after = stored.get(name, _ABSENT), wanted.get(name, _ABSENT)
            if type(before) is not str or before != after:
                yield from _differences((*path, name), before, after)
    elif repr(stored) != repr(wanted):  # since 1, 1.0 and true are equal here, and not in a key
        yield Difference(path, stored, wanted)


def _brief(value: Any) -> str:
    if value is _ABSENT:
        return "(absent)"
    text = value.removeprefix("torch.") if value and isinstance(value, str) else json.dumps(value)
    text = re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", text)
    return text if len(text) <= 80 else f"{text[:77]}..."
