"""Naming the job, actor and Serve replica that hold a lease. It is worked out when asked, so a load pays nothing."""

from __future__ import annotations

import contextlib
import logging
import re
import socket
from typing import Any

from raywei.cluster import ray_private
from raywei.cluster.calls import ask_gcs
from raywei.cluster.nodes import alive_among
from raywei.cluster.ray_private import LiveActor

log = logging.getLogger("raywei")

_MOST_ANCESTORS = 4
_REPLICA = re.compile(r"SERVE_REPLICA::(?:(?P<application>[^#]*)#)?(?P<deployment>[^#]*)#(?P<replica>[^#]*)")
_JOB_SUPERVISOR = "_ray_internal_job_actor_"  # and then the id that `ray job submit` printed
_FIELDS = ("job", "actor", "actor_id", "application", "deployment", "replica")


def ancestors_of(lease: dict[str, Any]) -> list[int]:
    """Return the pids of the holder's parent and of its parents in turn, if it runs on this host."""
    pid, found = lease["pid"], list[int]()
    if not _is_on(lease, socket.gethostname()):
        return found
    with contextlib.suppress(OSError, IndexError, ValueError):
        while len(found) < _MOST_ANCESTORS:
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
            if pid <= 1:
                break
            found.append(pid)
    return found


def name_holders(stores: list[dict[str, Any]]) -> None:
    """Add to each store's `leases` whose they are. A subprocess, such as a vLLM worker, counts as its actor."""
    actors: dict[tuple[str, int], LiveActor] = {}
    hosts: dict[str, str] = {}
    if leasing := {node for store in stores if store["leases"] for node in store["nodes"]}:
        try:
            hosts = {node.id: node.host for node in alive_among(leasing).values()}
            actors = {(actor.node, actor.pid): actor for actor in ask_gcs(ray_private.live_actors)}
        except Exception:  # the leases are still shown, by pid
            log.debug("Cannot list Ray's actors", exc_info=True)
    for store in stores:
        for lease in store["leases"]:
            nodes = [node for node in store["nodes"] if node in hosts and _is_on(lease, hosts[node])]
            places = ((node, pid) for pid in (lease["pid"], *lease.pop("ancestors", ())) for node in nodes)
            actor = next((actors[place] for place in places if place in actors), None)
            lease |= {name: lease.get(name) for name in _FIELDS} | (_describe(actor) if actor else {})


def _is_on(lease: dict[str, Any], host: str) -> bool:
    """Pods that share a root have pids of their own. The first release's leases name no host."""
    return bool(lease.get("host", host) == host)


def _describe(actor: LiveActor) -> dict[str, Any]:
    if actor.name.startswith(_JOB_SUPERVISOR):
        return {"job": actor.name.removeprefix(_JOB_SUPERVISOR)}
    # Serve names a replica's placement group as it does the replica, and an engine's workers lie in that group.
    replica = _REPLICA.fullmatch(actor.name) or _REPLICA.fullmatch(actor.group_name)
    name = actor.name if actor.name and not _REPLICA.fullmatch(actor.name) else actor.class_name
    return {"job": actor.job, "actor": name, "actor_id": actor.id, **(replica.groupdict() if replica else {})}
