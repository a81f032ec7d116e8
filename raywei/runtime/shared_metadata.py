"""The tiers of the metadata cache beyond this node: the cluster, and the remote store."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.election import obtain
from raywei.consensus.environment import drive
from raywei.consensus.session import join_election
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import BadInputError, HostWeightError, ResolutionStage
from raywei.runtime.cluster_store import ClusterStore
from raywei.settings import Settings
from raywei.store.metadata_cache import MetadataCache, announce, announced
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer.remote_store import RemoteStore

log = logging.getLogger("raywei")

_PREFIX = "digest/"  # which never expires: an entry is tiny, and stands for a download


class SharedMetadata:
    """Shares sources' digests between nodes and clusters. If that fails, each node computes them itself."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store

    def compute_once(self, topic: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, or what another process got for the same topic."""
        store, work = self._store, _SharedValue(topic, compute)
        limits = store.settings.timeout_seconds, store.settings.idle_seconds
        if store.has_peers:
            try:
                with join_election(store.domain, [topic], "fingerprint", {"work": "fingerprinting"}, *limits) as joined:
                    drive(obtain(joined[1], work))
            except BadInputError:
                raise
            except (KVError, HostWeightError) as fault:
                if (
                    work.is_computing
                    and isinstance(fault, HostWeightError)
                    and fault.failure.stage is ResolutionStage.REMOTE
                ):
                    raise  # the source's own outage, which a second try would wait for again
                log.info("Fingerprinting alone: %s", fault)
        return compute() if work.value is None else work.value

    def yield_election(self) -> None:
        self._store.yields_election = True

    def recall(self, names: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        if self._store.has_peers:
            with contextlib.suppress(KVError):
                digests = ray_kv.read([_PREFIX + name for name in names])
                found = {name: digest for name, digest in zip(names, digests, strict=True) if digest}
        if unknown := [name for name in names if name not in found]:
            recalled = self._remotely(lambda remote: remote.recall(unknown)) or {}
            self._tell_cluster(recalled)
            found |= recalled
        return found

    def remember(self, digests: Mapping[str, str]) -> None:
        self._tell_cluster(digests)
        self._remotely(lambda remote: remote.remember(digests))

    def _tell_cluster(self, digests: Mapping[str, str]) -> None:
        with contextlib.suppress(KVError):
            for name, digest in digests.items() if self._store.has_peers else ():
                ray_kv.put(_PREFIX + name, digest)

    def _remotely(self, use: Callable[[RemoteStore], Any]) -> Any:
        settings = self._store.settings
        try:
            return use(RemoteStore(settings.remote, settings.timeout_seconds)) if settings.remote else None
        except BadInputError:
            raise
        except HostWeightError as error:  # the keys may only allow reading
            log.info("The remote store keeps no digests for now: %s", error)
            return None


class _SharedValue:
    def __init__(self, topic: str, compute: Callable[[], Any]) -> None:
        self._topic, self._compute = topic, compute
        self.value: Any = None
        self.is_computing = False

    async def find(self) -> bool:
        self.value = self.value or announced(self._topic)
        return self.value is not None

    async def rescan(self) -> None:
        pass

    async def produce(self) -> None:
        self.is_computing = True
        self.value = self._compute()
        self.is_computing = False

    async def publish(self) -> None:
        announce(self._topic, self.value)

    async def discard(self) -> None:
        pass


def known_in_cluster() -> dict[str, str]:
    return {name.removeprefix(_PREFIX): digest for name, digest in ray_kv.items(_PREFIX).items()}


def metadata_of(store: ClusterStore | None, timeout: float = 0) -> MetadataCache:
    """Return the metadata cache of a store. With no store, it remembers nothing, and waits up to `timeout`."""
    if store is None:
        return MetadataCache(None, timeout)
    return MetadataCache(
        store.domain.paths.sources, store.settings.timeout_seconds, SharedMetadata(store), store.settings
    )


def node_metadata(settings: Settings) -> MetadataCache:
    """Return this node's metadata cache, for a process that does not open the store."""
    folder = StorePaths(root_of(settings)).sources
    is_usable = settings.mode is not RuntimeMode.DISABLED and os.path.isdir(os.path.dirname(folder))
    return MetadataCache(folder if is_usable else None, settings.timeout_seconds, settings=settings)
