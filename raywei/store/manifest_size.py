"""Refusing an artifact whose manifest would pass the format's limit, before any of its tensors is written."""

from __future__ import annotations

import json
from collections.abc import Sequence

from raywei.common.progress import readable_size
from raywei.contracts.dtypes import contiguous_stride
from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.contracts.protocols import TensorWriteSpec
from raywei.store import files
from raywei.store.paths import MANIFEST

_ENTRY_BYTES = 64 + len(
    '{"dtype":"","file_name":,"kind":"","name":,"nbytes":,"role":,"sha256":"","shape":,"storage_key":,"stride":},'
)


def entries_bytes(file_name: str, specs: Sequence[TensorWriteSpec]) -> int:
    """What one file's tensors add to the manifest."""
    size = len(specs) * (_ENTRY_BYTES + len(json.dumps(file_name)))
    for spec in specs:
        size += 2 * len(json.dumps(spec.name)) + len(json.dumps(spec.role))
        size += len(f"{spec.dtype}{spec.kind}{spec.nbytes}")
        size += len(f"{[*spec.shape]}{[*contiguous_stride(spec.shape)]}".replace(" ", ""))
    return size


def require_fit(size: int, tensors: int) -> None:
    if size > files.MAX_JSON_BYTES:
        message = (
            f"{MANIFEST} for {tensors:,} tensors would be at least {readable_size(size)}, past the limit of "
            f"{readable_size(files.MAX_JSON_BYTES)}. Store fewer tensors in one artifact."
        )
        raise fail(ResolutionStage.CAPACITY, FailureCode.ARTIFACT_TOO_LARGE, message, retryable=True)
