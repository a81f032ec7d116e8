"""One rank's part in a publication. The ranks compare what they hold, write their shards, and rank 0 moves the name."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
import xxhash

from raywei.common.progress import ProgressTask
from raywei.contracts.cohort import Cohort
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.memory.views import as_bytes
from raywei.publishing.assembly import plan_files
from raywei.publishing.contents import Contents
from raywei.publishing.parts import HEADERS, Entry, file_shard, label_part, write_part
from raywei.publishing.registry import Registry
from raywei.runtime.fallback import failure_of
from raywei.runtime.resolver import resolver_for
from raywei.settings import Settings
from raywei.sources.uris import VersionUri
from raywei.store import files
from raywei.store.lease import HostWeightLease
from raywei.store.metadata_cache import name_of
from raywei.transfer import names
from raywei.transfer.names import NameRecord, VersionRecord, part_identity
from raywei.transfer.old_versions import UNFINISHED

Gather = Callable[[Registry, contextlib.ExitStack], Contents]


class PublishOptions(NamedTuple):
    promote: bool
    labels: dict[str, str]
    keep: int | None
    push: bool


class _Holding(NamedTuple):
    """What a rank has, in digests. Those of equal `table` and `shards` are replicas."""

    table: str
    shards: str
    shard_values: str
    whole_values: str
    has_shards: bool
    has_whole: bool
    global_rank: int | None
    store: str
    is_reachable: bool  # by other nodes, through the cluster or the remote store
    new_id: str


class Publication:
    def __init__(self, name: str, options: PublishOptions, settings: Settings, cohort: Cohort | None) -> None:
        self._name, self._options, self._settings = name, options, settings
        self._rank, self._size = (cohort.rank, cohort.size) if cohort else (0, 1)
        self._resolver = resolver_for(settings, cohort, f"publish {name}")
        self._reading = contextlib.ExitStack()
        self._leases: list[HostWeightLease] = []  # which keep the parts from eviction until the record does
        self._checksums: dict[str, str] = {}

    def run(self, gather: Gather) -> tuple[NameRecord, VersionRecord]:
        """All ranks get the same version, or the same error."""
        try:
            with self._reading:
                holdings = [_Holding(*one) for one in self._step("compare", lambda: self._describe(gather))]
                self._id = holdings[0].new_id
                self._require_equal_replicas(holdings)
                tables = self._step("write", lambda: self._write(holdings))
            record = names.parse(self._step("record", lambda: None if self._rank else self._record(tables))[0])
            (version,) = (one for one in record.versions if one.id == self._id)
            with contextlib.suppress(HostWeightError):  # the name has moved, and the coordinator tries again
                self._registry.adopt(self._name, record)
            for lease in self._leases:
                label_part(self._registry, lease.identity, str(VersionUri(self._name, version.number)))
            return record, version
        finally:
            for lease in self._leases:
                lease.close()

    def _step(self, name: str, work: Callable[[], Any]) -> list[Any]:
        """Return every rank's result, or raise on all."""
        if self._resolver.cohort is None:
            return [work()]
        # A vote merges its members' revisions, which so carry any small value.
        if report := self._resolver.agree(("publish", name), lambda _: {f"{name} {self._rank}": json.dumps(work())}):
            raise failure_of(report)
        return [json.loads(self._resolver.revisions[f"{name} {rank}"]) for rank in range(self._size)]

    def _describe(self, gather: Gather) -> _Holding:
        self._registry = Registry(self._settings)
        self._registry.require_cluster(self._name)
        contents = self._contents = gather(self._registry, self._reading)
        task = ProgressTask("Comparing replicas")
        for source, shard in contents.shards.items() if self._size > 1 else ():
            # Another rank may have it too, unless its mesh has them all.
            if len(contents.meshes.get(source, ())) < self._size and source not in contents.buffers:
                self._checksums[source] = xxhash.xxh3_64_hexdigest(as_bytes(shard.read()).numpy().data)
                task.advance()
        runs = {source: shard.runs for source, shard in contents.shards.items() if source in contents.meshes}
        sharded = {source: checksum for source, checksum in self._checksums.items() if source in runs}
        whole = {source: checksum for source, checksum in self._checksums.items() if source not in runs}
        digests = (name_of((one,))[:16] for one in (contents.entries, runs, sharded, whole))
        table, shards, shard_values, whole_values = digests
        rank = dist.get_rank() if dist.is_initialized() else None
        has_whole = len(runs) < len(contents.shards)
        store = self._registry.store
        place = store.domain.host_group, store.has_peers or self._options.push
        return _Holding(table, shards, shard_values, whole_values, bool(runs), has_whole, rank, *place, files.new_id())

    def _require_equal_replicas(self, holdings: list[_Holding]) -> None:
        """Plain tensors that differ are shards which do not say so, and any one of them would be a wrong weight."""
        firsts: dict[object, tuple[int, str]] = {}
        for rank, one in enumerate(holdings):
            for kind, values in ((one.table, one.whole_values), ((one.table, one.shards), one.shard_values)):
                if (first := firsts.setdefault(kind, (rank, values)))[1] != values:
                    self._refuse_replicas(first[0], rank)

    def _refuse_replicas(self, one: int, other: int) -> None:
        sums = self._step("name", lambda: self._checksums if self._rank in (one, other) else None)
        differing = [source for source, checksum in sums[one].items() if sums[other].get(source) != checksum]
        raise _unequal(min(differing, key=lambda source: source in self._contents.meshes), one, other)

    def _write(self, holdings: list[_Holding]) -> Any:
        """Write this rank's part, if it has one. The first rank with each table but rank 0's returns that table."""
        contents, present = self._contents, {one.global_rank for one in holdings}
        for source, mesh in contents.meshes.items():
            if absent := mesh - present:
                raise bad_argument(f"Rank {min(absent)} has a shard of {source}, and is not in the cohort.")
        leaders, owners, writers = dict[str, int](), dict[tuple[str, str], int](), []
        for rank, one in enumerate(holdings):
            writes_whole = leaders.setdefault(one.table, rank) == rank and one.has_whole
            if (owners.setdefault((one.table, one.shards), rank) == rank and one.has_shards) or writes_whole:
                writers.append(rank)
        if len({holdings[rank].store for rank in (0, *writers)}) > 1:
            _require_reachable([rank for rank in (0, *writers) if not holdings[rank].is_reachable])
        self._parts, is_leader = 1 + len(writers), self._rank in leaders.values()
        if self._rank in writers:
            shards = {source: one for source, one in contents.shards.items() if is_leader or source in contents.meshes}
            self._write_part(1 + writers.index(self._rank), shards, {name: one.runs for name, one in shards.items()})
        self._reading.close()
        whole = {source: checksum for source, checksum in self._checksums.items() if source not in contents.meshes}
        return (contents.entries if self._rank else [], whole) if is_leader and len(leaders) > 1 else ([], {})

    def _write_part(self, part: int, shards: Any, table: object) -> None:
        registry, label = self._registry, f"raywei://{self._name}@{UNFINISHED}"
        names.follow(registry.store.domain.paths, self._name)
        self._leases.append(lease := write_part(registry, part_identity(self._id, part), shards, table, label))
        if self._options.push and registry.remote:
            registry.remote.push(registry.store.domain, lease.identity.key, force=False)

    def _record(self, tables: list[Any]) -> Any:
        entries = self._merged(tables)
        planned, indexes = plan_files(entries)
        small = {path: file_shard(data) for path, data in (self._contents.files | indexes).items()}
        small[HEADERS] = file_shard(json.dumps(self._contents.headers).encode())
        self._write_part(0, small, planned)
        size = sum(entry.stored.nbytes for entry in entries)
        facts = {
            "id": self._id,
            "parts": self._parts,
            "time": time.time(),
            "size": size,
            "labels": self._options.labels,
        }
        return self._registry.change(self._name, lambda old: self._with_version(old, facts)).model_dump()

    def _merged(self, tables: list[Any]) -> list[Entry]:
        """Join the tables of pipeline stages, which may share a tensor."""
        entries = {(one.stem, one.name): (0, one) for one in self._contents.entries}
        sums: dict[str, tuple[int, str]] = {}
        for rank, (table, checksums) in enumerate(tables):
            for entry in (Entry(*one) for one in table):
                first, known = entries.setdefault((entry.stem, entry.name), (rank, entry))
                if (known.dtype, [*known.shape]) != (entry.dtype, [*entry.shape]):
                    raise _unequal(entry.source, first, rank)
            for source, checksum in checksums.items():
                if (seen := sums.setdefault(source, (rank, checksum)))[1] != checksum:
                    raise _unequal(source, seen[0], rank)
        if not entries:
            raise bad_argument("There is nothing to publish: the model has no tensors.")
        return [entry for _, entry in entries.values()]

    def _with_version(self, old: NameRecord, facts: dict[str, Any]) -> NameRecord:
        number = old.last + 1
        current, keep = number if self._options.promote else old.current, self._options.keep or old.keep
        new = old.model_copy(update={"last": number, "current": current, "keep": keep})
        versions = [*old.versions, VersionRecord(number=number, **facts)]
        kept = [one for one in versions if one.number in new.in_use or one in versions[-keep:]]
        return new.model_copy(update={"versions": kept})


def _require_reachable(unreachable: list[int]) -> None:
    if unreachable:
        raise bad_argument(
            f"Rank {unreachable[0]} reaches no Ray cluster, so no other node could read its shards. "
            "Set RAYWEI_ADDRESS, or call ray.init() on every rank."
        )


def _unequal(source: str, one: int, other: int) -> Exception:
    return bad_argument(
        f"{source} differs between ranks {one} and {other}, which both hold it under that name. "
        "If they hold shards of it, give it as a DTensor over all of them, such as DTensor.from_local makes."
    )
