"""Where an engine's weights come from, and whether another source differs from its own in the weights alone."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from raywei.contracts.failures import bad_argument, bad_source
from raywei.contracts.text import brief
from raywei.integrations.call import LoadContext, OpenedSource
from raywei.integrations.compatibility import (
    TOKENIZER_FILES,
    require_same_config,
    require_same_tokenizer_files,
    tokenizer_files,
)
from raywei.runtime.resolver import Revisions
from raywei.snapshot.tree import refusal
from raywei.sources.checkpoint import Checkpoint, is_hub_id
from raywei.sources.folder import Folder
from raywei.sources.hub_api import Access
from raywei.sources.selection import Selection
from raywei.sources.small_files import module_folders
from raywei.sources.uris import Uri, as_source
from raywei.store.metadata_cache import MetadataCache

_SNAPSHOT = re.compile(r"(?P<cache>.+)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_FORMATS = (
    ("consolidated*.safetensors", "consolidated.safetensors.index.json"),
    ("*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", None),
)
_CONFIGS = ("config.json", "params.json")  # the second is Mistral's


class Source(NamedTuple):
    """A folder, a URI or a Hub id. It is pinned if it means the same weights later, and on every rank."""

    name: str
    revision: str | None = None  # of a Hub id
    snapshot: str | None = None  # a path in the Hub's cache, which vLLM puts in a Hub id's place offline

    @classmethod
    def parse(cls, given: object) -> Source:
        """Read a source as a user writes it. A Hub id may end in `@revision`."""
        if not isinstance(given, str | os.PathLike) or not os.fspath(given):
            raise bad_argument(f"A source is a folder, a URI, or a Hub id such as org/model@main, not {brief(given)}.")
        text = as_source(os.fsdecode(given))
        name, _, revision = text.partition("@")
        if not isinstance(text, Uri) and revision and is_hub_id(name) and not os.path.lexists(text):
            return cls(name, revision)
        return cls.of(text, None)

    @classmethod
    def of(cls, model: str, revision: str | None) -> Source:
        """Return the source of a model config's fields."""
        found = _SNAPSHOT.fullmatch(model)
        # Serve LLM lays out bucket downloads in the same way, but with no blobs.
        if found and found["commit"].strip("0") and os.path.isdir(f"{model}/../../blobs"):
            return cls(found["repo"].replace("--", "/"), found["commit"], model)
        return cls(model, revision if is_hub_id(model) else None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else f"{self.name}"

    def open(self, vllm_config: Any, context: LoadContext, metadata: MetadataCache, agreed: Revisions) -> OpenedSource:
        found = _SNAPSHOT.fullmatch(self.snapshot or "")
        access = Access(
            vllm_config.model_config.hf_token, found["cache"] if found else vllm_config.load_config.download_dir
        )
        return OpenedSource(context, self.name, metadata, access, agreed, self.revision)

    def pinned(self, folder: Folder) -> Source:
        """Return the source that names exactly this folder, which was opened from it."""
        if isinstance(self.name, Uri):  # a bucket's keeps its credentials
            return Source(Uri(folder.label)) if folder.commit else self
        return self._replace(revision=folder.commit) if folder.commit else Source(folder.label)

    def in_place_of(self, model_config: Any) -> contextlib.AbstractContextManager[object]:
        """Have vLLM's loader read this source instead of the configured model."""
        return mock.patch.multiple(
            model_config, model=self.snapshot or self.name, revision=self.revision, model_weights=""
        )


@dataclasses.dataclass
class SmallFiles:
    """What an engine has read beside the weights, and does not read again."""

    configs: dict[str, Any]
    tokenizer: dict[str, bytes]
    head: dict[str, bytes]  # the pooling and the head of a sentence-transformers model
    _accepted: SmallFiles | None = dataclasses.field(default=None, compare=False)  # the last that passed

    @classmethod
    def read(cls, folder: Folder, model_config: Any) -> SmallFiles:
        configs = {name: folder.read_json(name) for name in _CONFIGS if folder.has(name)}
        for name, config in configs.items():
            if not isinstance(config, dict):
                raise bad_source(f"{folder.label}/{name} is not a JSON object.")
        modules = module_folders(folder) if model_config.runner_type == "pooling" else []
        local = folder.fetch([*(name for name in (*TOKENIZER_FILES, *configs) if folder.has(name)), *modules])
        paths = [path for module in modules for path in sorted(Path(local, module).rglob("*")) if path.is_file()]
        return cls(configs, tokenizer_files(local), {str(path.relative_to(local)): path.read_bytes() for path in paths})

    def require_same(self, new: SmallFiles, label: str) -> None:
        """Raise BadInputError if `new` would make another engine. A part that it lacks passes."""
        if new in (self, self._accepted):  # loading two tokenizers would take longer than the swap
            return
        for name in self.configs.keys() & new.configs.keys():
            require_same_config(self.configs[name], new.configs[name], label)
        require_same_tokenizer_files(self.tokenizer, new.tokenizer, label)
        if differing := [name for name in new.head if self.head.get(name) != new.head[name]]:
            raise bad_source(
                f"{label} has another {differing[0]} than the running model, which vLLM reads only when it starts. "
                "Start a new engine on it."
            )
        self._accepted = new


def require_weights(folder: Folder) -> None:
    if not any(name.endswith((".safetensors", ".bin", ".pt")) for name in folder.listing()[0]):
        raise bad_source(f"Cannot find any model weights at {folder.label}.")


def checkpoint_in(folder: Folder) -> tuple[Checkpoint, list[str]]:
    """Return the files that vLLM would read, and their index if there is one. vLLM reads every tensor in them."""
    names = folder.listing()[0]
    for pattern, index in _FORMATS:
        if found := sorted(name for name in fnmatch.filter(names, pattern) if not name.startswith(".")):
            indexes = [index] if index and index in names else []
            if indexes:
                found = Checkpoint(folder.label, folder, Selection(index, [])).files
            return Checkpoint(folder.label, folder, Selection(None, found)), indexes
    raise refusal(f"{folder.label} holds no safetensors file or pytorch_model.bin")
