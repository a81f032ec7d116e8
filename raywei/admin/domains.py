"""Running a function on every domain: those of a root on this node, and those of the connected cluster."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import DESCRIBED
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.contracts.failures import HostWeightError, HostWeightFailure
from raywei.settings import read_settings
from raywei.store import files, unpersisted
from raywei.store.domain import Domain, read_domain
from raywei.store.roots import root_of, stores_in
from raywei.transfer import directory

_PERSISTENCE_SECONDS = 5.0


class DomainRef(NamedTuple):
    host: str
    root: str
    instance_id: str
    nodes: tuple[str, ...]  # Ray's ids; several nodes may share a root

    def to_dict(self) -> dict[str, Any]:
        return {"host": self.host, "root": self.root, "nodes": list(self.nodes)}


def find_domains(root: str, *, cluster: bool = True, skipped: Container[str] = ()) -> tuple[list[DomainRef], list[str]]:
    """Return each domain once, and the problems that kept any from being found. It creates nothing.

    The nodes in `skipped` are not asked.
    """
    answers: dict[str, tuple[list[DomainRef], list[str]]] = {}
    problems = []
    if cluster and ray_private.connected_node():
        nodes = alive_nodes()
        known: dict[str, list[str]] = {node: [] for node in nodes if node not in skipped}
        for domain in directory.domains():
            known.get(domain.node, []).append(domain.root)
        answers, failures = on_nodes(_domains_with_default, known, 30.0)
        for node, failure in failures.items():
            if f"No module named '{__package__}" in failure.message:
                problems.append(f"{nodes[node]} cannot be reached: it runs an older raywei. Upgrade it.")
            elif known[node]:  # a node with no known domain, such as a head, may not even have raywei
                problems.append(f"{nodes[node]}: {failure.message}")
    refs: dict[str, DomainRef] = {}
    for node, (found, unreadable) in (*answers.items(), ("", _domains_in([root]))):
        problems += unreadable
        for ref in found:
            first = refs.get(ref.instance_id, ref)
            refs[ref.instance_id] = first._replace(nodes=(*first.nodes, node) if node else first.nodes)
    return sorted(refs.values()), list(dict.fromkeys(problems))


def on_domains(
    function: Callable[[Domain], Any], refs: list[DomainRef], seconds: float
) -> tuple[dict[DomainRef, Any], list[str]]:
    """Call `function` for each domain, on its node. Returns the results, and the problems of the other domains."""
    by_node: dict[str, list[DomainRef]] = {}
    for ref in refs:
        by_node.setdefault(ref.nodes[0] if ref.nodes else "", []).append(ref)
    here = by_node.pop("", [])
    calls = {node: (function, asked) for node, asked in by_node.items()}
    answers, silent = on_nodes(_call_each, calls, seconds) if calls else ({}, {})
    results, failures = (
        dict[DomainRef, Any](),
        {ref: failure for node, failure in silent.items() for ref in by_node[node]},
    )
    for values, failed in (*answers.values(), _call_each((function, here))):
        results |= values
        failures |= failed
    problems = [f"{ref.host}:{ref.root}: {failure.message}" for ref, failure in failures.items()]
    return dict(sorted(results.items(), key=lambda item: item[0])), problems


def await_new_artifacts(domain: Domain) -> None:
    """Give what loads have just made a moment to reach the disk. What takes longer is shown as being written."""
    unpersisted.await_persistence(domain.paths, None, _PERSISTENCE_SECONDS, at_most=_PERSISTENCE_SECONDS)


def _call_each(
    call: tuple[Callable[[Domain], Any], list[DomainRef]],
) -> tuple[dict[DomainRef, Any], dict[DomainRef, HostWeightFailure]]:
    function, refs = call  # one argument, because Ray makes no task of a functools.partial
    results, failures = {}, {}
    for ref in refs:
        try:
            with files.disk_errors(ref.root):
                domain = read_domain(ref.root)
                await_new_artifacts(domain)
                results[ref] = function(domain)
        except HostWeightError as error:
            failures[ref] = error.failure
    with contextlib.suppress(KVError):
        for node in {node for ref in refs for node in ref.nodes}:  # the function may have changed their domains
            ray_kv.delete(DESCRIBED + node)
    return results, failures


def _domains_with_default(roots: list[str]) -> tuple[list[DomainRef], list[str]]:
    return _domains_in([root_of(read_settings()), *roots])


def _domains_in(roots: list[str]) -> tuple[list[DomainRef], list[str]]:
    found, problems = [], []
    for root in {store for base in roots for store in stores_in(base)}:
        try:
            found.append(DomainRef(socket.gethostname(), root, read_domain(root).instance_id, ()))
        except HostWeightError as error:
            problems.append(f"{socket.gethostname()}: {error}")
    return found, problems
