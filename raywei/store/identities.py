"""The identities of a domain's artifacts, without parsing manifests that may be megabytes each."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import time
from typing import Any

from raywei.contracts.records import canonical_bytes
from raywei.store import files
from raywei.store.paths import MANIFEST, StorePaths
from raywei.store.slow_loads import slow_loads

_OPENING = b',"identity":{"adaptation":'  # a manifest's keys are sorted
_PIECE_BYTES = 1 << 18
_LEARNING_SECONDS = 0.25
_MOST_KEYS = 256


def stored_identities(paths: StorePaths) -> dict[str, dict[str, Any]]:
    """Return the stored identities by key, the latest publication first.

    One note remembers them all, so a call reads only the manifests that are new. If those are many, as in a store
    that vLLM-Omni filled, it leaves the oldest to the next call.
    """
    sidecar, deadline = f"{paths.own}/identities.v1", time.monotonic() + _LEARNING_SECONDS
    stored = _keys(paths)
    remembered = files.read_sidecar(sidecar) or {}
    known = {key: entry for key, entry in remembered.items() if key in stored}
    for key, published in sorted(_published(paths, stored - known.keys()).items(), key=lambda item: -item[1]):
        with contextlib.suppress(OSError):
            known[key] = [published, _read_identity(paths, key)]
        if time.monotonic() > deadline:
            break
    if known.keys() != remembered.keys():
        files.write_sidecar(sidecar, known)
    return {key: entry[1] for key, entry in sorted(known.items(), key=lambda item: -item[1][0]) if entry[1]}


def _keys(paths: StorePaths) -> set[str]:
    """List the keys. In a large store only those of recent slow loads, so that a miss costs the same at any size."""
    with os.scandir(paths.artifacts) as entries:
        names = [entry.name for entry in itertools.islice(entries, _MOST_KEYS + 1)]
    if len(names) > _MOST_KEYS:
        names = [start["key"] for start in slow_loads(paths) if os.path.lexists(paths.artifact(start["key"]))]
    return {name for name in names if len(name) == 64}


def _published(paths: StorePaths, keys: set[str]) -> dict[str, int]:
    times = {}
    for key in keys:
        with contextlib.suppress(OSError):
            times[key] = os.lstat(paths.artifact(key)).st_ctime_ns
    return times


def _read_identity(paths: StorePaths, key: str) -> dict[str, Any] | None:
    """Find the identity in a manifest without parsing its tensors. It is right if it hashes to the key."""
    # Without O_NONBLOCK, a pipe in the manifest's place would hang the load.
    fd = os.open(f"{paths.artifact(key)}/{MANIFEST}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for offset in range(0, min(os.fstat(fd).st_size, files.MAX_JSON_BYTES), _PIECE_BYTES):
            piece = os.pread(fd, _PIECE_BYTES + len(_OPENING), offset)
            start = len(piece)
            while (start := piece.rfind(_OPENING, 0, start)) >= 0:  # metadata may hold the same words
                text = os.pread(fd, _PIECE_BYTES, offset + start + len(b',"identity":')).decode("latin-1")
                with contextlib.suppress(ValueError, RecursionError):
                    identity: dict[str, Any] = json.JSONDecoder().raw_decode(text)[0]
                    if hashlib.sha256(canonical_bytes(identity)).hexdigest() == key:
                        return identity
    finally:
        os.close(fd)
    return None
