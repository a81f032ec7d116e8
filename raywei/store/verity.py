"""fs-verity: the kernel checks each page against a hash tree as it reads it, and refuses all writes.

A sidecar ties each file's tree to a publication whose checksums were right.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
from collections.abc import Iterable

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.validation import invalid

_ENABLE, _MEASURE = 0x40806685, 0xC0046686
_SHA256, _MOST_DIGEST_BYTES = 1, 64


def require_support(domain: Domain) -> None:
    try:
        _measure(domain.paths.descriptor)
    except OSError as fault:
        if fault.errno not in (errno.ENOTTY, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            raise
        message = (
            f"fs_verity is not available for {domain.paths.root}, on {domain.descriptor.filesystem_type}. It needs a "
            "kernel with CONFIG_FS_VERITY, and btrfs, or ext4 or f2fs made with `-O verity`. Or use full_checksum."
        )
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.UNSUPPORTED, message) from None


def enable(folder: str) -> dict[str, str]:
    """Enable fs-verity, and return the files' digests. They are writable for a moment, so exclude all readers."""
    task = ProgressTask("Enabling fs-verity", files.tree_size(folder))
    for name in os.listdir(folder):
        if _measure(path := f"{folder}/{name}") is None:
            with open(path, "rb", buffering=0) as file:
                os.fchmod(file.fileno(), 0o644)  # the kernel asks for the right to write, and for no writer
                try:
                    fcntl.ioctl(file, _ENABLE, struct.pack("III116x", 1, _SHA256, os.sysconf("SC_PAGE_SIZE")))
                finally:
                    os.fchmod(file.fileno(), 0o444)
                os.fsync(file.fileno())
        task.advance(os.path.getsize(path))
    return _digests(folder, os.listdir(folder))


def record(domain: Domain, key: str, publication_id: str, digests: dict[str, str]) -> None:
    files.write_sidecar(f"{domain.paths.verity}/{key}", [publication_id, digests], durable=True)


def check(domain: Domain, key: str, publication_id: str) -> bool:
    """Whether the artifact is under fs-verity. Raises if it was, and its files have been replaced."""
    sidecar = files.read_sidecar(f"{domain.paths.verity}/{key}")
    if sidecar is None or sidecar[0] != publication_id:
        return False
    folder = domain.paths.artifact(key)
    for name, digest in _digests(folder, sidecar[1]).items():
        if not digest:
            return False  # as in a copy of the root
        if digest != sidecar[1][name]:
            raise invalid(f"{folder}/{name} has another fs-verity digest than at first.", FailureCode.CHECKSUM_MISMATCH)
    return True


def _digests(folder: str, names: Iterable[str]) -> dict[str, str]:
    return {name: _measure(f"{folder}/{name}") or "" for name in names}


def _measure(path: str) -> str | None:
    answer = bytearray(struct.pack(f"HH{_MOST_DIGEST_BYTES}x", 0, _MOST_DIGEST_BYTES))
    with open(path, "rb", buffering=0) as file:
        try:
            fcntl.ioctl(file, _MEASURE, answer)
        except OSError as fault:
            if fault.errno == errno.ENODATA:
                return None
            raise
    return answer[4 : 4 + struct.unpack_from("H", answer, 2)[0]].hex()
