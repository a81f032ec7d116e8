"""Electing one producer among all who want the same thing, with no chair that could die.

A term is one journal: `claim`, then `seal` if its holder may publish, then `end`. A waiter ends the term
of a holder that has died or stalled. That fences the holder, because its `seal` needs the same slot.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Protocol

from raywei.cluster.kv import KVError
from raywei.consensus.environment import Environment, ProcessId
from raywei.consensus.journal import Journal
from raywei.consensus.peer_wait import PeerWait
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail

ELECTION = "election."

_MOST_STALLS = 2  # a second producer that stalls has met the same fault, and so would a third
_SUCCESSION_SECONDS = 1.5


class Lookup(Protocol):
    async def find(self) -> bool:
        """Get it from wherever it exists already."""

    async def survey(self) -> None:
        """Look harder for places that `find` may try. It is the last step before producing or giving up."""


class ElectedWork(Lookup, Protocol):
    async def produce(self) -> None:
        """Make it, out of everyone's sight."""

    async def publish(self) -> None:
        """Let everyone find what was made."""

    async def discard(self) -> None: ...


class Election:
    """One party's part in the election for `keys`. All who want the same keys for the same `purpose` meet in it."""

    def __init__(self, env: Environment, keys: Sequence[str], timeout: float, purpose: str = "produce") -> None:
        self._env, self._keys, self._timeout, self._purpose = env, sorted(set(keys)), timeout, purpose
        self._name = ELECTION + hashlib.sha256(ascii([purpose, *self._keys]).encode()).hexdigest()[:32]
        self._term: Journal | None = None
        self._stalls = 0

    async def acquire(self) -> bool:
        """Take the next term, or else wait for the holder's to end."""
        term = await self._latest_term(self._name)
        claim = {"who": self._env.me, "keys": self._keys, "purpose": self._purpose, "patience": self._timeout}
        if term.entries or not await term.append("claim", **claim):
            await self._outwait(term, depose=True)
            return False
        self._term = term
        if self._purpose == "produce":
            for key in self._keys:  # for those who want one key, and cannot know the others
                await self._env.put(f"making/{key}", self._name, overwrite=True)
        return True

    async def seal(self) -> bool:
        """Whether the holder may publish. It may not if it was passed over meanwhile."""
        assert self._term is not None
        return len(self._term.entries) == 1 and await self._term.append("seal")

    async def release(self) -> None:
        term, self._term = self._term, None
        with contextlib.suppress(KVError):  # waiters also notice that the holder has gone
            while term is not None and not is_over(term):
                if await term.append("end", why="done"):
                    await term.retire()

    async def follow(self) -> bool:
        """Wait for a term to end without standing for the next. False if there is none."""
        (pointed,) = await self._env.read([f"making/{self._keys[0]}"]) if self._purpose == "produce" else [None]
        term = await self._latest_term(pointed or self._name)
        if not term.entries:
            return False
        await self._outwait(term, depose=False)
        if not is_over(term) or term.entries[-1]["why"] != "done":
            await self.await_successor()
        return True

    async def await_successor(self) -> None:
        await self._env.pause(_SUCCESSION_SECONDS, f"another process to {self._what}", None)

    def fenced(self) -> HostWeightError:
        return _timeout(f"{self._env.me} made no progress for too long, and lost its turn to {self._what}.")

    @property
    def _what(self) -> str:
        return f"{self._purpose.split()[0]} {self._keys[0][:12]}"

    async def _latest_term(self, name: str) -> Journal:
        term = await Journal.current(self._env, name)
        while is_over(term):
            term = await term.successor()
        return term

    async def _outwait(self, term: Journal, *, depose: bool) -> None:
        watch = PeerWait(self._env, self._timeout)
        while term.entries and not is_over(term):
            holder = ProcessId(*term.entries[0]["who"])
            if await watch.wait([holder], len(term.entries), f"{holder} to {self._what}"):
                await term.append("end", why="died")
            elif not watch.expired:
                await term.sync()
            elif depose and watch.silent_seconds > term.entries[0]["patience"]:  # impatience deposes nobody
                await term.append("end", why="stalled")
            else:
                raise self._stalled(holder)
        if term.entries and term.entries[-1]["why"] == "stalled":
            self._stalls += 1
            if self._stalls >= _MOST_STALLS:
                raise self._stalled(ProcessId(*term.entries[0]["who"]))

    def _stalled(self, holder: ProcessId) -> HostWeightError:
        return _timeout(f"Gave up on {holder}, which was to {self._what} and made no progress for {self._timeout:g} s.")


async def obtain(election: Election, job: ElectedWork) -> None:
    """Find what is wanted, or produce it if elected."""
    while not await job.find():
        try:
            if not await election.acquire():
                continue
            await job.survey()
            if await job.find():  # a whole term may have passed since the last look
                return
            await job.produce()
            if await election.seal():
                await job.publish()
                return
        finally:
            await election.release()
        await job.discard()
        await election.await_successor()
        if not await await_others(election, job):
            raise election.fenced()
        return


async def await_others(election: Election, wanted: Lookup) -> bool:
    """Find what is wanted, waiting for any production that is under way."""
    while not await wanted.find():
        if not await election.follow():
            await wanted.survey()
            return await wanted.find()
    return True


def is_over(term: Journal) -> bool:
    return bool(term.entries) and term.entries[-1]["kind"] == "end"


def _timeout(message: str) -> HostWeightError:
    return fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCTION_TIMEOUT, message, retryable=True)
