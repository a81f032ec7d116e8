"""The commands and their options. Exit codes: 0 done, 1 the cache or the cluster failed, 2 bad input."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.cluster import joined, joined_or_embedded
from raywei.cluster.status import describe_cluster, describe_domain
from raywei.contracts.failures import BadInputError, HostWeightError, bad_argument
from raywei.models.prewarm import prewarm as warm
from raywei.models.request import Request
from raywei.runtime.stores import root_of
from raywei.settings import read_settings, read_yaml
from raywei.store.paths import StorePaths

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Root = Annotated[str | None, typer.Option(help="The store's folder.", show_default="RAYWEI_ROOT, else ~/.cache/raywei")]
Address = Annotated[
    str | None, typer.Option(help="The Ray head, as host:port.", show_default="the one that ray.init() would join")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"raywei {importlib.metadata.version('raywei')}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert and split a model's weights once, then map them zero-copy in every rank."""


@app.command()
def prewarm(
    source: Annotated[str, typer.Argument(help="A Hub id, a folder or one file.")],
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, fp32 or fp64.", show_default="as saved")] = None,
    tp: Annotated[int, typer.Option(help="The tensor-parallel size.")] = 1,
    tp_plan: Annotated[Path | None, typer.Option(help="A YAML or JSON plan, for models not named like Llama.")] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Where in the source the weights are, such as unet.")] = None,
    variant: Annotated[str | None, typer.Option(help="The weights' variant, such as fp16.")] = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Convert and split a checkpoint for all ranks, so that their first load is a hit."""
    with _reporting(as_json):
        started, settings = time.monotonic(), read_settings(root=root, address=address)
        plan = None if tp_plan is None else read_yaml(str(tp_plan), "The plan")
        request = Request(source, dtype, tp, plan, revision, subfolder, variant)
        with joined_or_embedded(settings.address) as cluster, output.progress_bars():
            # An embedded Ray's plasma ends with this command, so staging there would be wasted.
            warmed = warm(
                request, settings if cluster else settings.model_copy(update={"carrier": "file", "address": None})
            )
        result = {
            "source": source,
            "root": root_of(settings),
            "cluster": cluster,
            "seconds": round(time.monotonic() - started, 3),
            "artifacts": [artifact._asdict() for artifact in warmed],
        }
        (output.print_json if as_json else output.print_prewarmed)(result)


@app.command()
def ls(root: Root = None, as_json: Json = False) -> None:
    """List the artifacts in this node's store."""
    with _reporting(as_json):
        folder = root_of(read_settings(root=root))
        domain = _describe(folder)
        result = {"root": folder, "artifacts": domain["artifacts"] if domain else []}
        (output.print_json if as_json else output.print_artifacts)(result)


@app.command()
def status(root: Root = None, address: Address = None, as_json: Json = False) -> None:
    """Show this node's store and every coordinator's: artifacts, plasma, leases and productions."""
    with _reporting(as_json):
        settings = read_settings(root=root, address=address)
        with joined(settings.address) as cluster:
            domains, silent = describe_cluster() if cluster else ([], [])
        own = _describe(root_of(settings))
        distinct = {(domain["host"], domain["root"]): domain for domain in ([own] if own else []) + domains}
        result = {"cluster": cluster, "domains": list(distinct.values()), "silent_coordinators": silent}
        (output.print_json if as_json else output.print_status)(result)
    if silent:
        raise typer.Exit(1)


def _describe(root: str) -> dict[str, Any] | None:
    """None for a store that does not exist yet, which looking must not create."""
    if os.path.exists(root) and not os.access(f"{root}/.", os.R_OK | os.X_OK):
        raise bad_argument(f"The root {root} is not a folder that this user can read.")
    return describe_domain(root) if os.path.exists(StorePaths(root).descriptor) else None


@contextlib.contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    try:
        with output.warnings_shown():
            yield
    except HostWeightError as error:
        output.print_error(error.failure, as_json=as_json)
        raise typer.Exit(2 if isinstance(error, BadInputError) else 1) from None
    except KeyboardInterrupt:
        output.note("Interrupted. Nothing half-made was published.")
        raise typer.Exit(130) from None


def main() -> None:
    app(prog_name="raywei")
