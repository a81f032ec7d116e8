"""Choosing whom to import from, so that no domain sends an artifact more than twice.

Each domain has two slots per artifact. A receiver starts at a holder and takes a free slot, or else goes
down to one who took it. That builds a binary tree in about log N steps each, with nobody in charge.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Protocol

from raywei.consensus.environment import ProcessId, RankEnvironment
from raywei.consensus.peer_wait import PeerWait

_SLOTS = 2


class Peers(Protocol):
    async def holders(self) -> list[ProcessId]:
        """Return the other domains that advertise the artifact."""

    async def holds(self, peer: ProcessId) -> bool: ...

    async def receive(self, peer: ProcessId) -> bool:
        """Import a verified copy from one peer, and say whether that worked."""


async def fetch(env: RankEnvironment, key: str, peers: Peers, timeout: float) -> bool:
    """Receive from this domain's parent in the tree; failing that, from an ancestor or any other holder."""
    holders = await peers.holders()
    if not holders:
        return False
    path = await _descend(env, key, peers, _shuffled(env, holders, "")[0])
    for peer in reversed(path):
        if peer.session_id:
            await _await_import(env, key, peer, timeout)
        if await peers.receive(peer):
            return True
    tried = {(peer.instance_id, peer.node) for peer in path}
    for peer in _shuffled(env, await peers.holders(), ""):
        if (peer.instance_id, peer.node) not in tried and await peers.receive(peer):
            return True
    return False


async def _descend(env: RankEnvironment, key: str, peers: Peers, holder: ProcessId) -> list[ProcessId]:
    path = [holder]
    while True:
        children = []
        for slot in range(_SLOTS):
            child = await _occupant(env, f"tree/{key}/{path[-1].instance_id}/{slot}", peers)
            if child.instance_id == env.me.instance_id:
                return path
            if all(child.instance_id != ancestor.instance_id for ancestor in path):
                children.append(child)
        if not children:
            return path
        path.append(_shuffled(env, children, path[-1].instance_id)[0])


async def _occupant(env: RankEnvironment, slot: str, peers: Peers) -> ProcessId:
    """Try to take the slot, and return who has it. An occupant that neither imports nor holds the artifact loses it."""
    for turn in itertools.count():
        await env.put(f"{slot}.{turn}", env.me._asdict(), overwrite=False)
        (found,) = await env.read([f"{slot}.{turn}"])
        occupant = ProcessId(**found) if found else env.me
        # The heartbeat first: an importer says that it holds the artifact before its heartbeat ends.
        if occupant.instance_id == env.me.instance_id or await env.read([occupant.heartbeat_key]) != [None]:
            break
        if await peers.holds(occupant):
            break
    return occupant


async def _await_import(env: RankEnvironment, key: str, peer: ProcessId, timeout: float) -> None:
    """Wait for a parent's import. A session waits only for earlier slots, so there is no cycle."""
    peer_wait = PeerWait(env, timeout)
    while not peer_wait.expired and await env.read([peer.heartbeat_key]) != [None]:
        if await peer_wait.wait([peer], None, f"{peer} to import {key[:12]}"):
            break


def _shuffled(env: RankEnvironment, peers: Sequence[ProcessId], salt: str) -> list[ProcessId]:
    return sorted(peers, key=lambda peer: hashlib.sha256(ascii((env.me.session_id, salt, peer)).encode()).digest())
