"""A model's tensors, grouped by the storage that they view. A storage is what leaves a device and comes back."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.memory.mapping import MappingIndex, Region
from raywei.memory.views import bytes_in, is_plain
from raywei.offloading.placeholders import Form, PlaceholderState, make_placeholder, placeholder_state, revive
from raywei.snapshot.tree import plain_attributes, tensors_in
from raywei.store.header import ALIGNMENT

if TYPE_CHECKING:
    from raywei.offloading.slices import ArtifactSlice


class Offloader(Protocol):
    """Brings an offloaded model's storage groups to their device when they are needed."""

    def settle(self, group: StorageGroup) -> None:
        """Move a group to the device for good."""

    def rest(self) -> None:
        """Free whatever is held between calls."""


class StorageGroup:
    """The tensors that view one storage. While they are placeholders they own the group, so it goes with its model."""

    def __init__(self, name: str, storage: torch.UntypedStorage) -> None:
        self.name, self.device, self.nbytes = name, storage.device, storage.nbytes()
        self.alignment = storage.data_ptr() % ALIGNMENT
        self.storage = storage
        self.source_slice: ArtifactSlice | None = None  # where in the artifact its bytes are
        self.is_away = False  # `storage` is on the host, and has to be copied to the device
        self.is_asleep = self.is_placeholder = False
        self.offloader: weakref.ref[Offloader] | None = None
        self._members: dict[int, tuple[weakref.ref[torch.Tensor], Form]] = {}
        self._wrappers: dict[int, weakref.ref[torch.Tensor]] = {}  # subclasses around them, innermost first

    @property
    def storage(self) -> torch.UntypedStorage | None:
        """The group's bytes, or None if only the artifact has them."""
        return None if self._bytes is None else self._bytes.untyped_storage()

    @storage.setter
    def storage(self, storage: torch.UntypedStorage | None) -> None:
        # Held through a tensor, so that another group over the same storage counts this one as a view of it.
        self._bytes = None if storage is None else bytes_in(storage)

    @property
    def members(self) -> list[torch.Tensor]:
        return [tensor for ref, _ in self._members.values() if (tensor := ref()) is not None]

    @property
    def wrappers(self) -> list[torch.Tensor]:
        return [tensor for ref in self._wrappers.values() if (tensor := ref()) is not None]

    @property
    def offloaded_by(self) -> Offloader | None:
        return self.offloader() if self.offloader else None

    @property
    def is_viewed_elsewhere(self) -> bool:
        """Whether a tensor outside the model views it. Releasing it would then free nothing, and cut that view off."""
        if (storage := self.storage) is None:
            return False
        ours = 2 if self.is_placeholder else 2 + len(self.members)  # `storage` and `_bytes` are the two
        return torch._C._storage_Use_Count(storage._cdata) > ours

    def region(self, mappings: MappingIndex) -> Region | None:
        """Return where its bytes lie in a lease's mapping, or None."""
        if self.storage is None or self.storage.device.type != "cpu":
            return None
        return mappings.region(self.storage.data_ptr(), self.nbytes)

    def add(self, tensor: torch.Tensor, wrappers: Iterable[torch.Tensor]) -> None:
        self._members[id(tensor)] = weakref.ref(tensor), form_of(tensor)
        self._wrappers |= {id(wrapper): weakref.ref(wrapper) for wrapper in wrappers}

    def attach(self, storage: torch.UntypedStorage) -> None:
        """Make its tensors ordinary ones over `storage`."""
        for tensor, form in self._revived():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, *form)
        self.is_placeholder = False
        self._mark_wrappers()

    def detach(self) -> None:
        """Make its tensors placeholders. They are emptied, so code that bypasses their class reads no garbage."""
        for tensor, form in self._revived():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=self.device)
            make_placeholder(tensor, PlaceholderState([self], form))
        self.is_placeholder = True
        self._mark_wrappers()

    def is_as_attached(self, storage: torch.UntypedStorage) -> bool:
        """Whether its tensors still view `storage` as they did."""
        found = ((ref(), form) for ref, form in self._members.values())
        return all(t is None or (t.untyped_storage() is storage and form_of(t) == form) for t, form in found)

    def end(self) -> None:
        if not self.is_placeholder:
            return
        if self.is_asleep or self.storage is None:
            raise self.asleep_error()
        if (offloader := self.offloaded_by) is not None:
            offloader.settle(self)
        else:  # it has outlived its offloaded model
            self.attach(bytes_in(self.storage).to(self.device).untyped_storage())

    def asleep_error(self) -> HostWeightError:
        message = f"{self.name} is asleep. Call raywei.wake() on its model before you use it."
        return fail(ResolutionStage.LIFECYCLE, FailureCode.UNSUPPORTED, message)

    def _revived(self) -> Iterator[tuple[torch.Tensor, Form]]:
        for ref, form in self._members.values():
            if (tensor := ref()) is not None:
                revive(tensor)
                yield tensor, form

    def _mark_wrappers(self) -> None:
        for wrapper in self.wrappers:
            revive(wrapper)
            states = [placeholder_state(leaf) for leaf, _ in _leaves(wrapper)]
            if restorables := [restorable for state in states if state for restorable in state.restorables]:
                make_placeholder(wrapper, PlaceholderState(restorables, None))


def form_of(tensor: torch.Tensor) -> Form:
    return Form(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def tensors_of(name: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's own tensors, with their paths."""
    for slot, value in (*module._parameters.items(), *module._buffers.items(), *plain_attributes(module).items()):
        yield from ((f"{name}.{slot}" if name else slot, tensor) for tensor in tensors_in(value))


def groups_of(
    tensors: Iterable[tuple[str, torch.Tensor]], known: dict[int, StorageGroup] | None = None
) -> list[StorageGroup]:
    """Group tensors by storage. A placeholder keeps its group, and calls that share `known` share their groups."""
    known, found = {} if known is None else known, dict[int, StorageGroup]()
    for name, outer in tensors:
        for tensor, wrappers in _leaves(outer):
            if state := placeholder_state(tensor):
                group = cast(StorageGroup, state.restorables[0])
            elif is_plain(tensor) and tensor.numel():
                storage = tensor.untyped_storage()
                group = known[id(storage)] = known.get(id(storage)) or StorageGroup(name, storage)
                group.add(tensor, wrappers)
                if (base := tensor._base) is not None and is_plain(base) and base.untyped_storage() is storage:
                    group.add(base, ())
            else:
                continue
            found[id(group)] = group
    return [*found.values()]


def viewed_elsewhere(groups: Collection[StorageGroup]) -> set[StorageGroup]:
    if any(group.is_viewed_elsewhere for group in groups):
        gc.collect()
    return {group for group in groups if group.is_viewed_elsewhere}


def _leaves(tensor: Any, around: tuple[Any, ...] = ()) -> Iterator[tuple[torch.Tensor, tuple[Any, ...]]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor, around
        return
    for name in tensor.__tensor_flatten__()[0]:
        if torch.is_tensor(inner := getattr(tensor, name)):
            yield from _leaves(inner, (tensor, *around))
