import os
import signal
from pathlib import Path

import pytest

# Ray's workers and the tests' subprocesses import `tests` too.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
for variable in [name for name in os.environ if name.startswith("RAYWEI_") or name == "RAY_ADDRESS"]:
    del os.environ[variable]
# A shell ignores SIGINT in a background job, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Each test's own store, which is also the default."""
    monkeypatch.setenv("RAYWEI_ROOT", str(tmp_path / "store"))
    return tmp_path / "store"
