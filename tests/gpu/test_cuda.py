"""`lease.to`, `from_pretrained`, sleep, wake, offload and updates on a device."""

import contextlib
import gc
import json
import logging

import pytest
import torch
import transformers as hf

import raywei
from raywei.device import stream
from raywei.device.copier import DeviceCopier
from raywei.memory import pages
from testkit.helpers import IDENTITY, MIB, assert_same, publish, runtime
from testkit.tensors import plain_parts
from tests.device.test_copier import WEIGHTS, assert_tied_and_strided, odd_views, regions
from tests.gpu.conftest import needs_gpu

LAYERS = 8


@pytest.fixture
def lease(root):
    publish(root, WEIGHTS)
    return runtime(root).resolve(IDENTITY).lease


def save_llama(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 128}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=LAYERS, tie_word_embeddings=True)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tuned"), seed=1)


def options(form, device):
    if form != "int8":
        return {"device_map": device, "dtype": torch.bfloat16}
    config = pytest.importorskip("torchao.quantization", reason="needs torchao").Int8WeightOnlyConfig()
    return options("bf16", device) | {"quantization_config": hf.TorchAoConfig(config)}


def load(folder, device, form="bf16"):
    return raywei.from_pretrained(hf.AutoModelForCausalLM, folder, mode="required", **options(form, device))


def load_ordinarily(folder, device, form="bf16"):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options(form, device))


def logits(model, device):
    return model(torch.arange(3, 11, device=device)[None]).logits


def size_of(module):
    return sum(weight.nbytes for weight in module.parameters())


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def succeeded(acknowledgement):
    assert (acknowledgement.status, acknowledgement.error_msg) == ("SUCCESS", None)
    return acknowledgement


