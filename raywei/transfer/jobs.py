"""What an election's machines ask for, done on a real domain."""

from __future__ import annotations

import contextlib

from raywei.cluster.kv import BoardError, board
from raywei.consensus.election import Campaign, obtain
from raywei.consensus.session import Seat
from raywei.contracts.failures import HostWeightError, ResolutionStage
from raywei.store.domain import Domain
from raywei.store.production import Production
from raywei.transfer import directory, numa_copy
from raywei.transfer.receiver import Import, remote_miss, usable_holders


class Search:
    """Looks in this domain and then, if `node` says that there is a Ray, in the others."""

    def __init__(self, domain: Domain, node: str | None, key: str, timeout: float, idle_seconds: float) -> None:
        self._domain, self._node, self._key = domain, node, key
        self._limits = timeout, idle_seconds
        self.failure = remote_miss(key)  # why the last search was in vain

    async def find(self) -> bool:
        timeout, _ = self._limits
        if numa_copy.is_at_hand(self._domain, self._key, timeout):
            return True
        if self._node is None or not usable_holders(self._domain, self._key):
            return False
        with Seat(board, self._domain, {"key": self._key, "work": "importing"}, *self._limits) as seat:
            job = Import(seat, self._domain, self._key, *self._limits)
            try:  # one importer for all of a root's NUMA domains, so that the bytes cross the network once
                await obtain(Campaign(seat, [self._key], timeout, f"import {self._domain.family}"), job)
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
            directory.survey(self._domain, self._node, self._limits[0])


class Making(Search):
    def __init__(self, seat: Seat, domain: Domain, production: Production, idle_seconds: float) -> None:
        super().__init__(domain, seat.me.node or None, production.wanted, production.timeout, idle_seconds)
        self._ticket, self.production = seat.me.ticket, production
        self.ran = self.built = False

    async def produce(self) -> None:
        self.ran = True
        self.production.stage(self._ticket)

    async def publish(self) -> None:
        self.built = self.production.publish()
        if self._node is not None:
            with contextlib.suppress(BoardError):  # the coordinator advertises them too, a moment later
                directory.advertise(self._domain, self._node, self.production.keys)

    async def discard(self) -> None:
        self.production.discard()
