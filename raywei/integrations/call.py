"""One call of a library's `from_pretrained`, and the source that it names."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import posixpath
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raywei.contracts.cohort import Cohort
from raywei.integrations.interception import handled_by
from raywei.integrations.results import SourceRead
from raywei.runtime.resolver import Revisions
from raywei.settings import Settings, read_settings
from raywei.snapshot.tree import refusal
from raywei.sources.checkpoint import open_folder
from raywei.sources.download_cache import WEIGHT_ENDINGS, is_bulky
from raywei.sources.folder import RemoteFolder
from raywei.sources.hub import HubFolder
from raywei.sources.hub_api import Access
from raywei.sources.small_files import content_digest
from raywei.sources.uris import Uri, as_source
from raywei.store.branches import record_branch
from raywei.store.metadata_cache import MetadataCache

_WEIGHTLESS = re.compile(r"Auto(Tokenizer|Processor|ImageProcessor|FeatureExtractor|Config)")
# These say where the files are, and mean nothing once they have been found.
_PLACE = ("revision", "subfolder")
WHERE = frozenset({*Access._fields, *_PLACE, "proxies"})


@dataclasses.dataclass(frozen=True)
class LoadContext:
    """raywei's own arguments of a call. All of a pipeline's models share one context."""

    settings: Settings
    cohort: Cohort | None = None
    sources: list[OpenedSource] = dataclasses.field(default_factory=list)  # all that were opened
    quiet: bool = False
    meshes: Any = None  # of the running model, if this load is for its update
    # Leaving it lets go of the weights that were downloaded from buckets.
    downloads: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def for_base(self) -> LoadContext:
        """Return the context for loading a base model inside a producer, which runs on one member alone."""
        return LoadContext(self.settings, quiet=True, downloads=self.downloads)


@dataclasses.dataclass(frozen=True)
class LoadCall:
    cls: Any
    source: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(repr=False)  # which may hold a token
    alias: str | None = None  # what the model is to say that it was loaded from
    loader: Callable[..., Any] | None = None  # the library's own function, where a call of it was intercepted
    settings: Settings | None = None  # whose store has the source, if that is a published version

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", as_source(self.source))

    @property
    def name(self) -> Any:
        return self.alias or (str(self.source) if isinstance(self.source, Uri) else self.source)

    def run(self) -> Any:
        if isinstance(self.source, Uri):
            return self._run_on_copy()
        if self.loader is not None:
            return self.loader(self.cls, self.source, *self.args, **self.kwargs)
        return self.cls.from_pretrained(self.source, *self.args, **self.kwargs)

    def unintercepted(self) -> contextlib.AbstractContextManager[None]:
        """Keep `raywei.enable` from taking the calls that loading this one makes."""
        return handled_by(None, self.cls if self.loader else None)

    def _run_on_copy(self) -> Any:
        """Fetch the folder and load from that copy, since the libraries cannot read a URI."""
        settings, where = self.settings or read_settings(), {n: self.kwargs.get(n) or None for n in _PLACE}
        metadata = MetadataCache(None, settings.timeout_seconds, settings=settings)
        folder = open_folder(self.source, metadata, self.access, **where)
        assert isinstance(folder, RemoteFolder)
        names = folder.files_under("") if folder.has("model_index.json") else folder.listing()[0]
        if _WEIGHTLESS.fullmatch(self.cls.__name__):
            names = [name for name in names if not name.endswith(WEIGHT_ENDINGS)]
        elif self.kwargs.get("use_safetensors") is not False:  # which are then preferred to weights in other formats
            safe = {posixpath.dirname(name) for name in names if name.endswith(WEIGHT_ENDINGS[0])}
            spare = tuple(
                ending for ending in WEIGHT_ENDINGS[1:] if ending != ".gguf" or "gguf_file" not in self.kwargs
            )
            names = [name for name in names if not (name.endswith(spare) and posixpath.dirname(name) in safe)]
        result = self.at(folder.fetch(names)).run()
        if "disk" in (getattr(model_in(result), "hf_device_map", None) or {}).values():  # it goes on reading them
            weakref.finalize(model_in(result), folder.close)
        return result

    def changed(self, *dropped: str, **given: Any) -> LoadCall:
        kept = {name: value for name, value in self.kwargs.items() if name not in dropped}
        return dataclasses.replace(self, kwargs=kept | given)

    def fresh(self) -> LoadCall:
        """Return the call with a copy of its `quantization_config`, since a loader changes that."""
        config = self.kwargs.get("quantization_config")
        return self if config is None else self.changed(quantization_config=copy.deepcopy(config))

    def at(self, folder: str) -> LoadCall:
        """Return the same call on a local folder that has the files."""
        return dataclasses.replace(self.changed(*WHERE), source=folder)

    def at_revisions(self, revisions: Revisions) -> LoadCall:
        commit = revisions.get(_branch(self.source, self.kwargs.get("revision")))
        return self.changed(revision=commit) if commit else self

    @property
    def access(self) -> Access:
        return Access(**{name: self.kwargs[name] for name in Access._fields if self.kwargs.get(name) is not None})

    @property
    def label(self) -> str:
        return "/".join(str(part) for part in (self.source, self.kwargs.get("subfolder")) if part)

    @property
    def subject(self) -> object:
        """A value that tells this call from a cohort's other calls."""
        return self.cls.__name__, self.label

    def open(self, context: LoadContext, metadata: MetadataCache, revisions: Revisions) -> OpenedSource:
        if not isinstance(self.source, str | os.PathLike) or os.path.isfile(self.source):
            raise refusal("its source is not a Hub id, a folder or a URI")
        revision, subfolder = (self.kwargs.get(name) or None for name in ("revision", "subfolder"))
        return OpenedSource(context, self.source, metadata, self.access, revisions, revision, subfolder)


