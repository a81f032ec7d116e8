"""Deciding whether a published artifact is sound.

Callers hold the artifact's lock. A fault of the artifact raises a failure of the `validation` stage;
a fault of the machine, which says nothing about the artifact, stays an OSError.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from typing import Any, NamedTuple

from raywei.common.hashing import digest, slices
from raywei.common.progress import ProgressTask
from raywei.common.threads import Advance, for_each
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.manifest import PublicationMarker, WeightManifest
from raywei.memory.mapping import Region
from raywei.memory.views import TensorTable
from raywei.store import files
from raywei.store.domain import later_version
from raywei.store.header import StoredTensor, read_header
from raywei.store.paths import MANIFEST, MARKER

_HASH_BYTES = 16 << 20


class Scan(NamedTuple):
    """What `stat` alone shows of an artifact's folder."""

    payloads: dict[str, int]  # sizes by name, in name order
    fingerprint: str  # changes when any file is written to, replaced, added or removed


class ArtifactIndex(NamedTuple):
    """All that a lease needs to map an artifact. It is valid for as long as the folder has this fingerprint."""

    fingerprint: str
    publication_id: str
    content_sha256: str
    table: TensorTable


def invalid(message: str, code: FailureCode = FailureCode.MANIFEST_CORRUPT) -> HostWeightError:
    return fail(ResolutionStage.VALIDATION, code, message)


def scan(folder: str, *, trusted_only: bool) -> Scan:
    """Check the folder's and the files' types, owners and modes."""
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode):
        raise invalid(f"{folder} is not a folder.")
    if status.st_mode & stat.S_ISVTX:
        raise invalid(f"{folder} is marked invalid, or its publication was cut short.")
    entries = {name: os.lstat(f"{folder}/{name}") for name in sorted(os.listdir(folder))}
    for name, entry in entries.items():
        if not stat.S_ISREG(entry.st_mode) or entry.st_nlink != 1:
            raise invalid(f"{folder}/{name} is a link, has a hard link, or is not a plain file.")
    if trusted_only:
        user = os.geteuid()
        for name, entry in (("", status), *entries.items()):
            if entry.st_uid != user or entry.st_mode & 0o622 != 0o400:
                raise invalid(f"{folder}/{name} must be read-only and this user's own.")
    if missing := {MANIFEST, MARKER} - entries.keys():
        raise invalid(f"{folder} lacks {min(missing)}.")
    facts = [(name, e.st_ino, e.st_size, e.st_mtime_ns, e.st_ctime_ns) for name, e in entries.items()]
    payloads = {name: entry.st_size for name, entry in entries.items() if name not in (MANIFEST, MARKER)}
    return Scan(payloads, hashlib.sha256(ascii(facts).encode()).hexdigest())


def read_manifest(folder: str) -> tuple[WeightManifest, PublicationMarker]:
    records = []
    for name in (MANIFEST, MARKER):
        try:
            records.append(files.read_bounded(f"{folder}/{name}"))
        except ValueError as fault:
            raise invalid(f"{folder}/{name} cannot be read: {fault}.") from None
    return parse_manifest(folder, os.path.basename(folder), *records)


def parse_manifest(
    folder: str, key: str, manifest_json: bytes, marker_json: bytes
) -> tuple[WeightManifest, PublicationMarker]:
    """Parse the manifest and the marker, and check them against each other and the key."""
    try:
        marker = PublicationMarker.from_dict(_parse_json(f"{folder}/{MARKER}", marker_json, None))
        manifest = WeightManifest.from_dict(_parse_json(f"{folder}/{MANIFEST}", manifest_json, marker.manifest_sha256))
    except ValueError as fault:
        raise invalid(f"{folder} has an invalid {fault}.") from None
    if manifest.artifact_key != key:
        raise invalid(f"{folder} holds the artifact {manifest.artifact_key}.", FailureCode.MANIFEST_INCOMPATIBLE)
    digests = (hashlib.sha256(manifest.canonical_bytes).hexdigest(), manifest.artifact_content_sha256)
    if digests != (marker.manifest_sha256, marker.artifact_content_sha256):
        raise invalid(f"{folder}/{MANIFEST} does not match {MARKER}.", FailureCode.CHECKSUM_MISMATCH)
    return manifest, marker


