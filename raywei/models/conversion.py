"""Which tensors `dtype` converts, and which it must leave alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

from raywei.contracts.dtypes import DTYPES, Dtype
from raywei.contracts.failures import bad_argument
from raywei.store.header import StoredTensor

_SPELLINGS = {
    "torch.bfloat16": ("bfloat16", "bf16"),
    "torch.float16": ("float16", "fp16", "f16", "half"),
    "torch.float32": ("float32", "fp32", "f32", "float"),
    "torch.float64": ("float64", "fp64", "f64", "double"),
}
_PACKED_WEIGHT = re.compile(r"weight|blocks|codes|W_q")
_QUANTISATION_STATE = re.compile(r"scale|zero|offset|absmax|amax|quant|codebook|biases|SCB")
_KV_CACHE_SCALES = frozenset({"k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale"})


def parse_dtype(dtype: object) -> Dtype | None:
    """The dtype to convert to, or None to keep each tensor as it was saved."""
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or spelling == "auto":
        return None
    for name, spellings in _SPELLINGS.items():
        if spelling in spellings:
            return DTYPES[name]
    raise bad_argument(f"dtype must be bfloat16, float16, float32, float64 or auto, not {dtype!r}.")


def is_quantised(tensor: StoredTensor) -> bool:
    code = tensor.dtype.code
    if code.startswith(("F8", "F4")):
        return True
    if code[0] not in "IU":
        return False
    # Integers are also counters and position ids, such as a batch norm's num_batches_tracked.
    is_byte_matrix = tensor.dtype.itemsize == 1 and len(tensor.shape) >= 2
    return is_byte_matrix or bool(_PACKED_WEIGHT.search(tensor.name.rpartition(".")[2]))


def scales(tensors: Sequence[StoredTensor]) -> set[str]:
    """The scales, zero points and the like that belong to quantised weights, or to a quantised KV cache."""
    quantised = {tensor.name for tensor in tensors if is_quantised(tensor)}
    modules = {name.rpartition(".")[0] for name in quantised}
    found = set()
    for tensor in tensors:
        parent, _, leaf = tensor.name.rpartition(".")
        beside = parent in modules and _QUANTISATION_STATE.search(leaf)
        if beside or parent in quantised or leaf in _KV_CACHE_SCALES:
            found.add(tensor.name)
    return found


def output_dtypes(tensors: Sequence[StoredTensor], dtype: Dtype | None) -> dict[str, Dtype]:
    kept = scales(tensors) if dtype else set()
    return {t.name: dtype if dtype and t.dtype.name in _SPELLINGS and t.name not in kept else t.dtype for t in tensors}
