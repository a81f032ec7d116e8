"""Layerwise offload, with the CPU standing in for a device, and on the CPU itself."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import raywei
from raywei.offloading.placeholders import set_device
from testkit.helpers import MIB, assert_same, eventually
from tests.consensus.test_cohort import together
from tests.device.fake_stream import failing, linked
from tests.memory.test_cgroup import confine
from tests.models import zoo
from tests.models.test_pipelines import SD, folder, picture  # noqa: F401
from tests.models.test_sleep import ASLEEP, leases, load, own, resident, succeeded, wide

X = torch.ones(512)
BLOCK = 513 * 512 * 4


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def placeholder(model):
    return [name for name, weight in model.named_parameters() if "dormant" in repr(weight)]


def assert_offloads_exactly(load, compute):
    """The reference is on the same stand-in device, since a CPU rounds by where a weight lies."""
    model = load()
    with linked() as fake:
        expected = compute(load())
        fake.calls.clear()
        assert raywei.offload(model, "cpu") is model
        assert [torch.equal(compute(model), expected) for _ in range(2)] == [True] * 2
        assert fake.calls["hand_over"] > 3
    return model


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, None) for name in ("llama", "t5", "mamba", "resnet", "wan")), ("llama", "int8"), ("flux", "fp8")],
)
def test_an_offloaded_model_computes_bit_for_bit(saved, name, kind):
    options = zoo.quantized(name, kind) if kind else {}
    model = assert_offloads_exactly(lambda: load(saved, name, **options), lambda model: zoo.output(name, model))
    assert len(placeholder(model)) > len([*model.parameters()]) / 2


def test_generating_and_painting_are_exact_too(saved, folder):  # noqa: F811
    assert_offloads_exactly(lambda: load(saved), lambda model: model.generate(zoo.IDS, max_new_tokens=4))
    pipeline = assert_offloads_exactly(lambda: raywei.from_pretrained(SD, folder, device_map="cpu"), picture)
    assert all(placeholder(part) for part in (pipeline.unet, pipeline.vae, pipeline.text_encoder))


def test_the_device_holds_the_running_block_and_the_next_and_the_host_no_copy(root):
    model, seen = own(root), []
    expected = model(X)
    with linked() as fake:
        raywei.offload(model, "cpu")
        for number, block in enumerate(model):
            sent = min(number + 2, 8) * BLOCK
            block.register_forward_pre_hook(lambda *_, n=sent: seen.append(eventually(lambda: fake.sent_bytes == n)))
        assert torch.equal(model(X), expected)
        assert (len(seen), fake.most_on_device, fake.on_device) == (8, 2 * BLOCK, 0)
        assert fake.staged_bytes == 0
        assert zoo.backing(SimpleNamespace(parameters=model.state_dict().values)) == set(
            map(str, root.rglob("*.safetensors"))
        )


def test_what_is_registered_stays_so_and_the_rest_is_staged(root):
    model = own(root)
    expected = model(X)
    with linked() as fake:
        raywei.offload(model, "cpu", pin_bytes=4 * MIB)
        assert [torch.equal(model(X), expected) for _ in range(3)] == [True] * 3
        assert (fake.calls["register"], fake.most_registered, fake.sent_bytes) == (2, 4 * MIB, 24 * BLOCK)
        assert fake.direct_bytes == pytest.approx(12 * MIB, rel=0.01)
        del model
        eventually(lambda: not fake.registered and not leases(root))


@pytest.mark.parametrize(("gpus", "local_world_size"), [(4, "1"), (0, "4")])
def test_the_default_budget_is_a_ranks_share_of_half_the_cgroup(root, tmp_path, monkeypatch, gpus, local_world_size):
    confine(monkeypatch, tmp_path, "0::/", {"memory.max": 32 * MIB})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local_world_size)
    model = own(root)
    with linked() as fake:
        raywei.offload(model, "cpu")(X)
        assert fake.most_registered == 4 * MIB


def test_a_pipelines_models_share_the_default_budget(folder, tmp_path, monkeypatch):  # noqa: F811
    confine(monkeypatch, tmp_path, "0::/", {"memory.max": MIB // 4})
    pipeline = raywei.from_pretrained(SD, folder, device_map="cpu")
    with linked() as fake:
        raywei.offload(pipeline, "cpu")
        fake.most_registered = 0  # what stays on the device was copied once, under the budget of `lease.to`
        picture(pipeline)
        assert 0 < fake.most_registered <= MIB // 8


@pytest.mark.parametrize("call", ["register", "stall", "copy", "hand_over"])
def test_it_goes_on_when_the_link_fails_or_stalls(root, call):
    model, release = own(root), threading.Event()
    expected = model(X)
    with linked() as fake:
        raywei.offload(model, "cpu", pin_bytes=4 * MIB, pin_seconds=0.2)
        fake.before |= {"register": lambda: release.wait(60)} if call == "stall" else {call: failing(1)}
        assert [torch.equal(model(X), expected) for _ in range(2)] == [True] * 2
        assert len(placeholder(model)) == 16
        release.set()


class Unruly(nn.Module):
    """Its blocks run backwards, one is skipped, two are tied, and one has a weight that is read from outside."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512)) for _ in range(5))
        self.layers[1][0].weight = self.layers[0][0].weight

    def forward(self, x):
        for layer in reversed(self.layers[:4]):
            x = layer(x)
        return x + self.layers[2][0].bias


