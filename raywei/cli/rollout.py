"""`raywei rollout`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from raywei.cli import output
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, reporting

if TYPE_CHECKING:
    from raywei.rollouts.results import ReplicaResult


def rollout(
    app: Annotated[str, typer.Argument(help="The Serve application's name.", show_default=False)],
    source: Annotated[
        str | None,
        typer.Argument(help="A folder, a URI, raywei://NAME[@N] or a Hub id[@REVISION].", show_default=False),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's id, if the application has several.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to before the last rollout.")] = False,
    drain_seconds: Annotated[float, typer.Option(help="How long a replica's running requests may take.")] = 300,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Move a Serve LLM application to new weights, one replica at a time. A failure moves them all back."""
    with reporting(as_json):
        from raywei.cli.bars import progress_bars
        from raywei.contracts.failures import unavailable
        from raywei.rollouts.rollout import rollout as run
        from raywei.settings import read_settings

        with joined(read_settings(address=address).address) as cluster, progress_bars():
            if not cluster:
                raise unavailable("No Ray cluster was found. Name the application's with --address.")
            try:
                report = run(app, source, model=model, undo=undo, drain_seconds=drain_seconds, observer=_show)
            except KeyboardInterrupt:
                output.notice("Interrupted. The replicas may serve two versions: run this again, or with --undo.")
                raise typer.Exit(130) from None
        if as_json:
            output.print_json({"cluster": cluster, **dataclasses.asdict(report)})
        else:
            back = f" --undo goes back to {report.previous}." if report.previous else ""
            replicas = output.count(len(report.replicas), "replica")
            output.say(f"{report.model} serves {report.source} on {replicas}.{back}")


def _show(result: ReplicaResult) -> None:
    pause = "already" if result.pause_seconds is None else f"after a pause of {result.pause_seconds:.2f} s"
    output.notice(f"Replica {result.replica} serves {result.source} {pause}.")
