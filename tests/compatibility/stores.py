"""What a release stores for the fixtures, and the loads that find it again. It uses only the public interface."""

import builtins
import contextlib
import hashlib
import io
import json
import sys
from unittest import mock

import diffusers
import torch
import transformers as hf
from torchao.quantization import Int8WeightOnlyConfig

import raywei
from tests.models import adapters, zoo

REPO = "org/llama"
NO_TEXT = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
KERNEL = b"a compiled kernel"
POLICY = {"max_store_bytes": 3 << 30, "max_artifact_bytes": 1 << 30, "min_free_bytes": 1 << 20}


def save_sources(folder):
    zoo.build("llama").save_pretrained(folder / "llama", max_shard_size="40KB")
    adapters.save_peft(folder / "llama-lora")
    transformer, scheduler = zoo.build("flux"), diffusers.FlowMatchEulerDiscreteScheduler()
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    diffusers.FluxPipeline(scheduler, vae, transformer=transformer, **NO_TEXT).save_pretrained(folder / "flux")
    adapters.save_diffusers(folder / "flux-lora.safetensors", transformer=transformer)


def _tensors(**options):
    def load(sources, **settings):
        ranks = range(options.get("tp_size", 1))
        return [raywei.load(sources / "llama", tp_rank=rank, **options, **settings) for rank in ranks]

    return load


def _llama(lora=None, **options):
    def load(sources, **settings):
        more = {"lora": sources / lora} if lora else {}
        return [raywei.from_pretrained(hf.AutoModelForCausalLM, sources / "llama", **options, **more, **settings)]

    return load


def _flux(*components, lora=None):
    def load(sources, **settings):
        more = {"lora": sources / lora} if lora else {}
        pipeline = raywei.from_pretrained(diffusers.FluxPipeline, str(sources / "flux"), **NO_TEXT, **more, **settings)
        return [getattr(pipeline, name) for name in components]

    return load


# Each returns leases or models, one for each artifact.
LOADS = {
    "tensors": _tensors(),
    "tensors with TP": _tensors(dtype="bf16", tp_size=2),
    "tensors with a plan": _tensors(
        dtype="fp16", tp_size=2, tp_plan={"*.up_proj.weight": {"dim": 0}, "*": "replicate"}
    ),
    "model": _llama(dtype=torch.float16),
    "int8 model": _llama(dtype=torch.bfloat16, quantization_config=hf.TorchAoConfig(Int8WeightOnlyConfig())),
    "model with a LoRA": _llama(lora="llama-lora"),
    "pipeline": _flux("transformer", "vae"),
    "pipeline with a LoRA": _flux("transformer", lora="flux-lora.safetensors"),
}


def load_from_hub(**settings):
    return raywei.load(REPO, dtype="fp64", **settings)


def summary(loaded):
    """The outcome, the key and a digest of the content of a lease or a model."""
    if isinstance(loaded, raywei.HostWeightLease):
        content = {name: [str(t.dtype), [*t.shape], zoo.digest(t)] for name, t in loaded.tensors.items()}
        return loaded.report.outcome, loaded.identity.key, _digest(content)
    report = raywei.report(loaded)
    return report.outcome, report.identity.key, _digest(zoo.portrait(loaded))


def _digest(content):
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def compile_cache(folder, **settings):
    """Its key names the CPU, Python and libc. They are fixed here, so that the fixture is a hit on any machine."""
    real_open = builtins.open

    def open_file(path, *arguments, **options):
        return io.StringIO("flags : fpu\n") if path == "/proc/cpuinfo" else real_open(path, *arguments, **options)

    compilers = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE")
    with (
        mock.patch.dict("os.environ", {name: str(folder / name) for name in compilers}),
        mock.patch("builtins.open", open_file),
        mock.patch("platform.machine", return_value="x86_64"),
        mock.patch("platform.libc_ver", return_value=("glibc", "2.36")),
        mock.patch("importlib.metadata.version", return_value="1.0"),
        mock.patch.object(sys.implementation, "cache_tag", "cpython-311"),
        mock.patch.object(sys, "dont_write_bytecode", True),
        raywei.compile_cache("kernels", folders={"own": folder / "own"}, device="cpu", **settings) as cache,
    ):
        yield cache