def test_an_odd_order_is_learnt_and_what_is_shared_or_written_stays_on_the_device(root):
    model, twin, x = own(root, Unruly), own(root, Unruly), zoo.noise(2, 512)
    with linked() as fake:
        raywei.offload(model, "cpu")
        sent = []
        for _ in range(3):
            assert torch.equal(model(x), twin(x))
            sent.append(fake.sent_bytes)
        assert sent[2] - sent[1] == 2 * MIB + 11 * 512 * 4
        assert not {"layers.0.0.weight", "layers.2.0.bias"} & set(placeholder(model))
        assert_same(model.state_dict(), twin.state_dict())


def halve_own_weight(layer, _):
    layer.weight.mul_(0.5)


def halve_own_weight_unseen(layer, _):
    layer.weight.data.mul_(0.5)  # which autograd's version does not count


def test_no_write_is_lost(root):
    model, twin = own(root), own(root)
    with linked():
        model[0].weight.data[0] = twin[0].weight.data[0] = 3
        raywei.offload(model, "cpu")
        for one in (model, twin):
            one[1].weight.data[0] = 4
            one.state_dict()["2.weight"][0] = 5
            one[3].register_forward_pre_hook(halve_own_weight)
            one[5].register_forward_pre_hook(halve_own_weight_unseen)
            one[4].weight = nn.Parameter(torch.eye(512))
        for _ in range(2):
            assert torch.equal(model(X), twin(X))
            succeeded(raywei.sleep(model, 2))
            succeeded(raywei.wake(model))
        assert_same(model.state_dict(), twin.state_dict())


def test_it_is_saved_from_the_host_copy_and_can_be_copied(saved, tmp_path):
    model = load(saved)
    portrait = zoo.portrait(model)
    with linked() as fake:
        raywei.offload(model, "cpu")
        sent, waiting = fake.sent_bytes, placeholder(model)
        model.save_pretrained(tmp_path / "again")
        assert (fake.sent_bytes, placeholder(model)) == (sent, waiting)
        twin = copy.deepcopy(model)
        assert torch.equal(zoo.output("llama", twin), zoo.output("llama", model))
    assert zoo.portrait(type(model).from_pretrained(tmp_path / "again")) == zoo.portrait(twin) == portrait


def test_a_model_that_is_on_the_device_leaves_it_and_can_sleep(root):
    with linked() as fake:
        model = own(root)
        expected = model(X)
        raywei.offload(model, "cpu")
        assert (fake.on_device, torch.equal(model(X), expected)) == (0, True)
        assert succeeded(raywei.sleep(model, 2)).kept_bytes == 0
        assert (leases(root), fake.registered) == (0, {})
        with pytest.raises(raywei.HostWeightError, match=ASLEEP):
            model(X)
        succeeded(raywei.wake(model))
        assert (fake.on_device, torch.equal(model(X), expected)) == (0, True)


def test_a_block_that_raises_leaves_nothing_on_the_device(root):
    model = own(root)
    with linked() as fake:
        raywei.offload(model, "cpu")
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.ones(3))
        assert (len(placeholder(model)), fake.on_device) == (16, 0)


def test_running_with_autograd_gets_one_warning(root, caplog):
    model = own(root)
    with linked():
        raywei.offload(model, "cpu")(X)
        assert caplog.messages == []
        with torch.enable_grad():
            model(X)
    assert ["torch.no_grad()" in message for message in caplog.messages] == [True]


def test_threads_can_share_an_offloaded_model(root):
    model = own(root)
    expected = model(X)
    with linked():
        raywei.offload(model, "cpu")
        assert together(3, lambda _: all(torch.equal(model(X), expected) for _ in range(5))) == [True] * 3


def test_on_a_cpu_only_a_block_or_two_is_resident(root):
    model, seen = own(root), []
    model[5].weight.data[0] = 1
    expected, whole = model(X), resident(root)
    raywei.offload(model, "cpu")
    for block in model:
        block.register_forward_hook(lambda *_: seen.append(resident(root)), prepend=True)
    assert torch.equal(model(X), expected)
    assert BLOCK <= max(seen) < whole * 0.6


def test_a_subclass_moves_with_what_is_inside_it():
    model = nn.Sequential(nn.Linear(8, 8))
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    weight, expected = model[0].weight, model(X[:8])
    set_device(weight, torch.device("meta"))
    assert (weight.device.type, weight.shape, isinstance(weight, nn.Parameter)) == ("meta", (8, 8), True)
    set_device(weight, torch.device("cpu"))
    assert torch.equal(model(X[:8]), expected)


def test_blocks_can_be_named(saved):
    model = load(saved)
    with linked():
        raywei.offload(model, "cpu", blocks=type(model.model.layers[0].mlp))
        assert {name.split(".")[3] for name in placeholder(model)} == {"mlp"}


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: nn.Linear(2, 2), {}, "no list of layers"),
        (wide, {"blocks": "Block"}, "no module of the class Block"),
        (wide, {"blocks": 3}, "blocks must be"),
        (wide, {"device": "meta"}, "not meta"),
        (wide, {"pin_bytes": 0.5}, "pin_bytes"),
        (lambda: raywei.offload(wide(), "cpu"), {}, "already offloaded"),
        (lambda: (model := wide(), raywei.sleep(model))[0], {}, "is asleep"),
    ],
)
def test_bad_input_is_named(build, options, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.offload(build(), **{"device": "cpu", **options})
