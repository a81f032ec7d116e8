"""A LoRA adapter: its files, its part of the key, and the producer of a model that it is merged into."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, bad_source, fail
from raywei.contracts.identity import AdaptationIdentity, WeightArtifactIdentity
from raywei.contracts.protocols import ArtifactWriter
from raywei.contracts.records import CanonicalJson
from raywei.integrations.ambient import default_arithmetic
from raywei.integrations.call import LoadCall, LoadContext, OpenedSource, model_in
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.files import verified
from raywei.integrations.huggingface.fusing import (
    PEFT_CONFIG,
    LoraFile,
    LoraPass,
    fuse_into_model,
    fuse_into_pipeline,
    fuse_through_pipeline,
    fuse_with_peft,
    plan_passes,
)
from raywei.integrations.huggingface.lora_entries import LoraEntry
from raywei.integrations.huggingface.lora_shards import copy_shards, is_split, require_unquantised, unsplit
from raywei.integrations.keys import digest, versions_of
from raywei.integrations.library import EmptyModel
from raywei.integrations.producers import HuggingFaceProducer, LoaderProducer
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.resolver import Revisions
from raywei.settings import precision_overrides
from raywei.snapshot.attribute_diff import AttributeDiff
from raywei.snapshot.capture import Capture, Layout, kept_attributes
from raywei.snapshot.tree import refusal
from raywei.sources.hub_api import Access
from raywei.sources.uris import Uri, as_source
from raywei.store.metadata_cache import MetadataCache

_VERSION = "2"  # raise it whenever the same adapter would be merged differently
_USUAL = ("adapter_model", "pytorch_lora_weights")
_ENDINGS = (".safetensors", ".bin")
_IDLE_CONFIG = frozenset({"base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"})
# What peft and diffusers leave on a model about adapters that it no longer has.
_LEFTOVERS = ("peft_config", "_hf_peft_config_loaded", "lora_scale", "_safe_fusing", "_weight_conversions")


class Adapter:
    """A LoRA. `name` is a folder or file, here or at a URI, or a Hub id, with or without the path of a file in it."""

    def __init__(self, entry: LoraEntry, context: LoadContext, access: Access) -> None:
        try:
            import peft  # noqa: F401
        except ImportError:
            raise bad_argument("lora needs peft. Run `pip install 'raywei[lora]'`.") from None
        self.name, self.scale = as_source(os.path.expanduser(entry.source)), entry.scale
        self.components, self.pipeline = entry.components, entry.pipeline
        self._context, self._access = context, access
        self._source: OpenedSource | None = None
        self._revisions: Revisions = {}  # so that a later load for the same call reads the same commit

    def in_context(self, context: LoadContext) -> Adapter:
        """Return the same adapter, at the same commit, for a later load."""
        adapter = copy.copy(self)
        adapter._context, adapter._source = context, None
        return adapter

    def open(self, metadata: MetadataCache, revisions: Revisions) -> Revisions:
        place, inner, file = self.name, None, None
        if isinstance(self.name, Uri):
            place, file = (self.name.parent, self.name.name) if self.name.endswith(_ENDINGS) else (self.name, None)
        elif os.path.isfile(self.name):
            place, file = os.path.split(os.path.abspath(self.name))
        elif not os.path.lexists(self.name) and not os.path.isabs(self.name) and self.name.count("/") > 1:
            owner, repo, path = self.name.split("/", 2)
            place, (inner, file) = f"{owner}/{repo}", os.path.split(path) if path.endswith(_ENDINGS) else (path, None)
        revisions = self._revisions | revisions
        source = OpenedSource(self._context, place, metadata, self._access, revisions, subfolder=inner or None)
        folder = source.folder
        self._file = file or _weights_in(folder.label, folder.listing()[0])
        if not folder.has(self._file):
            raise bad_source(f"{self.name} does not exist.")
        is_peft = self._file.startswith("adapter_model.") and folder.has(PEFT_CONFIG)
        self._config: dict[str, Any] | None = folder.read_json(PEFT_CONFIG) if is_peft else None
        if self._config is not None and (kind := self._config.get("peft_type")) != "LORA":
            raise bad_argument(f"{self.name} is a {kind} adapter, and lora takes only LoRA.")
        source.fingerprinted, self._source, self._revisions = [self._file], source, source.revisions
        return source.revisions

    def identity(self, **use: str) -> AdaptationIdentity:
        """Return the adapter's part of the key. `use` tells apart the ways to merge one file."""
        assert self._source is not None
        config = {name: value for name, value in (self._config or {}).items() if name not in _IDLE_CONFIG}
        if str(config.get("init_lora_weights")).startswith("pissa_niter"):
            raise refusal("peft changes the base model at random to load a PiSSA adapter")
        for name in ("target_modules", "exclude_modules"):  # sets, which peft saves in any order
            if isinstance(config.get(name), list):
                config[name] = sorted(config[name])
        parts = [*self._source.folder.digests([self._file]), digest("the adapter's config", config, ordered=False)]
        # Overlapping patterns are tried in order.
        parts += [name for kind in ("rank_pattern", "alpha_pattern") for name in config.get(kind) or ()]
        fingerprint = hashlib.sha256(ascii(parts).encode()).hexdigest()
        how = {"scale": repr(self.scale), "merge": _VERSION, **precision_overrides(), **use}
        return AdaptationIdentity("lora", fingerprint, CanonicalJson.from_value(how))

    @contextlib.contextmanager
    def file(self) -> Iterator[str]:
        if self._source is None:
            self.open(MetadataCache(None, settings=self._context.settings), {})
        assert self._source is not None
        with verified(self._source.folder, [self._file], [PEFT_CONFIG] if self._config else []) as folder:
            yield os.path.join(folder, self._file)

    def merge_into(self, model: Any) -> None:
        with self.file() as path, default_arithmetic():
            if len(self.components) > (self._config is None):
                raise bad_argument(
                    f"{self.name} goes into one {type(model).__name__}, and not into {', '.join(self.components)}."
                )
            lora = LoraFile(str(self.name), path, self.scale)
            if self.pipeline is not None:
                fuse_through_pipeline(lora, model, self.pipeline, *self.components)
            elif self._config is not None:
                fuse_with_peft(lora, model)
            elif hasattr(model, "load_lora_adapter"):
                fuse_into_model(lora, model, *self.components)
            else:
                raise bad_argument(f"{self.name} has no {PEFT_CONFIG}, which a {type(model).__name__} needs.")

    def passes(
        self, prefixes: Collection[str], kind: Any, options: Mapping[str, Any], models: Collection[str]
    ) -> list[LoraPass]:
        return plan_passes(str(self.name), self.components, prefixes, kind, options, models)

    def merge_into_pipeline(self, pipeline: Any, options: Mapping[str, Any]) -> set[str]:
        """Merge the adapter, and return the names of the models that changed."""
        with self.file() as path, default_arithmetic():
            return fuse_into_pipeline(LoraFile(str(self.name), path, self.scale), pipeline, options, self.components)


