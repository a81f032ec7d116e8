import gc
import os
import sys

import pytest

from tests.system.with_vllm.checkpoints import save_qwen3

os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # vLLM inspects a model's class in a subprocess


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_qwen3(tmp_path_factory.mktemp("base"), 0)


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    return save_qwen3(tmp_path_factory.mktemp("tuned"), 1)


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """Each load collects garbage, which would walk all that importing vLLM made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
