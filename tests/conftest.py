import os
from pathlib import Path

import pytest

from raywei.cluster.connection import embedded_ray
from tests.helpers import OBJECT_STORE_BYTES

# Ray's workers and the tests' subprocesses import `tests` too.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
for variable in [name for name in os.environ if name.startswith("RAYWEI_") or name == "RAY_ADDRESS"]:
    del os.environ[variable]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Each test's own store, which is also the default."""
    monkeypatch.setenv("RAYWEI_ROOT", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="package")
def ray_address():
    """One real Ray for a package of tests. The tests outside it run with no Ray."""
    with embedded_ray(num_cpus=2, object_store_memory=OBJECT_STORE_BYTES, log_to_driver=False) as address:
        yield address
