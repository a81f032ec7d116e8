"""Taking a saved checkpoint, or only its small files, from any source."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raywei.common.progress import readable_size
from raywei.contracts.failures import bad_source
from raywei.publishing.contents import Contents
from raywei.publishing.parts import Entry, LocalShard
from raywei.sources.checkpoint import Checkpoint, SourceTensor, is_one_file, open_checkpoint, open_folder
from raywei.sources.folder import Folder, stat_file
from raywei.sources.hub_api import Access
from raywei.sources.selection import is_index, select
from raywei.store.metadata_cache import MetadataCache

# What configs, tokenizers, processors and remote code are made of. A trainer's folder also has logs and optimisers.
_SMALL = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm", ".codes", ".vocab")
_MAX_SMALL_BYTES = 64 << 20


class SavedModel:
    """The weights are read when their shards are. Closing `stack` raises unless they matched their digests."""

    def __init__(
        self, source: Any, revision: str | None, access: Access, metadata: MetadataCache, stack: contextlib.ExitStack
    ) -> None:
        self._source, self._revision, self._access, self._metadata = source, revision, access, metadata
        self._stack = stack

    def add_small_files(self, contents: Contents) -> None:
        _add_small(contents, self._open(""), "")
        for name in ("modules.json", "model_index.json", "adapter_config.json"):  # which name weights that stay behind
            contents.files.pop(name, None)

    def add_all(self, contents: Contents, subfolder: str | None, variant: str | None) -> None:
        if is_one_file(self._source):
            where = {"revision": self._revision, "subfolder": subfolder, "variant": variant}
            checkpoint = open_checkpoint(self._source, self._metadata, self._access, **where)
            self._stack.callback(checkpoint.folder.close)
            self._add_weights(contents, checkpoint, "")
            return
        top = self._open(subfolder or "")
        is_pipeline = top.has("model_index.json")
        for inner in ("", *_subfolders(top)):
            folder = self._open(posixpath.join(subfolder or "", inner)) if inner else top
            _add_small(contents, folder, inner)
            names, subfolders = folder.listing()
            if any(name.endswith((".safetensors", ".bin")) for name in names) if inner else not is_pipeline:
                has_variant = not inner or any(f".{variant}" in name for name in names)
                selection = select(folder.label, names, subfolders, variant if has_variant else None)
                self._add_weights(contents, Checkpoint(folder.label, folder, selection), inner)

    def _open(self, subfolder: str) -> Folder:
        folder = open_folder(self._source, self._metadata, self._access, revision=self._revision, subfolder=subfolder)
        self._revision = folder.commit or self._revision
        self._stack.callback(folder.close)
        return folder

    def _add_weights(self, contents: Contents, checkpoint: Checkpoint, inner: str) -> None:
        stems = ("diffusion_pytorch_model", "adapter_model", "pytorch_lora_weights", "consolidated")
        stem = posixpath.join(inner, next(filter(checkpoint.files[0].startswith, stems), "model"))
        tensors = self._stack.enter_context(checkpoint.open())
        for shard in dict.fromkeys(tensor.shard for tensor in tensors):  # a LoRA's alpha may be there
            contents.headers.setdefault(stem, {}).update(shard.open().metadata())
        for tensor in tensors:
            name, dtype, shape = tensor.stored.name, tensor.stored.dtype.name, tensor.stored.shape
            source = posixpath.join(inner, name.lstrip("/"))
            contents.entries.append(Entry(stem, name, dtype, shape, source, shape))
            contents.shards[source] = LocalShard(dtype, shape, functools.partial(_load, tensor))


def _load(tensor: SourceTensor) -> Any:
    return tensor.shard.open().load(tensor.stored)


def _subfolders(folder: Folder) -> Iterator[str]:
    """Yield a pipeline's components, a sentence-transformers model's modules, and the chat templates."""
    index = folder.read_json("model_index.json") if folder.has("model_index.json") else {}
    modules = folder.read_json("modules.json") if folder.has("modules.json") else []
    if not (isinstance(index, dict) and isinstance(modules, list) and all(isinstance(one, dict) for one in modules)):
        raise bad_source(f"{folder.label} has a model_index.json or a modules.json that does not list its parts.")
    named = [*index, *(module.get("path") for module in modules), "additional_chat_templates"]
    yield from (name for name in folder.listing()[1] if name in named)


def _add_small(contents: Contents, folder: Folder, inner: str) -> None:
    names = [name for name in folder.listing()[0] if name.endswith(_SMALL) and name[0] != "." and not is_index(name)]
    local = folder.fetch(names)
    for name in names:
        if (size := stat_file(path := os.path.join(local, name)).st_size) > _MAX_SMALL_BYTES:
            limit = f"the limit of {readable_size(_MAX_SMALL_BYTES)} for a file beside the weights"
            raise bad_source(f"{folder.label}/{name} is {readable_size(size)}, past {limit}.")
        contents.files[posixpath.join(inner, name)] = Path(path).read_bytes()
