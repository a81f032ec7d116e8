"""The safetensors header, read and written.

The safetensors library gives neither a tensor's offset nor a streaming writer, and raywei needs both.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raywei.common.progress import readable_size
from raywei.contracts.dtypes import DTYPES_BY_CODE, Dtype
from raywei.contracts.manifest import MAX_DIMENSIONS

MAX_HEADER_BYTES = 100_000_000  # the limit of the format's own library
ALIGNMENT = 64
METADATA = "__metadata__"


class StoredTensor(NamedTuple):
    name: str
    dtype: Dtype
    shape: tuple[int, ...]  # torch's, in which two fp4 values are one element
    offset: int = 0  # from the start of the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(fd: int) -> list[StoredTensor]:
    """A file's tensors in file order. A ValueError finishes the sentence "<file> ..."."""
    return parse_header(lambda length, offset: os.pread(fd, length, offset), os.fstat(fd).st_size)


def parse_header(read: Callable[[int, int], bytes], size: int) -> list[StoredTensor]:
    """Like `read_header`, for a file of `size` bytes that is read through `read(length, offset)`."""
    start = read(9, 0)
    length = int.from_bytes(start[:8], "little")
    if size < 9:
        raise ValueError(f"is truncated: it has {size} bytes")
    if start[8:] not in b"{ \t\r\n" or length >> 40:
        raise ValueError("is not a safetensors file")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"has a header of {length:,} bytes, past the limit of {MAX_HEADER_BYTES:,}")
    if 8 + length > size:
        raise ValueError(f"is truncated: it has {size:,} bytes, and its header alone needs {8 + length:,}")
    try:
        entries = json.loads(read(length, 8).decode(), object_pairs_hook=unique_keys)
        if not isinstance(entries, dict):
            raise ValueError("it is not a JSON object")
        tensors = [_parse(name, entry, 8 + length) for name, entry in entries.items() if name != METADATA]
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"has a damaged header: {fault}") from None

    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            raise ValueError(f"has {'a gap' if tensor.offset > end else 'an overlap'} before {tensor.name}")
        end += tensor.nbytes
    if size < end:
        raise ValueError(f"is truncated: it has {size:,} of {end:,} bytes")
    if size > end:
        raise ValueError(f"has {readable_size(size - end)} after its last tensor")
    return tensors


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object hook that refuses a repeated key, where `json` would keep the last."""
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"{name} appears twice")
        entries[name] = value
    return entries


def require_few_dimensions(name: str, shape: Sequence[int]) -> None:
    """Refuse a shape with so many dimensions that multiplying them would take minutes."""
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"{name} has {len(shape):,} dimensions, past the limit of {MAX_DIMENSIONS}")


def _parse(name: str, entry: Any, data_start: int) -> StoredTensor:
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        dtype = DTYPES_BY_CODE.get(code)
        sound = isinstance(shape, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, begin, end))
    except (TypeError, KeyError, ValueError):
        sound = False
    if sound:
        require_few_dimensions(name, shape)
    if not sound or math.prod(filter(None, shape)) >> 62:  # an empty tensor's strides must fit too
        raise ValueError(f"{name} lacks a valid dtype, shape or data_offsets")
    if dtype is None:
        raise ValueError(f"{name} has the dtype {code}, which torch does not have")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name} is fp4 of shape {shape}, which does not pack into whole bytes")
        shape[-1] //= 2
    tensor = StoredTensor(name, dtype, tuple(shape), data_start + begin)
    if end - begin != tensor.nbytes:
        raise ValueError(f"{name} spans {end - begin} bytes, but its shape needs {tensor.nbytes}")
    return tensor


def lay_out(
    tensors: Sequence[StoredTensor], metadata: dict[str, str] | None = None
) -> tuple[bytes, list[StoredTensor]]:
    """A header, and the tensors in file order with their offsets.

    The format allows no gaps, so alignment comes from order: sizes that are multiples of 64 go first,
    as they were given, and the rest follow by falling power of two.
    """
    for tensor in tensors:
        require_few_dimensions(tensor.name, tensor.shape)
    placed = sorted(tensors, key=lambda tensor: -math.gcd(tensor.nbytes, ALIGNMENT))
    entries: dict[str, Any] = {METADATA: {"format": "pt"} | (metadata or {})}
    end = 0
    for tensor in placed:
        shape = list(tensor.shape)
        if tensor.dtype.code == "F4":
            if not shape:
                raise ValueError(f"{tensor.name} is an fp4 scalar, which safetensors cannot store")
            shape[-1] *= 2
        entries[tensor.name] = {"dtype": tensor.dtype.code, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its header would be {len(text):,} bytes, past the limit of {MAX_HEADER_BYTES:,}")
    header = len(text).to_bytes(8, "little") + text
    return header, [t._replace(offset=len(header) + entries[t.name]["data_offsets"][0]) for t in placed]
