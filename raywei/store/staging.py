"""Artifacts under construction: the writers that a producer is handed."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import unavailable
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.manifest import PublicationMarker, WeightManifest, content_digest, plain_name
from raywei.contracts.protocols import ArtifactWriter, ProductionMetadata, TensorFileWriter, TensorWriteSpec
from raywei.store import capacity, files, locks, manifest_size
from raywei.store.domain import Domain
from raywei.store.paths import MANIFEST, MARKER
from raywei.store.sinks import VerifyingWriter
from raywei.store.tensor_file import TensorFile

# Closed files that may still be hashing, each with threads and a descriptor, before the producer waits.
_MOST_TRAILING = 8


def provider_of(publication_id: str) -> str | None:
    """Where an artifact was imported from. The format has no field for that, so the publication's id carries it."""
    return publication_id.rpartition(":")[0] or None


class StagingFolder:
    """An artifact's folder while nobody else can see it."""

    # Once it is complete:
    manifest: WeightManifest
    marker: PublicationMarker

    def __init__(self, domain: Domain, identity: WeightArtifactIdentity, folder: str) -> None:
        self.identity, self.folder = identity, folder
        self._domain, self._size = domain, 0
        paths, (parent, name) = domain.paths, os.path.split(folder)
        liveness_file = f"{paths.sessions}/{name.partition('.')[2]}"
        # Without one, the folder would be swept while it is written.
        if parent == paths.staging and not locks.is_locked(liveness_file, exclusively=True):
            message = f"Cannot write in {paths.root}: no lock file could be created there. Check its free space."
            raise unavailable(message)
        files.make_folder(folder)

    def discard(self) -> None:
        files.remove_tree(self.folder)

    def _write_records(self, manifest: WeightManifest, provider: str | None = None) -> None:
        manifest_size.require_fit(len(manifest.canonical_bytes), len(manifest.tensors))
        digest = hashlib.sha256(manifest.canonical_bytes).hexdigest()
        publication_id = f"{provider}:{files.new_id()}" if provider else files.new_id()
        self.marker = marker = PublicationMarker(
            1, publication_id, digest, manifest.artifact_content_sha256, "full_checksum"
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

    def _create(self, path: str, size: int) -> int:
        fd = files.create(path, 0o444)
        try:
            capacity.reserve(self._domain, fd, size, self._size + size, self._give_up)
        except BaseException:
            os.close(fd)
            files.remove_file(path)
            raise
        self._size += size
        return fd

    def _give_up(self) -> None:
        """Remove this folder, and those of the other outputs of its production."""
        parent, name = os.path.split(self.folder)
        for other in files.list_folder(parent):
            if other.partition(".")[2] == name.partition(".")[2]:
                files.remove_tree(f"{parent}/{other}")


class StagedArtifact(StagingFolder):
    """The ArtifactWriter that a producer or a provider writes one artifact through."""

    def __init__(self, domain: Domain, identity: WeightArtifactIdentity, folder: str, task: ProgressTask) -> None:
        super().__init__(domain, identity, folder)
        self._task = task
        self._files: list[TensorFile] = []
        self._lock = threading.Lock()
        self._declared: dict[str, tuple[int, int]] = {}  # by file: its bytes in the manifest, and its tensors

    def open_tensor_file(
        self, relative_name: str, specs: Sequence[TensorWriteSpec], *, ordered: bool = False
    ) -> TensorFile:
        if not plain_name(relative_name).endswith(".safetensors"):
            raise ValueError(f"{relative_name!r} must end in .safetensors")
        path = f"{self.folder}/{relative_name}"
        self._declare(relative_name, specs := tuple(specs))
        file = TensorFile(path, specs, ordered=ordered)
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

    def _declare(self, file_name: str, specs: Sequence[TensorWriteSpec]) -> None:
        with self._lock:
            self._declared[file_name] = manifest_size.entries_bytes(file_name, specs), len(specs)
            manifest_size.require_fit(*map(sum, zip(*self._declared.values(), strict=True)))

    def seal(self, metadata: ProductionMetadata, provider: str | None = None) -> None:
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
        self._write_records(manifest, provider)

    def discard(self) -> None:
        for file in self._files:
            file.release()
        super().discard()


class StagedBundle:
    """All outputs of one production. One that is `published` already is only compared, and takes no room."""

    def __init__(
        self,
        domain: Domain,
        outputs: Sequence[WeightArtifactIdentity],
        folder: Callable[[str], str],
        published: Mapping[str, VerifyingWriter],
    ) -> None:
        task = ProgressTask("Hashing and syncing")
        self.artifacts = {
            identity.key: StagedArtifact(domain, identity, folder(identity.key), task)
            for identity in outputs
            if identity.key not in published
        }
        self._writers: dict[str, StagedArtifact | VerifyingWriter] = {**published, **self.artifacts}

    def output(self, identity: WeightArtifactIdentity) -> ArtifactWriter:
        if identity.key not in self._writers:
            raise ValueError(f"{identity.key} is not an output of this production")
        return self._writers[identity.key]

    def open_tensor_file(
        self, relative_name: str, specs: Sequence[TensorWriteSpec], *, ordered: bool = False
    ) -> TensorFileWriter:
        only, *others = self._writers.values()
        if others:
            raise ValueError("a bundle has several outputs; write each through writer.output(identity)")
        return only.open_tensor_file(relative_name, specs, ordered=ordered)

    def seal(self, metadata: ProductionMetadata) -> None:
        for writer in self._writers.values():
            writer.seal(metadata)
