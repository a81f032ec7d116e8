"""`raywei doctor`."""

from __future__ import annotations

import contextlib
from typing import Any

import typer

from raywei.cli import output
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, Root, reporting

_STYLES = {"ok": None, "warning": "yellow", "error": "red"}


def doctor(root: Root = None, address: Address = None, as_json: Json = False) -> None:
    """Check each node, and say how to mend what is wrong. It changes nothing."""
    from raywei.admin.doctor.checks import examine_cluster, examine_here
    from raywei.contracts.failures import BadInputError
    from raywei.settings import read_settings

    with reporting(as_json):
        with contextlib.suppress(BadInputError):  # it is among the findings
            address = read_settings(address=address).address
        with joined(address) as cluster:
            nodes = examine_cluster(root) if cluster else examine_here(root)
        ok = all(finding["level"] != "error" for node in nodes for finding in node["findings"])
        (output.print_json if as_json else _print_findings)({"cluster": cluster, "ok": ok, "nodes": nodes})
    if not ok:
        raise typer.Exit(1)


def _print_findings(result: dict[str, Any]) -> None:
    output.say(f"Ray cluster: {result['cluster'] or 'none, so only this node is checked'}")
    for node in result["nodes"]:
        output.say()
        output.say(output.node_name(node["host"], node["node"]), style="bold")
        for finding in node["findings"]:
            level, check = finding["level"], finding["check"].replace("_", " ")
            output.say(f"  {level:8} {check:14} {finding['message']}", style=_STYLES[level])
            if finding["mend"]:
                output.say(f"{'':26}Mend: {finding['mend']}")
    levels = [finding["level"] for node in result["nodes"] for finding in node["findings"]]
    errors, warnings = (output.count(levels.count(level), level) for level in ("error", "warning"))
    output.say()
    output.say(f"{errors} and {warnings} on {output.count(len(result['nodes']), 'node')}.")
