"""The dtypes that both torch and safetensors have, known without importing either."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Dtype(NamedTuple):
    name: str  # as in a manifest: "torch.bfloat16"
    code: str  # as in a safetensors header: "BF16"
    itemsize: int

    @property
    def torch(self) -> torch.dtype:
        import torch

        return getattr(torch, self.name.removeprefix("torch."))  # type: ignore[no-any-return]


DTYPES = {
    f"torch.{name}": Dtype(f"torch.{name}", code, itemsize)
    for name, code, itemsize in [
        ("bool", "BOOL", 1),
        ("uint8", "U8", 1),
        ("uint16", "U16", 2),
        ("uint32", "U32", 4),
        ("uint64", "U64", 8),
        ("int8", "I8", 1),
        ("int16", "I16", 2),
        ("int32", "I32", 4),
        ("int64", "I64", 8),
        ("float4_e2m1fn_x2", "F4", 1),
        ("float8_e4m3fn", "F8_E4M3", 1),
        ("float8_e4m3fnuz", "F8_E4M3FNUZ", 1),
        ("float8_e5m2", "F8_E5M2", 1),
        ("float8_e5m2fnuz", "F8_E5M2FNUZ", 1),
        ("float8_e8m0fnu", "F8_E8M0", 1),
        ("float16", "F16", 2),
        ("bfloat16", "BF16", 2),
        ("float32", "F32", 4),
        ("float64", "F64", 8),
        ("complex64", "C64", 8),
    ]
}
DTYPES_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}


def contiguous_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The stride that torch gives a fresh tensor, in which an empty dimension counts as one."""
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= size or 1
    return tuple(reversed(stride))
