"""What has been learnt about sources beyond this node: in the cluster, and in the remote store."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raywei.cluster.kv import KVError, ray_kv
from raywei.contracts.failures import BadInputError, HostWeightError
from raywei.runtime import single_flight
from raywei.runtime.cluster_store import ClusterStore
from raywei.transfer.remote_store import RemoteStore

log = logging.getLogger("raywei")

_PREFIX = "digest/"  # which never expires: an entry is tiny, and stands for a download


class SharedMetadata:
    """It is an economy, so its own faults are none."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store

    def once(self, topic: str, compute: Callable[[], Any]) -> Any:
        return single_flight.compute_once(self._store, topic, compute)

    def yield_election(self) -> None:
        single_flight.yield_election(self._store)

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


def known_in_cluster() -> dict[str, str]:
    return {name.removeprefix(_PREFIX): digest for name, digest in ray_kv.items(_PREFIX).items()}
