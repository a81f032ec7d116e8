"""The entry point of a job that `remote.py` submits. A job has one log, so the result goes last, in a marked line."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

ARGUMENTS_FILE = "raywei-arguments.json"
BEGIN, END = "raywei-job-begins", "raywei-job-result "


def main() -> None:
    from raywei.cli.main import app
    from raywei.settings import ray_address

    print(BEGIN, flush=True)
    os.environ["RAYWEI_ADDRESS"] = ray_address() or "auto"  # so that no command falls back to the head's own store
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which stopping a job sends
    code: object = 0
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            app(json.loads(Path(ARGUMENTS_FILE).read_text()), prog_name="raywei")
        except SystemExit as end:
            code = end.code or 0
    print(END + json.dumps({"code": code, "output": printed.getvalue()}), flush=True)
    sys.exit(code if isinstance(code, int) else 1)


if __name__ == "__main__":
    main()
