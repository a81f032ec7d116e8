"""A list of entries that all readers see in the same order, built on put-if-absent.

An entry goes only into the slot after the last one that its writer has read, so each is a
compare-and-swap on the whole history. A name has one journal after another, numbered by generation.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Self

from raywei.cluster.kv import BoardError
from raywei.consensus.environment import World

Entry = dict[str, Any]

JOURNALS, HEADS = "journal/", "head/"
SLIP = "~"

_BATCH = 16


class Journal:
    def __init__(self, world: World, name: str, generation: int) -> None:
        self._world, self._name, self._generation = world, name, generation
        self.entries: list[Entry] = []

    @classmethod
    async def current(cls, world: World, name: str) -> Self:
        """The name's latest journal, or one that leads to it through `successor`."""
        (head,) = await world.read([HEADS + name])
        journal = cls(world, name, head or 0)
        await journal.sync()
        return journal

    async def retire(self) -> None:
        """Send newcomers straight to the next generation. Those who read this one still can."""
        await self._world.put(HEADS + self._name, self._generation + 1, overwrite=True)

    async def successor(self) -> Journal:
        await self.retire()
        journal = Journal(self._world, self._name, self._generation + 1)
        await journal.sync()
        return journal

    async def sync(self, slips_of: Sequence[str] = ()) -> dict[str, Any]:
        """Read the new entries. If there are none, return the slips that those tickets have posted."""
        if not self.entries:
            self.entries += filter(None, await self._world.read([self._key(0)]))
        batch, keys = _BATCH, [self._slip(ticket) for ticket in slips_of]
        while self.entries:
            slots = range(len(self.entries), len(self.entries) + batch)
            *found, first = await self._world.read([*keys, *map(self._key, slots), self._key(0)])
            # Expiry takes the first entry first. Whoever slept past it must not take empty slots for free ones.
            if first != self.entries[0]:
                raise BoardError("the record of this round has expired")
            self.entries += takewhile(bool, found[len(keys) :])
            if keys and len(self.entries) == slots.start:
                return {ticket: slip for ticket, slip in zip(slips_of, found, strict=False) if slip is not None}
            if len(self.entries) < slots.stop:
                break
            batch, keys = 2 * batch, []
        return {}

    async def post(self, slip: Any) -> None:
        """Leave a slip that stands until the next entry. Unlike entries, slips do not compete for a slot."""
        await self._world.put(self._slip(self._world.me.ticket), slip, overwrite=False)

    async def append(self, kind: str, **facts: Any) -> bool:
        """Add an entry, unless another came first. Either way, `entries` is brought up to date."""
        slot, ticket = len(self.entries), self._world.me.ticket
        await self._world.put(self._key(slot), {"kind": kind, "by": ticket, **facts}, overwrite=False)
        await self.sync()
        return len(self.entries) > slot and self.entries[slot]["by"] == ticket

    def _slip(self, ticket: str) -> str:
        return f"{self._key(len(self.entries))}{SLIP}{ticket}"

    def _key(self, slot: int) -> str:
        # Later slots bear the founder's ticket, so that nothing left of an expired journal shows in a new one.
        leaf = f"{self.entries[0]['by']}.{slot}" if slot else "0"
        return f"{JOURNALS}{self._name}/{self._generation}/{leaf}"
