"""Finding each of a model's or pipeline's models in the new source, and loading its twin from there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument, bad_source
from raywei.device.copier import is_host
from raywei.integrations.call import LoadCall, LoadContext, OpenedSource, model_in
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.files import ModelFiles
from raywei.integrations.huggingface.lora_shards import unsplit
from raywei.integrations.huggingface.pretrained import load_whole
from raywei.integrations.library import library_of
from raywei.integrations.recipes import Recipe, count_writes, describe_model, recipe_of, record_recipe
from raywei.integrations.reports import has_report, remember, report
from raywei.integrations.updating import checks
from raywei.integrations.updating.gate import CallGate
from raywei.integrations.updating.holding import while_serving
from raywei.integrations.updating.swap import WeightSwap
from raywei.runtime.resolver import Revisions
from raywei.snapshot.origin import origin_of, record_origin
from raywei.sources.folder import Folder
from raywei.store.metadata_cache import MetadataCache

# These describe the old source.
_STALE = ("revision", "subfolder", "variant", "force_download", "_commit_hash", "name_or_path", "code_revision")


@dataclasses.dataclass
class NewSource:
    """The source of an update. `options` are those of its arguments that were given."""

    name: Any
    options: Mapping[str, Any]
    context: LoadContext
    metadata: MetadataCache
    revisions: Revisions = dataclasses.field(default_factory=dict)  # so that a branch is resolved once

    def instead_of(self, old: LoadCall) -> LoadCall:
        """Return `old` on this source, with no subfolder or variant."""
        given = {name: value for name, value in self.options.items() if name in ("revision", "token")}
        return dataclasses.replace(old.changed(*_STALE, **given), source=self.name, alias=None)

    def open(self, call: LoadCall) -> OpenedSource:
        opened = call.open(self.context, self.metadata, self.revisions)
        self.revisions |= opened.revisions
        return opened

    def open_old(self, call: LoadCall) -> Folder:
        return call.open(self.context, self.metadata, {}).folder


class ModelUpdate:
    """One model's part in an update. `component` is its name in the pipeline that is being updated, if any."""

    def __init__(self, model: Any, component: str = "", inherited: Mapping[str, Any] | None = None) -> None:
        if (library := library_of(type(model))) is None:
            raise bad_argument(f"{type(model).__name__} is not a model or pipeline of transformers or diffusers.")
        self.model, self.component, self._library = model, component, library
        self._known = recipe_of(model)
        self.recipe = self._known or _inferred(model, inherited or {})
        checks.require_updatable(model, self.recipe, self._known is not None)
        if self.recipe.adapters is None and not component:
            raise bad_argument(f"This {type(model).__name__} got its lora through a pipeline. Update the pipeline.")
        self.swap: WeightSwap | None = None
        self.fingerprint: str | None = None

    @property
    def has_split_twin(self) -> bool:
        """Whether each rank gets an artifact of its own. For a device, shards are cut from the whole on the host."""
        recipe = self.recipe
        is_shared = all(is_host(weight.device) for weight in recipe.parameters.values())
        return recipe.meshes is not None and recipe.adapters is not None and is_shared

    @property
    def variant(self) -> str | None:
        return self._call.kwargs.get("variant")

    def find(self, source: NewSource) -> bool:
        """Check what needs no weights. Returns whether the model already has this source's."""
        old, options = self.recipe.call, source.options
        call = source.instead_of(old)
        subfolder = self.component or options.get("subfolder")
        if subfolder is None and (earlier := old.kwargs.get("subfolder") or _last_folder(old)):
            subfolder = earlier if earlier.partition("/")[0] in source.open(call).folder.listing()[1] else None
        opened = source.open(call := call.changed(subfolder=subfolder) if subfolder else call)
        folder, variant = opened.folder, options.get("variant", old.kwargs.get("variant"))
        is_demanded = "variant" in options and not self.component
        if variant and (is_demanded or any(f".{variant}" in name for name in folder.listing()[0])):
            call = call.changed(variant=variant)
        self._call, self.label = call.at_revisions(opened.revisions), folder.label
        if self._is_current(opened):
            self._tokenizer = self.recipe.tokenizer
            return True
        if folder.has("config.json"):
            if not isinstance(saved := folder.read_json("config.json"), dict):
                raise bad_source(f"{self.label}/config.json is not a JSON object.")
            checks.require_same_sizes(self.recipe, saved, self.label)
        elif not (call.kwargs.get("config") or call.kwargs.get("gguf_file")):
            raise bad_source(f"{self.label} has no config.json, so it is not a {type(self.model).__name__}.")
        self._tokenizer = checks.checked_tokenizer(self.recipe.tokenizer, folder, self.label, source.open_old)
        return False

    def load(self, context: LoadContext, gate: CallGate) -> LoadedModel:
        """Load the twin. One that is split needs all ranks, and the `context`'s cohort."""
        call, recipe = self._call.changed(output_loading_info=True), self.recipe
        is_quantized = checks.quantized_by(self.model) is not None
        if self._library.name == "transformers" and _dtype_in(call) in (None, "auto"):
            call = call.changed("torch_dtype", dtype=recipe.config.get("dtype") or self.model.dtype)
        if self.has_split_twin:  # the library's own load would make collective calls while the model makes its own
            context = dataclasses.replace(required(context), meshes=recipe.meshes)
        else:
            call, context = call if is_quantized else unsplit(call), dataclasses.replace(context, cohort=None)
        adapters = [adapter.in_context(context) for adapter in recipe.adapters or ()]
        with while_serving(gate, is_quantized or bool(adapters)), library_errors(self.label):
            return load_whole(call, context, adapters)

    def accept(self, loaded: LoadedModel) -> None:
        """Check the twin, and plan the swap."""
        checks.require_same_model(self.model, self.recipe, loaded, self.label)
        twin, origin, identity = model_in(loaded.result), origin_of(self.model), loaded.report.identity
        theirs = recipe_of(twin)
        assert theirs is not None
        self.report, self._origin, self.fingerprint = loaded.report, origin_of(twin), theirs.fingerprint
        self._next = dataclasses.replace(
            self.recipe,
            variant=self.variant,
            tokenizer=self._tokenizer,
            saved_config=theirs.saved_config,
            fingerprint=theirs.fingerprint,
        )
        self.swap = WeightSwap(self.model, twin, origin, self.label)
        self._is_same = bool(origin and identity and origin.identity == identity)
        if self.needs_swap:
            self.swap.plan(self.recipe.parameters)

    @property
    def needs_swap(self) -> bool:
        """False if it gets the same artifact under another name, as a pipeline's text encoder often does."""
        return self.swap is not None and not (self._is_same and self.recipe.writes == count_writes(self.model))

    def require_unchanged(self) -> None:
        if recipe_of(self.model) is not self._known:
            raise bad_argument(f"This {type(self.model).__name__} has been updated since. Prepare the update again.")
        checks.require_resident(self.model)

    def conclude(self, has_swapped: bool) -> None:
        """Make the model say what it now has."""
        assert self._origin is not None
        model, earlier = self.model, origin_of(self.model)
        if has_swapped:
            produce = self._origin.produce
            if produce and not self.has_split_twin:
                produce = functools.partial(_alone, produce)
            regions = self._origin.regions if all(is_host(one.device) for one in model.parameters()) else ()
            cohort = earlier.cohort if earlier else None
            record_origin(model, dataclasses.replace(self._origin, cohort=cohort, produce=produce, regions=regions))
        self._library.rename(model, str(getattr(model.config, "_name_or_path", "")), self._call)
        record_recipe(model, dataclasses.replace(self._next, writes=count_writes(model)))
        remember(model, self.report)

    def forget_weights(self) -> None:
        """Make the next update swap, whatever its source."""
        record_recipe(self.model, dataclasses.replace(self.recipe, writes=None))

    def _is_current(self, opened: OpenedSource) -> bool:
        recipe, folder = self.recipe, opened.folder
        if not has_report(self.model) or recipe.variant != self.variant:
            return False
        served = report(self.model)
        if (served.source, served.revision, recipe.writes) != (folder.label, folder.commit, count_writes(self.model)):
            return False
        if folder.commit is not None:
            return True
        with contextlib.suppress(HostWeightError):  # if it matters, the load will meet it too
            files = ModelFiles(opened, self._call, self._library)
            if recipe.fingerprint and files.config == recipe.saved_config:
                return files.checkpoint.fingerprint() == recipe.fingerprint
        return False


