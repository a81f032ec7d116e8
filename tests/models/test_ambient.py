"""The first caller's torch settings do not get into an artifact, and the caller keeps them."""

import contextlib
import sys

import diffusers
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import raywei
from tests.common.test_threads import in_child
from tests.models import adapters, zoo
from tests.models.pipelines import CLASSES, NO_TEXT
from tests.models.test_pretrained import LM

backends = torch.backends


def precision():
    """What decides a product on a GPU, or on a CPU with bfloat16 units."""
    matmul, kinds = backends.cuda.matmul, (backends.mkldnn.matmul, backends.mkldnn.conv, backends.cudnn.conv)
    reduced = [kind.fp32_precision in ("tf32", "bf16") for kind in (matmul, *kinds)]
    reduced += [matmul.allow_fp16_accumulation, matmul.allow_bf16_reduced_precision_reduction]
    return [*reduced, backends.mkldnn.enabled, backends.cudnn.benchmark]


def settings():
    inherited = [backends.fp32_precision, backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision]
    modes = [torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
    stacks = [torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()]
    return [*precision(), *inherited, *modes, *stacks, sys.float_info.min / 2, torch.get_num_threads()]


class Computing(diffusers.ModelMixin, diffusers.ConfigMixin):
    """Its constructor computes tensors that no checkpoint holds."""

    @diffusers.configuration_utils.register_to_config
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        table = torch.arange(64.0).view(8, 8).sin()
        self.register_buffer("product", table @ table, persistent=False)
        self.register_buffer("denormal", torch.full([1 << 17], 1e-30) * 1e-10, persistent=False)
        self.register_buffer("precision", torch.tensor(precision()), persistent=False)
        self.register_buffer("modes", torch.tensor([torch.is_grad_enabled(), table.is_inference()]), persistent=False)


def rounded(func, result):
    is_product = func.__name__.strip("_").startswith(("matmul", "mm"))
    return result.bfloat16().to(result.dtype) if is_product else result


class RoundingFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return rounded(func, func(*args, **kwargs or {}))


class RoundingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return rounded(func, func(*args, **kwargs or {}))


@contextlib.contextmanager
def flag(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
        backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@contextlib.contextmanager
def calling(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)
        backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture(autouse=True)
def _torchs_defaults():
    """Quantising, in an earlier test, lowers the precision for good."""
    with calling(torch.set_float32_matmul_precision, "highest", "highest"):
        pass


AMBIENT = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "function mode": RoundingFunctions,
    "dispatch mode": RoundingOperators,
    "flush_denormal": lambda: calling(torch.set_flush_denormal, True, False),
    "matmul_precision": lambda: calling(torch.set_float32_matmul_precision, "medium", "highest"),
    "allow_tf32": lambda: flag(backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: flag(backends, "fp32_precision", "tf32"),
    "mkldnn's precision": lambda: flag(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "mkldnn": lambda: flag(backends.mkldnn, "enabled", False),
    "fp16_accumulation": lambda: flag(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "bf16_reduction": lambda: flag(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "cudnn.benchmark": lambda: flag(backends.cudnn, "benchmark", True),
}


def loads_under(ambient, load):
    """Cold, warm and without the cache inside it, and then a hit outside."""
    with AMBIENT[ambient]():
        before = settings()
        models = [load(mode) for mode in ("required", "required", "disabled")]
        assert settings() == before
    models.append(load("required"))
    assert raywei.report(models[-1]).outcome == "local_hit"
    return models


@pytest.mark.parametrize("ambient", AMBIENT)
def test_what_a_constructor_computes_is_as_under_the_defaults(tmp_path, ambient):
    Computing().save_pretrained(folder := tmp_path / "model")
    expected = zoo.portrait(Computing.from_pretrained(folder))
    for model in loads_under(ambient, lambda mode: raywei.from_pretrained(Computing, folder, mode=mode)):
        assert zoo.portrait(model) == expected


@pytest.mark.parametrize("ambient", ["autocast", "inference_mode", "function mode", "dispatch mode"])
@pytest.mark.parametrize("kind", ["peft", "model", "pipeline"])
def test_a_merge_is_as_under_the_defaults(saved, saved_pipeline, tmp_path, kind, ambient):
    if kind == "peft":
        cls, folder, lora = LM, saved("llama"), adapters.save_peft(tmp_path / "lora")
        expected = adapters.merge_peft(LM.from_pretrained(folder), lora)
    else:
        cls, folder = zoo.ZOO["flux"].cls, saved("flux")
        expected = cls.from_pretrained(folder)
        expected.load_lora_adapter(lora := adapters.save_diffusers(tmp_path / "a.safetensors", transformer=expected))
        expected.fuse_lora()
        expected.unload_lora()

    def load(mode):
        if kind != "pipeline":
            return raywei.from_pretrained(cls, folder, lora=lora, mode=mode)
        return raywei.from_pretrained(CLASSES["flux"], saved_pipeline("flux"), lora=lora, mode=mode, **NO_TEXT["flux"])

    for model in loads_under(ambient, load):
        assert zoo.portrait(getattr(model, "transformer", model)) == zoo.portrait(expected)


def test_a_merge_runs_at_full_precision(saved, tmp_path, monkeypatch):
    from peft.tuners.lora import Linear

    seen, merge, lora = [], Linear.merge, adapters.save_peft(tmp_path / "lora", targets=["q_proj"])
    monkeypatch.setattr(Linear, "merge", lambda *a, **k: (seen.append(precision()), merge(*a, **k)))
    with AMBIENT["matmul_precision"]():
        raywei.from_pretrained(LM, saved("llama"), lora=lora, mode="required")
    assert seen == [precision()] * 2


def test_a_precision_that_the_environment_forces_is_in_a_merges_key(saved, tmp_path, monkeypatch):
    lora = adapters.save_peft(tmp_path / "lora")
    plain = raywei.report(raywei.from_pretrained(LM, saved("llama"), lora=lora)).identity.key
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert raywei.report(raywei.from_pretrained(LM, saved("llama"), lora=lora)).identity.key != plain


def test_the_default_device_is_left_alone(tmp_path):
    Computing().save_pretrained(tmp_path)
    with torch.device("meta"), RoundingFunctions():
        model = raywei.from_pretrained(Computing, tmp_path, mode="disabled")
    assert model.product.is_meta


def test_a_default_device_beside_a_device_map_is_in_the_key(saved):
    def key():
        return raywei.report(raywei.from_pretrained(zoo.ZOO["vae"].cls, saved("vae"), device_map="cpu")).identity.key

    plain = key()
    with torch.device("meta"):
        assert key() != plain


def test_a_forked_child_loads_although_its_parent_has_used_openmp(tmp_path):
    Computing().save_pretrained(tmp_path / "model")
    for mode in ("required", "required", "disabled"):
        in_child(lambda mode=mode: raywei.from_pretrained(Computing, tmp_path / "model", mode=mode))
