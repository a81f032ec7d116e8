"""What a loader's run was given, and the keys that it gave. Only a loader can work those out.

Each warmed node keeps the record on its disk, beside what it knows of sources, so it needs no Ray head.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from raywei.compiled.generations import successors
from raywei.integrations.results import LoadResult, SourceRead
from raywei.prewarming.environment import ACCELERATOR
from raywei.prewarming.results import PrewarmedArtifact
from raywei.sources.checkpoint import is_one_file
from raywei.sources.hub_api import Access
from raywei.sources.uris import Uri, as_source, is_readable
from raywei.store import files
from raywei.store.metadata_cache import MetadataCache, name_of
from raywei.store.paths import StorePaths

if TYPE_CHECKING:
    from raywei.prewarming.tasks import Loader

_PREFIX = "prewarm.v1."
_SECRETS = ("token", "hf_token", "use_auth_token", "api_key", "proxies")
_READABLE = ("dtype", "torch_dtype", "kv_cache_dtype", "quantization", "revision", "variant", "subfolder", "class")


class SourceRecord(pydantic.BaseModel, frozen=True):
    """A `SourceRead` without credentials."""

    source: str
    revision: str | None
    commit: str | None
    subfolder: str | None
    cache_dir: str | None
    fingerprinted: list[str]
    fetched: list[str]
    content: str | None
    headers: str | None


class ArtifactRecord(pydantic.BaseModel, frozen=True):
    key: str
    size_bytes: int
    generation: str | None = None  # a compile cache's identity

    @property
    def keys(self) -> list[str]:
        """The keys that will do, the best first. A compile cache's later generations have all of its files."""
        return successors(self.generation.encode()) if self.generation else [self.key]


class PrewarmRecord(pydantic.BaseModel, frozen=True):
    schema_version: Literal[1] = 1
    time: float
    library: str
    source: str
    arguments: dict[str, str]
    environment: dict[str, str]
    sources: list[SourceRecord]
    artifacts: list[ArtifactRecord] = []

    @property
    def name(self) -> str:
        return record_name(self.library, self.source, self.arguments, self.environment)

    def completed(self, artifacts: Iterable[PrewarmedArtifact]) -> PrewarmRecord:
        records = [
            ArtifactRecord(
                key=one.identity.key,
                size_bytes=one.size_bytes,
                generation=one.identity.canonical_bytes.decode() if one.is_compile_cache else None,
            )
            for one in artifacts
        ]
        return self.model_copy(update={"artifacts": records})

    def save(self, metadata: MetadataCache) -> None:
        metadata.adopt({self.name: self.model_dump()})

    def readings(self, loader: Loader) -> list[SourceRead]:
        """Return the sources with the loader's credentials."""
        uris = {str(uri): uri for uri in _uris_in([loader.options, loader.source])}
        return [
            SourceRead(
                source=uris.get(one.source) or as_source(one.source),
                access=Access(loader.token, one.cache_dir),
                known_metadata={},
                **one.model_dump(exclude={"source", "cache_dir"}),
            )
            for one in self.sources
        ]

    def differences(self, arguments: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
        """Say how this prewarm differs from one with these, as in "vllm was 0.34.0, and is 0.35.0 here"."""
        found = []
        for then, now, where in ((self.arguments, arguments, "now"), (self.environment, environment, "here")):
            for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
                values = [one.get(name, "unset") for one in (then, now)]
                is_digest = name.isupper() or any(value.startswith("sha256:") for value in values)
                subject = "the accelerator" if name == ACCELERATOR else name
                found.append(
                    f"{name} differs" if is_digest else f"{subject} was {values[0]}, and is {values[1]} {where}"
                )
        return found


def record_of(loader: Loader, made: LoadResult) -> PrewarmRecord | None:
    """Return the record of a run, still without its artifacts. None if a later run could not be compared with it."""
    if made.environment is None or (arguments := recorded_arguments(loader)) is None:
        return None
    sources = [
        SourceRecord(
            source=str(one.source),
            cache_dir=os.fspath(one.access.cache_dir) if one.access.cache_dir else None,
            fingerprinted=[*one.fingerprinted],
            fetched=[*one.fetched],
            **{name: getattr(one, name) for name in ("revision", "commit", "subfolder", "content", "headers")},
        )
        for one in made.readings
    ]
    what = {"library": loader.library, "source": str(loader.source), "arguments": arguments}
    return PrewarmRecord.model_validate(
        what | {"time": time.time(), "environment": made.environment, "sources": sources}
    )


def recorded_arguments(loader: Loader) -> dict[str, str] | None:
    """Return the arguments as text, with a digest for any that could hold a secret. None if one is a function."""
    described = {}
    for name, value in loader.options.items():
        if name not in _SECRETS and value is not None:
            try:
                text = json.dumps(_plain(value), sort_keys=True)
            except (TypeError, ValueError, RecursionError):
                return None
            is_readable_text = name in _READABLE and text.startswith('"')
            described[name] = (
                text.strip('"')
                if is_readable_text or isinstance(value, int | float)
                else f"sha256:{name_of((text,))[:32]}"
            )
    return described


def record_name(library: str, source: str, arguments: Mapping[str, str], environment: Mapping[str, str]) -> str:
    return _prefix(library, source) + name_of((sorted(arguments.items()), sorted(environment.items())))[:32]


def stored_records(paths: StorePaths, loader: Loader) -> list[PrewarmRecord]:
    """Return this node's records for the loader's library and source, whatever their arguments."""
    prefix, records = _prefix(loader.library, str(loader.source)), []
    for name in files.list_folder(paths.sources):
        if name.startswith(prefix):
            with contextlib.suppress(pydantic.ValidationError):
                records.append(PrewarmRecord.model_validate(files.read_sidecar(f"{paths.sources}/{name}")))
    return records


def _prefix(library: str, source: str) -> str:
    return f"{_PREFIX}{name_of((library, source))[:16]}."


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(as_source(value)) if is_readable(value) else value
    if isinstance(value, Mapping):
        return {str(name): _plain(one) for name, one in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, value if isinstance(value, list | tuple) else sorted(value))]
    if isinstance(value, int | float | None):
        return value
    kind = value if isinstance(value, type) else type(value)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(value, enum.Enum | os.PathLike) or name in ("torch.dtype", "torch.device"):
        return str(value)
    if isinstance(value, type):
        return name
    if callable(value):
        raise TypeError("a function's name does not say what it does")
    return [name, _plain(vars(value))]


def _uris_in(value: Any) -> Iterator[Uri]:
    if isinstance(value, str) and is_readable(value):
        yield Uri(value).parent if is_one_file(value) else Uri(value)  # a LoRA is read through its folder
    elif isinstance(value, Mapping | list | tuple):
        for one in value.values() if isinstance(value, Mapping) else value:
            yield from _uris_in(one)