def open_all(adapters: Sequence[Adapter], metadata: MetadataCache, revisions: Revisions) -> Revisions:
    found: Revisions = {}
    for adapter in adapters:  # two of them may be files of one repository, which must be read at one commit
        found |= adapter.open(metadata, revisions | found)
    return found


def stacked(parts: Sequence[AdaptationIdentity]) -> AdaptationIdentity:
    """Return the key's part for adapters that are merged in this order. Another order rounds differently."""
    if len(parts) == 1:
        return parts[0]
    fingerprint = hashlib.sha256(ascii([part.fingerprint for part in parts]).encode()).hexdigest()
    how = {"adapters": [part.metadata.to_value() for part in parts]}
    return AdaptationIdentity("lora", fingerprint, CanonicalJson.from_value(how))


def _weights_in(label: str, names: list[str]) -> str:
    for name in (stem + ending for stem in _USUAL for ending in _ENDINGS):
        if name in names:
            return name
    if len(found := sorted(name for name in names if name.endswith(_ENDINGS[0]))) != 1:
        held = f"several: {', '.join(found[:8])}. Name one" if found else "none"
        raise bad_source(f"lora needs one file of weights, and {label} holds {held}.")
    return found[0]


class Merged(NamedTuple):
    """A base model that is changed in place. Its artifact is not, since writes to a lease stay private."""

    base: LoadedModel
    before: AttributeDiff
    config: dict[str, Any]


