"""The record of a published name, and a domain's copy of it.

The cluster's record is a register, which is lost with its head. So each domain that uses a name keeps the record on
disk. Copies can differ, since a node may come late to a new head, and `merged` says which counts.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Annotated, Any, Literal

import pydantic

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.register import Register
from raywei.contracts.identity import (
    AdaptationIdentity,
    ComponentIdentity,
    ProducerIdentity,
    RuntimeWeightLayout,
    WeightArtifactIdentity,
    WeightRepresentation,
    WeightSourceIdentity,
)
from raywei.sources import download_cache
from raywei.store import files, locks
from raywei.store.domain import Domain
from raywei.store.paths import StorePaths

NAMES = "name/"
PRODUCER = ProducerIdentity("raywei.publish", "1", "1", "raywei.version/1", "raywei.version/1")
NEVER_EVICTED = 4  # of the newest versions, besides the current one

_LOCK_SECONDS = 60.0


def part_identity(version_id: str, part: int) -> WeightArtifactIdentity:
    """Part 0 of a version has its small files and its table of tensors. Each other part has one rank's shards."""
    source = WeightSourceIdentity("version", "version", version_id)
    component = ComponentIdentity(f"shards {part}" if part else "files", "model")
    representation, layout = WeightRepresentation("checkpoint", "as-saved"), RuntimeWeightLayout("published")
    return WeightArtifactIdentity(1, source, component, representation, layout, AdaptationIdentity(), PRODUCER)


class VersionRecord(pydantic.BaseModel, frozen=True):
    number: int
    id: Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{32}$")]
    parts: int
    time: float
    size: int
    labels: dict[str, str]

    @property
    def keys(self) -> list[str]:
        return [part_identity(self.id, part).key for part in range(self.parts)]


class NameRecord(pydantic.BaseModel, frozen=True):
    schema_version: Literal[1] = 1
    stamp: int = 0  # rises with each change, and is at least the milliseconds of the last publication or promotion
    current: int | None = None
    keep: int = 8  # of the newest versions
    last: int = 0  # the highest number that was ever given
    versions: list[VersionRecord] = []
    holds: dict[str, list[int]] = {}  # by holder, such as a rollout

    @property
    def in_use(self) -> set[int | None]:
        return {self.current, *(number for numbers in self.holds.values() for number in numbers)}

    @property
    def kept(self) -> list[VersionRecord]:
        return [one for one in self.versions if one.number in self.in_use or one in self.versions[-NEVER_EVICTED:]]


def parse(value: Any) -> NameRecord:
    return NameRecord.model_validate(value or {})


def stamped(old: NameRecord, new: NameRecord) -> NameRecord:
    """Return `new` as the successor of `old`. A hold takes no time, so that it cannot make a stale copy count."""
    if new == old:
        return old
    has_moved = (new.current, new.last) != (old.current, old.last)
    return new.model_copy(update={"stamp": max(old.stamp + 1, int(time.time() * 1000) if has_moved else 0)})


def merged(*records: NameRecord) -> NameRecord:
    """Return the copy that was changed last, with the versions of any other whose numbers it has yet to give."""
    latest, longest = max(records, key=lambda one: one.stamp), max(records, key=lambda one: one.last)
    if latest.last == longest.last:
        return latest
    versions = [*latest.versions, *(one for one in longest.versions if one.number > latest.last)]
    versions.sort(key=lambda one: one.time)
    return latest.model_copy(update={"stamp": latest.stamp + 1, "last": longest.last, "versions": versions})


def register_of(name: str) -> Register:
    return Register(ray_kv, NAMES + name)


def names_on_disk(paths: StorePaths) -> list[str]:
    return [name for name in files.list_folder(paths.names) if not name.startswith(".")]


def on_disk(paths: StorePaths, name: str) -> NameRecord:
    return parse(files.read_sidecar(f"{paths.names}/{name}"))


def follow(paths: StorePaths, name: str) -> None:
    """Have the coordinator keep this name's record, even if its first publisher here is killed before it saves one."""
    with files.disk_errors(paths.names), contextlib.suppress(FileExistsError):
        files.make_folder(paths.names)
        os.close(files.create(f"{paths.names}/{name}"))


def locked(paths: StorePaths) -> locks.FileLock:
    files.make_folder(paths.names)
    return locks.acquire(f"{paths.names}/.lock", exclusive=True, timeout=_LOCK_SECONDS)


def exchange(name: str, record: NameRecord) -> NameRecord:
    """Return the cluster's record, after merging this one into it."""

    def newer(value: Any) -> Any:
        return value if (new := merged(old := parse(value), record)) is old else new.model_dump()

    return parse(register_of(name).update(newer))


def save(paths: StorePaths, name: str, record: NameRecord) -> bool:
    """Hold `locked`. Write the record unless the disk's is as new, mark what must stay, and say whether it wrote."""
    if record.stamp <= (old := on_disk(paths, name)).stamp:
        return False
    records = [record, *(on_disk(paths, other) for other in names_on_disk(paths) if other != name)]
    kept = {key for one in records for version in one.kept for key in version.keys}
    marked = set(files.list_folder(paths.kept))
    for key in kept - marked:
        os.close(files.create(f"{paths.kept}/{key}"))
    if kept - marked:
        files.sync_folder(paths.kept)
    files.write_sidecar(f"{paths.names}/{name}", record.model_dump(), durable=True)
    for key in marked - kept:
        files.remove_file(f"{paths.kept}/{key}")
    for version_id in {one.id for one in old.versions} - {one.id for one in record.versions}:
        download_cache.remove_unless_held(version_id, version_id[::-1])
    return True


def adopt(domain: Domain, name: str, record: NameRecord) -> bool:
    if record.stamp <= on_disk(domain.paths, name).stamp:
        return False
    with files.disk_errors(domain.paths.names), locked(domain.paths):
        return save(domain.paths, name, record)


def restore(paths: StorePaths) -> None:
    """Tell the cluster of this disk's records, since its head may be new."""
    for name in names_on_disk(paths):
        exchange(name, on_disk(paths, name))


def current_numbers(paths: StorePaths) -> dict[str, int]:
    """Return the current version of each name that this store has used."""
    records = {name: on_disk(paths, name) for name in names_on_disk(paths)}
    if ray_private.connected_node():
        with contextlib.suppress(KVError):
            records = {name: merged(parse(register_of(name).read()), own) for name, own in records.items()}
    return {name: record.current for name, record in records.items() if record.current is not None}
