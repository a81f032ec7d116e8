"""Which models are cached after post-processing, and what their keys tell apart."""

import ast
import hashlib
import importlib.util
import json
from pathlib import Path

import pytest
import torch
import vllm
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm import cutlass
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.online import fp8

from raywei.integrations.vllm import keys
from tests.system.with_vllm.checkpoints import save_embedder, save_lfm2, save_moe
from tests.system.with_vllm.without_engine.loading import by_default, cached

# What the reviewed entries rely on, besides their own classes.
ALSO_REVIEWED = (
    "vllm.model_executor.model_loader.utils.process_weights_after_loading",
    "vllm.model_executor.model_loader.weight_utils.finalize_model_weights",
    "vllm.model_executor.model_loader.reload.layerwise._layerwise_process",
    "vllm.model_executor.layers.attention.attention.set_default_quant_scales",
    "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm",
    "vllm.model_executor.layers.utils.maybe_use_skinny_gemm",
    "vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel.Fp8BlockScaledMMLinearKernel",
    "vllm.model_executor.utils.replace_parameter",
)


def digest_of_source(name):
    """It reads the file, since some of them cannot be imported without a GPU. None if this version lacks it."""
    *module, name = name.split(".")
    path = Path(importlib.util.find_spec("vllm").origin).parents[1].joinpath(*module).with_suffix(".py")
    if not path.exists():
        return None
    text = path.read_text()
    (node,) = [node for node in ast.parse(text).body if getattr(node, "name", None) == name]
    return hashlib.sha256(ast.get_source_segment(text, node).encode()).hexdigest()[:12]


def test_the_reviewed_source_has_not_moved():
    """If it fails, read what changed. Then drop the entry from `reviewed.py`, or record its new digest."""
    from raywei.integrations.vllm import reviewed

    names = {*reviewed.METHODS, *sum(reviewed.METHODS.values(), ()), *ALSO_REVIEWED}
    names |= {hook.rpartition(".")[0] for hook in reviewed.HOOKS}
    recorded = json.loads(Path(__file__).with_name("reviewed.json").read_text())
    assert sorted(recorded) == [f"{version}0" for version in reviewed.VERSIONS]
    assert {name: digest_of_source(name) for name in names} == recorded[vllm.__version__]


def use_method(monkeypatch, method):
    """For each row-parallel layer."""
    build = linear.RowParallelLinear.__init__

    def build_and_replace(self, *arguments, **options):
        build(self, *arguments, **options)
        self.quant_method = method()

    monkeypatch.setattr(linear.RowParallelLinear, "__init__", build_and_replace)


def assert_cold_and_warm_as_default(checkpoint, stage, options=None, **arguments):
    default = by_default(checkpoint, **arguments)
    for outcome in ("local_production", "local_hit"):
        loaded = cached(checkpoint, options, **arguments)
        assert loaded.weights == default.weights
        assert loaded.how == (outcome, stage), loaded.report.reason
    return default, loaded


def test_a_subclass_that_inherits_the_flag_and_converts_in_any_mode_is_cached_raw(base, monkeypatch):
    class Doubling(linear.UnquantizedLinearMethod):
        def process_weights_after_loading(self, layer):
            layer.weight.data.mul_(2)

    use_method(monkeypatch, Doubling)
    assert Doubling.supports_pre_processed_weights
    assert_cold_and_warm_as_default(base, "raw")


def test_a_reviewed_method_whose_instance_is_patched_is_cached_raw(base, monkeypatch):
    def patched():
        method = linear.UnquantizedLinearMethod()
        method.process_weights_after_loading = lambda layer: layer.weight.data.mul_(2)
        return method

    use_method(monkeypatch, patched)
    assert_cold_and_warm_as_default(base, "raw")


def test_a_module_with_post_processing_of_its_own_is_cached_raw(base, monkeypatch):
    def double(self):
        self.weight.data.mul_(2)

    monkeypatch.setattr(linear.RowParallelLinear, "process_weights_after_loading", double, raising=False)
    assert_cold_and_warm_as_default(base, "raw")


def test_a_moe_model_is_cached_raw(tmp_path):
    assert_cold_and_warm_as_default(save_moe(tmp_path / "moe"), "raw")


