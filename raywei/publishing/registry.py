"""Reading and changing the record of a name, wherever it is kept: in the cluster, on disk and in the remote store."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import pydantic

from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import CoordinatorClient, CoordinatorError
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_among
from raywei.consensus.environment import ProcessId
from raywei.consensus.register import register_keys
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_source, unavailable
from raywei.contracts.text import nearest_name
from raywei.runtime.stores import store_from
from raywei.settings import Settings
from raywei.store import files
from raywei.store.numa_domains import siblings
from raywei.store.paths import StorePaths
from raywei.transfer import directory, names
from raywei.transfer.names import NameRecord, VersionRecord
from raywei.transfer.old_versions import remove_forgotten
from raywei.transfer.remote_store import RemoteStore

log = logging.getLogger("raywei")

_REMOTE_READ = "remote-name/"  # marks a name that this cluster has looked for in the remote store
_SYNC_SECONDS = 30.0


class Registry:
    """Use it inside `joined`. A version exists only in the cache, so the mode does not turn this off."""

    def __init__(self, settings: Settings) -> None:
        # A version's own artifacts are read once, to make others from, and would only take their room in plasma.
        self.settings = settings.model_copy(update={"mode": RuntimeMode.REQUIRED, "carrier": "file"})
        self.config, self.store = store_from(self.settings)
        self._domain, self._paths = self.store.domain, self.store.domain.paths
        self.remote = RemoteStore(settings.remote, settings.timeout_seconds) if settings.remote else None

    def read(self, name: str) -> NameRecord:
        """Return the name's record, which is empty if it has none. With the head down, this node's copy will do."""
        try:
            record = self._latest(name)
        except KVError as fault:
            if not (record := self._on_node(name)).stamp:
                raise unavailable(f"Cannot look up raywei://{name}: {fault}.") from None
            log.warning("raywei goes on with what it last saw of raywei://%s: %s.", name, fault)
        with contextlib.suppress(HostWeightError):  # a full disk need not fail a hit
            self.adopt(name, record)
        return record

    def find(self, name: str, number: int | None) -> VersionRecord:
        """Return that version, or with None the current one."""
        record = self.read_known(name)
        return version_in(record, name, record.current if number is None else number)

    def read_known(self, name: str) -> NameRecord:
        if (record := self.read(name)).stamp:
            return record
        nearest, message = nearest_name(name, {*self.all_names()} - {name}), f"Nothing is published as raywei://{name}"
        where = "." if self.store.has_peers else f" in {self._paths.root}, and this process reaches no Ray cluster."
        raise bad_source(message + where + (f" Did you mean {nearest}?" if nearest else ""))

    def change(self, name: str, change: Callable[[NameRecord], NameRecord]) -> NameRecord:
        """Apply `change` by compare-and-swap. It may run several times. The result is on this node's disk."""

        def counted(old: NameRecord) -> NameRecord:
            return names.stamped(old, change(old))

        self.require_cluster(name)
        try:
            known = self._latest(name)
            if self.store.has_peers:
                record = names.parse(names.register_of(name).update(lambda old: counted(names.parse(old)).model_dump()))
        except KVError as fault:
            raise unavailable(
                f"Cannot change raywei://{name}: {fault}. `raywei versions` shows how it stands."
            ) from None
        with files.disk_errors(self._paths.names), names.locked(self._paths):
            if not self.store.has_peers:
                record = counted(names.merged(names.on_disk(self._paths, name), known))
            names.save(self._paths, name, record)
        remove_forgotten(self._domain)
        if self.remote:
            try:
                if (new := names.merged(old := self._in_remote(name), record)) is not old:
                    self.remote.write_name(name, new.model_dump())
            except HostWeightError as error:
                log.warning("raywei could not keep raywei://%s in the remote store: %s", name, error)
        return record

    def require_cluster(self, name: str) -> None:
        """A change to this node's copy alone would give out a number that the cluster gives too."""
        if self.settings.address and not self.store.has_peers:
            cause = f"this process does not reach the Ray cluster at {self.settings.address}"
            raise unavailable(f"Cannot change raywei://{name}: {cause}.")

    def adopt(self, name: str, record: NameRecord) -> None:
        if names.adopt(self._domain, name, record):
            remove_forgotten(self._domain)

    def all_names(self) -> list[str]:
        found = {name for paths in self._stores() for name in names.names_on_disk(paths)}
        if self.remote:
            with contextlib.suppress(HostWeightError):
                found |= self.remote.names()
        if self.store.has_peers:
            with _cluster_errors():
                self._scan()
                found |= {key.removeprefix(names.NAMES) for key in register_keys(ray_kv, names.NAMES)}
        return sorted(found)

    def is_stored(self, version: VersionRecord) -> bool:
        """Whether each of its parts is on this node, on a live one or in the remote store."""
        own = directory.keys_under(self._paths.base)
        lacking = {key for key in version.keys if key not in own and not self._holders(key)}
        return not lacking or (self.remote is not None and lacking <= self.remote.stored_keys())

    def tell_holders(self, version: VersionRecord) -> None:
        """Have domains with its parts save the record. This node's disk may go with the head, and theirs not."""
        peers = {peer for key in version.keys for peer in self._holders(key)}
        for peer in (peer for peer in peers if peer.instance_id != self._domain.instance_id):
            client = CoordinatorClient(peer.node, peer.root, peer.instance_id, self.settings.idle_seconds)
            try:
                client.call("sync_names", timeout=_SYNC_SECONDS)
            except (CoordinatorError, HostWeightError) as fault:
                log.warning("raywei could not tell %s that a name has moved: %s", peer.host, fault)

    def _holders(self, key: str) -> list[ProcessId]:
        """Return a few live holders, if there are any. The others hear of a change when they next use the name."""
        with _cluster_errors():
            for sample in directory.sample_holders(key, "") if self.store.has_peers else ():
                alive = alive_among([peer.node for peer in sample])
                if found := [peer for peer in sample if peer.node in alive]:
                    return found
        return []

    def _stores(self) -> list[StorePaths]:
        """A node's NUMA domains have the same names, as they have the same artifacts."""
        return [self._paths, *(domain.paths for domain in siblings(self._domain))]

    def _on_node(self, name: str) -> NameRecord:
        return names.merged(*(names.on_disk(paths, name) for paths in self._stores()))

    def _latest(self, name: str) -> NameRecord:
        record = self._on_node(name)
        if not self.store.has_peers:
            return record if record.stamp else self._in_remote(name)
        self._scan()
        # Only once, or two clusters that share a remote store would keep replacing each other's records.
        if self.remote and ray_kv.read([_REMOTE_READ + name]) == [None]:
            try:
                record = names.exchange(name, names.merged(record, self._in_remote(name)))
                if record.stamp:
                    ray_kv.put(_REMOTE_READ + name, True)
            except HostWeightError as error:
                if not (record := names.exchange(name, record)).stamp:
                    raise
                log.warning("raywei could not look for raywei://%s in the remote store: %s", name, error)
            return record
        return names.exchange(name, record)

    def _scan(self) -> None:
        """After this, a new head has heard of every live node's records."""
        directory.scan_nodes(self._domain, ray_private.connected_node() or "", self.settings.timeout_seconds)

    def _in_remote(self, name: str) -> NameRecord:
        data: Any = self.remote.read_name(name) if self.remote else None
        try:
            return NameRecord.model_validate_json(data) if data else NameRecord()
        except pydantic.ValidationError:
            message = f"The remote store's record of raywei://{name} is damaged, or is from a later raywei."
            raise unavailable(message) from None


def version_in(record: NameRecord, name: str, number: int | None) -> VersionRecord:
    for version in record.versions:
        if version.number == number:
            return version
    listed = ", ".join(str(version.number) for version in record.versions[-12:])
    if number is None:
        raise bad_source(f"raywei://{name} has no current version. Promote or name one of: {listed}.")
    has = "no longer keeps" if 0 < number <= record.last else "has no"
    raise bad_source(f"raywei://{name} {has} version {number}. It has: {listed}.")


@contextlib.contextmanager
def _cluster_errors() -> Iterator[None]:
    try:
        yield
    except KVError as fault:
        raise unavailable(f"{fault}.") from None
