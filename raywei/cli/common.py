"""What the commands share: their common options, and how a failure becomes an exit code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from raywei.cli import output

Root = Annotated[str | None, typer.Option(help="The store's folder.", show_default="RAYWEI_ROOT, else ~/.cache/raywei")]
Address = Annotated[
    str | None, typer.Option(help="The Ray head, as host:port.", show_default="the one that ray.init() would join")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    from raywei.cluster.protocol.world import BoardError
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
    except BoardError as fault:
        failure = HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, str(fault))
        output.print_error(failure, as_json=as_json)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        output.note("Interrupted. Nothing half-made was published.")
        raise typer.Exit(130) from None
