"""What `raywei pin`, `evict`, `policy` and `verify` do in one domain, on its node. Results are plain data."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from raywei.admin.revisions import ModelChoice, Revisions, StoredModel
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import HostWeightError
from raywei.coordinator.integrity import Outside, examine
from raywei.runtime.cluster_store import ClusterStore
from raywei.settings import Settings, read_settings
from raywei.store import capacity, eviction, files, leftovers, pin_owners, pins, unpersisted
from raywei.store.artifact import open_artifact
from raywei.store.domain import Domain, change_policy
from raywei.store.eviction import EvictionCandidate
from raywei.transfer import directory

Row = dict[str, Any]


class ArtifactFilter(NamedTuple):
    """Selects the artifacts that match every field that is set."""

    keys: tuple[str, ...] = ()
    model: ModelChoice | None = None
    unused_seconds: float | None = None


def sizes(domain: Domain) -> dict[str, int]:
    _await_persistence(domain)
    return {key: files.tree_size(domain.paths.artifact(key)) for key in directory.stored_keys(domain.paths)}


def models(domain: Domain) -> set[StoredModel]:
    named = map(Revisions(domain.paths).name, files.list_folder(domain.paths.labels))
    return {StoredModel.of(one) for one in named if one["name"]}


def evict(choice: ArtifactFilter, dry_run: bool, domain: Domain) -> list[Row]:
    rows = []
    for candidate, row in _chosen(domain, choice):
        hold: str | None = candidate.hold or _shared_with_current(choice, row)
        hold = hold or (None if dry_run else eviction.evict(domain, candidate))
        if hold == "pinned" and pins.is_kept(domain.paths, candidate.key):
            hold = "a current, recent or rolled-out version"
        rows.append(row | {"state": candidate.kind, "evicted": hold is None, "kept_because": hold})
    if not dry_run:
        leftovers.sweep_after_eviction(domain.paths)
    return rows


def _shared_with_current(choice: ArtifactFilter, row: Row) -> str | None:
    """Evicting an old commit must not take the current one's artifact, as it would where their weights are equal."""
    if choice.model and row["current"] and row["revision"] not in choice.model.commits_in(StoredModel.of(row)):
        return "the current revision has the same weights"
    return None


def pin(choice: ArtifactFilter, pinned: bool, settings: Settings, domain: Domain) -> list[Row]:
    rows = []
    for candidate, row in _chosen(domain, choice):
        problem = None
        if candidate.kind not in ("ready", "denied"):
            continue
        if pinned:
            try:
                with open_artifact(domain, candidate.key, settings.timeout_seconds) as artifact, artifact.lock:
                    pin_owners.pin(domain, candidate.key, settings.plasma_share)
            except HostWeightError as error:
                problem = str(error)
        else:
            pin_owners.unpin(domain, candidate.key)
        rows.append(row | {"pinned": os.path.exists(domain.paths.pin(candidate.key)), "problem": problem})
    if pinned and rows:
        ClusterStore(domain, settings).await_coordinator()  # which stages what is pinned
    return rows


def verify(
    choice: ArtifactFilter, repair: bool, settings: Settings, domain: Domain, *, outside: Outside | None = None
) -> list[Row]:
    chosen = [(candidate, row) for candidate, row in _chosen(domain, choice) if candidate.kind in ("ready", "denied")]
    rows = []
    for candidate, row in chosen:
        task = ProgressTask(f"Verifying {candidate.key[:12]}", candidate.size)
        if finding := examine(domain, candidate.key, task.advance, settings, repair=repair, outside=outside):
            rows.append(row | {"state": finding.state, "problem": finding.problem})
    return rows


def policy(changes: Mapping[str, Any], settings: Settings, domain: Domain) -> Row:
    if changes:
        domain = change_policy(domain, changes)
        capacity.keep_within_limits(domain)
        if changes.get("scrub_bytes_per_second"):
            ClusterStore(domain, settings).await_coordinator()
    found = dataclasses.asdict(domain.maintenance) | dataclasses.asdict(domain.limits)
    del found["schema_version"]
    return found | {"store_bytes": files.tree_size(domain.paths.root)}


def _chosen(domain: Domain, choice: ArtifactFilter) -> list[tuple[EvictionCandidate, Row]]:
    _await_persistence(domain)
    chosen, revisions = [], Revisions(domain.paths)
    for candidate in eviction.candidates(domain):
        named = revisions.name(candidate.key)
        used = time.time() if candidate.hold == "leased" else candidate.last_used
        if (
            (not choice.keys or candidate.key in choice.keys)
            and (choice.model is None or choice.model.matches(StoredModel.of(named)))
            and (choice.unused_seconds is None or time.time() - used >= choice.unused_seconds)
        ):
            chosen.append((candidate, {"key": candidate.key, **named, "size_bytes": candidate.size}))
    return chosen


def _await_persistence(domain: Domain) -> None:
    unpersisted.await_persistence(domain.paths, None, read_settings().timeout_seconds)
