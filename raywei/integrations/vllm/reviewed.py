"""The parts of vLLM that are known to work on weights that were post-processed in another process.

vLLM's own `supports_pre_processed_weights` is not enough: subclasses inherit it, and methods set it for backends
that then raise or convert a weight twice. Each entry here was read in vLLM's source, and keeps all that its
post-processing makes in the layer's own tensors and attributes. A test fails when that source changes.
"""

from __future__ import annotations

from typing import Any

import torch
import vllm

VERSIONS = ("0.34.", "0.35.")

_LAYERS, _KERNELS = "vllm.model_executor.layers", "vllm.model_executor.kernels.linear"
_FP8, _CUTLASS = f"{_LAYERS}.quantization.online.fp8", f"{_KERNELS}.scaled_mm.cutlass"

# Each exact method class, with the exact classes of the kernels that it may have chosen.
METHODS: dict[str, tuple[str, ...]] = {
    f"{_LAYERS}.linear.UnquantizedLinearMethod": (),
    f"{_LAYERS}.vocab_parallel_embedding.UnquantizedEmbeddingMethod": (),
    f"{_FP8}.Fp8PerTensorOnlineLinearMethod": (f"{_CUTLASS}.CutlassFP8ScaledMMLinearKernel",),
    f"{_FP8}.Fp8PtpcOnlineLinearMethod": (f"{_CUTLASS}.CutlassFP8ScaledMMLinearKernel",),
    f"{_FP8}.Fp8PerBlockOnlineLinearMethod": (f"{_CUTLASS}.CutlassFp8BlockScaledMMKernel",),
    f"{_LAYERS}.quantization.online.mxfp8.Mxfp8OnlineLinearMethod": (
        f"{_KERNELS}.mxfp8.flashinfer.FlashInferCutlassMxfp8LinearKernel",
        f"{_KERNELS}.mxfp8.flashinfer.FlashInferCutedslMxfp8LinearKernel",
        f"{_KERNELS}.mxfp8.emulation.EmulationMxfp8LinearKernel",
        f"{_KERNELS}.mxfp8.rocm_native.RocmDotScaledMxfp8LinearKernel",
        f"{_KERNELS}.mxfp8.aiter.AiterFlyDSLMxfp8LinearKernel",
        f"{_KERNELS}.mxfp8.aiter.AiterTritonMxfp8LinearKernel",
    ),
}
_HOOK = "process_weights_after_loading"
# The functions that serve as that hook of a module or an attention backend, and that may run twice.
HOOKS = (
    f"{_LAYERS}.attention.attention.Attention.{_HOOK}",
    f"{_LAYERS}.attention.mm_encoder_attention.MMEncoderAttention.{_HOOK}",
    f"{_LAYERS}.vocab_parallel_embedding.VocabParallelEmbedding._finalize_cpu_embedding",
    f"vllm.v1.attention.backend.AttentionImplBase.{_HOOK}",
    f"vllm.v1.attention.backends.flashinfer.FlashInferImpl.{_HOOK}",  # which converts only attention sinks
)


def is_reviewed(method: Any) -> bool:
    """Whether a quantisation method, with the kernel that it chose, can take post-processed weights."""
    kernels = METHODS.get(name_of(type(method)))
    if kernels is None or not vllm.__version__.startswith(VERSIONS):
        return False
    if _HOOK in vars(method) or not method.supports_pre_processed_weights:  # some models patch one instance
        return False
    return not kernels or name_of(type(kernel_of(method))) in kernels


def has_reviewed_hooks(module: torch.nn.Module) -> bool:
    """Whether the post-processing that vLLM asks of the module itself, and of its attention backend, may run twice."""
    backend = getattr(module, "impl", None)
    hooks = [getattr(owner, _HOOK, None) for owner in (module, backend)]
    known = all(hook is None or name_of(hook) in HOOKS for hook in hooks)
    return known and getattr(backend, "sinks", None) is None


def kernel_of(method: Any) -> Any:
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", None)


def name_of(code: Any) -> str:
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', '')}"
