"""A list of entries that all readers see in the same order, built on put-if-absent.

An entry goes only into the slot after the last one that its writer has read, so each is a
compare-and-swap on the whole history. A name has one journal after another, numbered by generation.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from typing_extensions import Self

from raywei.cluster.kv import KVError
from raywei.consensus.environment import Environment
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage

JournalEntry = dict[str, Any]

JOURNALS, HEADS = "journal/", "head/"
BALLOT = "~"

_BATCH, _LARGEST_BATCH = 16, 1024


class JournalExpiredError(KVError):
    """The reader slept for so long that the journal was deleted."""


class Journal:
    def __init__(self, env: Environment, name: str, generation: int, entries: Sequence[JournalEntry] = ()) -> None:
        self._env, self.name, self.generation = env, name, generation
        self.entries = [*entries]

    @classmethod
    async def current(cls, env: Environment, name: str) -> Self:
        """Read the journal that the name's head points to. If that is over, `successor` leads to the latest."""
        (head,) = await env.read([HEADS + name])
        journal = cls(env, name, head or 0)
        await journal.sync()
        return journal

    async def retire(self) -> None:
        """Point the head at the next generation, so that newcomers skip this one. It can still be read."""
        await self._env.put(HEADS + self.name, self.generation + 1, overwrite=True)

    async def successor(self) -> Journal:
        journal = Journal(self._env, self.name, self.generation + 1)
        await journal.sync()
        return journal

    async def sync(self, ballots_of: Sequence[str] = ()) -> dict[str, Any]:
        """Read the new entries. If there are none, return the ballots that those sessions have posted."""
        if not self.entries:
            self.entries += filter(None, await self._env.read([self._key(0)]))
        batch, keys = _BATCH, [self._ballot(session_id) for session_id in ballots_of]
        while self.entries:
            slots = range(len(self.entries), len(self.entries) + batch)
            *found, first = await self._env.read([*keys, *map(self._key, slots), self._key(0)])
            # Expiry takes the first entry first. Whoever slept past it must not take empty slots for free ones.
            if first != self.entries[0]:
                raise JournalExpiredError("the record of this round has expired")
            self.entries += takewhile(bool, found[len(keys) :])
            if keys and len(self.entries) == slots.start:
                return {
                    session_id: ballot
                    for session_id, ballot in zip(ballots_of, found, strict=False)
                    if ballot is not None
                }
            if len(self.entries) < slots.stop:
                break
            batch, keys = min(8 * batch, _LARGEST_BATCH), []
        return {}

    async def post(self, by: str, ballot: Any) -> None:
        """Leave a ballot that stands until the next entry. Unlike entries, ballots do not compete for a slot."""
        await self._env.put(self._ballot(by), ballot, overwrite=False)

    async def append(self, kind: str, by: str, **facts: Any) -> bool:
        """Add an entry for the session `by`, unless another came first. Either way, `entries` is brought up to date."""
        slot = len(self.entries)
        await self._env.put(self._key(slot), {"kind": kind, "by": by, **facts}, overwrite=False)
        await self.sync()
        return len(self.entries) > slot and self.entries[slot]["by"] == by

    def _ballot(self, session_id: str) -> str:
        return f"{self._key(len(self.entries))}{BALLOT}{session_id}"

    def _key(self, slot: int) -> str:
        # Later slots bear the first writer's session id, so that nothing left of an expired journal shows in a new one.
        leaf = f"{self.entries[0]['by']}.{slot}" if slot else "0"
        return f"{JOURNALS}{self.name}/{self.generation}/{leaf}"


def encode_failure(failure: HostWeightFailure, prefix: str = "") -> dict[str, Any]:
    return {
        "stage": failure.stage,
        "code": failure.code,
        "retryable": failure.retryable,
        "message": prefix + failure.message,
    }


def decode_failure(fields: dict[str, Any]) -> HostWeightFailure:
    stage, code = ResolutionStage(fields["stage"]), FailureCode(fields["code"])
    return HostWeightFailure(stage, code, fields["retryable"], fields["message"])
