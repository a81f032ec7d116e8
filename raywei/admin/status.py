"""What a domain holds and who is using it, and what the cluster is agreeing on, as plain data. It changes nothing."""

from __future__ import annotations

import dataclasses
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from raywei.admin.domains import find_domains, on_domains
from raywei.admin.numa_residency import measure_residency
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_nodes
from raywei.consensus.election import ELECTION
from raywei.consensus.environment import ProcessId
from raywei.consensus.journal import BALLOT, JOURNALS, JournalEntry
from raywei.consensus.round_state import RoundState
from raywei.contracts.reports import ArtifactInventoryEntry
from raywei.store import files
from raywei.store.domain import Domain, read_domain
from raywei.store.inspection import inspect_domain
from raywei.store.liveness import live_records
from raywei.store.slow_loads import slow_loads

ANSWER_SECONDS = 30.0


def describe_domain(root: str) -> dict[str, Any]:
    with files.disk_errors(root):
        return _describe(read_domain(root))


def describe_domains(root: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Those of `root` and of the connected cluster, and what kept any from being described."""
    refs, unfound = find_domains(root)
    described, problems = on_domains(_describe_and_measure, refs, ANSWER_SECONDS)
    return [domain | {"nodes": list(ref.nodes)} for ref, domain in described.items()], unfound + problems


def describe_leases(domain: Domain, prefix: str = "") -> list[dict[str, Any]]:
    leases = live_records(domain.paths.leases, prefix, sweep=False)
    return [{name: value for name, value in lease.facts.items() if name != "copy"} for lease in leases]


def describe_artifacts(
    domain: Domain, inventory: Iterable[ArtifactInventoryEntry], leases: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    paths = domain.paths
    nodes = {coordinator.facts["node"] for coordinator in live_records(paths.coordinators, sweep=False)}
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
    starts = (start for start in slow_loads(domain.paths) if start["key"].startswith(prefix))
    return [start | {"name": _label(domain, start["key"])["name"]} for start in starts]


def _describe(domain: Domain) -> dict[str, Any]:
    paths, inspection, leases = domain.paths, inspect_domain(domain), describe_leases(domain)
    summary = {field.name: getattr(inspection, field.name) for field in dataclasses.fields(inspection)}
    artifacts = describe_artifacts(domain, summary.pop("inventory"), leases)
    writing = {name.partition(".")[2] for name in files.list_folder(paths.staging)}
    return {
        "host": socket.gethostname(),
        "root": paths.root,
        "place": domain.instance_id,
        "nodes": [],
        **summary,
        "eviction": domain.limits.eviction,
        "keep_free_fraction": domain.maintenance.keep_free_fraction,
        "scrub_bytes_per_second": domain.maintenance.scrub_bytes_per_second,
        "coordinators": [coordinator.facts for coordinator in live_records(paths.coordinators, sweep=False)],
        "artifacts": artifacts,
        "leases": leases,
        "candidates": [
            session_id.facts | {"ticket": session_id.name} | ({} if session_id.name in writing else {"work": "waiting"})
            for session_id in live_records(paths.sessions, sweep=False)
        ],
        "slow_starts": describe_starts(domain),
    }


def _describe_and_measure(domain: Domain) -> dict[str, Any]:
    described, shares = _describe(domain), measure_residency(domain)
    for artifact in described["artifacts"]:
        artifact["numa_residency"] = shares.get(artifact["key"]) if artifact["state"] == "ready" else None
    return described


def _label(domain: Domain, key: str) -> dict[str, Any]:
    return dict.fromkeys(("name", "dtype", "tp_size", "tp_rank")) | (files.read_sidecar(domain.paths.label(key)) or {})


def describe_agreements(domains: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The open elections and cohort rounds, less those that all their parties have left or died in."""
    slots: dict[str, dict[int, JournalEntry]] = defaultdict(dict)
    for key, entry in ray_kv.items(JOURNALS).items():
        journal, _, leaf = key.rpartition("/")
        if BALLOT not in leaf:
            slots[journal][int(leaf.rpartition(".")[2])] = entry
    nodes, sessions = alive_nodes(), {d["place"]: {c["ticket"] for c in d["candidates"]} for d in domains}

    def party(process_id: ProcessId) -> dict[str, Any] | None:
        if process_id.node not in nodes or process_id.session_id not in sessions.get(
            process_id.instance_id, [process_id.session_id]
        ):
            return None
        heartbeat = ray_kv.read([process_id.heartbeat])[0] or [0, "Starting", 0, 0]
        progress = dict(zip(("doing", "done", "total"), heartbeat[1:], strict=False))
        return {"host": process_id.host, "pid": process_id.pid, "node": process_id.node, **progress}

    elections, rounds = [], []
    for journal, found in slots.items():
        entries = [found[slot] for slot in sorted(found)]
        if len(entries) != max(found) + 1:
            continue  # it is expiring, or grew while it was listed
        if journal.startswith(JOURNALS + ELECTION):
            if entries[-1]["kind"] != "end" and (holder := party(ProcessId(*entries[0]["who"]))):
                elections.append({"purpose": entries[0]["purpose"].split()[0], "keys": entries[0]["keys"], **holder})
            continue
        (state := RoundState()).fold(entries)
        living = [] if state.decided else [(member, party(member.process_id)) for member in state.members.values()]
        if members := [{"rank": member.rank, **facts} for member, facts in living if facts]:
            members.sort(key=lambda member: member["rank"])
            rounds.append({"id": state.cohort, "members": members, "missing_ranks": state.missing})
    return elections, rounds
