"""A LoRA on a pipeline: which of its models the adapter changes, and the one merge that serves them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import diffusers

from raywei.contracts.failures import bad_argument
from raywei.contracts.identity import AdaptationIdentity, WeightArtifactIdentity
from raywei.integrations.call import LoadCall
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.huggingface.fusing import converted_keys, require_lora_support, targets_of
from raywei.integrations.huggingface.lora import Adapter, Merged, MergeProducer, before_merging
from raywei.integrations.library import EmptyModel
from raywei.integrations.producers import LoaderProducer
from raywei.memory.heap import release_memory
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.resolver import Revisions
from raywei.snapshot.tree import refusal
from raywei.store.metadata_cache import MetadataCache


class PipelineMerge:
    """Merges a LoRA into a pipeline of the class `kind`. `options` go to its `load_lora_weights`.

    `load_base` loads the plain pipeline through the cache, and also returns those of its models that it loaded singly.
    """

    def __init__(
        self,
        adapter: Adapter,
        options: Mapping[str, Any],
        kind: Any,
        load_base: Callable[[], tuple[LoadedModel, Mapping[str, LoadedModel]]],
    ) -> None:
        require_lora_support(kind)
        if own := _own_merging_code(kind):
            raise refusal(f"{kind.__name__} has its own {own[0]}, which may change what lora does")
        self._adapter, self._options, self._kind, self._load_base = adapter, options, kind, load_base
        self._merged: dict[str, Merged] = {}
        self.names: list[str] = []

    def choose_models(self, metadata: MetadataCache, loadable: Collection[str], passed: set[str]) -> None:
        """Find the models that the adapter has weights for. The others stay shared with the plain pipeline."""
        adapter, kind = self._adapter, self._kind
        topic = ("adapted", adapter.identity().fingerprint, kind.__name__, diffusers.__version__)
        if (prefixes := metadata.get(*topic)) is None:
            with adapter.file() as path:
                prefixes = sorted({key.partition(".")[0] for key in converted_keys(path, kind)})
            metadata.put(*topic, value=prefixes)
        names = {*targets_of(str(adapter.name), prefixes, kind, self._options, {*loadable, *passed}).values()}
        if names & passed:
            raise refusal(f"lora changes {min(names & passed)}, which was passed in")
        self.names = sorted(names)

    def identity(self, name: str) -> AdaptationIdentity:
        use = {"pipeline": self._kind.__name__, "part": name, "diffusers": diffusers.__version__}
        return self._adapter.identity(**use, **dict.fromkeys(self._options, "yes"))

    def take(self, name: str) -> Merged:
        """Return one merged model. diffusers merges only whole pipelines, so the others are kept for the next calls."""
        if name not in self._merged:
            self._merged = self._merge()
            release_memory()  # of the models that the adapter leaves alone
        return self._merged.pop(name)

    def close(self) -> None:
        self._merged.clear()

    def _merge(self) -> dict[str, Merged]:
        (pipeline, report, _), models = self._load_base()
        require_lora_support(type(pipeline))
        if missing := [name for name in self.names if getattr(pipeline, name, None) is None]:
            raise bad_argument(f"lora has weights for {missing[0]}, which a {type(pipeline).__name__} lacks.")
        # After the pipeline's fallback a model has no layout, so it is merged into but not published.
        bases = {name: models.get(name) or LoadedModel(getattr(pipeline, name), report) for name in self.names}
        merged = {name: before_merging(base) for name, base in bases.items()}
        if (adapted := self._adapter.merge_into_pipeline(pipeline, self._options)) != merged.keys():
            raise bad_argument(f"lora has weights for {self.names}, but diffusers merged it into {sorted(adapted)}.")
        return merged


class ComponentAdaptation:
    """One model's part in a PipelineMerge."""

    def __init__(self, merge: PipelineMerge, name: str) -> None:
        self.identity = functools.partial(merge.identity, name)
        self._take = functools.partial(merge.take, name)

    def open(self, metadata: MetadataCache, revisions: Revisions) -> Revisions:
        return {}

    def producer(
        self, identity: WeightArtifactIdentity, empty: EmptyModel, store: ClusterStore, base: LoadCall
    ) -> LoaderProducer:
        return MergeProducer(identity, empty, store, self._take)

    def load_ordinarily(self, base: LoadCall) -> Any:
        return self._take().base.result


def _own_merging_code(kind: type) -> list[str]:
    """Return a subclass's own methods that run before or during a merge. No key covers their code."""
    owners = [owner for owner in kind.__mro__[:-1] if not owner.__module__.startswith("diffusers.")]
    return sorted(name for owner in owners for name in vars(owner) if "lora" in name or name == "__init__")
