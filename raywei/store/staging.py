"""Artifacts under construction: the writers that a producer is handed."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Sequence
from typing import Self

from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.manifest import PublicationMarker, WeightManifest, content_digest, plain_name
from raywei.contracts.progress import Task, readable_size
from raywei.contracts.protocols import ProductionMetadata, TensorWriteSpec
from raywei.store import capacity, files
from raywei.store.domain import Domain
from raywei.store.paths import MANIFEST, MARKER
from raywei.store.tensor_file import TensorFile

# Closed files that may still be hashing, each with threads and a descriptor, before the producer waits.
_MOST_TRAILING = 8


class StagedArtifact:
    """The contract's ArtifactWriter, over one folder that nobody else can see."""

    # Once sealed:
    manifest: WeightManifest
    marker: PublicationMarker

    def __init__(self, domain: Domain, identity: WeightArtifactIdentity, folder: str, task: Task) -> None:
        self.identity, self.folder = identity, folder
        self._domain, self._task = domain, task
        self._files: list[TensorFile] = []
        self._size = 0
        self._lock = threading.Lock()
        files.make_folder(folder)

    def open_tensor_file(
        self, relative_name: str, specs: Sequence[TensorWriteSpec], *, ordered: bool = False
    ) -> TensorFile:
        if not plain_name(relative_name).endswith(".safetensors"):
            raise ValueError(f"{relative_name!r} must end in .safetensors")
        path = f"{self.folder}/{relative_name}"
        file = TensorFile(path, tuple(specs), ordered=ordered)
        with self._lock, files.disk_errors(path, publishing=True):
            if os.path.lexists(path):
                raise ValueError(f"{relative_name} was opened twice")
            for earlier in self._files[:-_MOST_TRAILING]:
                if earlier.closed:
                    earlier.finish()
            fd = self._create(path, file.size)
            try:
                file.start(fd, self._task)
            except BaseException:
                os.close(fd)
                raise
            self._files.append(file)
            self._task.total += file.size
        return file

    def seal(self, metadata: ProductionMetadata) -> None:
        """Write the manifest and the marker, and make everything durable."""
        finished = [file.finish() for file in self._files]
        tensors = tuple(sorted((entry for _, entries in finished for entry in entries), key=lambda t: t.name))
        self.manifest = manifest = WeightManifest(
            schema_version=1,
            artifact_key=self.identity.key,
            identity=self.identity,
            producer_schema=metadata.producer_schema,
            restorer_schema=metadata.restorer_schema,
            tensors=tensors,
            files=tuple(sorted((file for file, _ in finished), key=lambda file: file.file_name)),
            artifact_content_sha256=content_digest(tensors),
            format_metadata=metadata.format_metadata,
        )
        if (size := len(manifest.canonical_bytes)) > files.MAX_JSON_BYTES:
            message = (
                f"{MANIFEST} for {len(tensors):,} tensors would be {readable_size(size)}, past the limit of "
                f"{readable_size(files.MAX_JSON_BYTES)}."
            )
            raise fail(ResolutionStage.CAPACITY, FailureCode.ARTIFACT_TOO_LARGE, message, retryable=True)
        digest = hashlib.sha256(manifest.canonical_bytes).hexdigest()
        self.marker = marker = PublicationMarker(
            1, files.new_id(), digest, manifest.artifact_content_sha256, "full_checksum"
        )
        with files.disk_errors(self.folder, publishing=True):
            for name, data in ((MANIFEST, manifest.canonical_bytes), (MARKER, marker.canonical_bytes)):
                fd = self._create(f"{self.folder}/{name}", len(data))
                try:
                    files.write_all(fd, data, 0)
                    os.fsync(fd)
                finally:
                    os.close(fd)
            files.sync_folder(self.folder)

    def discard(self) -> None:
        for file in self._files:
            file.release()
        files.remove_tree(self.folder)

    def _create(self, path: str, size: int) -> int:
        fd = files.create(path, 0o444)
        try:
            capacity.reserve(self._domain, fd, size, self._size + size)
        except BaseException:
            os.close(fd)
            os.unlink(path)
            raise
        self._size += size
        return fd


class StagedBundle:
    """All that one production writes. On leaving the block, whatever was not published is removed."""

    def __init__(self, domain: Domain, outputs: Sequence[WeightArtifactIdentity], parent: str, owner: str) -> None:
        task = Task("Hashing and syncing")
        self.artifacts = {
            identity.key: StagedArtifact(domain, identity, f"{parent}/{identity.key}.{owner}", task)
            for identity in outputs
        }

    def output(self, identity: WeightArtifactIdentity) -> StagedArtifact:
        if identity.key not in self.artifacts:
            raise ValueError(f"{identity.key} is not an output of this production")
        return self.artifacts[identity.key]

    def open_tensor_file(
        self, relative_name: str, specs: Sequence[TensorWriteSpec], *, ordered: bool = False
    ) -> TensorFile:
        only, *others = self.artifacts.values()
        if others:
            raise ValueError("a bundle has several outputs; write each through writer.output(identity)")
        return only.open_tensor_file(relative_name, specs, ordered=ordered)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for artifact in self.artifacts.values():
            artifact.discard()
