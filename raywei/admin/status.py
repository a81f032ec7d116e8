"""What a domain holds and who is using it, and what the cluster is agreeing on, as plain data. It changes nothing."""

from __future__ import annotations

import dataclasses
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from raywei.admin.domains import find_sites, on_sites
from raywei.admin.numa_residency import measure_residency
from raywei.cluster.kv import board
from raywei.cluster.nodes import alive_nodes
from raywei.consensus.election import ELECTION
from raywei.consensus.environment import Who
from raywei.consensus.journal import JOURNALS, SLIP, Entry
from raywei.consensus.round_state import Tally
from raywei.contracts.reports import ArtifactInventoryEntry
from raywei.store import files
from raywei.store.domain import Domain, read_domain
from raywei.store.inspection import inspect_domain
from raywei.store.liveness import present
from raywei.store.slow_loads import slow_starts

ANSWER_SECONDS = 30.0


def describe_domain(root: str) -> dict[str, Any]:
    with files.disk_errors(root):
        return _describe(read_domain(root))


def describe_domains(root: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Those of `root` and of the connected cluster, and what kept any from being described."""
    sites, unfound = find_sites(root)
    described, problems = on_sites(_describe_and_measure, sites, ANSWER_SECONDS)
    return [domain | {"nodes": list(site.nodes)} for site, domain in described.items()], unfound + problems


def describe_leases(domain: Domain, prefix: str = "") -> list[dict[str, Any]]:
    leases = present(domain.paths.leases, prefix, sweep=False)
    return [{name: value for name, value in lease.facts.items() if name != "copy"} for lease in leases]


def describe_artifacts(
    domain: Domain, inventory: Iterable[ArtifactInventoryEntry], leases: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    paths = domain.paths
    nodes = {coordinator.facts["node"] for coordinator in present(paths.coordinators, sweep=False)}
    copies = (name.split(".") for name in files.list_folder(paths.plasma))
    in_plasma = {parts[2] for parts in copies if len(parts) > 2 and parts[1] in nodes}
    pins, leased = set(files.list_folder(paths.pins)), Counter(lease["key"] for lease in leases)
    return [
        {
            "key": entry.artifact_key,
            "domain_id": domain.descriptor.domain_id,
            "state": entry.state.value,
            "reason": entry.reason,
            "size_bytes": entry.size_bytes,
            **_label(domain, entry.artifact_key),
            "in_plasma": entry.state == "ready" and entry.artifact_key in in_plasma,
            "pinned": entry.storage_name in pins,
            "leases": leased[entry.storage_name],
        }
        for entry in inventory
    ]


def describe_starts(domain: Domain, prefix: str = "") -> list[dict[str, Any]]:
    starts = (start for start in slow_starts(domain.paths) if start["key"].startswith(prefix))
    return [start | {"name": _label(domain, start["key"])["name"]} for start in starts]


def _describe(domain: Domain) -> dict[str, Any]:
    paths, inspection, leases = domain.paths, inspect_domain(domain), describe_leases(domain)
    summary = {field.name: getattr(inspection, field.name) for field in dataclasses.fields(inspection)}
    artifacts = describe_artifacts(domain, summary.pop("inventory"), leases)
    writing = {name.partition(".")[2] for name in files.list_folder(paths.staging)}
    return {
        "host": socket.gethostname(),
        "root": paths.root,
        "place": domain.place,
        "nodes": [],
        **summary,
        "eviction": domain.limits.eviction,
        "keep_free_fraction": domain.upkeep.keep_free_fraction,
        "scrub_bytes_per_second": domain.upkeep.scrub_bytes_per_second,
        "coordinators": [coordinator.facts for coordinator in present(paths.coordinators, sweep=False)],
        "artifacts": artifacts,
        "leases": leases,
        "candidates": [
            ticket.facts | {"ticket": ticket.name} | ({} if ticket.name in writing else {"work": "waiting"})
            for ticket in present(paths.tickets, sweep=False)
        ],
        "slow_starts": describe_starts(domain),
    }


def _describe_and_measure(domain: Domain) -> dict[str, Any]:
    described, shares = _describe(domain), measure_residency(domain)
    for artifact in described["artifacts"]:
        artifact["numa_residency"] = shares.get(artifact["key"]) if artifact["state"] == "ready" else None
    return described


def _label(domain: Domain, key: str) -> dict[str, Any]:
    return dict.fromkeys(("name", "dtype", "tp_size", "tp_rank")) | (files.read_note(domain.paths.label(key)) or {})


def describe_agreements(domains: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The open elections and cohort rounds, less those that all their parties have left or died in."""
    slots: dict[str, dict[int, Entry]] = defaultdict(dict)
    for key, entry in board.items(JOURNALS).items():
        journal, _, leaf = key.rpartition("/")
        if SLIP not in leaf:
            slots[journal][int(leaf.rpartition(".")[2])] = entry
    nodes, tickets = alive_nodes(), {d["place"]: {c["ticket"] for c in d["candidates"]} for d in domains}

    def party(who: Who) -> dict[str, Any] | None:
        if who.node not in nodes or who.ticket not in tickets.get(who.place, [who.ticket]):
            return None
        pulse = board.read([who.pulse])[0] or [0, "Starting", 0, 0]
        progress = dict(zip(("doing", "done", "total"), pulse[1:], strict=False))
        return {"host": who.host, "pid": who.pid, "node": who.node, **progress}

    elections, rounds = [], []
    for journal, found in slots.items():
        entries = [found[slot] for slot in sorted(found)]
        if len(entries) != max(found) + 1:
            continue  # it is expiring, or grew while it was listed
        if journal.startswith(JOURNALS + ELECTION):
            if entries[-1]["kind"] != "end" and (holder := party(Who(*entries[0]["who"]))):
                elections.append({"purpose": entries[0]["purpose"].split()[0], "keys": entries[0]["keys"], **holder})
            continue
        (tally := Tally()).fold(entries)
        living = [] if tally.decided else [(member, party(member.who)) for member in tally.members.values()]
        if members := [{"rank": member.rank, **facts} for member, facts in living if facts]:
            members.sort(key=lambda member: member["rank"])
            rounds.append({"id": tally.cohort, "members": members, "missing_ranks": tally.missing})
    return elections, rounds