def start_measuring():
    """Returns what the GPU has allocated now."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("pin_bytes", [0, MIB, 1 << 30])
@pytest.mark.parametrize("deterministic", [False, True])  # then torch.empty queues a fill, which must come first
def test_lease_to_copies_the_bytes_and_leaves_no_host_copy(lease, device, pin_bytes, deterministic):
    torch.use_deterministic_algorithms(deterministic)
    try:
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            moved = on_host(lease.to(device, pin_bytes=pin_bytes))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(moved, WEIGHTS)
    assert not any(map(pages.is_written, regions(lease)))


def test_lease_to_keeps_ties_strides_and_writes(lease, device):
    lease.tensors["large2"][5] = 7
    assert lease.to(device)["large2"][5] == 7
    with DeviceCopier(device) as copier:
        assert_tied_and_strided(copier.move(given := odd_views()), given)


def test_lease_to_page_locks_the_shared_copy(lease, device, caplog):
    """The staging buffers give the right bytes too, but more slowly."""
    caplog.set_level(logging.INFO, "raywei")
    assert_same(on_host(lease.to(device)), WEIGHTS)
    assert "staging buffers" not in caplog.text


@needs_gpu
def test_lease_to_survives_a_refused_registration(lease, monkeypatch, caplog):
    register = stream.CudaCopyStream.register
    monkeypatch.setattr(stream.CudaCopyStream, "register", lambda self, address, _: register(self, address, 0))
    caplog.set_level(logging.INFO, "raywei")
    assert_same(on_host(lease.to("cuda")), WEIGHTS)
    assert "staging buffers" in caplog.text
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_from_pretrained_equals_the_librarys_load(llama, device, form):
    expected = logits(load_ordinarily(llama, device, form), device)
    for outcome in ("local_production", "local_hit"):
        model = load(llama, device, form)
        assert raywei.report(model).outcome == outcome
        assert {weight.device.type for weight in model.parameters()} == {device}
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(logits(model, device), expected)


@needs_gpu
@pytest.mark.parametrize("config_has_dtype", [True, False])
def test_from_pretrained_never_holds_the_model_twice(tmp_path, config_has_dtype):
    folder = save_llama(tmp_path / "llama")
    if not config_has_dtype:  # then raywei learns it from the artifact, and builds the model again
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({name: config[name] for name in config if name != "dtype"}))
    for _ in ("cold", "warm"):
        model = None
        before = start_measuring()
        model = raywei.from_pretrained(hf.AutoModelForCausalLM, folder, device_map="cuda", mode="required")
        assert torch.cuda.max_memory_allocated() - before < 1.5 * size_of(model)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_sleep_and_wake_are_exact(llama, device, form, level):
    model = load(llama, device, form)
    expected = logits(model, device)
    assert succeeded(raywei.sleep(model, level)).kept_bytes == 0
    succeeded(raywei.wake(model))
    assert torch.equal(logits(model, device), expected)


@pytest.mark.parametrize("moved_later", [False, True])
def test_sleep_keeps_a_changed_weight(llama, device, moved_later):
    model = load(llama, "cpu").to(device) if moved_later else load(llama, device)
    changed = model.model.layers[3].mlp.up_proj.weight
    changed.data[0, :2] = changed.data[0, :2].flip(0)
    expected = changed.cpu().clone()
    assert succeeded(raywei.sleep(model, 1)).kept_bytes == expected.nbytes
    succeeded(raywei.wake(model))
    assert torch.equal(changed.cpu(), expected)


@needs_gpu
def test_sleep_frees_the_gpu(llama):
    model = load(llama, "cuda")
    size, before = size_of(model), start_measuring()
    freed = succeeded(raywei.sleep(model, 1)).freed_bytes
    assert before - torch.cuda.memory_allocated() >= freed >= size


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_offload_is_exact(llama, device, form):
    expected = logits(load_ordinarily(llama, "cpu", form).to(device), device)  # a CPU may quantise differently
    model = raywei.offload(load(llama, "cpu", form), device)
    assert [torch.equal(logits(model, device), expected) for _ in range(3)] == [True] * 3


@needs_gpu
def test_offload_keeps_two_blocks_on_the_gpu(llama):
    logits(load(llama, "cuda"), "cuda")  # so that cuBLAS has its workspace
    model = load(llama, "cpu")
    block = size_of(model.model.layers[0])
    raywei.offload(model, "cuda")
    before = start_measuring()
    logits(model, "cuda")
    assert torch.cuda.max_memory_allocated() - before < 2.5 * block


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_update_keeps_addresses(llama, tuned, device, form):
    model = load(llama, device, form)
    addresses = [part.data_ptr() for weight in model.parameters() for part in plain_parts(weight)]
    for folder in (tuned, llama):
        raywei.update(model, folder)
        assert [part.data_ptr() for weight in model.parameters() for part in plain_parts(weight)] == addresses
        assert torch.equal(logits(model, device), logits(load_ordinarily(folder, device, form), device))


def captured(function, device):
    """Return a function that replays its kernels. A CPU has no graphs, so the rehearsal calls it again."""
    if device == "cpu":
        return function
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()  # so that cuBLAS has its workspace
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result.clone()


def through_all_weights(model, ids):
    """A pass that a graph can capture: the model's own forward asks the host about its masks."""
    body = model.model
    state = body.embed_tokens(ids)
    for layer in body.layers:
        attention, normed = layer.self_attn, layer.input_layernorm(state)
        state = state + attention.o_proj(attention.q_proj(normed) * attention.k_proj(normed) + attention.v_proj(normed))
        state = state + layer.mlp(layer.post_attention_layernorm(state))
    return model.lm_head(body.norm(state))


def test_update_keeps_a_captured_graph(llama, tuned, device):
    model, ids = load(llama, device), torch.arange(3, 11, device=device)[None]
    replay = captured(lambda: through_all_weights(model, ids), device)
    before = replay()
    raywei.update(model, tuned)
    expected = through_all_weights(load_ordinarily(tuned, device), ids)
    assert (torch.equal(replay(), expected), torch.equal(before, expected)) == (True, False)


@needs_gpu
def test_update_needs_no_room_for_a_second_model(llama, tuned):
    model = load(llama, "cuda")
    before = start_measuring()
    raywei.update(model, tuned)
    assert torch.cuda.max_memory_allocated() - before < 0.5 * size_of(model)
