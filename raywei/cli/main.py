"""The commands and their options. Exit codes: 0 done, 1 the cache or the cluster failed, 2 bad input."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from raywei.cli import output
from raywei.cli.bars import progress_bars
from raywei.cli.cluster import joined, joined_or_embedded
from raywei.cluster.link import end_coordinators
from raywei.cluster.protocol.world import BoardError
from raywei.cluster.status import describe_agreements, describe_domain, describe_domains
from raywei.contracts.failures import (
    BadInputError,
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    bad_argument,
)
from raywei.integrations.loaders import Wanted
from raywei.integrations.prewarm import make_orders
from raywei.models.orders import Selector
from raywei.models.rollout import carry_out
from raywei.settings import read_settings, read_yaml
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of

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
    source: Annotated[str | None, typer.Argument(help="A Hub id, a folder or one file.", show_default=False)] = None,
    plan: Annotated[Path | None, typer.Option("--file", "-f", help="A YAML plan of several models.")] = None,
    serve_config: Annotated[Path | None, typer.Option(help="A Serve YAML, whose vLLM engines to warm.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="An artifact that some node has. Repeatable.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every artifact that any node has.")] = False,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, fp32 or fp64.", show_default="as saved")] = None,
    tp: Annotated[int, typer.Option(help="The tensor-parallel size.")] = 1,
    tp_plan: Annotated[Path | None, typer.Option(help="A YAML or JSON plan, for models not named like Llama.")] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Where in the source the weights are, such as unet.")] = None,
    variant: Annotated[str | None, typer.Option(help="The weights' variant, such as fp16.")] = None,
    purpose: Annotated[str, typer.Option("--for", help="tensors, transformers, diffusers or vllm.")] = "tensors",
    cls: Annotated[
        str | None, typer.Option("--class", help="The class that loads it.", show_default="the one it was saved from")
    ] = None,
    kwarg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument of that loader. Repeatable.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only nodes with this Ray label. Repeatable.")
    ] = None,
    resource: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=AMOUNT]", help="Only nodes with this resource. Repeatable.")
    ] = None,
    pin: Annotated[bool | None, typer.Option(help="Keep the artifacts in memory, or stop doing so.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Go on to warm nodes as they join, until stopped.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Convert and split a checkpoint once, and put it on every node, so that each rank's first load is a hit."""
    with _reporting(as_json):
        started, settings = time.monotonic(), read_settings(root=root, address=address)
        rules = None if tp_plan is None else read_yaml(str(tp_plan), "The plan")
        selector = Selector.of(_pairs("--label", label, None), _pairs("--resource", resource, "1"))
        kwargs = {name: _value(name, text) for name, text in _pairs("--kwarg", kwarg, None).items()}
        wanted = Wanted(dtype, tp, rules, revision, subfolder, variant, None, purpose, cls, kwargs or None)
        if everything and key:
            raise bad_argument("Give --all or --key, not both.")
        orders = make_orders(
            source, "all" if everything else key or (), plan, pin, selector, None, wanted, serve_config
        )
        with joined_or_embedded(settings.address) as cluster, _stoppable(), progress_bars() as finished:
            if not cluster:  # an embedded Ray's plasma ends with this command, so staging there would be wasted
                settings = settings.model_copy(update={"carrier": "file", "address": None})
            report = carry_out(orders, settings, root, watch=watch, observer=finished, alone=not cluster)
        seconds, results = round(time.monotonic() - started, 3), [*map(output.describe_result, report.results)]
        result = {"cluster": cluster, "ok": report.ok, "seconds": seconds, "results": results}
        (output.print_json if as_json else output.print_prewarmed)(result)
    if not report.ok:
        raise typer.Exit(1)


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Take SIGTERM, which `ray job stop` and Kubernetes send, for an interrupt."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _pairs(option: str, texts: list[str] | None, default: str | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or name in pairs or not (equals or default):
            raise bad_argument(f"{option} takes NAME=VALUE, with each name once, not {text!r}.")
        pairs[name] = value if equals or not default else default
    return pairs


def _value(name: str, text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise bad_argument(f"--kwarg {name} must be written as in YAML, not {text!r}.") from None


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
    """Show every node's store: its artifacts and lease holders, and the open elections and cohorts."""
    with _reporting(as_json):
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
    with _reporting(as_json):
        with joined(read_settings(address=address).address) as cluster:
            result = {"cluster": cluster, "ended": end_coordinators() if cluster else []}
        (output.print_json if as_json else output.print_ended)(result)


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
    except BoardError as fault:
        failure = HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, str(fault))
        output.print_error(failure, as_json=as_json)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        output.note("Interrupted. Nothing half-made was published.")
        raise typer.Exit(130) from None


def main() -> None:
    app(prog_name="raywei")
