"""Which domains there are, and what each says it holds. These are hints, checked on use."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable

from raywei.cluster import ray_private
from raywei.cluster.boards import RayBoard
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.cluster.protocol.world import Who
from raywei.settings import read_settings
from raywei.store import files
from raywei.store.domain import Domain, open_domain
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of

_SURVEY_SECONDS = 15.0

board = RayBoard()


def advertise(domain: Domain, node: str, keys: Iterable[str]) -> None:
    site = Who("", domain.place, node, domain.paths.root, socket.gethostname(), 0)
    for name in ("domain", *(f"holder/{key}" for key in keys)):
        board.put(f"{name}/{domain.place}.{node}", site)


def withdraw(place: str, node: str, keys: Iterable[str]) -> None:
    for key in keys:
        board.delete(f"holder/{key}/{place}.{node}")


def servable_keys(paths: StorePaths) -> set[str]:
    denied = {name.removesuffix(".json") for name in files.list_folder(paths.deny)}
    return {name for name in files.list_folder(paths.artifacts) if len(name) == 64} - denied


def holders(key: str) -> list[Who]:
    """Those on dead nodes too."""
    return [Who(*site) for site in board.items(f"holder/{key}/").values()]


def holds(peer: Who, key: str) -> bool:
    return board.read([f"holder/{key}/{peer.place}.{peer.node}"]) != [None]


def keys_beginning(prefix: str) -> set[str]:
    return {name.split("/")[1] for name in board.items(f"holder/{prefix}")}


def domains() -> list[Who]:
    return [Who(*site) for site in board.items("domain/").values()]


def survey(own_node: str) -> None:
    """Have each other node advertise its root, once. A new node may have the root that an old one left."""
    others = alive_nodes().keys() - {own_node}
    if others and (new := others - set(board.items("surveyed/").values())):
        on_nodes(_advertise_own_root, dict.fromkeys(new), _SURVEY_SECONDS)
        for node in new:  # whatever came of it: a node without raywei or a store is asked once too
            board.put(f"surveyed/{node}", node)


def forget_dead_nodes() -> None:
    names = [name for prefix in ("domain/", "holder/", "surveyed/") for name in board.items(prefix)]
    alive = alive_nodes()  # after the listing, so that a node that has just joined is in it
    for name in names:
        if name.rpartition("/")[2].rpartition(".")[2] not in alive:
            board.delete(name)


def _advertise_own_root(_: None) -> None:
    root = root_of(read_settings())
    if os.path.exists(StorePaths(root).descriptor):
        domain = open_domain(root, timeout=_SURVEY_SECONDS)
        advertise(domain, ray_private.connected_node() or "", servable_keys(domain.paths))
