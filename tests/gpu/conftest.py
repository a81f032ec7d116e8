"""These tests need only torch and transformers. With no GPU they rehearse on the CPU, behind a stand-in for CUDA."""

import contextlib

import pytest
import torch

from tests.device.fake_stream import linked

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def device(caplog):
    with torch.no_grad(), contextlib.nullcontext() if torch.cuda.is_available() else linked():
        yield "cuda" if torch.cuda.is_available() else "cpu"
    # A plain copy gives the right bytes too, and would hide a fault in raywei's own copying.
    assert [record.message for record in caplog.get_records("call") if "Tensor.to" in record.message] == []