def test_an_unreviewed_version_is_cached_raw(base, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    assert cached(base).how == ("local_production", "raw")


@pytest.mark.parametrize("module", ["vllm.models.new.quantization", "plugin.quantization"])
@pytest.mark.parametrize("kept_as", ["backend", "_backend", "kernel"])
def test_the_backend_of_a_method_from_any_module_is_in_the_key(base, monkeypatch, module, kept_as):
    method = type("Method", (linear.UnquantizedLinearMethod,), {"__module__": module})
    keys = []
    for backend in ("cutlass", "trtllm", "cutlass"):
        choice = type(backend, (), {"__module__": "kernels"})() if kept_as == "kernel" else backend
        method.__init__ = lambda self, choice=choice: setattr(self, kept_as, choice)
        with monkeypatch.context() as patch:
            use_method(patch, method)
            keys.append(cached(base).report.identity.key)
    assert keys[0] == keys[2] != keys[1]


@pytest.fixture
def on_cutlass(monkeypatch):
    """vLLM's own online FP8 methods and Cutlass kernel, with torch in place of the one operator that loading calls."""

    def choose(config, **_):
        is_block = config.activation_quant_key.scale.group_shape.is_per_group()
        return cutlass.CutlassFp8BlockScaledMMKernel if is_block else cutlass.CutlassFP8ScaledMMLinearKernel

    monkeypatch.setattr(kernels, "choose_scaled_mm_linear_kernel", choose)
    for kernel in (cutlass.CutlassFp8BlockScaledMMKernel, cutlass.CutlassFP8ScaledMMLinearKernel):
        monkeypatch.setattr(kernel, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(fp8.ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale))
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.usefixtures("on_cutlass")
@pytest.mark.parametrize("quantization", ["fp8_per_tensor", "fp8_per_channel", "fp8_per_block"])
@pytest.mark.parametrize(("wanted", "stage"), [("auto", "processed"), ("raw", "raw")])
def test_online_quantisation_is_cached_quantised_and_can_reload(base, tuned, quantization, wanted, stage):
    arguments = {"quantization": quantization, "dtype": "bfloat16"}
    default, hit = assert_cold_and_warm_as_default(base, stage, {"stage": wanted}, **arguments)
    assert hit.model.model.layers[0].mlp.down_proj.weight.dtype == torch.float8_e4m3fn
    before = hit.weights
    for loaded in (default, hit):
        loaded.reload(tuned["model"])
    assert hit.weights == default.weights != before


@pytest.mark.usefixtures("on_cutlass")
def test_online_quantisation_on_a_subclass_of_a_reviewed_kernel_is_not_cached(base, monkeypatch):
    other = type("OtherKernel", (cutlass.CutlassFP8ScaledMMLinearKernel,), {})
    monkeypatch.setattr(kernels, "choose_scaled_mm_linear_kernel", lambda **_: other)
    arguments = {"quantization": "fp8_per_tensor", "dtype": "bfloat16"}
    loaded = cached(base, **arguments)
    assert (loaded.how, loaded.weights) == (("canonical_fallback", None), by_default(base, **arguments).weights)
    assert "on OtherKernel quantises while it reads" in loaded.report.reason


@pytest.mark.parametrize(("wanted", "stage"), [("auto", "processed"), ("raw", "raw")])
def test_embedding_models_with_one_backbone_keep_their_own_heads(tmp_path, wanted, stage):
    backbone = save_lfm2(tmp_path / "backbone")["model"]
    for seed in (1, 2):
        embedder = save_embedder(tmp_path / f"embedder-{seed}", backbone, seed)
        embedder["model_loader_extra_config"] = {"enable_weights_track": False}  # as it is for a quantised model
        default, _ = assert_cold_and_warm_as_default(embedder, stage, {"stage": wanted})
        assert any("projector" in name for name, _ in default.model.named_parameters())


def test_embedding_models_whose_heads_lie_outside_the_model_share_one_artifact(base, tmp_path):
    for seed, outcome in ((1, "local_production"), (2, "local_hit")):
        embedder = save_embedder(tmp_path / f"embedder-{seed}", base["model"], seed)
        loaded = cached(embedder)
        assert (loaded.report.outcome, loaded.weights) == (outcome, by_default(embedder).weights)


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
def test_an_embedding_model_at_a_uri_has_its_head(base, tmp_path, mode):
    embedder = save_embedder(tmp_path / "embedder", base["model"], 1)
    default = by_default(embedder)
    assert any("projector" in name for name in default.weights)
    for _ in range(2):
        loaded = cached(embedder, {"mode": mode}, model=f"file://{tmp_path}/embedder")
        assert loaded.weights == default.weights
        assert loaded.config.model_config.pooler_config == default.config.model_config.pooler_config


def test_a_weight_that_only_the_constructor_sets_is_not_taken_from_the_artifact(base, monkeypatch):
    build, values = linear.RowParallelLinear.__init__, []

    def build_and_read(self, *arguments, **options):
        build(self, *arguments, **options)
        self.register_buffer("from_a_side_file", torch.full((4,), values[-1]))

    monkeypatch.setattr(linear.RowParallelLinear, "__init__", build_and_read)
    for value, outcome in ((1.0, "local_production"), (2.0, "local_hit")):
        values.append(value)
        loaded = cached(base)
        assert (loaded.report.outcome, loaded.model.model.layers[0].mlp.down_proj.from_a_side_file[0]) == (
            outcome,
            value,
        )


def test_rerankers_with_different_tokenizers_keep_their_own_heads(base, tmp_path):
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    arguments = {"runner": "pooling", "hf_overrides": overrides | {"is_original_qwen3_reranker": True}}
    for name, vocabulary in {"one": {"no": 0, "yes": 1}, "other": {"yes": 0, "no": 1}}.items():
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel(vocabulary))).save_pretrained(tmp_path / name)
        reranker = base | arguments | {"tokenizer": str(tmp_path / name)}
        loaded = cached(reranker)
        assert (loaded.report.outcome, loaded.weights) == ("canonical_fallback", by_default(reranker).weights)
        # Its loader replaces a module. Should that change, the key tells the two apart.
        assert keys._classifier_token_ids(loaded.config.model_config)[:2] == [vocabulary["no"], vocabulary["yes"]]
