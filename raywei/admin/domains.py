"""Running a function on every domain: those of a root on this node, and those of the connected cluster."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from raywei.cluster import ray_private
from raywei.cluster.nodes import alive_nodes, on_nodes
from raywei.contracts.failures import HostWeightError
from raywei.settings import read_settings
from raywei.store import files
from raywei.store.domain import Domain, read_domain
from raywei.store.roots import root_of, stores_in
from raywei.transfer import directory


class DomainRef(NamedTuple):
    host: str
    root: str
    instance_id: str
    nodes: tuple[str, ...]  # Ray's ids; several nodes may share a root


def find_domains(root: str, *, cluster: bool = True) -> tuple[list[DomainRef], list[str]]:
    """Each domain once, and what kept any from being found. It creates nothing."""
    refs: dict[str, DomainRef] = {}
    problems: list[str] = []
    answers: dict[str, list[DomainRef | str]] = {}
    if cluster and ray_private.connected_node():
        nodes = alive_nodes()
        known: dict[str, list[str]] = {node: [] for node in nodes}
        for process_id in directory.domains():
            known.get(process_id.node, []).append(process_id.root)
        for node, answer in on_nodes(_domains_with_default, known, 30.0).items():
            if not isinstance(answer, str):
                answers[node] = answer
            elif known[node]:  # a node with no known domain, such as a head, may not even have raywei
                problems.append(f"{nodes[node]}: {answer}")
    for node, found in (*answers.items(), ("", _domains_in([root]))):
        for ref in found:
            if isinstance(ref, str):
                problems.append(ref)
            else:
                first = refs.get(ref.instance_id, ref)
                refs[ref.instance_id] = first._replace(nodes=(*first.nodes, node) if node else first.nodes)
    return sorted(refs.values()), list(dict.fromkeys(problems))


def on_domains(
    function: Callable[[Domain], Any], refs: list[DomainRef], seconds: float
) -> tuple[dict[DomainRef, Any], list[str]]:
    """What `function` gave for each domain, called on its node, and why the others gave nothing."""
    by_node: dict[str, list[DomainRef]] = {}
    for ref in refs:
        by_node.setdefault(ref.nodes[0] if ref.nodes else "", []).append(ref)
    here = by_node.pop("", [])
    visits = {node: (function, asked) for node, asked in by_node.items()}
    answers = on_nodes(_visit, visits, seconds) if visits else {}
    results, problems = {}, []
    for asked, got in (*((by_node[node], got) for node, got in answers.items()), (here, _visit((function, here)))):
        pairs = [(None, got)] * len(asked) if isinstance(got, str) else got
        for ref, (value, fault) in zip(asked, pairs, strict=True):
            if fault is None:
                results[ref] = value
            else:
                problems.append(f"{ref.host}:{ref.root}: {fault}")
    return dict(sorted(results.items(), key=lambda item: item[0])), problems


def _visit(visit: tuple[Callable[[Domain], Any], list[DomainRef]]) -> list[tuple[Any, str | None]]:
    function, refs = visit  # an argument, because Ray makes no task of a functools.partial
    answers: list[tuple[Any, str | None]] = []
    for ref in refs:
        try:
            with files.disk_errors(ref.root):
                answers.append((function(read_domain(ref.root)), None))
        except HostWeightError as error:
            answers.append((None, str(error)))
    return answers


def _domains_with_default(roots: list[str]) -> list[DomainRef | str]:
    return _domains_in([root_of(read_settings()), *roots])


def _domains_in(roots: list[str]) -> list[DomainRef | str]:
    found: list[DomainRef | str] = []
    for root in {store for base in roots for store in stores_in(base)}:
        try:
            found.append(DomainRef(socket.gethostname(), root, read_domain(root).instance_id, ()))
        except HostWeightError as error:
            found.append(f"{socket.gethostname()}: {error}")
    return found
