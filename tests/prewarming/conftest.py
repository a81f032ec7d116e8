import pytest
import torch

from testkit.fake_hub import FakeHub
from testkit.helpers import save


def save_model(folder, value=1.0):
    save(folder, {"w": torch.full((64,), value)}, config={"model_type": "llama"})
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        yield hub
