"""What a domain holds and who is using it, and what the cluster is agreeing on, as plain data."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections import defaultdict
from typing import Any

from raywei.cluster import directory
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.cluster.protocol.election import ELECTION
from raywei.cluster.protocol.journal import JOURNALS, SLIP, Entry
from raywei.cluster.protocol.tally import Tally
from raywei.cluster.protocol.world import Who
from raywei.contracts.failures import HostWeightError
from raywei.settings import read_settings
from raywei.store import files
from raywei.store.domain import Domain, open_domain
from raywei.store.inspection import inspect_domain
from raywei.store.paths import StorePaths
from raywei.store.presence import present
from raywei.store.roots import root_of

_ANSWER_SECONDS = 30.0


def describe_domain(root: str) -> dict[str, Any]:
    """It all comes from the store's files."""
    domain = open_domain(root)
    paths = domain.paths
    summary = dataclasses.asdict(inspect_domain(domain))
    coordinators = [coordinator.facts for coordinator in present(paths.coordinators)]
    leases = [{n: v for n, v in lease.facts.items() if n != "copy"} for lease in present(paths.leases)]
    writing = {name.partition(".")[2] for name in files.list_folder(paths.staging)}
    nodes = {coordinator["node"] for coordinator in coordinators}
    copies = (name.split(".") for name in files.list_folder(paths.plasma))
    in_plasma = {parts[2] for parts in copies if parts[1] in nodes}
    pins = files.list_folder(paths.pins)
    artifacts = [
        {
            "key": entry["artifact_key"],
            "state": entry["state"].value,
            "reason": entry["reason"],
            "size_bytes": entry["size_bytes"],
            **_label(domain, entry["artifact_key"]),
            "in_plasma": entry["state"] == "ready" and entry["artifact_key"] in in_plasma,
            "pinned": entry["storage_name"] in pins,
            "leases": sum(lease["key"] == entry["storage_name"] for lease in leases),
        }
        for entry in summary.pop("inventory")
    ]
    return {
        "host": socket.gethostname(),
        "root": paths.root,
        "place": domain.place,
        "nodes": [],
        **summary,
        "coordinators": coordinators,
        "artifacts": artifacts,
        "leases": leases,
        "candidates": [
            ticket.facts | {"ticket": ticket.name} | ({} if ticket.name in writing else {"work": "waiting"})
            for ticket in present(paths.tickets)
        ],
    }


def _label(domain: Domain, key: str) -> dict[str, Any]:
    return dict.fromkeys(("name", "dtype", "tp_size", "tp_rank")) | (files.read_note(domain.paths.label(key)) or {})


def describe_domains() -> tuple[list[dict[str, Any]], list[str]]:
    """Every domain in the connected cluster, and what kept any from being described. It starts no coordinator."""
    nodes = alive_nodes()
    known: dict[str, list[str]] = {node: [] for node in nodes}
    for site in directory.domains():
        known.get(site.node, []).append(site.root)
    domains: dict[str, dict[str, Any]] = {}
    problems = []
    for node, answer in on_nodes(_describe_roots, known, _ANSWER_SECONDS).items():
        # A node with no known domain, such as a head, may not even have raywei.
        for found in answer if not isinstance(answer, str) else [answer] if known[node] else []:
            if isinstance(found, str):
                problems.append(f"{nodes[node]}: {found}")
            else:
                domains.setdefault(found["place"], found)["nodes"].append(node)
    return sorted(domains.values(), key=lambda domain: (domain["host"], domain["root"])), problems


def _describe_roots(roots: list[str]) -> list[dict[str, Any] | str]:
    found: list[dict[str, Any] | str] = []
    for root in {root_of(read_settings()), *roots}:
        try:
            if os.path.exists(StorePaths(root).descriptor):
                found.append(describe_domain(root))
        except HostWeightError as error:
            found.append(str(error))
    return found


def describe_agreements(domains: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The open elections and cohort rounds, less those that all their parties have left or died in."""
    slots: dict[str, dict[int, Entry]] = defaultdict(dict)
    for key, entry in directory.board.items(JOURNALS).items():
        journal, _, leaf = key.rpartition("/")
        if SLIP not in leaf:
            slots[journal][int(leaf.rpartition(".")[2])] = entry
    nodes, tickets = alive_nodes(), {d["place"]: {c["ticket"] for c in d["candidates"]} for d in domains}

    def party(who: Who) -> dict[str, Any] | None:
        if who.node not in nodes or who.ticket not in tickets.get(who.place, [who.ticket]):
            return None
        pulse = directory.board.read([who.pulse])[0] or [0, "Starting", 0, 0]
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
