"""An artifact that arrives from another domain as whole files, and is checked before it can be published."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.manifest import FileManifestEntry
from raywei.store import files, validation
from raywei.store.background_hasher import BackgroundHasher
from raywei.store.domain import Domain
from raywei.store.paths import MANIFEST, MARKER
from raywei.store.staging import StagingFolder

_MOST_TRAILING = 4


class ReceivedArtifact(StagingFolder):
    """Any fault in the sender's copy is raised as `remote_artifact_invalid`."""

    def __init__(self, domain: Domain, key: str, folder: str, manifest: bytes, marker: bytes) -> None:
        with _blaming_the_sender():
            self.manifest, _ = validation.parse_manifest("its copy", key, manifest, marker)
        if reserved := {MANIFEST, MARKER} & {entry.file_name for entry in self.manifest.files}:
            raise _invalid(f"its manifest lists {min(reserved)} as a file of tensors.")
        super().__init__(domain, self.manifest.identity, folder)

    def fill(self, pieces: Iterator[memoryview], provider: str, task: ProgressTask) -> None:
        """Write the manifest's files from their pieces, in order. No piece spans two files."""
        trailing: deque[tuple[FileManifestEntry, BackgroundHasher]] = deque()
        with files.disk_errors(self.folder, publishing=True), contextlib.ExitStack() as stack:
            # All at once, so that an artifact that is past a limit costs no transfer.
            descriptors = []
            for entry in self.manifest.files:
                descriptors.append(self._create(f"{self.folder}/{entry.file_name}", entry.size))
                stack.callback(os.close, descriptors[-1])
            for entry, fd in zip(self.manifest.files, descriptors, strict=True):
                # The files' digests cover every byte, so the tensors' need no second pass.
                trailing.append((entry, hasher := BackgroundHasher(fd, entry.size, [], task)))
                stack.callback(hasher.abandon)
                written = 0
                while written < entry.size:
                    files.write_all(fd, piece := next(pieces), written)
                    written += len(piece)
                    hasher.advance(written)
                    del piece  # which frees its place in plasma
                if len(trailing) > _MOST_TRAILING:
                    _require_digest(*trailing.popleft())
            while trailing:
                _require_digest(*trailing.popleft())
        self._write_records(self.manifest, provider)
        with _blaming_the_sender():
            sizes = {entry.file_name: entry.size for entry in self.manifest.files}
            validation.build_index(self.folder, validation.Scan(sizes, ""), self.manifest, self.marker)


def _require_digest(entry: FileManifestEntry, hasher: BackgroundHasher) -> None:
    if hasher.digests()[0] != entry.sha256:
        raise _invalid(f"{entry.file_name} does not match its checksum.")


@contextlib.contextmanager
def _blaming_the_sender() -> Iterator[None]:
    try:
        yield
    except HostWeightError as error:
        raise _invalid(str(error)) from None


def _invalid(message: str) -> HostWeightError:
    return fail(ResolutionStage.REMOTE, FailureCode.REMOTE_ARTIFACT_INVALID, message, retryable=True)
