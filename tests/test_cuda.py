"""`lease.to`, sleep and offload on a real GPU. They need no Ray."""

import logging

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)  # before the imports, which take seconds

import raywei
from raywei.memory import link, pages
from raywei.memory.transfer import Courier
from tests.helpers import IDENTITY, MIB, assert_same, publish, runtime
from tests.models import zoo
from tests.models.test_offload import BLOCK
from tests.models.test_sleep import load, own, succeeded, swap_two
from tests.test_transfer import WEIGHTS, assert_tied_and_strided, odd_views, regions


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """A plain copy gives the right bytes too, and would hide a fault in raywei's own way."""
    with torch.no_grad():
        yield
    assert [record.message for record in caplog.get_records("call") if "Tensor.to" in record.message] == []


@pytest.fixture
def lease(root):
    publish(root, WEIGHTS)
    return runtime(root).resolve(IDENTITY).lease


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("pin_bytes", [0, MIB, 1 << 30])
@pytest.mark.parametrize("deterministic", [False, True])  # then torch.empty queues a fill, which must come first
def test_the_gpu_gets_the_bytes_and_the_host_no_copy(lease, pin_bytes, deterministic):
    torch.use_deterministic_algorithms(deterministic)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            moved = on_host(lease.to("cuda", pin_bytes=pin_bytes))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(moved, WEIGHTS)
    assert not any(map(pages.is_written, regions(lease)))


def test_ties_strides_and_writes_arrive(lease):
    lease.tensors["large2"][5] = 7
    assert lease.to("cuda")["large2"][5] == 7
    with Courier("cuda") as courier:
        assert_tied_and_strided(courier.move(given := odd_views()), given)


def test_a_registration_that_the_driver_refuses_leaves_no_error_behind(lease, monkeypatch, caplog):
    register = link.CudaLink.register
    monkeypatch.setattr(link.CudaLink, "register", lambda self, address, _: register(self, address, 0))
    caplog.set_level(logging.INFO, "raywei")
    assert_same(on_host(lease.to("cuda")), WEIGHTS)
    assert "staging buffers" in caplog.text
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("moved_later", [False, True])
def test_sleep_frees_the_gpu_and_keeps_a_changed_weight(root, level, moved_later):
    model, x = own(root).to("cuda") if moved_later else own(root, device="cuda"), torch.ones(512, device="cuda")
    swap_two(model[3])
    before, held = model(x), torch.cuda.memory_allocated()
    acknowledgement = succeeded(raywei.sleep(model, level))
    assert held - torch.cuda.memory_allocated() >= acknowledgement.freed_bytes == 8 * BLOCK
    assert acknowledgement.kept_bytes == MIB
    succeeded(raywei.wake(model))
    assert torch.equal(model(x), before)


def test_an_offloaded_model_keeps_two_blocks_on_the_gpu(root):
    x = torch.ones(512, device="cuda")
    expected = own(root, device="cuda")(x)
    model, before = raywei.offload(own(root), "cuda"), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert torch.equal(model(x), expected)
    assert torch.cuda.max_memory_allocated() - before < 2.5 * BLOCK


@pytest.mark.parametrize("kind", [None, "int8"])
def test_a_llama_computes_the_same_restored_woken_and_offloaded(tmp_path, kind):
    zoo.build("llama", 0).save_pretrained(folder := tmp_path / "llama")
    ids = zoo.IDS.to("cuda")

    def options(device):
        return {"device_map": device, **(zoo.quantized("llama", kind) if kind else {})}

    def ordinary(device):
        return zoo.ZOO["llama"].cls.from_pretrained(folder, **options(device))

    model, expected = load(lambda _: folder, **options("cuda")), ordinary("cuda")(ids).logits
    assert raywei.report(model).reason is None
    assert torch.equal(model(ids).logits, expected)
    assert succeeded(raywei.sleep(model, 2)).kept_bytes == 0
    succeeded(raywei.wake(model))
    assert torch.equal(model(ids).logits, expected)
    expected = ordinary("cpu").to("cuda")(ids).logits  # a CPU may quantise differently
    model = raywei.offload(load(lambda _: folder, **options("cpu")), "cuda")
    assert [torch.equal(model(ids).logits, expected) for _ in range(3)] == [True] * 3
