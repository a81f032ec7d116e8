"""Running the checks on each node, after asking it for its version with code that does not need raywei."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raywei.admin.doctor import disks, memory
from raywei.admin.doctor.findings import DoctorFinding
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import NAME_PREFIX, NAMESPACE
from raywei.cluster.kv import PROTOCOL
from raywei.cluster.nodes import Node, alive_nodes, on_nodes
from raywei.contracts.failures import HostWeightError
from raywei.settings import Settings, misspelt_variables, read_settings
from raywei.store.roots import root_of
from raywei.transfer import directory

_ANSWER_SECONDS = 30.0
_UNKNOWN = "of unknown version"
_LOOK_AT_THE_NODE = "See whether the node can start a worker: `ray status`, and raylet.out in its Ray log folder."


class NodeCheck(NamedTuple):
    root: str | None  # as the command was given it
    more_roots: set[str]  # that are known to be used there
    object_store_bytes: int | None


def examine_here(root: str | None) -> list[dict[str, Any]]:
    version = DoctorFinding("version", "ok", f"raywei {_version_probe()(None)[0]}.")
    return [_describe(socket.gethostname(), None, [version, *_examine(NodeCheck(root, set(), None))])]


def examine_cluster(root: str | None) -> list[dict[str, Any]]:
    nodes, ours = alive_nodes(), _version_probe()(None)[0]
    findings, visits = {node: list[DoctorFinding]() for node in nodes}, {}
    versions, silent = on_nodes(_version_probe(), dict.fromkeys(nodes), _ANSWER_SECONDS)
    for node, failure in silent.items():
        findings[node].append(
            DoctorFinding("version", "error", f"It ran no task: {failure.message}", _LOOK_AT_THE_NODE)
        )
    for node, answer in versions.items():
        findings[node].append(_judge_version(nodes[node], answer, ours))
        if answer[0] and (answer[0] == ours or _UNKNOWN in (answer[0], ours)):
            visits[node] = NodeCheck(root, set(), int(nodes[node].resources.get("object_store_memory", 0)))
    for ref in directory.domains():
        if ref.node in visits and root is None:
            visits[ref.node].more_roots.add(re.sub("/numa[0-9]+$", "", ref.root))
    own = ray_private.connected_node() or ""
    settings, of_settings = _read_settings(root)  # this shell's, which need not be the raylet's
    if own in visits:
        visits[own].more_roots.add(root_of(settings))
    examined, failures = on_nodes(_examine, visits, _ANSWER_SECONDS)
    for node, found in examined.items():
        findings[node] += found
    for node, failure in failures.items():
        message = f"Its checks did not run: {failure.message}"
        findings[node].append(DoctorFinding("version", "error", message, _LOOK_AT_THE_NODE))
    if own in findings:
        findings[own] += [finding for finding in of_settings if finding not in findings[own]]
    for node, finding in _coordinators(nodes):
        findings[node].append(finding)
    return [_describe(node.host, node.id, findings[node.id]) for node in sorted(nodes.values(), key=str)]


def _describe(host: str, node: str | None, findings: list[DoctorFinding]) -> dict[str, Any]:
    return {"host": host, "node": node, "findings": [finding._asdict() for finding in findings]}


def _version_probe() -> Callable[[None], tuple[str | None, str | None]]:
    """Return a task that gives the version, or the import error. It is nested so that Ray pickles it by value."""
    unknown = _UNKNOWN

    def probe(_: None) -> tuple[str | None, str | None]:
        import importlib.metadata

        try:
            importlib.import_module("raywei.settings")  # which needs its dependencies too
            return importlib.metadata.version("raywei"), None
        except importlib.metadata.PackageNotFoundError:  # it came by a runtime_env, or from a checkout
            return unknown, None
        except Exception as fault:
            return None, str(fault)

    return probe


def _judge_version(node: Node, answer: tuple[str | None, str | None], ours: str | None) -> DoctorFinding:
    version, fault = answer
    package = "raywei" if ours == _UNKNOWN else f"raywei {ours}"
    mend = f"Install {package} from its wheel or repository in the Python that runs Ray there, or in the node's image."
    if version is None and not (node.resources.get("CPU") or node.resources.get("GPU")):
        return DoctorFinding("version", "warning", f"raywei cannot be imported ({fault}), but no rank runs here.", mend)
    if version is None:
        return DoctorFinding("version", "error", f"raywei cannot be imported: {fault}.", mend)
    if version != ours and _UNKNOWN not in (version, ours):
        return DoctorFinding("version", "error", f"It has raywei {version}, not this command's {ours}.", mend)
    return DoctorFinding("version", "ok", f"raywei {version}.")


def _coordinators(nodes: dict[str, Node]) -> Iterator[tuple[str, DoctorFinding]]:
    import ray

    for actor in ray.util.list_named_actors(all_namespaces=True):
        named = re.match(f"{NAME_PREFIX}v([0-9]+)-(.*)", actor["name"])
        if actor["namespace"] == NAMESPACE and named and int(named[1]) != PROTOCOL:
            node = next((node for node in nodes if node[:16] in named[2]), ray_private.connected_node() or min(nodes))
            message = (
                f"{actor['name']} speaks protocol {named[1]}, not {PROTOCOL}. Each version keeps its own copies in "
                "plasma, and holds its own elections."
            )
            yield (
                node,
                DoctorFinding("coordinators", "warning", message, "Once all nodes are upgraded, run `raywei down`."),
            )


def _read_settings(root: str | None) -> tuple[Settings, list[DoctorFinding]]:
    findings = [
        DoctorFinding("settings", "warning", f"{variable} is set, and means nothing.", f"Rename it to {meant}.")
        for variable, meant in misspelt_variables().items()
    ]
    try:
        return read_settings(root=root), findings
    except HostWeightError as error:
        mend = "Correct it, or remove it for the default. The other checks here assume the default settings."
        return Settings.model_validate({"root": root or None}), [
            *findings,
            DoctorFinding("settings", "error", str(error), mend),
        ]


def _examine(visit: NodeCheck) -> list[DoctorFinding]:
    settings, findings = _read_settings(visit.root)
    # A node that has not been used yet is judged by the root that it would make.
    roots = sorted({root_of(settings), *filter(os.path.lexists, visit.more_roots)})
    domains = []
    for root in roots:
        of_root, found = disks.check_root(root)
        domains += of_root
        findings += found
    return [*findings, *memory.check_memory(settings, domains, visit.object_store_bytes), *memory.check_numa(settings)]