def _parse_json(path: str, data: bytes, sha256: str | None) -> Any:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as fault:
        raise invalid(f"{path} cannot be read: {fault}.") from None
    if (later := later_version(content)) and sha256 in (None, hashlib.sha256(data).hexdigest()):
        # Not invalid, or it would be quarantined from under the release that reads it.
        message = f"{path} is from a later format, version {later}, and is left as it is. Upgrade raywei, or evict it."
        raise fail(ResolutionStage.LOOKUP, FailureCode.MANIFEST_INCOMPATIBLE, message, retryable=True)
    if isinstance(content, dict) and content.get("schema_version", 1) != 1:
        message = f"{path} has schema_version {content['schema_version']!r:.20}, and raywei reads 1."
        raise invalid(message, FailureCode.MANIFEST_INCOMPATIBLE)
    return content


def build_index(folder: str, found: Scan, manifest: WeightManifest, marker: PublicationMarker) -> ArtifactIndex:
    """Check the files' sizes and headers against the manifest, and record where each tensor lies."""
    if odd := {file.file_name for file in manifest.files} ^ found.payloads.keys():
        raise invalid(f"{folder}/{min(odd)} is {'not in the manifest' if min(odd) in found.payloads else 'missing'}.")
    stored: dict[tuple[str, str], tuple[int, StoredTensor]] = {}
    for number, file in enumerate(manifest.files):
        path = f"{folder}/{file.file_name}"
        if (size := found.payloads[file.file_name]) != file.size:
            raise invalid(f"{path} has {size:,} bytes, not {file.size:,}.", FailureCode.CHECKSUM_MISMATCH)
        with open(path, "rb", buffering=0) as opened:
            try:
                stored |= {(file.file_name, tensor.name): (number, tensor) for tensor in read_header(opened.fileno())}
            except ValueError as fault:
                raise invalid(f"{path} {fault}.") from None

    table = TensorTable([], [], [], [], [], [])
    forms: dict[tuple[str, tuple[int, ...]], int] = {}
    for entry in manifest.tensors:
        number, tensor = stored.pop((entry.file_name, entry.storage_key), (0, None))
        if tensor is None or (tensor.dtype.name, tensor.shape) != (entry.dtype, entry.shape):
            raise invalid(f"{folder}/{entry.file_name} does not hold {entry.name} as the manifest has it.")
        table.names.append(entry.name)
        table.files.append(number)
        table.offsets.append(tensor.offset)
        table.forms.append(forms.setdefault((entry.dtype, entry.shape), len(forms)))
    for file_name, name in stored:
        raise invalid(f"{folder}/{file_name} holds {name}, which is not in the manifest.")
    table.dtypes.extend(dtype for dtype, _ in forms)
    table.shapes.extend(list(shape) for _, shape in forms)
    return ArtifactIndex(found.fingerprint, marker.publication_id, manifest.artifact_content_sha256, table)


def verify_checksums(folder: str, manifest: WeightManifest, table: TensorTable, regions: list[Region]) -> None:
    """Hash the mapped bytes themselves, whichever carrier they are on, per file and per tensor."""
    task = ProgressTask("Verifying", sum(file.size for file in manifest.files) + manifest.total_tensor_bytes)
    whole = [(file.file_name, region.data, file.sha256) for file, region in zip(manifest.files, regions, strict=True)]
    parts = [
        (f"{entry.file_name} ({entry.name})", regions[file].data[offset : offset + entry.nbytes], entry.sha256)
        for entry, file, offset in zip(manifest.tensors, table.files, table.offsets, strict=True)
    ]

    def first_mismatch(checks: list[tuple[str, memoryview, str]], advance: Advance) -> str | None:
        return next(
            (name for name, data, sha256 in checks if digest(slices(data, _HASH_BYTES), advance) != sha256), None
        )

    if damaged := [*filter(None, for_each([parts, whole], first_mismatch, 2, task))]:
        raise invalid(f"{folder}/{damaged[0]} does not match its checksum.", FailureCode.CHECKSUM_MISMATCH)
