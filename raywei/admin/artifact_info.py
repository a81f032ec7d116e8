"""`raywei inspect`: what one artifact is, which domains hold it, and where each copy came from."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import Any

from raywei.admin.domains import DomainRef, find_domains, on_domains
from raywei.admin.holders import name_holders
from raywei.admin.status import ANSWER_SECONDS, describe_artifacts, describe_leases, describe_starts
from raywei.contracts.failures import unavailable
from raywei.store import files, validation
from raywei.store.domain import Domain
from raywei.store.draft import provider_of
from raywei.store.inspection import inventory
from raywei.store.keys import full_key, key_prefix
from raywei.store.paths import MARKER

_PUBLISHED = ("ready", "denied")


def describe_artifact(root: str, shortened: str) -> dict[str, Any]:
    """Search `root` and the connected cluster. The identity is None if no holder has a valid manifest."""
    prefix = key_prefix(shortened)
    refs, problems = find_domains(root)
    found, unanswered = on_domains(functools.partial(_holdings, prefix), refs, ANSWER_SECONDS)
    problems += unanswered
    keys = {entry["key"] for copies, starts in found.values() for entry in (*copies, *starts)}
    if problems and not keys:
        message = f"No artifact's key begins with {prefix} where raywei could look. {problems[0]}"
        raise unavailable(message)
    key = full_key(prefix, keys)
    holders = [ref.to_dict() | copy for ref, (copies, _) in found.items() for copy in copies]
    starts = [ref.to_dict() | start for ref, (_, starts) in found.items() for start in starts]
    holding = [ref for ref, (copies, _) in found.items() if any(copy["state"] in _PUBLISHED for copy in copies)]
    name_holders(holders)
    return {
        "key": key,
        "name": next((entry["name"] for entry in (*holders, *starts) if entry["name"]), None),
        **_first_manifest(key, holding, problems),
        "holders": holders,
        "slow_starts": sorted(starts, key=lambda start: -start["ended"]),
        "problems": problems,
    }


def _holdings(prefix: str, domain: Domain) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    leases = describe_leases(domain, prefix)
    copies = describe_artifacts(domain, inventory(domain, prefix), leases)
    for copy in copies:
        published = copy["state"] in _PUBLISHED
        copy["leases"] = [lease for lease in leases if published and lease["key"] == copy["key"]]
        copy["origin"] = _origin(domain, copy["key"]) if published else None
    return copies, describe_starts(domain, prefix)


def _origin(domain: Domain, key: str) -> dict[str, Any] | None:
    marker = f"{domain.paths.artifact(key)}/{MARKER}"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        publication_id = str(json.loads(files.read_bounded(marker))["publication_id"])
        provider, published = provider_of(publication_id), os.stat(marker).st_mtime
        return {"provider": provider, "publication_id": publication_id, "published": published}
    return None


def _first_manifest(key: str, refs: list[DomainRef], problems: list[str]) -> dict[str, Any]:
    for ref in refs:  # one at a time, since a manifest may be megabytes
        read, faults = on_domains(functools.partial(_manifest, key), [ref], ANSWER_SECONDS)
        problems += faults
        if read:
            return dict(read[ref])
    return {"identity": None, "content_sha256": None, "tensors": []}


def _manifest(key: str, domain: Domain) -> dict[str, Any]:
    manifest = validation.read_manifest(domain.paths.artifact(key))[0]
    return {
        "identity": manifest.identity.to_dict(),
        "content_sha256": manifest.artifact_content_sha256,
        "tensors": [tensor.semantic_dict() for tensor in manifest.tensors],
    }