def required(context: LoadContext) -> LoadContext:
    return dataclasses.replace(context, settings=context.settings.model_copy(update={"mode": RuntimeMode.REQUIRED}))


@contextlib.contextmanager
def library_errors(label: str) -> Iterator[None]:
    """Raise what the library's ordinary load raised as a fault of the source."""
    try:
        yield
    except (HostWeightError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as fault:
        raise bad_source(f"{label} cannot be loaded. {type(fault).__name__}: {fault}") from fault


def _inferred(model: Any, inherited: Mapping[str, Any]) -> Recipe:
    """Describe a model that raywei did not load. Its config and its tensors have to say how that was done."""
    name, commit = (getattr(model.config, field, None) for field in ("_name_or_path", "_commit_hash"))
    options = {**inherited, "dtype": model.dtype, "revision": commit}
    return dataclasses.replace(describe_model(model, LoadCall(type(model), name or "", (), options)), writes=None)


def _last_folder(call: LoadCall) -> str | None:
    """Return the subfolder of a pipeline's model whose source is the path of that subfolder."""
    return os.path.basename(call.alias) if call.alias else None


def _dtype_in(call: LoadCall) -> Any:
    return call.kwargs.get("dtype") or call.kwargs.get("torch_dtype")


def _alone(produce: Any, _: object) -> None:
    produce(None)