def before_merging(base: LoadedModel) -> Merged:
    return Merged(base, AttributeDiff(model_in(base.result), _LEFTOVERS), _config_of(model_in(base.result)))


def _config_of(model: Any) -> dict[str, Any]:
    return dict(model.config.to_dict() if hasattr(model.config, "to_dict") else model.config)


class MergeProducer(HuggingFaceProducer):
    def __init__(
        self, identity: WeightArtifactIdentity, empty: EmptyModel, store: ClusterStore, merge: Callable[[], Merged]
    ) -> None:
        super().__init__(identity, empty, store)
        self._merge = merge

    def record(self, writer: ArtifactWriter) -> Layout:
        base, before, config = self._merge()
        self.result, model, used = base.result, model_in(base.result), base.report.identity
        if base.layout is None or used is None or _base_of(used) != _base_of(self._identity):
            raise _not_restored(base)
        kept = kept_attributes(base.layout)
        changed = {module: names | kept.get(module, set()) for module, names in before.changed(model).items()}
        # peft unties a head that the adapter replaces.
        edits = {name: value for name, value in _config_of(model).items() if config.get(name) != value}
        if edits.keys() - {"tie_word_embeddings"}:
            raise refusal(f"its adapter changes {min(edits)} in its config")
        return self._write(Capture(model, changed), base.layout["notes"] | {"config": edits}, writer)


def _not_restored(base: LoadedModel) -> HostWeightError:
    message = f"Its base model was not restored: {base.report.reason or 'its files have just changed'}"
    return fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message)


def _base_of(identity: WeightArtifactIdentity) -> object:
    return identity.source, identity.component, identity.representation.dtype, identity.layout


class ModelAdaptation:
    """The Adaptation of a single model. `load` loads a model through the cache, with the adapters that it is given."""

    def __init__(self, adapters: Sequence[Adapter], load: Callable[[LoadCall, Sequence[Adapter]], LoadedModel]) -> None:
        self.adapters, self._load = adapters, load
        self.open = functools.partial(open_all, adapters)

    def identity(self) -> AdaptationIdentity:
        def part(adapter: Adapter) -> AdaptationIdentity:
            converter = adapter.pipeline and f"{adapter.pipeline} of {versions_of({'diffusers'})}"
            use = {"part": ",".join(adapter.components), "converted by": converter}
            return adapter.identity(**{name: value for name, value in use.items() if value})

        return stacked([*map(part, self.adapters)])

    def producer(
        self, identity: WeightArtifactIdentity, empty: EmptyModel, store: ClusterStore, base: LoadCall
    ) -> LoaderProducer:
        return MergeProducer(identity, empty, store, functools.partial(self._merge, base))

    def merge_into_shards(self, base: LoadCall, identity: WeightArtifactIdentity | None, model: Any) -> None:
        require_unquantised(model, base)
        with torch.device("cpu"):
            merged, plain = (self._load(unsplit(base), adapters) for adapters in (self.adapters, ()))
        used = merged.report.identity
        if identity and (used is None or (used.source, used.adaptation) != (identity.source, identity.adaptation)):
            raise _not_restored(merged)
        copy_shards(model, model_in(plain.result), model_in(merged.result))

    def load_ordinarily(self, base: LoadCall) -> Any:
        with default_arithmetic():
            result = base.run()
        if is_split(model_in(result)):
            self.merge_into_shards(base, None, model_in(result))
        else:
            self._merge_into(model_in(result))
        return result

    def _merge(self, base: LoadCall) -> Merged:
        merged = before_merging(self._load(base, ()))
        self._merge_into(model_in(merged.base.result))
        return merged

    def _merge_into(self, model: Any) -> None:
        for adapter in self.adapters:
            adapter.merge_into(model)
