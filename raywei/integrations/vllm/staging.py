"""Reading another checkpoint for a running model into host memory, in the layout of that model's artifact.

The model's own `load_weights` runs, while its modules hold host tensors instead of their own. So the device needs no
more memory, and a checkpoint that turns out bad has changed nothing.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload, layerwise

from raywei.checkpoint.streaming import file_groups
from raywei.contracts.failures import HostWeightError, bad_source
from raywei.contracts.manifest import TensorKind
from raywei.contracts.protocols import ArtifactWriter, TensorWriteSpec
from raywei.integrations.vllm.completeness import checked_reading
from raywei.integrations.vllm.running import (
    BuiltModel,
    Template,
    checkpoint_tensors,
    replacing_tensors,
    stays_in_place,
    tensor_like,
)
from raywei.integrations.vllm.slots import hidden_in, slots_of, storage_key
from raywei.integrations.vllm.state_delta import DONE, Parcel, encoded, flags_of, quantises_while_reading
from raywei.snapshot.attribute_diff import AttributeDiff
from raywei.snapshot.capture import Layout
from raywei.snapshot.devices import device_map_of
from raywei.snapshot.origin import ModelOrigin
from raywei.snapshot.restore import RestorePlan
from raywei.snapshot.tree import refusal, walk
from raywei.snapshot.values import SCALARS

if TYPE_CHECKING:
    from raywei.integrations.vllm.loader import RayweiLoader

_OF_THE_MACHINE = (MemoryError, OSError, torch.OutOfMemoryError)


class StagedWeights:
    """Holds what a fresh start on the other checkpoint would store.

    That is also true after post-processing: the methods that are captured there leave an unquantised weight's
    values alone, and layers that quantise while they read go through vLLM's own layerwise reloading.
    """

    def __init__(self, built: BuiltModel, template: Template) -> None:
        self._built, self._template, self._facts = built, template, template.layout["notes"]["tensors"]
        self._blocks = {
            name: torch.zeros(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in template.blocks.items()
        }
        self.parcel, devices = Parcel(), device_map_of("cpu")
        RestorePlan(self.parcel, template.layout, self._blocks, devices, None, ModelOrigin(None)).commit()
        self._slots = {slot.path: slot for slot in slots_of(self.parcel)}
        self._flags = flags_of(self.parcel)
        self._given: dict[int, Any] = {}  # by the stored tensor, so that ties stay

    def read(self, loader: RayweiLoader, label: str, *, is_strict: bool) -> None:
        """Raise BadInputError for a checkpoint that does not fit, and a refusal if the model's loader does more."""
        model, config, modules = self._built.model, self._built.config, self._built.all_modules()
        running = [*(slot.tensor for slot in slots_of(model)), *(tensor for _, tensor in hidden_in(model))]
        zeros = self._template.layout["notes"].get("zeros", ())
        optional = {*zeros, *(path for path, fact in self._facts.items() if fact.get("built"))}
        protected = set(map(storage_key, running))
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.callback(self._given.clear)
            for path, module in modules.items():
                stack.enter_context(self._staging(path, module))
            with checked_reading(model, config, label, is_strict=is_strict, optional=optional, protected=protected):
                before = AttributeDiff(model, [DONE])
                with _loader_errors(label):
                    loader.read(model, config)
                self._require_same_flags(before, modules)
            for path, slot in self._slots.items():
                owner, _, name = path.rpartition(".")
                _collect(path, getattr(modules[owner], name, None), slot.tensor)
            if filled := [path for path in zeros if model.get_parameter(path).any()]:
                raise refusal(f"{label} has {filled[0]}, and the running model has none of its own")

    def write(self, writer: ArtifactWriter) -> Layout:
        """Write the artifact as `Capture` does, and free each block once it is written."""
        layout, blocks = self._template.layout, self._blocks
        parameters = {name for name, _ in self.parcel.named_parameters()}
        self.parcel, self._slots, specs = Parcel(), {}, []
        for name in dict.fromkeys(node["block"] for node in layout["nodes"] if "block" in node):
            is_parameter = name in parameters or name.rpartition(".")[0] in parameters
            kind = TensorKind.PARAMETER if is_parameter else TensorKind.BUFFER
            specs.append(TensorWriteSpec(name, tuple(blocks[name].shape), blocks[name].dtype, kind))
        for file_name, group in file_groups(specs):
            with writer.open_tensor_file(file_name, group) as file:
                for spec in group:
                    file.write_tensor(spec.name, blocks.pop(spec.name))
        return layout

    @contextlib.contextmanager
    def _staging(self, path: str, module: Any) -> Iterator[None]:
        """Make a module look as it was built, with host tensors. Afterwards all of it is as it was."""
        attributes, prefix = dict(vars(module)), path and f"{path}."
        try:
            if quantises_while_reading(module):  # vLLM will copy its result into these
                parameters, buffers = dict(module._parameters), dict[str, Any]()
            else:
                parameters, buffers = checkpoint_tensors(module)
                parameters |= {name: t for name, t in module._parameters.items() if stays_in_place(module, name)}
            buffers = {name: t for name, t in (module._buffers | buffers).items() if prefix + name in self._slots}
            staged = [
                {name: self._staged(prefix + name, t, module) for name, t in tensors.items() if t is not None}
                for tensors in (parameters, buffers)
            ]
            for name, value in attributes.items():
                if prefix + name in self._slots and torch.is_tensor(value) and name not in parameters:
                    vars(module)[name] = self._staged(prefix + name, value, module)
            # What the first reading set is undone, or a checkpoint that does not set it could not be told apart.
            for name, value in self._built.attributes[path].items():
                if name in attributes and (type(value) not in SCALARS or prefix + name in self._flags):
                    vars(module)[name] = copy.copy(value)
            with replacing_tensors(module, *staged):
                if quantises_while_reading(module):
                    initialize_layerwise_reload(module)
                yield
        finally:
            layerwise.get_layerwise_info(module).reset()
            vars(module).clear()
            vars(module).update(attributes)

    def _staged(self, path: str, like: Any, module: Any) -> Any:
        """Return a host tensor in the form of `like`. Where it can be, it is the stored tensor itself."""
        stored = self._slots[path].tensor if path in self._slots else None
        if stored is None or (like.is_meta and (stored.shape, stored.dtype) != (like.shape, like.dtype)):
            data = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").zero_()
        elif id(stored) in self._given:
            return self._given[id(stored)]
        else:
            data = stored.data
        # What reading leaves alone must end as a fresh start has it at the capture point.
        initial, running = self._built.initial.get(path), getattr(module, path.rpartition(".")[2], None)
        is_parameter = isinstance(like, torch.nn.Parameter)
        if initial is None or (self._template.is_processed and not is_parameter):
            is_read = is_parameter and not self._facts.get(path, {}).get("built")
            initial = None if is_read or not torch.is_tensor(running) else running
        if initial is not None and (initial.shape, initial.dtype) == (data.shape, data.dtype):
            data.copy_(initial)
        staged = tensor_like(like, data, module)
        return staged if stored is None else self._given.setdefault(id(stored), staged)

    def _require_same_flags(self, before: AttributeDiff, modules: dict[str, Any]) -> None:
        flags, changed = self._flags, before.changed(self._built.model)
        paths = {id(module): path for path, module in modules.items()}
        for submodule in walk(self._built.model):
            prefix = (owner := paths.get(id(submodule.module), submodule.name)) and f"{owner}."
            for name in () if quantises_while_reading(submodule.module) else changed[submodule.name]:
                if prefix + name not in flags and prefix + name not in self._slots:
                    raise refusal(f"reading these weights sets {prefix}{name}, unlike the running ones")
        for path, stored in flags.items():
            owner, _, name = path.rpartition(".")
            if not (now := encoded({name: vars(modules[owner]).get(name)})) or now != encoded({name: stored}):
                raise refusal(f"reading these weights sets another {path} than the running ones")


def _collect(path: str, read: Any, stored: torch.Tensor) -> None:
    """Copy a tensor that the loader has replaced, or that was read in another form."""
    if not torch.is_tensor(read) or (read.shape, read.dtype, read.is_meta) != (stored.shape, stored.dtype, False):
        raise refusal(f"reading these weights gives {path} another form than the running ones")
    if storage_key(read) != storage_key(stored) or read.stride() != stored.stride():
        stored.data.copy_(read.data)


@contextlib.contextmanager
def _loader_errors(label: str) -> Iterator[None]:
    """The same loader has read the running weights, so it is the checkpoint that is at fault."""
    try:
        yield
    except (HostWeightError, *_OF_THE_MACHINE):
        raise
    except Exception as fault:
        raise bad_source(f"{label} does not fit the model: {type(fault).__name__}: {fault}") from fault
