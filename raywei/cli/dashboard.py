"""`raywei dashboard`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from raywei.cli import output
from raywei.cli.common import reporting


def dashboard(
    folder: Annotated[
        Path | None, typer.Argument(help="A folder that Grafana reads dashboards from.", show_default=False)
    ] = None,
) -> None:
    """Write the Grafana dashboard into a folder, or print it."""
    from raywei.admin.dashboard import FILE_NAME, dashboard
    from raywei.contracts.failures import bad_argument

    if folder is None:
        output.print_json(dashboard())
        return
    with reporting(as_json=False):
        try:
            (path := folder / FILE_NAME).write_text(json.dumps(dashboard(), indent=2))
        except OSError as fault:
            raise bad_argument(f"Cannot write the dashboard into the folder {folder}: {fault.strerror}.") from None
    output.say(f"Wrote {path}.")
