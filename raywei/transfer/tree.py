"""Choosing whom to import from, so that no domain sends an artifact more than twice.

Each domain has two slots per artifact. A receiver starts at a holder and takes a free slot, or else goes
down to one who took it. That builds a binary tree in about log N steps each, with nobody in charge.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Protocol

from raywei.consensus.environment import Who, World
from raywei.consensus.peer_wait import Watch

_SLOTS = 2


class Peers(Protocol):
    async def holders(self) -> list[Who]:
        """The other domains that say they have the artifact."""

    async def holds(self, peer: Who) -> bool: ...

    async def receive(self, peer: Who) -> bool:
        """Take a verified copy from one peer, or say that it could not give one."""


async def fetch(world: World, key: str, peers: Peers, patience: float) -> bool:
    """Receive from this domain's parent in the tree; failing that, from an ancestor or any other holder."""
    holders = await peers.holders()
    if not holders:
        return False
    path = await _descend(world, key, peers, _shuffled(world, holders, "")[0])
    for peer in reversed(path):
        if peer.ticket:
            await _await_import(world, key, peer, patience)
        if await peers.receive(peer):
            return True
    tried = {(peer.place, peer.node) for peer in path}
    for peer in _shuffled(world, await peers.holders(), ""):
        if (peer.place, peer.node) not in tried and await peers.receive(peer):
            return True
    return False


async def _descend(world: World, key: str, peers: Peers, holder: Who) -> list[Who]:
    path = [holder]
    while True:
        children = []
        for slot in range(_SLOTS):
            child = await _occupant(world, f"tree/{key}/{path[-1].place}/{slot}", peers)
            if child.place == world.me.place:
                return path
            if all(child.place != ancestor.place for ancestor in path):
                children.append(child)
        if not children:
            return path
        path.append(_shuffled(world, children, path[-1].place)[0])


async def _occupant(world: World, slot: str, peers: Peers) -> Who:
    """Who has the slot, after trying to take it. One that neither imports nor holds any more has lost it."""
    for turn in itertools.count():
        await world.put(f"{slot}.{turn}", world.me, overwrite=False)
        (found,) = await world.read([f"{slot}.{turn}"])
        occupant = Who(*found) if found else world.me
        # The pulse first: an importer says that it holds the artifact before its pulse ends.
        if occupant.place == world.me.place or await world.read([occupant.pulse]) != [None]:
            break
        if await peers.holds(occupant):
            break
    return occupant


async def _await_import(world: World, key: str, peer: Who, patience: float) -> None:
    """A ticket waits only for tickets that took their slots before it did, so waits form no cycle."""
    watch = Watch(world, patience)
    while not watch.expired and await world.read([peer.pulse]) != [None]:
        if await watch.wait([peer], None, f"{peer} to import {key[:12]}"):
            break


def _shuffled(world: World, peers: Sequence[Who], salt: str) -> list[Who]:
    return sorted(peers, key=lambda peer: hashlib.sha256(ascii((world.me.ticket, salt, peer)).encode()).digest())
