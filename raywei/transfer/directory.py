"""The cluster's directory of domains and the keys that each holds. These are hints, checked on use."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import time
from collections.abc import Iterable

from raywei.cluster import ray_private
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.consensus.environment import ProcessId
from raywei.contracts.failures import HostWeightError, HostWeightFailure
from raywei.settings import read_settings
from raywei.store import files, unpersisted
from raywei.store.domain import Domain, read_domain
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of, stores_in
from raywei.transfer import names

_SCAN_SECONDS = 15.0
_SCAN_AGAIN_SECONDS = 300.0  # of a node that gave no answer


def advertise(domain: Domain, node: str, keys: Iterable[str]) -> None:
    address = ProcessId("", domain.instance_id, node, domain.paths.root, socket.gethostname(), 0)
    for name in ("domain", *(f"holder/{key}" for key in keys)):
        ray_kv.put(f"{name}/{domain.instance_id}.{node}", address._asdict())


def withdraw(instance_id: str, node: str, keys: Iterable[str]) -> None:
    for key in keys:
        ray_kv.delete(f"holder/{key}/{instance_id}.{node}")


def stored_keys(paths: StorePaths) -> set[str]:
    return {name for name in files.list_folder(paths.artifacts) if len(name) == 64}


def servable_keys(paths: StorePaths) -> set[str]:
    denied = {name.removesuffix(".json") for name in files.list_folder(paths.deny)}
    return {*unpersisted.keys(paths)} | (stored_keys(paths) - denied)  # in the order in which a key moves


def keys_under(root: str) -> set[str]:
    """Return the servable keys of a root and of its NUMA domains."""
    return {key for store in stores_in(root) for key in servable_keys(StorePaths(store))}


def holders(key: str) -> dict[ProcessId, float]:
    """Return the domains that advertise `key`, also those on dead nodes, with the time of each advertisement."""
    return {ProcessId(**address): stamp for stamp, address in ray_kv.stamped(f"holder/{key}/").values()}


def holds(peer: ProcessId, key: str) -> bool:
    return ray_kv.read([f"holder/{key}/{peer.instance_id}.{peer.node}"]) != [None]


def keys_beginning(prefix: str) -> set[str]:
    return {name.split("/")[1] for name in ray_kv.items(f"holder/{prefix}")}


def domains() -> list[ProcessId]:
    return [ProcessId(**address) for address in ray_kv.items("domain/").values()]


def scan_nodes(domain: Domain, own_node: str, timeout: float, *, again: bool = False) -> None:
    """Have each other node advertise its root, once. A new node may have the root that an old one left.

    `again` is for what vLLM-Omni may have published since, which tells nobody.
    """
    others = alive_nodes().keys() - {own_node}
    if not others:
        return
    # A root that was named here, and is not this node's default, may have been named there too.
    root = None if domain.paths.base == root_of(read_settings()) else domain.paths.base
    prefix = f"surveyed/{hashlib.sha256(ascii(root).encode()).hexdigest()[:16]}."
    done = {
        name.removeprefix(prefix) for name, until in ray_kv.items(prefix).items() if not until or time.time() < until
    }
    asked = dict.fromkeys(others if again else others - done, (root, domain.instance_id))
    failures = on_nodes(_advertise_roots, asked, min(timeout, _SCAN_SECONDS))[1]
    for node in asked:
        ray_kv.put(prefix + node, time.time() + _SCAN_AGAIN_SECONDS if node in failures else None)


def every_key(root: str | None) -> tuple[set[str], dict[str, HostWeightFailure]]:
    """Ask all nodes what they hold now, in `root` or else in their own. Returns the keys, and the failed nodes."""
    answers, failures = on_nodes(_keys_in, dict.fromkeys(alive_nodes(), root), _SCAN_SECONDS * 4)
    return {key for keys in answers.values() for key in keys}, failures


def _keys_in(root: str | None) -> set[str]:
    return keys_under(root_of(read_settings(root=root)))


def forget_dead_nodes() -> None:
    listed = [name for prefix in ("domain/", "holder/", "surveyed/") for name in ray_kv.items(prefix)]
    alive = alive_nodes()  # after the listing, so that a node that has just joined is in it
    for name in listed:
        if name.rpartition("/")[2].rpartition(".")[2] not in alive:
            ray_kv.delete(name)


def _advertise_roots(asker: tuple[str | None, str]) -> None:
    named, own_instance_id = asker
    for root in {store for base in (root_of(read_settings()), named) if base for store in stores_in(base)}:
        with contextlib.suppress(HostWeightError):  # there is none, which asking again would not change
            domain = read_domain(root)
            names.restore(domain.paths)
            if domain.instance_id != own_instance_id:
                advertise(domain, ray_private.connected_node() or "", servable_keys(domain.paths))
