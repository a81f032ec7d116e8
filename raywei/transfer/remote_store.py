"""The store at RAYWEI_REMOTE: its layout, and importing from it and pushing to it.

raywei-store.json         the version of this layout
ready/<key>.json          the marker, written last, which names one upload
uploads/<key>.<id>/       a manifest and its files. Each push has its own, so two cannot mix
digests/<name>.json       the SHA-256 of one version of a source's file
names/<name>.json         the record of a published name
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import pydantic

from raywei.common.hashing import digest
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, remote_error
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.manifest import FileManifestEntry, WeightManifest
from raywei.contracts.protocols import RemoteArtifactDescriptor
from raywei.contracts.records import Sha256, canonical_bytes
from raywei.sources.bucket import PIECE_BYTES, Bucket
from raywei.sources.uris import Uri, as_source
from raywei.store import files, unpersisted, validation
from raywei.store.artifact import Artifact, open_artifact
from raywei.store.domain import Domain
from raywei.store.paths import MANIFEST, MARKER
from raywei.store.received import ReceivedArtifact

PROVIDER = "object-store"

_FORMAT, _READY, _UPLOADS, _DIGESTS = "raywei-store.json", "ready", "uploads", "digests"
_NAMES, _PREWARMS = "names", "prewarms"
_VERSION = 1
_DIGEST = re.compile(rb'"(sha256:[0-9a-f]{64})"')


class _Format(pydantic.BaseModel, strict=True):
    schema_version: pydantic.PositiveInt


class _Label(pydantic.BaseModel, strict=True, extra="allow"):
    name: str
    dtype: str
    tp_size: int
    tp_rank: int


class _Ready(pydantic.BaseModel, strict=True):
    upload: Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{32}$")]
    manifest_sha256: Sha256
    content_sha256: Sha256
    marker: str  # the artifact's own READY.json
    label: _Label | None = None


def remote_uri(text: object) -> Uri:
    """Parse the remote store's address: a URI, or the path of a shared folder."""
    uri = as_source(f"file://{text.replace('%', '%25')}" if isinstance(text, str) and text.startswith("/") else text)
    # It is not shown, since it may be a mistyped URI with keys in it.
    if not isinstance(uri, Uri) or uri.scheme == "raywei":
        raise bad_argument("The remote store must be a URI such as s3://bucket/folder, or a folder's absolute path.")
    return uri


