"""A Hub checkpoint's tensor headers, kept in the Hub's cache beside a snapshot that has no weights."""

from __future__ import annotations

import base64
import json
import os
import zlib
from typing import Any

from raywei.store import files


def pack_headers(headers: dict[str, Any]) -> str:
    kept = {name: {"dtype": header["dtype"], "shape": header["shape"]} for name, header in headers.items()}
    return base64.b64encode(zlib.compress(json.dumps(kept).encode())).decode()


def write_headers(snapshot: str, packed: str) -> None:
    os.makedirs(os.path.dirname(_path(snapshot)), exist_ok=True)
    files.write_sidecar(_path(snapshot), packed, durable=True)


def read_headers(snapshot: str) -> dict[str, Any] | None:
    is_snapshot = os.path.basename(os.path.dirname(snapshot)) == "snapshots"
    packed = files.read_sidecar(_path(snapshot)) if is_snapshot else None
    return json.loads(zlib.decompress(base64.b64decode(packed))) if packed else None


def _path(snapshot: str) -> str:
    snapshots, commit = os.path.split(snapshot)
    return f"{os.path.dirname(snapshots)}/.raywei-headers/{commit}"
