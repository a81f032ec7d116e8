"""ModelProducer and ModelRestorer, on models that no library made."""

import dataclasses
import gc

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import raywei
from testkit.helpers import IDENTITY, ending, publish, published, runtime
from tests.models import zoo

MODEL = dataclasses.replace(
    IDENTITY, producer=dataclasses.replace(IDENTITY.producer, restorer_schema=raywei.ModelRestorer.schema)
)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.norm = self.same_norm = nn.BatchNorm1d(4).half()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        fused = torch.randn(6, 4)
        self.q, self.k = nn.Parameter(fused[:2]), nn.Parameter(fused[3:].T, requires_grad=False)
        self.scale = nn.Parameter(torch.rand(()).double())
        self.register_buffer("rope", torch.randn(3, dtype=torch.complex128), persistent=False)
        self.register_buffer("mask", (torch.rand(5) > 0.5).expand(3, 5))
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("absent", None)
        self.table = torch.randn(7).to(torch.float8_e4m3fn)
        self.tables = {"a": [torch.randn(2), 3], "b": (self.table,)}


def resolve(root, model):
    producer = raywei.ModelProducer(MODEL, model if not isinstance(model, nn.Module) else lambda: model)
    return runtime(root, "required").resolve(MODEL, producer=producer)


def restored(lease, build, **options):
    with torch.device("meta"):
        model = build()
    raywei.ModelRestorer(**options).plan_restore(model, lease).commit()
    return model


@pytest.mark.parametrize("device", [None, "cpu"])
def test_everything_about_a_models_tensors_comes_back(root, device):
    original = Odd()
    original.conv.eval()
    with resolve(root, original).lease as lease:
        model = restored(lease, Odd, device=device)
    gc.collect()
    assert zoo.portrait(model) == zoo.portrait(original)
    assert zoo.backing(model) == {str(path) for path in root.glob("artifacts/*/*.safetensors")}
    assert (model.absent, model.tables["a"][1]) == (None, 3)
    assert model.tables["b"][0] is model.table
    assert torch.equal(model.table.float(), original.table.float())
    assert torch.equal(model.tables["a"][0], original.tables["a"][0])
    assert model.k.data_ptr() - model.q.data_ptr() == original.k.data_ptr() - original.q.data_ptr()
    assert model.k.untyped_storage().data_ptr() == model.q.untyped_storage().data_ptr()


def test_a_weight_keeps_its_alignment_which_decides_how_kernels_round(root):
    original = nn.Linear(16, 16)
    original.weight = nn.Parameter(torch.randn(300)[10:266].view(16, 16))
    model = restored(resolve(root, original).lease, lambda: nn.Linear(16, 16))
    assert [p.data_ptr() % 64 for p in model.parameters()] == [40, 0]
    assert model.weight.untyped_storage().nbytes() == model.weight.nbytes


def test_a_tensor_subclass_comes_back_and_computes_the_same(root):
    original, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    quantize_(original, Int8WeightOnlyConfig(set_inductor_config=False))
    model = restored(resolve(root, original).lease, lambda: nn.Sequential(nn.Linear(8, 8)))
    assert zoo.portrait(model) == zoo.portrait(original)
    assert torch.equal(model(x), original(x))


def test_training_a_restored_model_leaves_the_artifact_and_other_models_alone(root):
    original = nn.Linear(4, 4)
    model = restored(resolve(root, original).lease, lambda: nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(model.weight, original.weight - 1)
    assert torch.equal(restored(resolve(root, original).lease, lambda: nn.Linear(4, 4)).weight, original.weight)


def test_a_loaded_model_is_published_after_its_load(root):
    original = nn.Linear(2, 2)
    allowed = raywei.ProductionPolicy(allow_post_load_publish=True)
    report = runtime(root, production=allowed).publish_after_load(MODEL, producer=raywei.ModelProducer(MODEL, original))
    assert report.outcome == "published"
    assert torch.equal(restored(runtime(root).resolve(MODEL).lease, lambda: nn.Linear(2, 2)).bias, original.bias)


class Holder:
    def __init__(self):
        self.tensor = torch.ones(2)


class Opaque(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "extra holds a tensor on the meta device"),
        (lambda: torch.eye(2).to_sparse(), "extra holds a sparse"),
        (Holder, "extra holds a Holder"),
        (lambda: torch.ones(2).as_subclass(Opaque), "a tensor subclass without __tensor_flatten__"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(root, value, cause):
    model = nn.Linear(2, 2)
    model.extra = value()
    resolution = resolve(root, model)
    assert ending(resolution) == ("failed", "producer_unsupported")
    assert cause in resolution.report.attempts[-1].failure.message
    assert published(root) == []


def with_buffer():
    model = nn.Linear(2, 2)
    model.register_buffer("extra", torch.ones(1))
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Linear(2, 3), r"weight has the shape \(3, 2\) here and \(2, 2\) there"),
        (lambda: nn.Sequential(nn.Linear(2, 2)), "the Sequential at the top where the captured one had the Linear"),
        (with_buffer, "extra would stay unset"),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(root, build, cause):
    model = build()
    before = zoo.portrait(model)
    with pytest.raises(raywei.HostWeightError, match=cause) as raised:
        raywei.ModelRestorer().plan_restore(model, resolve(root, nn.Linear(2, 2)).lease)
    assert (raised.value.failure.code, zoo.portrait(model)) == ("restore_preflight_failed", before)


def test_a_plan_changes_nothing_until_its_one_commit(root):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
    plan = raywei.ModelRestorer().plan_restore(model, resolve(root, nn.Linear(2, 2)).lease)
    assert model.weight.is_meta
    plan.commit()
    assert not model.weight.is_meta
    with pytest.raises(raywei.HostWeightError, match="only once"):
        plan.commit()


def test_another_producers_artifact_is_not_restored(root):
    publish(root)
    with pytest.raises(raywei.HostWeightError) as raised:
        raywei.ModelRestorer().plan_restore(nn.Linear(2, 2), runtime(root).resolve(IDENTITY).lease)
    assert raised.value.failure.code == "restorer_unavailable"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_is_restored_onto_a_gpu_with_its_ties_and_strides(root):
    original = Odd()
    model = restored(resolve(root, original).lease, Odd, device="cuda")
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers(), model.table))
    assert model.head.weight is model.embed.weight
    assert (model.k.stride(), model.k.tolist()) == (original.k.stride(), original.k.tolist())
