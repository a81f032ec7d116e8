"""A checkpoint: the files and tensors that count in a source. `open_folder` chooses the kind of source."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from raywei.contracts.failures import BadInputError, bad_argument, bad_source
from raywei.contracts.records import canonical_bytes
from raywei.contracts.text import brief
from raywei.memory.openmp import single_threaded
from raywei.sources.folder import Folder, RemoteFolder, is_damage, stat_file
from raywei.sources.hub import open_hub_folder
from raywei.sources.hub_api import Access
from raywei.sources.local import LocalFolder
from raywei.sources.mirror import BucketFolder
from raywei.sources.readers import FileOpener, Shard
from raywei.sources.selection import Selection, is_index, is_shard_of, select
from raywei.sources.uris import Uri, as_source, version_uri
from raywei.store.header import METADATA, StoredTensor
from raywei.store.metadata_cache import MetadataCache

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".json")


class SourceTensor(NamedTuple):
    stored: StoredTensor
    shard: Shard


class Checkpoint:
    def __init__(self, label: str, folder: Folder, selection: Selection) -> None:
        self.label, self.commit = label, folder.commit
        self.folder, self._index = folder, selection.index_file
        # The tensors that count in each file; None stands for all of them.
        self._wanted: dict[str, set[str] | None] = dict.fromkeys(selection.files)
        if self._index is not None:
            self._wanted |= _follow_index(folder, self._index, selection.unsharded)
        self.files = sorted(self._wanted)

    @property
    def has_fingerprint(self) -> bool:
        """Whether `fingerprint` will answer without reading any weights."""
        return self.folder.knows_digests(self.files)

    def fingerprint(self) -> str:
        """Return a digest of the content alone. No path, file name or order of files is in it."""
        parts = [
            [digest, *sorted(self._wanted[name] or ())]
            for name, digest in zip(self.files, self.folder.digests(self.files), strict=True)
        ]
        return hashlib.sha256(canonical_bytes(sorted(parts))).hexdigest()

    def config(self) -> dict[str, Any] | None:
        if not self.folder.has("config.json"):
            return None
        config = self.folder.read_json("config.json")
        if not isinstance(config, dict):
            raise bad_source(f"{self.folder.label}/config.json is not a JSON object.")
        return config

    @contextlib.contextmanager
    def open(self, *, early: bool = False) -> Iterator[list[SourceTensor]]:
        """Yield the tensors in file order. Use nothing that was read unless the block ends without an error.

        One file is open at a time, so read them in this order. With `early`, the block may begin while files are still
        on their way. Its torch operators use no other thread, which is safe after a fork or under a thread limit.
        """
        with self.folder.open(self.files) as arrivals, contextlib.closing(FileOpener()) as opener, single_threaded():
            tensors = None
            if early and (headers := self.folder.early_headers(self.files)):
                shards = [Shard(opener, *file) for file in zip(self.files, arrivals, headers, strict=True)]
                with contextlib.suppress(BadInputError):  # only checked headers can show that the checkpoint is bad
                    tensors = self._tensors_in(shards)
            if tensors is None:
                shards = [Shard(opener, *file) for file in zip(self.files, arrivals, strict=True)]
                tensors = self._tensors_in(shards)
            yield tensors
            for shard in shards:
                shard.confirm()

    def _tensors_in(self, shards: list[Shard]) -> list[SourceTensor]:
        found: dict[str, SourceTensor] = {}
        for shard in shards:
            name = shard.name
            wanted, where = self._wanted[name], f"{self.folder.label}/{name}"
            if wanted and (absent := wanted - {tensor.name for tensor in shard.tensors}):
                cure = f" If that index is stale, delete it, or load {name} by its path." * (len(shards) == 1)
                raise bad_source(f"{where} lacks {min(absent)}, which {self._index} says is in it.{cure}")
            for tensor in shard.tensors:
                if wanted is None or tensor.name in wanted:
                    if tensor.name in found:
                        raise bad_source(f"{where} repeats {tensor.name}, and no index says which one counts.")
                    if tensor.name in ("", METADATA):
                        raise bad_source(f"{where} has a tensor named {tensor.name!r}, which cannot be stored.")
                    found[tensor.name] = SourceTensor(tensor, shard)
        if not found:
            raise bad_source(f"{self.folder.label}/{self.files[0]} holds no tensors.")
        return list(found.values())


def open_checkpoint(
    source: str | os.PathLike[str],
    metadata: MetadataCache,
    access: Access,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
) -> Checkpoint:
    """Find a Hub model, a folder or one file, here or in a bucket, without reading weights."""
    if not isinstance(variant, str | None):
        raise bad_argument(f"variant must be a string, not {brief(variant)}.")
    path = os.path.expanduser(text := as_source(os.fsdecode(source)))
    if is_one_file(source):
        if _inside(revision, subfolder) or variant:
            raise bad_argument(f"{text} is one file, so it has no subfolder or variant.")
        parent, name = os.path.split(path)
        if isinstance(text, Uri):
            folder, name = open_folder(text.parent, metadata, access, revision=revision), text.name
            if not folder.has(name):
                raise bad_source(f"{text} does not exist.")
        else:
            stat_file(path)
            folder = LocalFolder(os.path.realpath(parent), metadata)
        selection = Selection(name, []) if is_index(name) else Selection(None, [name])
        return Checkpoint(os.path.join(folder.label, name), folder, selection)
    folder = open_folder(source, metadata, access, revision=revision, subfolder=subfolder)
    return Checkpoint(folder.label, folder, select(folder.label, *folder.listing(), variant))


def open_folder(
    source: str | os.PathLike[str],
    metadata: MetadataCache,
    access: Access,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Folder:
    """Open a bucket, a version, a local folder or a Hub model. A path that exists wins over a Hub id."""
    text, inner = as_source(os.fsdecode(source)), _inside(revision, subfolder)
    if isinstance(text, Uri):
        return open_uri(text, metadata, inner, revision)
    if os.path.lexists(path := os.path.expanduser(text)):
        if not os.path.isdir(path := os.path.join(path, inner)):
            stat_file(path)  # which names a dangling link
        return LocalFolder(os.path.realpath(path), metadata)
    if is_hub_id(source):
        return open_hub_folder(text, revision or "main", inner, access, metadata)
    raise bad_source(f"{text} does not exist. A source is a folder, a file, a URI, or a Hub id such as org/model.")


def open_uri(uri: Uri, metadata: MetadataCache, subfolder: str = "", revision: str | None = None) -> RemoteFolder:
    if uri.scheme != "raywei":
        return BucketFolder(uri, subfolder, metadata)  # which, like a folder, has no revisions
    from raywei.publishing.folder import VersionFolder  # the one source that is itself kept in the cache

    return VersionFolder(uri, subfolder, revision, metadata)


def is_one_file(source: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(text := as_source(os.fsdecode(source)))
    if version := version_uri(text):
        return version.path.endswith(_FILE_ENDINGS)
    return text.endswith(_FILE_ENDINGS) if isinstance(text, Uri) else os.path.lexists(path) and not os.path.isdir(path)


def _inside(revision: str | None, subfolder: str | None) -> str:
    for name, value in (("revision", revision), ("subfolder", subfolder)):
        if not isinstance(value, str | None):
            raise bad_argument(f"{name} must be a string, not {brief(value)}.")
    if (inner := _relative(subfolder or ".")) is None:
        raise bad_argument(f"subfolder must lie inside the source, and {subfolder!r} does not.")
    return inner


def is_hub_id(source: object) -> bool:
    if not isinstance(source, str) or source.endswith(_FILE_ENDINGS):
        return False
    return _HUB_ID.fullmatch(source) is not None and not os.path.lexists(source)


def _follow_index(folder: Folder, index: str, unsharded: str | None) -> Mapping[str, set[str] | None]:
    """Return each shard's tensors. Re-saving a sharded model as one file leaves a stale index, which is ignored."""
    try:
        wanted = _read_index(folder, index)
    except BadInputError as error:
        if unsharded is None or is_damage(error) or any(is_shard_of(name, unsharded) for name in folder.listing()[0]):
            raise
        return {unsharded: None}
    if missing := [name for name in wanted if not folder.has(name)]:
        if unsharded and len(missing) == len(wanted):
            return {unsharded: None}
        other = f" If the index is stale and {unsharded} is the model, delete the index." if unsharded else ""
        raise bad_source(
            f"{folder.label}/{missing[0]} is missing, and {index} needs it. Copy or download it again.{other}"
        )
    return wanted


def _read_index(folder: Folder, index: str) -> dict[str, set[str]]:
    content, where = folder.read_json(index), f"{folder.label}/{index}"
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not (isinstance(weight_map, dict) and weight_map and all(type(name) is str for name in weight_map.values())):
        raise bad_source(f"{where} lacks a weight_map from tensor names to file names.")
    shards = {shard: _relative(shard) or "" for shard in sorted(set(weight_map.values()))}
    for shard, name in shards.items():
        if not name:
            raise bad_source(f"{where} names {shard!r}, which is not a file inside its folder.")
    wanted: dict[str, set[str]] = {name: set() for name in shards.values()}
    for tensor, shard in weight_map.items():
        wanted[shards[shard]].add(tensor)
    return wanted


def _relative(name: str) -> str | None:
    """Normalise a name ("" for the folder itself), or return None if it leads outside the folder."""
    plain = posixpath.normpath(name)
    if plain.startswith("/") or plain.split("/")[0] == ".." or "\0" in plain:
        return None
    return "" if plain == "." else plain
