"""The model loader that vLLM knows as `raywei`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import inspect
import os
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import vllm
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import direct, finalize_layerwise_processing, layerwise
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from raywei.contracts.failures import bad_argument
from raywei.memory.heap import release_memory

if TYPE_CHECKING:
    from raywei.integrations.vllm.engine_load import EngineLoad
    from raywei.integrations.vllm.source import Source
    from raywei.sources.folder import RemoteFolder
    from raywei.sources.uris import Uri

# Each folder that an engine of this process was started on in place of a URI, with that URI. A reload gets a new
# loader and a changed model config, and must not take any other folder without weights for one of these.
_stubs: set[tuple[str, str]] = set()


class RayweiLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, with a cached `load_model` and the ability to read from a URI."""

    def __init__(self, load_config: Any) -> None:
        from raywei.integrations.vllm.options import Options

        if (0, 1) < vllm.__version_tuple__[:2] < (0, 34):  # as beside vLLM-Omni 0.30. A source build may say 0.1
            raise bad_argument(f"load_format raywei needs vLLM 0.34 or later, and this is {vllm.__version__}.")
        self._options, theirs = Options.split(load_config.model_loader_extra_config)
        super().__init__(dataclasses.replace(load_config, load_format="auto", model_loader_extra_config=theirs))
        self._local: tuple[str, str] | None = None  # the model's name, and a folder with its verified files
        self._mirror: RemoteFolder | None = None  # while the default loader reads a bucket's weights
        self.files_read: list[str] = []
        self.weights: Source | None = None  # while it starts on other weights than the configured model's
        self.checks_weights = False

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from raywei.integrations.vllm import drafts
        from raywei.integrations.vllm.compile_hash import hash_by_source
        from raywei.integrations.vllm.engine_load import EngineLoad
        from raywei.runtime.attempt_log import prewarming

        load_by_default, worker = functools.partial(super().load_model, vllm_config, model_config, prefix), _worker()
        shares_checkpoint = drafts.shares_checkpoint(vllm_config)
        if is_draft := drafts.is_draft(vllm_config, model_config):
            self._options = self._options.for_draft(shares_checkpoint, _target_source(worker))
        elif model_config is not (worker.vllm_config if worker else vllm_config).model_config:
            return load_by_default()  # nothing says which ranks load such a model
        if self._options.raywei_source:
            _stubs.add((model_config.model, self._options.raywei_source))
        hash_by_source(model_config, self._options.raywei_source)
        load = EngineLoad(self, self._options, vllm_config, model_config)
        warm = self._attach(load, worker) if worker and not is_draft else None
        if is_draft:
            getattr(worker, "raywei_loads", []).append(load)
        purpose = prewarming() if self._options.raywei_heartbeat_key else contextlib.nullcontext()
        with purpose, set_default_torch_dtype(model_config.dtype), contextlib.ExitStack() as downloads:
            model = load.run(load_by_default, prefix, downloads)
            if warm is not None and shares_checkpoint:  # or the draft would download them again
                warm.push(downloads.pop_all())
        if self.files_read:  # a hit leaves no garbage, and collecting would take longer than the rest of it
            self.free_memory()
        if bind := getattr(base_loader, "bind_model_loader", None):  # from 0.35
            bind(model, self)
        return model.eval()

    def _attach(self, load: EngineLoad, worker: Any) -> contextlib.ExitStack:
        """Start what lasts until the worker has warmed up, and return the stack that closes then."""
        from raywei.integrations.vllm.heartbeat import start_heartbeat
        from raywei.integrations.vllm.worker_methods import WorkerMethods

        worker.raywei_loads, warm = (loads := [load]), _until_warm(worker)
        worker.raywei_made = lambda: [one.load_result() for one in loads]  # a prewarm asks for these
        if hasattr(worker, "reload_weights"):
            WorkerMethods(worker, loads)
        if self._options.raywei_heartbeat_key:
            start_heartbeat(self._options.raywei_heartbeat_key, warm)
        if self._options.compile_cache:  # a killed pod reaches no exit handler, so it is published early
            warm.enter_context(load.compile_cache())
        return warm

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        """Build the model. An embedding model reads its head meanwhile, so a stub folder gets those weights first."""
        from raywei.integrations.vllm.uris import fetch_for_building

        name = model_config.model
        if model_config.runner_type != "pooling" or not (uri := self._uri_of(name)):
            return super().create_model(vllm_config, model_config, prefix)
        with contextlib.closing(self._open(uri)) as mirror:
            model_config.model = fetch_for_building(mirror)
            try:
                return super().create_model(vllm_config, model_config, prefix)
            finally:
                model_config.model = name

    def load_weights(self, model: Any, model_config: Any) -> None:
        from raywei.integrations.vllm.completeness import checked_reading

        with contextlib.ExitStack() as stack:
            if self.weights and not self._local:
                stack.enter_context(self.weights.in_place_of(model_config))
            if self.weights and self.checks_weights:
                is_strict = self.enable_weights_track is not False
                stack.enter_context(checked_reading(model, model_config, str(self.weights), is_strict=is_strict))
            super().load_weights(model, model_config)

    def read(self, model: Any, model_config: Any) -> Collection[str] | None:
        """Read the weights, and return their names if the model's `load_weights` gives them."""
        load_weights, results = model.load_weights, []

        def load_and_record(*arguments: Any, **options: Any) -> Any:
            results.append(load_weights(*arguments, **options))
            return results[-1]

        with mock.patch.object(model, "load_weights", load_and_record):
            self.load_weights(model, model_config)
        self.free_memory()
        if base_loader._has_online_quant(model):
            finalize_layerwise_processing(model, model_config)
        return results[0] if results and isinstance(results[0], set) else None

    def adopt_quantised_layers(self, model: Any) -> None:
        """Put restored layers that quantise while reading into the state that reading leaves: done, and reloadable."""
        from raywei.integrations.vllm.state_delta import quantises_while_reading

        for layer in model.modules():
            if quantises_while_reading(layer):
                with weights_already_processed():
                    layer.quant_method.process_weights_after_loading(layer)
                for parameter in layer.parameters(recurse=False):
                    if hasattr(parameter, "weight_loader"):
                        parameter.weight_loader = layerwise._get_original_loader(parameter)
                layerwise.get_layerwise_info(layer).reset()

    def free_memory(self) -> None:
        release_memory()
        torch.accelerator.empty_cache()

    def process(self, model: Any, model_config: Any, device: torch.device, *, again: bool = False) -> None:
        """Run vLLM's post-processing. `again` rebuilds only what is not a tensor, such as a layer's kernel."""
        if direct.direct_reload_enabled() and (track := getattr(direct, "track_loaded_params", None)):  # from 0.35
            track(model)  # as after a start on dummy weights, the first update sets what the later ones must send
        with weights_already_processed() if again else contextlib.nullcontext():
            process_weights_after_loading(model, model_config, device)

    @contextlib.contextmanager
    def reading_from(self, name: str, folder: str) -> Iterator[None]:
        self._local, self.files_read = (name, folder), []
        try:
            yield
        finally:
            self._local = None

    def require_files_read(self, folder: str, names: Collection[str]) -> None:
        """Refuse unless the default loader has read exactly the files that the key stands for."""
        from raywei.snapshot.tree import refusal

        if {*map(os.path.realpath, self.files_read)} != {os.path.realpath(f"{folder}/{name}") for name in names}:
            raise refusal("its loader chooses other files than raywei expects")

    def _prepare_weights(self, model_name_or_path: str, *more: Any, **named: Any) -> Any:
        if self._local and model_name_or_path == self._local[0]:
            model_name_or_path = self._local[1]
        elif uri := self._uri_of(model_name_or_path):
            model_name_or_path = self._download(uri)
        found = super()._prepare_weights(model_name_or_path, *more, **named)
        self.files_read += found[1]
        return found

    def _uri_of(self, model: str) -> Uri | None:
        """Return the URI of a model's weights, if the default loader could not find them by its name."""
        from raywei.sources.uris import Uri, is_readable

        if is_readable(model):  # which a reload may ask for
            return Uri(model)
        source = self._options.raywei_source
        return source if (model, source) in _stubs and _lacks_weights(model) else None

    def _open(self, uri: Uri) -> RemoteFolder:
        from raywei.runtime.shared_metadata import node_metadata
        from raywei.sources.checkpoint import open_uri

        return open_uri(uri, node_metadata(self._options.settings))

    def _download(self, uri: Uri) -> str:
        from raywei.integrations.vllm.source import checkpoint_in, require_weights

        self._mirror = self._open(uri)
        require_weights(self._mirror)
        checkpoint, index = checkpoint_in(self._mirror)
        return self._mirror.fetch([*checkpoint.files, *index])

    def get_all_weights(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            yield from super().get_all_weights(*arguments, **options)
        finally:
            if self._mirror is not None:
                self._mirror.close()


def _lacks_weights(model: str) -> bool:
    """Whether the folder has no weights of its own. Any in the download cache belong to another process."""
    from raywei.sources.download_cache import is_copy

    weights = (glob.glob(pattern, root_dir=model) for pattern in ("*.safetensors", "pytorch_model*.bin"))
    return is_copy(model) or (os.path.isdir(model) and not any(weights))


def _target_source(worker: Any) -> str | None:
    source = next((load.source for load in getattr(worker, "raywei_loads", ())), None)
    return source and (str(source) if source.revision else source.name)  # a URI keeps its credentials


def _worker() -> Any:
    """Find the worker that is loading, on the stack. vLLM gives a loader no reference to it."""
    frame = inspect.currentframe()
    while frame and not hasattr(type(frame.f_locals.get("self")), "compile_or_warm_up_model"):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _until_warm(worker: Any) -> contextlib.ExitStack:
    """Return an ExitStack that closes when the worker has warmed up."""
    stack, warm_up = contextlib.ExitStack(), worker.compile_or_warm_up_model

    @functools.wraps(warm_up)
    def warm_up_and_close(*arguments: Any, **options: Any) -> Any:
        with stack:
            return warm_up(*arguments, **options)

    worker.compile_or_warm_up_model = warm_up_and_close
    return stack
