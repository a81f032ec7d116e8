"""The cluster's directory of domains and the keys that each holds. These are hints, checked on use."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import time
from collections.abc import Iterable, Iterator, Sequence

from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import KEEPERS
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.cluster.turns import turn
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
_RESCAN_SECONDS = 45.0  # for which a repeated scan counts; `prewarm --watch` tries a failed node again after 60
_TURN_SECONDS = 5.0  # for a scan's calls to the GCS
_UNHELD_SECONDS = 3600.0
_FIRST_SAMPLE = 8


def advertise(domain: Domain, node: str, keys: Iterable[str]) -> None:
    address = ProcessId("", domain.instance_id, node, domain.paths.root, socket.gethostname(), 0)
    ray_kv.put(f"domain/{domain.instance_id}.{node}", address._asdict())
    for key in keys:
        ray_kv.put(f"key/{key}", True)  # one for all holders, so that a list of the keys does not grow with them
        ray_kv.put(f"holder/{key}/{domain.instance_id}.{node}", address._asdict())


def withdraw(instance_id: str, node: str, keys: Iterable[str]) -> None:
    for key in keys:
        ray_kv.delete(f"holder/{key}/{instance_id}.{node}")


def withdraw_for_good(instance_id: str, node: str, key: str) -> None:
    """For a key that nobody will ask for again. The last of its holders takes it off the list of keys."""
    withdraw(instance_id, node, [key])
    if not _has_holder(key):
        ray_kv.delete(f"key/{key}")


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


def sample_holders(key: str, seed: str) -> Iterator[dict[ProcessId, float]]:
    """Yield `holders` in ever larger samples. Each `seed` has its own order, so that receivers spread over them."""
    listed, size = ray_kv.keys(f"holder/{key}/"), _FIRST_SAMPLE
    listed.sort(key=lambda name: hashlib.sha256(f"{seed}{name}".encode()).digest())
    while listed:
        yield {ProcessId(**address): stamp for stamp, address in ray_kv.read_stamped(listed[:size]).values()}
        listed, size = listed[size:], 4 * size


def holds(peer: ProcessId, key: str) -> bool:
    return ray_kv.read([f"holder/{key}/{peer.instance_id}.{peer.node}"]) != [None]


def keys_beginning(prefix: str) -> set[str]:
    return {*filter(_has_holder, (name.removeprefix("key/") for name in ray_kv.keys(f"key/{prefix}")))}


def advertised_among(keys: Sequence[str]) -> Iterator[str]:
    """Yield, in order, those of `keys` that some domain advertises. Each that is yielded costs a call."""
    listed = ray_kv.read([f"key/{key}" for key in keys]) if keys else []
    return (key for key, is_listed in zip(keys, listed, strict=True) if is_listed and _has_holder(key))


def _has_holder(key: str) -> bool:
    return bool(ray_kv.keys(f"holder/{key}/"))


def domains() -> list[ProcessId]:
    return [ProcessId(**address) for address in ray_kv.items("domain/").values()]


def scan_nodes(domain: Domain, own_node: str, timeout: float, *, again_for: str = "") -> None:
    """Have each other node advertise its root, once. A new node may have the root that an old one left.

    Of all who call this together one asks, and the others wait for it. With no new node it costs two calls.
    `again_for` is the id of an operation that needs them all asked anew, for what vLLM-Omni may have published since,
    which tells nobody. All callers with that id share one scan.
    """
    others = alive_nodes().keys() - {own_node}
    if not others:
        return
    # A root that was named here, and is not this node's default, may have been named there too.
    root = None if domain.paths.base == root_of(read_settings()) else domain.paths.base
    name, seconds = hashlib.sha256(ascii((root, again_for)).encode()).hexdigest()[:16], min(timeout, _SCAN_SECONDS)
    key = f"fact/scanned.{name}" if again_for else f"scanned/{name}"  # a fact expires
    (scan_id, scanned), attempt = _last_scan(key), 0
    while others - scanned.keys():
        with turn(ray_kv, f"scan.{name}.{scan_id}.{attempt}", _SCAN_SECONDS + _TURN_SECONDS) as is_mine:
            earlier_id, (scan_id, scanned) = scan_id, _last_scan(key)
            alive = alive_nodes().keys()
            if is_mine and scan_id == earlier_id:
                asked = dict.fromkeys(alive - scanned.keys() - {own_node}, (root, domain.instance_id))
                failures = on_nodes(_advertise_roots, asked, seconds)[1]
                scanned = {node: until for node, until in scanned.items() if node in alive}
                scanned |= dict.fromkeys(asked, time.time() + _RESCAN_SECONDS if again_for else None)
                scanned |= dict.fromkeys(failures, time.time() + _SCAN_AGAIN_SECONDS)
                ray_kv.put(key, [files.new_id(), scanned])
                return
        others &= alive
        attempt = attempt + 1 if scan_id == earlier_id else 0  # past the turn of one who died or failed


def _last_scan(key: str) -> tuple[str, dict[str, float | None]]:
    """Return its id, and the nodes that need no scan now, each with the time when it will."""
    scan_id, scanned = ray_kv.read([key])[0] or ("", {})
    return scan_id, {node: until for node, until in scanned.items() if not until or time.time() < until}


def every_key(root: str | None) -> tuple[set[str], dict[str, HostWeightFailure]]:
    """Ask all nodes what they hold now, in `root` or else in their own. Returns the keys, and the failed nodes."""
    answers, failures = on_nodes(_keys_in, dict.fromkeys(alive_nodes(), root), _SCAN_SECONDS * 4)
    return {key for keys in answers.values() for key in keys}, failures


def _keys_in(root: str | None) -> set[str]:
    return keys_under(root_of(read_settings(root=root)))


def forget_dead_nodes() -> None:
    listed = [name for prefix in ("domain/", "holder/", KEEPERS) for name in ray_kv.keys(prefix)]
    held = {f"key/{name.split('/')[1]}" for name in listed}
    for name, (stamp, _) in ray_kv.stamped("key/").items():
        if name not in held and time.time() - stamp > _UNHELD_SECONDS:
            ray_kv.delete(name)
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