class RemoteStore:
    def __init__(self, uri: object, timeout: float) -> None:
        self._unchecked, self._timeout = Bucket(remote_uri(uri), timeout), timeout
        self.name = str(self._unchecked.uri)
        self._has_format = False
        self.label: dict[str, Any] | None = None  # of what was last received

    def stored_keys(self) -> set[str]:
        return {name[:64] for name in self._bucket.list(_READY) if re.fullmatch(r"[0-9a-f]{64}\.json", name)}

    def identity_of(self, key: str) -> WeightArtifactIdentity:
        with self._blamed_for(key):
            if (ready := self._ready(key)) is not None:
                return self._manifest(key, ready)[0].identity
        raise self._miss(key)

    def probe(self, identity: WeightArtifactIdentity) -> RemoteArtifactDescriptor | None:
        with self._blamed_for(identity.key):
            if (ready := self._ready(identity.key)) is None:
                return None
        return RemoteArtifactDescriptor(identity, PROVIDER, ready.manifest_sha256, ready.content_sha256)

    def receive(self, descriptor: RemoteArtifactDescriptor, domain: Domain, folder: str) -> ReceivedArtifact:
        """Download the artifact as whole files, which takes one pass of hashing where a provider's writer takes two."""
        key = descriptor.identity.key
        if (ready := self._ready(key)) is None:
            raise self._miss(key)
        with self._blamed_for(key):
            manifest, data = self._manifest(key, ready)
            objects = self._bucket.open([f"{_upload(key, ready.upload)}/{file.file_name}" for file in manifest.files])
            for found, file in zip(objects, manifest.files, strict=True):
                if found.size != file.size:
                    raise _invalid(f"{file.file_name} has {found.size:,} bytes, not {file.size:,}.")
            received = ReceivedArtifact(domain, key, folder, data, ready.marker.encode())
            try:
                with contextlib.closing(self._bucket.read(objects)) as pieces:
                    received.fill(pieces, PROVIDER, ProgressTask(f"Importing from {self.name}", _size(manifest)))
            except BaseException:
                received.discard()
                raise
        self.label = ready.label.model_dump() if ready.label else None
        return received

    def push(self, domain: Domain, key: str, *, force: bool) -> tuple[bool, int]:
        """Upload an artifact unless a complete copy is there. Returns whether it uploaded, and the size."""
        unpersisted.await_persistence(domain.paths, key, self._timeout)
        with open_artifact(domain, key, self._timeout) as artifact, artifact.lock:
            earlier, is_whole = self._examine(key)
            if is_whole and not force:
                return False, artifact.size
            self._upload(artifact, files.read_sidecar(domain.paths.label(key)))
        if earlier is not None:
            self._bucket.remove_folder(_upload(key, earlier.upload))
        return True, artifact.size

    def recall(self, names: Sequence[str]) -> dict[str, str]:
        found = zip(names, self._bucket.read_small([f"{_DIGESTS}/{name}.json" for name in names]), strict=True)
        return {name: match[1].decode() for name, data in found if data and (match := _DIGEST.fullmatch(data))}

    def remember(self, digests: Mapping[str, str]) -> None:
        if digests:
            self._write({f"{_DIGESTS}/{name}.json": json.dumps(one).encode() for name, one in digests.items()})

    def remember_missing(self, digests: Mapping[str, str]) -> None:
        present = self._bucket.list(_DIGESTS) if digests else {}
        self.remember({name: digest for name, digest in digests.items() if f"{name}.json" not in present})

    def names(self) -> set[str]:
        return {
            name.removesuffix(".json") for name in self._bucket.list(_NAMES) if re.fullmatch(r"\w[\w.-]*\.json", name)
        }

    def read_name(self, name: str) -> bytes | None:
        return self._bucket.read_small([f"{_NAMES}/{name}.json"])[0]

    def write_name(self, name: str, record: object) -> None:
        self._write({f"{_NAMES}/{name}.json": json.dumps(record).encode()})

    def read_prewarm(self, name: str) -> bytes | None:
        return self._bucket.read_small([f"{_PREWARMS}/{name}.json"])[0]

    def write_prewarm(self, name: str, record: object) -> None:
        self._write({f"{_PREWARMS}/{name}.json": json.dumps(record).encode()})

    @functools.cached_property
    def _bucket(self) -> Bucket:
        """The bucket, once its layout version has been checked. Nothing is read or written before that."""
        (data,) = self._unchecked.read_small([_FORMAT])
        if data is not None:
            try:
                version = _Format.model_validate_json(data).schema_version
            except pydantic.ValidationError:
                raise _incompatible(f"{self.name}/{_FORMAT} is damaged. Remove it, or use another folder.") from None
            if version > _VERSION:
                raise _incompatible(
                    f"{self.name} is in a later format, version {version}, and is left as it is. Upgrade raywei."
                )
            self._has_format = True
        return self._unchecked

    def _write(self, contents: dict[str, bytes]) -> None:
        bucket = self._bucket
        if not self._has_format:
            bucket.write_small({_FORMAT: canonical_bytes({"schema_version": _VERSION})})
            self._has_format = True
        bucket.write_small(contents)

    def _ready(self, key: str) -> _Ready | None:
        (data,) = self._bucket.read_small([f"{_READY}/{key}.json"])
        try:
            return None if data is None else _Ready.model_validate_json(data)
        except pydantic.ValidationError:
            raise _invalid("its marker is damaged.") from None

    def _miss(self, key: str) -> HostWeightError:
        return remote_error(FailureCode.REMOTE_MISS, f"{self.name} has no {key[:12]}.")

    def _manifest(self, key: str, ready: _Ready) -> tuple[WeightManifest, bytes]:
        (data,) = self._bucket.read_small([f"{_upload(key, ready.upload)}/{MANIFEST}"])
        if data is None:
            raise _invalid(f"it lacks its {MANIFEST}.")
        try:
            return validation.parse_manifest("its copy", key, data, ready.marker.encode())[0], data
        except HostWeightError as error:
            if error.failure.stage is ResolutionStage.LOOKUP:  # which a push must not take for damage, and replace
                message = f"{self.name} has {key[:12]} in a later format, and it is left as it is. Upgrade raywei."
                raise _incompatible(message) from None
            raise _invalid(str(error)) from None

    def _examine(self, key: str) -> tuple[_Ready | None, bool]:
        ready = None
        try:
            if (ready := self._ready(key)) is None:
                return None, False
            manifest, _ = self._manifest(key, ready)
        except HostWeightError as error:
            if error.failure.code is not FailureCode.REMOTE_ARTIFACT_INVALID:
                raise
            return ready, False
        sizes = {name: entry.size for name, entry in self._bucket.list(_upload(key, ready.upload)).items()}
        return ready, all(sizes.get(file.file_name) == file.size for file in manifest.files)

    def _upload(self, artifact: Artifact, label: object) -> None:
        manifest, upload, bucket = artifact.manifest, files.new_id(), self._bucket
        folder, task = _upload(artifact.key, upload), ProgressTask(f"Pushing to {self.name}", _size(manifest))
        try:
            for file in manifest.files:
                bucket.write(
                    f"{folder}/{file.file_name}", functools.partial(_send_file, artifact, file, task, task.done)
                )
            bucket.write_small({f"{folder}/{MANIFEST}": manifest.canonical_bytes})
        except HostWeightError as error:
            if error.failure.code is not FailureCode.REMOTE_TIMEOUT:
                bucket.remove_folder(folder)
            raise
        ready = {
            "upload": upload,
            "manifest_sha256": hashlib.sha256(manifest.canonical_bytes).hexdigest(),
            "content_sha256": manifest.artifact_content_sha256,
            "marker": files.read_bounded(f"{artifact.folder}/{MARKER}").decode(),
            "label": _portable(label),
        }
        self._write({f"{_READY}/{artifact.key}.json": canonical_bytes(ready)})

    @contextlib.contextmanager
    def _blamed_for(self, key: str) -> Iterator[None]:
        try:
            yield
        except HostWeightError as error:
            if error.failure.code not in (FailureCode.REMOTE_ARTIFACT_INVALID, FailureCode.REMOTE_MISS):
                raise
            mend = f"Replace it with `raywei push {key[:12]} --force`."
            raise _invalid(f"{self.name} has a bad copy of {key[:12]}: {error} {mend}") from None


