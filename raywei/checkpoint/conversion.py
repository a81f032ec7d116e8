"""Which tensors `dtype` converts, and which it must leave alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

from raywei.contracts.dtypes import DTYPES, Dtype
from raywei.contracts.failures import bad_argument
from raywei.contracts.text import brief
from raywei.store.header import StoredTensor

_SPELLINGS = {
    "torch.bfloat16": ("bfloat16", "bf16"),
    "torch.float16": ("float16", "fp16", "f16", "half"),
    "torch.float32": ("float32", "fp32", "f32", "float"),
    "torch.float64": ("float64", "fp64", "f64", "double"),
}
_PACKED_WEIGHT = re.compile(r"weight|blocks|codes|W_q")
_NOT_WEIGHTS = re.compile(r"bias$|mask|ids|index|indices")
_QUANTISATION_STATE = re.compile(r"scale|zero|offset|absmax|amax|quant|codebook|biases|SCB")
_KV_CACHE_SCALES = frozenset({"k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale"})


def parse_dtype(dtype: object) -> Dtype | None:
    """Return the dtype to convert to, or None to keep each tensor as it was saved."""
    spelling = (
        (brief(dtype) if isinstance(dtype, int | list | tuple | dict) else str(dtype))
        .strip()
        .lower()
        .removeprefix("torch.")
    )
    if dtype is None or spelling == "auto":
        return None
    for name, spellings in _SPELLINGS.items():
        if spelling in spellings:
            return DTYPES[name]
    raise bad_argument(f"dtype must be bfloat16, float16, float32, float64 or auto, not {brief(dtype)}.")


def is_quantised(tensor: StoredTensor) -> bool:
    code, leaf = tensor.dtype.code, tensor.name.rpartition(".")[2]
    if code.startswith(("F8", "F4")):
        return True
    if code[0] not in "IU":
        return False
    # Integers are also counters, masks and position ids, such as a batch norm's num_batches_tracked.
    is_matrix = tensor.dtype.itemsize < 8 and len(tensor.shape) >= 2 and not _NOT_WEIGHTS.search(leaf)
    return is_matrix or bool(_PACKED_WEIGHT.search(leaf))


def module_of(name: str) -> tuple[str, str]:
    """Split a tensor's name into its module and the rest. Some formats nest under the weight: `weight.absmax`."""
    module, nested, rest = name.partition(".weight.")
    if nested:
        return module, f"weight.{rest}"
    module, _, leaf = name.rpartition(".")
    return module, leaf


def scales(tensors: Sequence[StoredTensor]) -> set[str]:
    """The scales, zero points and the like that belong to quantised weights, or to a quantised KV cache."""
    modules = {module_of(tensor.name)[0] for tensor in tensors if is_quantised(tensor)}
    found = set()
    for tensor in tensors:
        module, leaf = module_of(tensor.name)
        # Formats name their state freely, so any float beside a quantised weight counts, but for the bias.
        unknown = module and tensor.dtype.name in _SPELLINGS and leaf != "weight" and not leaf.endswith("bias")
        if (module in modules and (unknown or _QUANTISATION_STATE.search(leaf))) or leaf in _KV_CACHE_SCALES:
            found.add(tensor.name)
    return found


def output_dtypes(tensors: Sequence[StoredTensor], dtype: Dtype | None) -> dict[str, Dtype]:
    kept = scales(tensors) if dtype else set()
    return {t.name: dtype if dtype and t.dtype.name in _SPELLINGS and t.name not in kept else t.dtype for t in tensors}
