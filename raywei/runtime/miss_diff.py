"""Saying how a missed identity differs from the nearest one that is stored."""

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
from raywei.store import files
from raywei.store.filesystem import FilesystemStore
from raywei.store.identities import stored_identities
from raywei.store.labels import SourceName
from raywei.store.paths import StorePaths

log = logging.getLogger("raywei")

_BY_CONTENT = "content"  # the built-in producers' model_id, which says nothing
_COMPILE_CACHE = "compile-cache"
_SECTIONS = ("source", "representation", "adaptation", "layout", "component", "producer")  # likeliest causes first
_OWN_NAMES = re.compile(r"dtype|model_id|revision|producer_id|\w+_parallel_\w+")  # which need no section's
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
        failure = _near_miss(store.domain.paths, identity)
    except Exception:
        log.debug("Cannot find the artifact nearest to %s", identity.key[:12], exc_info=True)
        return found
    return StoreResult(StoreStatus.MISS, failure=failure) if failure else found


def is_near_miss(failure: HostWeightFailure) -> bool:
    return failure.code is FailureCode.LOCAL_MISS and failure.details != EMPTY


def _near_miss(paths: StorePaths, identity: WeightArtifactIdentity) -> HostWeightFailure | None:
    wanted = identity.to_dict()
    related = {
        key: [one for section in _SECTIONS for one in _differences((section,), stored[section], wanted[section])]
        for key, stored in stored_identities(paths).items()
        if _is_related(stored, wanted)
    }
    if not related or identity.key in related:  # it was published just now
        return None
    key, differences = min(related.items(), key=lambda item: _distance(item[1]))
    if identity.component.name == _COMPILE_CACHE and [one.path for one in differences] == [("source", "revision")]:
        return None  # its next generation
    differences.sort(key=lambda difference: "metadata" in difference.path)
    name = (files.read_sidecar(paths.label(key)) or {}).get("name")
    shown = [*map(str, differences[:_MOST_SHOWN])]
    shown += [f"and {len(differences) - _MOST_SHOWN} more"] * (len(differences) > _MOST_SHOWN)
    nearest = f"{key[:12]} ({name})" if name else key[:12]
    message = f"{identity.key[:12]} is not stored, and differs from {nearest} in {'; '.join(shown)}."
    details = CanonicalJson.from_value({"nearest": key, "differences": [one.to_dict() for one in differences]})
    return HostWeightFailure(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, True, plain(message), details)


def _is_related(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    theirs, ours = stored["source"], wanted["source"]
    if theirs["model_id"] != ours["model_id"]:
        return False
    if ours["model_id"] != _BY_CONTENT:  # a model's other components were never meant to serve for this one
        return bool(stored["component"]["name"] == wanted["component"]["name"])
    # The same weights, or new ones for the very same model. A bare checkpoint's component describes no model.
    same_model = wanted["component"]["metadata"] and stored["component"] == wanted["component"]
    return bool(theirs["fingerprint"] == ours["fingerprint"] or same_model)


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
