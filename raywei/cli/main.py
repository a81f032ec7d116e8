"""The commands and their options. Exit codes: 0 done, 1 the cache or the cluster failed, 2 bad input."""

from __future__ import annotations

import importlib.metadata
import os
from typing import Annotated, Any

import typer

from raywei.cli import output, push, upkeep
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, Root, reporting
from raywei.cli.prewarm import prewarm
from raywei.cluster.link import end_coordinators
from raywei.cluster.status import describe_agreements, describe_domain, describe_domains
from raywei.contracts.failures import (
    bad_argument,
)
from raywei.settings import read_settings
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"raywei {importlib.metadata.version('raywei')}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert and split a model's weights once, then map them zero-copy in every rank."""


for command in (prewarm, *push.COMMANDS, *upkeep.COMMANDS):
    app.command()(command)


@app.command()
def ls(root: Root = None, as_json: Json = False) -> None:
    """List the artifacts in this node's store."""
    with reporting(as_json):
        folder = root_of(read_settings(root=root))
        domain = _describe(folder)
        result = {"root": folder, "artifacts": domain["artifacts"] if domain else []}
        (output.print_json if as_json else output.print_artifacts)(result)


@app.command()
def status(root: Root = None, address: Address = None, as_json: Json = False) -> None:
    """Show every node's store: its artifacts and lease holders, and the open elections and cohorts."""
    with reporting(as_json):
        settings = read_settings(root=root, address=address)
        own = _describe(root_of(settings))
        with joined(settings.address) as cluster:
            domains, problems = describe_domains() if cluster else ([], [])
            elections, cohorts = describe_agreements(domains) if cluster else ([], [])
        if own and all(domain["place"] != own["place"] for domain in domains):
            domains.insert(0, own)
        result = {
            "cluster": cluster,
            "domains": domains,
            "elections": elections,
            "cohorts": cohorts,
            "problems": problems,
        }
        (output.print_json if as_json else output.print_status)(result)
    if problems:
        raise typer.Exit(1)


@app.command()
def down(address: Address = None, as_json: Json = False) -> None:
    """End every coordinator, which frees raywei's plasma. Files and pins stay, and so do the tensors in use."""
    with reporting(as_json):
        with joined(read_settings(address=address).address) as cluster:
            result = {"cluster": cluster, "ended": end_coordinators() if cluster else []}
        (output.print_json if as_json else output.print_ended)(result)


def _describe(root: str) -> dict[str, Any] | None:
    """None for a store that does not exist yet, which looking must not create."""
    if os.path.exists(root) and not os.access(f"{root}/.", os.R_OK | os.X_OK):
        raise bad_argument(f"The root {root} is not a folder that this user can read.")
    return describe_domain(root) if os.path.exists(StorePaths(root).descriptor) else None


def main() -> None:
    app(prog_name="raywei")
