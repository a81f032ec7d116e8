"""The data of `raywei status` and `ls`: artifacts, leases, elections and cohort rounds. It changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from raywei.admin.domains import await_new_artifacts, find_domains, on_domains
from raywei.admin.holders import ancestors_of
from raywei.admin.idle_nodes import IdleNodes
from raywei.admin.numa_residency import measure_residency
from raywei.admin.revisions import Revisions
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import NAMESPACE
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_nodes
from raywei.common.deadline import result_of
from raywei.common.progress import Heartbeat
from raywei.consensus.election_service import ElectionService
from raywei.consensus.environment import ProcessId, drive
from raywei.consensus.journal import BALLOT, JOURNALS, JournalEntry
from raywei.consensus.round import COHORT
from raywei.consensus.round_state import RoundState
from raywei.consensus.session import Session
from raywei.contracts.reports import ArtifactInventoryEntry
from raywei.coordinator.elections import open_elections
from raywei.coordinator.ledger import LeaseLedger
from raywei.store import files
from raywei.store.domain import Domain, read_domain
from raywei.store.inspection import inspect_domain
from raywei.store.labels import read_label
from raywei.store.liveness import live_records
from raywei.store.slow_loads import slow_loads

ANSWER_SECONDS = 30.0
_COORDINATOR_SECONDS = 3.0


def describe_domain(root: str) -> dict[str, Any]:
    with files.disk_errors(root):
        await_new_artifacts(domain := read_domain(root))
        return _describe(domain, describe_leases(domain))


def describe_domains(root: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Describe the domains of `root` and of the connected cluster. Also returns why any could not be described."""
    idle = IdleNodes()
    refs, unfound = find_domains(root, skipped=idle.described)
    described, problems = on_domains(_describe_and_measure, refs, ANSWER_SECONDS)
    domains = [domain | {"nodes": list(ref.nodes)} for ref, domain in described.items()]
    idle.remember(domains, unfound + problems)
    return idle.added_to(domains), unfound + problems


def describe_leases(domain: Domain, prefix: str = "") -> list[dict[str, Any]]:
    return _public(
        lease for lease in LeaseLedger(domain.paths, sweep=False).leases() if lease["key"].startswith(prefix)
    )


def _public(leases: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    public = ({name: value for name, value in lease.items() if name != "copy"} for lease in leases)
    return [lease | {"ancestors": ancestors_of(lease)} for lease in public]


def describe_artifacts(
    domain: Domain, inventory: Iterable[ArtifactInventoryEntry], leases: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    paths, revisions = domain.paths, Revisions(domain.paths)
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
            **revisions.describe(entry.artifact_key),
            "in_plasma": entry.state == "ready" and entry.artifact_key in in_plasma,
            "pinned": entry.storage_name in pins,
            "leases": leased[entry.storage_name],
        }
        for entry in inventory
    ]


def describe_starts(domain: Domain, prefix: str = "") -> list[dict[str, Any]]:
    starts = (start for start in slow_loads(domain.paths) if start["key"].startswith(prefix))
    return [start | {"name": read_label(domain.paths, start["key"]).name} for start in starts]


def _describe(domain: Domain, leases: list[dict[str, Any]]) -> dict[str, Any]:
    paths, inspection = domain.paths, inspect_domain(domain)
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
            record.facts | {"ticket": record.name} | ({} if record.name in writing else {"work": "waiting"})
            for record in live_records(paths.sessions, sweep=False)
        ],
        "slow_starts": describe_starts(domain),
    }


def _describe_and_measure(domain: Domain) -> dict[str, Any]:
    if report := _ask_coordinator(domain):
        leases, elections = _public(report["leases"]), report["elections"]
    else:
        leases, elections = describe_leases(domain), []
        if ray_private.connected_node():
            service = ElectionService(Session(ray_kv, None, {}, ANSWER_SECONDS, 0))
            with contextlib.suppress(KVError):
                elections = drive(open_elections(service, domain.paths))
    described, shares = _describe(domain, leases), measure_residency(domain)
    described |= {"elections": elections, "reported_by": "coordinator" if report else "store"}
    for artifact in described["artifacts"]:
        artifact["numa_residency"] = shares.get(artifact["key"]) if artifact["state"] == "ready" else None
    return described


def _ask_coordinator(domain: Domain) -> dict[str, Any] | None:
    """Return the coordinator's status, or None if it is not running or is silent. Asking must not start one."""
    if ray_private.connected_node():
        import ray

        for record in live_records(domain.paths.coordinators, sweep=False):
            with contextlib.suppress(Exception):  # it has just ended, or is of another release
                answer: Any = ray.get_actor(record.facts["name"], NAMESPACE).status.remote().future()
                return dict(result_of(answer, _COORDINATOR_SECONDS))
    return None


def describe_elections_and_cohorts(domains: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Merge the domains' accounts of their elections, and read the open cohort rounds. The dead are left out."""
    nodes, sessions = alive_nodes(), {d["place"]: {c["ticket"] for c in d["candidates"]} for d in domains}

    def describe(process: ProcessId) -> dict[str, Any] | None:
        if process.node not in nodes or process.session_id not in sessions.get(
            process.instance_id, [process.session_id]
        ):
            return None
        latest = Heartbeat(**ray_kv.read([process.heartbeat_key])[0] or {})
        progress = {"doing": latest.label, "done": latest.done, "total": latest.total}
        return {"host": process.host, "pid": process.pid, "node": process.node, **progress}

    terms = defaultdict(list)
    for term in (term for domain in domains for term in domain["elections"]):
        terms[term["election"], term["term"]].append(term)
    elections, rounds = [], []
    for first, *others in terms.values():
        if holder := describe(ProcessId(**first["holder"])):
            facts = {name: first[name] for name in ("purpose", "keys", "term", "failures")}
            elections.append(facts | holder | {"waiting": sum(term["waiting"] for term in (first, *others))})
    for state in _cohort_rounds():
        living = [(member, describe(member.process)) for member in state.roster]
        if members := [{"rank": member.rank, **facts} for member, facts in living if facts]:
            rounds.append({"id": state.cohort, "members": members, "missing_ranks": state.missing})
    return elections, rounds


def _cohort_rounds() -> Iterator[RoundState]:
    """Yield the rounds in Ray's key-value store that have no verdict yet."""
    journals: dict[str, dict[int, JournalEntry]] = defaultdict(dict)
    for key, entry in ray_kv.items(JOURNALS + COHORT).items():
        journal, _, leaf = key.rpartition("/")
        if BALLOT not in leaf:
            journals[journal][int(leaf.rpartition(".")[2])] = entry
    for slots in journals.values():
        if len(slots) == max(slots) + 1:  # else it is expiring, or grew while it was listed
            (state := RoundState()).fold([slots[slot] for slot in sorted(slots)])
            if not state.decided:
                yield state