def _send_file(
    artifact: Artifact, file: FileManifestEntry, task: ProgressTask, before: int, upload: Callable[[bytes], bytes]
) -> None:
    """Hash the file on its way, so that a corrupt one gets no marker in the remote store."""
    path, task.done = f"{artifact.folder}/{file.file_name}", before  # a retry starts over
    if digest(map(upload, _read(path)), task.advance) != file.sha256:
        raise validation.invalid(f"{path} does not match its checksum.", FailureCode.CHECKSUM_MISMATCH)


def _read(path: str) -> Iterator[bytes]:
    with files.disk_errors(path), open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")


def _portable(label: object) -> dict[str, Any] | None:
    """Return the label, or None if an importer could not parse it, as with a path that is not UTF-8."""
    try:
        return _Label.model_validate_json(json.dumps(label)).model_dump()
    except pydantic.ValidationError:
        return None


def _upload(key: str, upload: str) -> str:
    return f"{_UPLOADS}/{key}.{upload}"


def _size(manifest: WeightManifest) -> int:
    return sum(file.size for file in manifest.files)


def _invalid(message: str) -> HostWeightError:
    return remote_error(FailureCode.REMOTE_ARTIFACT_INVALID, message)


def _incompatible(message: str) -> HostWeightError:
    return remote_error(FailureCode.MANIFEST_INCOMPATIBLE, message)
