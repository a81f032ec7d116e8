"""What an election's machines ask for, done on a real domain."""

from __future__ import annotations

import contextlib

from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.election import Election, obtain
from raywei.consensus.session import Session
from raywei.contracts.failures import HostWeightError, ResolutionStage
from raywei.store.domain import Domain
from raywei.store.production import Production
from raywei.transfer import directory, numa_copy
from raywei.transfer.receiver import PeerImport, remote_miss, usable_holders


class PeerLookup:
    """Looks in this domain and then, if `node` says that there is a Ray, in the others."""

    def __init__(self, domain: Domain, node: str | None, key: str, timeout: float, idle_seconds: float) -> None:
        self._domain, self._node, self._key = domain, node, key
        self._limits = timeout, idle_seconds
        self.failure = remote_miss(key)  # why the last search was in vain

    async def find(self) -> bool:
        timeout, _ = self._limits
        if numa_copy.find_on_node(self._domain, self._key, timeout):
            return True
        if self._node is None or not usable_holders(self._domain, self._key):
            return False
        with Session(ray_kv, self._domain, {"key": self._key, "work": "importing"}, *self._limits) as session:
            job = PeerImport(session, self._domain, self._key, *self._limits)
            try:  # one importer for all of a root's NUMA domains, so that the bytes cross the network once
                await obtain(Election(session, [self._key], timeout, f"import {self._domain.host_group}"), job)
            except HostWeightError as error:
                if error.failure.stage is not ResolutionStage.REMOTE:
                    raise
                self.failure = error.failure
                return False
            finally:
                await job.discard()
        return True

    async def survey(self) -> None:
        if self._node is not None:
            directory.scan_nodes(self._domain, self._node, self._limits[0])


class ProduceJob(PeerLookup):
    def __init__(self, session: Session, domain: Domain, production: Production, idle_seconds: float) -> None:
        super().__init__(domain, session.me.node or None, production.wanted, production.timeout, idle_seconds)
        self._session_id, self.production = session.me.session_id, production
        self.ran = self.built = False

    async def produce(self) -> None:
        self.ran = True
        self.production.stage(self._session_id)

    async def publish(self) -> None:
        self.built = self.production.publish()
        if self._node is not None:
            with contextlib.suppress(KVError):  # the coordinator advertises them too, a moment later
                directory.advertise(self._domain, self._node, self.production.keys)

    async def discard(self) -> None:
        self.production.discard()
