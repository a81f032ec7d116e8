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


class Site(NamedTuple):
    host: str
    root: str
    place: str
    nodes: tuple[str, ...]  # Ray's ids; several nodes may share a root


def find_sites(root: str, *, cluster: bool = True) -> tuple[list[Site], list[str]]:
    """Each domain once, and what kept any from being found. It creates nothing."""
    sites: dict[str, Site] = {}
    problems: list[str] = []
    answers: dict[str, list[Site | str]] = {}
    if cluster and ray_private.connected_node():
        nodes = alive_nodes()
        known: dict[str, list[str]] = {node: [] for node in nodes}
        for who in directory.domains():
            known.get(who.node, []).append(who.root)
        for node, answer in on_nodes(_sites_with_default, known, 30.0).items():
            if not isinstance(answer, str):
                answers[node] = answer
            elif known[node]:  # a node with no known domain, such as a head, may not even have raywei
                problems.append(f"{nodes[node]}: {answer}")
    for node, found in (*answers.items(), ("", _sites([root]))):
        for site in found:
            if isinstance(site, str):
                problems.append(site)
            else:
                first = sites.get(site.place, site)
                sites[site.place] = first._replace(nodes=(*first.nodes, node) if node else first.nodes)
    return sorted(sites.values()), list(dict.fromkeys(problems))


def on_sites(function: Callable[[Domain], Any], sites: list[Site], seconds: float) -> tuple[dict[Site, Any], list[str]]:
    """What `function` gave for each domain, called on its node, and why the others gave nothing."""
    by_node: dict[str, list[Site]] = {}
    for site in sites:
        by_node.setdefault(site.nodes[0] if site.nodes else "", []).append(site)
    here = by_node.pop("", [])
    visits = {node: (function, asked) for node, asked in by_node.items()}
    answers = on_nodes(_visit, visits, seconds) if visits else {}
    results, problems = {}, []
    for asked, got in (*((by_node[node], got) for node, got in answers.items()), (here, _visit((function, here)))):
        pairs = [(None, got)] * len(asked) if isinstance(got, str) else got
        for site, (value, fault) in zip(asked, pairs, strict=True):
            if fault is None:
                results[site] = value
            else:
                problems.append(f"{site.host}:{site.root}: {fault}")
    return dict(sorted(results.items(), key=lambda item: item[0])), problems


def _visit(visit: tuple[Callable[[Domain], Any], list[Site]]) -> list[tuple[Any, str | None]]:
    function, sites = visit  # an argument, because Ray makes no task of a functools.partial
    answers: list[tuple[Any, str | None]] = []
    for site in sites:
        try:
            with files.disk_errors(site.root):
                answers.append((function(read_domain(site.root)), None))
        except HostWeightError as error:
            answers.append((None, str(error)))
    return answers


def _sites_with_default(roots: list[str]) -> list[Site | str]:
    return _sites([root_of(read_settings()), *roots])


def _sites(roots: list[str]) -> list[Site | str]:
    found: list[Site | str] = []
    for root in {store for base in roots for store in stores_in(base)}:
        try:
            found.append(Site(socket.gethostname(), root, read_domain(root).place, ()))
        except HostWeightError as error:
            found.append(f"{socket.gethostname()}: {error}")
    return found
