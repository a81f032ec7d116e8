"""What the commands share: their common options, and how a failure becomes an exit code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from raywei.cli import output

if TYPE_CHECKING:
    from raywei.settings import Settings

Root = Annotated[str | None, typer.Option(help="The store's folder.", show_default="RAYWEI_ROOT, else ~/.cache/raywei")]
Address = Annotated[
    str | None,
    typer.Option(
        help="The Ray head, as host:port, or its dashboard, as http://host:8265.",
        show_default="the one that ray.init() would join",
    ),
]
Local = Annotated[bool, typer.Option("--local", help="Only this node, and not the whole cluster.")]
Nodes = Annotated[list[str] | None, typer.Option("--node", help="Only this host name or Ray node id. Repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]


def readable_root(settings: Settings) -> str:
    """Return the root, or raise if it exists and cannot be read. It is never created."""
    from raywei.contracts.failures import bad_argument
    from raywei.store.roots import root_of

    root = root_of(settings)
    if os.path.exists(root) and not os.access(f"{root}/.", os.R_OK | os.X_OK):
        raise bad_argument(f"The root {root} is not a folder that this user can read.")
    return root


def exit_for(problems: list[str]) -> None:
    """If there are problems, print them and exit with 1."""
    for problem in problems:
        output.error(problem)
    if problems:
        raise typer.Exit(1)


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    from raywei.cluster.kv import KVError
    from raywei.contracts.failures import (
        BadInputError,
        FailureCode,
        HostWeightError,
        HostWeightFailure,
        ResolutionStage,
    )

    try:
        with output.warnings_shown():
            yield
    except HostWeightError as error:
        output.print_error(error.failure, as_json=as_json)
        raise typer.Exit(2 if isinstance(error, BadInputError) else 1) from None
    except KVError as fault:
        failure = HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, str(fault))
        output.print_error(failure, as_json=as_json)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        output.notice("Interrupted. Nothing half-made was published.")
        raise typer.Exit(130) from None
