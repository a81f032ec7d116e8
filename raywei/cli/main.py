"""The `raywei` command. Exit codes: 0 done, 1 the cache or the cluster failed, 2 bad input.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from raywei.cli import output
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, reporting
from raywei.cli.dashboard import dashboard
from raywei.cli.doctor import doctor
from raywei.cli.inspection import inspect
from raywei.cli.maintenance import evict, pin, verify
from raywei.cli.policy import policy
from raywei.cli.prewarm import prewarm
from raywei.cli.push import push
from raywei.cli.remote import RemoteCapableCommand
from raywei.cli.rollout import rollout
from raywei.cli.status import ls, status
from raywei.cli.versions import promote, publish, versions

# With no markup mode, help and usage errors are plain text, and need not import rich.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        installed = next(iter(importlib.metadata.distributions(name="raywei")), None)  # a runtime_env installs nothing
        typer.echo(f"raywei {installed.version if installed else '(not installed, so of unknown version)'}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert and split a model's weights once, then map them zero-copy in every rank."""


def down(address: Address = None, as_json: Json = False) -> None:
    """End every coordinator. That frees raywei's plasma; files, pins and the tensors in use stay."""
    from raywei.cluster.coordinator_client import end_coordinators
    from raywei.settings import read_settings

    with reporting(as_json):
        with joined(read_settings(address=address).address) as cluster:
            ended = end_coordinators() if cluster else []
        if as_json:
            output.print_json({"cluster": cluster, "ended": ended})
        elif cluster:
            output.say(f"Ended {output.count(len(ended), 'coordinator')}. The stores' files are kept.")
        else:
            output.say("No Ray cluster was found, so there is no coordinator to end.")


for command in (
    prewarm,
    push,
    publish,
    versions,
    promote,
    rollout,
    status,
    ls,
    inspect,
    doctor,
    pin,
    evict,
    policy,
    verify,
    down,
    dashboard,
):
    app.command(cls=RemoteCapableCommand)(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, where a locale lacks a character
    app(prog_name="raywei")
