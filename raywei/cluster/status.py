"""What a domain holds and who is using it, as plain data. It all comes from the store's files."""

from __future__ import annotations

import dataclasses
import socket
from typing import Any

from raywei.cluster.link import NAME_PREFIX, NAMESPACE
from raywei.store import files
from raywei.store.domain import Domain, open_domain
from raywei.store.inspection import inspect_domain
from raywei.store.presence import present

_ANSWER_SECONDS = 10.0


def describe_domain(root: str) -> dict[str, Any]:
    domain = open_domain(root)
    paths = domain.paths
    summary = dataclasses.asdict(inspect_domain(domain))
    coordinators = [coordinator.facts for coordinator in present(paths.coordinators)]
    leases = [{n: v for n, v in lease.facts.items() if n != "copy"} for lease in present(paths.leases)]
    producing = {name.partition(".")[2] for name in files.list_folder(paths.staging)}
    nodes = {coordinator["node"] for coordinator in coordinators}
    copies = (name.split(".") for name in files.list_folder(paths.plasma))
    in_plasma = {parts[2] for parts in copies if parts[1] in nodes}
    artifacts = [
        {
            "key": entry["artifact_key"],
            "state": entry["state"].value,
            "reason": entry["reason"],
            "size_bytes": entry["size_bytes"],
            **_label(domain, entry["artifact_key"]),
            "in_plasma": entry["state"] == "ready" and entry["artifact_key"] in in_plasma,
            "leases": sum(lease["key"] == entry["storage_name"] for lease in leases),
        }
        for entry in summary.pop("inventory")
    ]
    return {
        "host": socket.gethostname(),
        "root": paths.root,
        **summary,
        "coordinators": coordinators,
        "artifacts": artifacts,
        "leases": leases,
        "candidates": [ticket.facts | {"producing": ticket.name in producing} for ticket in present(paths.tickets)],
    }


def _label(domain: Domain, key: str) -> dict[str, Any]:
    return dict.fromkeys(("name", "dtype", "tp_size", "tp_rank")) | (files.read_note(domain.paths.label(key)) or {})


def describe_cluster() -> tuple[list[dict[str, Any]], list[str]]:
    """The domain of each coordinator in the connected cluster, and the names of those that gave no answer."""
    import ray

    names = [
        actor["name"]
        for actor in ray.util.list_named_actors(all_namespaces=True)
        if actor["namespace"] == NAMESPACE and actor["name"].startswith(NAME_PREFIX)
    ]
    calls: dict[str, Any] = {}
    for name in sorted(names):
        try:
            calls[name] = ray.get_actor(name, NAMESPACE).status.remote()
        except ValueError:
            continue  # it ended just now
    if calls:
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ANSWER_SECONDS)
    domains, silent = [], []
    for name, call in calls.items():
        try:
            domains.append(ray.get(call, timeout=0.1))
        except ray.exceptions.RayError:
            silent.append(name)
    return domains, silent
