"""The commands in this process, which spares each test an interpreter's start."""

import json
import os
from unittest import mock

from typer.testing import CliRunner

from raywei.cli.main import app


def command(*arguments, code=0):
    """With no Ray. Returns the JSON that it printed, or with `--text` all that it printed."""
    words = [str(word) for word in arguments if word != "--text"] + ["--json"] * ("--text" not in arguments)
    with mock.patch.dict(os.environ, RAY_ADDRESS="local"):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if "--text" in arguments else json.loads(result.stdout)
