"""Running commands in this process, with their two streams apart, and names that a terminal would obey."""

import json

from typer.testing import CliRunner

from raywei.cli.main import app

NASTY, SHOWN = "[red]x[/red]\x1b]0;title\x07", "[red]x[/red]\\x1b]0;title\\x07"


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def answer(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


def snapshot(folder):
    """Equal for as long as nothing in it is made, removed or written."""
    return {
        path: (s.st_mode, s.st_size, s.st_mtime_ns) for path in (folder, *folder.rglob("*")) for s in [path.lstat()]
    }