class OpenedSource:
    """A source folder at one commit. It records what was read, so that a prewarm can have each node read that early."""

    def __init__(
        self,
        context: LoadContext,
        name: str | os.PathLike[str],
        metadata: MetadataCache,
        access: Access,
        revisions: Revisions,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        name = as_source(name)
        self._name, self.metadata, self._access, self._subfolder = name, metadata, access, subfolder
        branch, asked = _branch(name, revision), revision
        if getattr(revision, "_repo_id", "") in (
            None,
            name,
        ):  # the Hub client's ResolvedRevision, which equals its branch
            revision = getattr(revision, "resolved", revision)
        self.folder = open_folder(name, metadata, access, revision=revisions.get(branch, revision), subfolder=subfolder)
        self.revisions: Revisions = {branch: self.folder.commit} if self.folder.commit else {}
        record_branch(metadata, name, asked, self.folder.commit)
        self._asked = str(asked) if asked else None
        self.fingerprinted: Sequence[str] = ()
        self.fetched: Sequence[str] = ()
        context.sources.append(self)
        context.downloads.callback(self.folder.close)

    def reading(self) -> SourceRead:
        folder, weights, content = self.folder, self.fingerprinted, None
        if folder.is_local and not weights:
            weights = [name for name in folder.listing()[0] if is_bulky(name, 0) and folder.knows_digests([name])]
        if not isinstance(folder, HubFolder):
            content = getattr(folder, "version_id", None) or content_digest(folder, weights, may_read_weights=True)
        # What was learnt about a local file holds on this node alone.
        known_metadata = self.metadata.used if isinstance(folder, HubFolder) else {}
        where = os.fspath(self._name), folder.commit, self._subfolder, self._access._replace(force_download=False)
        return SourceRead(*where, weights, self.fetched, known_metadata, self._asked, content)


def model_in(result: Any) -> Any:
    """Return the model in a loader's result, which is a pair under `output_loading_info=True`."""
    return result[0] if type(result) is tuple else result


def _branch(source: object, revision: object) -> str:
    return f"the commit of {source}@{revision or 'main'}"
