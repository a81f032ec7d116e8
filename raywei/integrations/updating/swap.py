"""Giving a model's own tensors the values of its twin: the same model, loaded from the new source."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from raywei.contracts.failures import HostWeightError, bad_source
from raywei.device import stream
from raywei.device.copier import DeviceCopier, is_host
from raywei.integrations.huggingface.lora_shards import sharder
from raywei.memory.mapping import MappingIndex
from raywei.memory.views import bytes_in, is_plain, span_of
from raywei.offloading.slices import LeaseSet, SliceFinder, private_copy
from raywei.snapshot.discarding import discard_weights
from raywei.snapshot.origin import ModelOrigin
from raywei.snapshot.sharded import is_dtensor
from raywei.snapshot.tree import plain_attributes, plain_parts, tensors_in
from raywei.snapshot.values import SCALARS

Pair = tuple[torch.Tensor, torch.Tensor]  # one of the model's plain tensors, and what it is to hold

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_BUILT_IN = frozenset(vars(torch.nn.Module()))


class WeightSwap:
    """`plan` changes nothing, and raises if the twin does not fit. `apply` and `undo` need the model to be idle.

    On the host a tensor is rebound to the twin's storage, which stays shared. On a device it is overwritten, so that
    its address stays. Planning again repeats no copy and no comparison that an earlier plan has made.
    """

    def __init__(self, model: torch.nn.Module, twin: torch.nn.Module, origin: ModelOrigin | None, label: str) -> None:
        self._model, self._twin, self._origin, self._label = model, twin, origin, label
        self._new, self._new_constants = _weights(twin), dict(_constants(twin))
        self._fresh = {path: _fresh_attributes(module) for path, module in _modules(twin)}
        self._made: dict[object, torch.Tensor] = {}
        self._backups: dict[object, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._rebound: list[Pair] = []
        self._copied: list[Pair] = []
        self._before: list[Pair] = []
        self._caches: list[tuple[torch.nn.Module, dict[str, Any]]] = []
        self._has_copied = False

    def plan(self, parameters: Mapping[str, torch.Tensor] | None = None) -> None:
        """Give a split model's own `parameters` while it may be running, and None once it is idle."""
        if parameters is None:
            for module in _fsdp_modules(self._model):
                module.reshard()  # it may have kept gathered copies of the old weights
        weights = _weights(self._model) | dict(parameters or {})
        with torch.inference_mode(False), torch.no_grad():
            pairs = {id(old): (old, new) for old, new in self._pairs(weights)}
            followers, pinned = self._followers(pairs)
            self._copied = [pair for pair in pairs.values() if not is_host(pair[0].device) or _key(pair[0]) in pinned]
            copied = {id(old) for old, _ in self._copied}
            self._rebound = [pair for pair in (*pairs.values(), *followers) if id(pair[0]) not in copied]
            self._copied += _fsdp_copies(self._model, pairs)
            self._back_up()
        self._caches = [*self._stale_caches()]

    def apply(self) -> None:
        self._before = [(old, old.data) for old, _ in self._rebound]
        _rebind(self._rebound)
        self._has_copied = True
        _fill(self._copied)
        for module, fresh in self._caches:
            vars(module).update(fresh)
        # So that a backward pass of an earlier forward pass raises, and autocast casts the new weights.
        torch.autograd.graph.increment_version([old for old, _ in (*self._rebound, *self._copied)])
        torch.clear_autocast_cache()

    def undo(self) -> None:
        _rebind(self._before)
        if self._has_copied:
            _fill([(bytes_in(storage), bytes_in(backup)) for storage, backup in self._backups.values()])

    def close(self) -> None:
        discard_weights(self._twin)

    def _pairs(self, weights: Mapping[str, torch.Tensor]) -> Iterator[Pair]:
        if odd := weights.keys() ^ self._new.keys():
            ours = (name := min(odd)) in weights
            raise self._misfit(f"the model has {name}, which it lacks" if ours else f"the model lacks its {name}")
        is_cut = any(map(is_dtensor, weights.values())) and not any(map(is_dtensor, self._new.values()))
        cut = sharder(self._model, self._twin, weights) if is_cut else None
        first: dict[int, str] = {}
        taken: set[int] = set()
        for name, old in weights.items():
            new = self._new[name]
            if (other := first.setdefault(id(old), name)) != name:
                if new is not self._new[other] and not all(
                    map(torch.equal, plain_parts(new), plain_parts(self._new[other]))
                ):
                    raise self._misfit(f"{name} is tied to {other} in the model, and they differ there")
                continue
            is_tied_there = id(new) in taken
            taken.add(id(new))
            if is_dtensor(old):
                if old.shape != new.shape or getattr(new, "placements", old.placements) != old.placements:  # type: ignore[attr-defined]
                    raise self._misfit(f"{name} has the shape {tuple(new.shape)}, not {tuple(old.shape)}")
                old = old._local_tensor  # type: ignore[attr-defined]
                if cut is None:
                    new = new._local_tensor  # type: ignore[attr-defined]
                else:
                    if name not in self._made:
                        self._made[name] = cut(name, new)
                    new = self._made[name]
            yield from self._plain_pairs(name, old, new, is_tied_there)

    def _plain_pairs(self, name: str, old: Any, new: Any, must_copy: bool) -> Iterator[Pair]:
        if old.shape != new.shape:
            raise self._misfit(f"{name} has the shape {tuple(new.shape)}, not {tuple(old.shape)}")
        if hasattr(old, "__tensor_flatten__") or hasattr(new, "__tensor_flatten__"):
            if type(old) is not type(new) or repr(old.__tensor_flatten__()) != repr(new.__tensor_flatten__()):
                raise self._misfit(f"{name} is quantised otherwise in the model, where it is a {type(old).__name__}")
            for inner in old.__tensor_flatten__()[0]:
                yield from self._plain_pairs(f"{name}.{inner}", getattr(old, inner), getattr(new, inner), must_copy)
            return
        if not (is_plain(old) and is_plain(new)):
            raise self._misfit(f"{name} is {'left without a value' if new.is_meta else 'not a dense tensor'}")
        if old.dtype != new.dtype and not (old.is_floating_point() and new.is_floating_point()):
            raise self._misfit(f"{name} is {new.dtype}, not {old.dtype}")
        if not old.numel():
            return
        # The caller has cast the model, or changed its memory format, since it was loaded.
        is_moved = is_host(old.device) and new.device != old.device
        if must_copy or is_moved or old.dtype != new.dtype or _strides(old) != _strides(new):
            if (key := (name, old.dtype, old.stride(), is_moved)) not in self._made:
                device = old.device if is_moved else new.device
                self._made[key] = torch.empty_like(old, device=device).copy_(new)
            new = self._made[key]
        yield old, new.detach()

    def _followers(self, pairs: Mapping[int, Pair]) -> tuple[list[Pair], set[object]]:
        """Return what the model's other tensors on the host are rebound to, and the storages that cannot be left.

        A view of a weight follows it. A constant leaves the old artifact, whose lease it would keep.
        """
        by_storage = defaultdict(list)
        for pair in pairs.values():
            by_storage[_key(pair[0])].append(pair)
        others: list[tuple[str, Any]] = [*_constants(self._model), *(("", data) for _, data in _fsdp_data(self._model))]
        others += [("", t._base) for t in (*(t for _, t in others), *(old for old, _ in pairs.values()))]
        followers: dict[int, Pair] = {}
        pinned, mappings = set(), MappingIndex()
        for name, old in others:
            if old is None or id(old) in pairs or not (is_plain(old) and old.numel() and is_host(old.device)):
                continue
            start, end = span_of(old)
            sharing = [(span_of(weight), weight, new) for weight, new in by_storage.get(_key(old), ())]
            overlapping = [(span, weight, new) for span, weight, new in sharing if span[0] < end and start < span[1]]
            around = next((one for one in overlapping if one[0][0] <= start and end <= one[0][1]), None)
            if around and around[1].dtype == old.dtype and _strides(around[1]) == _strides(around[2]):
                offset = int(old.storage_offset() - around[1].storage_offset() + around[2].storage_offset())
                followers[id(old)] = old, around[2].as_strided(old.shape, old.stride(), offset)
            elif overlapping:  # such as a shard that FSDP has padded
                pinned.add(_key(old))
            elif id(old) not in followers and mappings.region(old.data_ptr(), end - start):
                new = self._new_constants.get(name)
                fits = new is not None and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
                followers[id(old)] = old, new.detach() if new is not None and fits else old.detach().clone()
        return [pair for pair in followers.values() if _key(pair[0]) not in pinned], pinned

    def _back_up(self) -> None:
        """Lease the old artifact for the storages that will be overwritten. What it lacks is copied to the host."""
        versions: dict[object, int] = defaultdict(int)
        for old, _ in self._copied:
            versions[_key(old)] += 0 if old.is_inference() else old._version
        storages = {(_key(old), versions[_key(old)]): old.untyped_storage() for old, _ in self._copied}
        self._backups = {key: backup for key, backup in self._backups.items() if key in storages}
        origins = [self._origin] if self._origin else []
        with contextlib.closing(LeaseSet()) as leases, SliceFinder(origins, leases) as finder:
            for key, storage in storages.items():
                if key not in self._backups:
                    found = finder.slice_of(storage, on_device=not is_host(storage.device))
                    self._backups[key] = storage, leases.view(found) if found else private_copy(storage, 0)

    def _stale_caches(self) -> Iterator[tuple[torch.nn.Module, dict[str, Any]]]:
        """Yield the attributes that a forward pass has filled with tensors, which it may have computed from weights."""
        for path, module in _modules(self._model):
            own, fresh = vars(module), self._fresh.get(path, {})
            if filled := [name for name in fresh if next(tensors_in(_copied(own.get(name))), None) is not None]:
                names = {*filled, *(name for name in fresh if "cache" in name)}  # such as the length that is cached
                yield module, {name: _copied(fresh[name]) for name in names}

    def _misfit(self, cause: str) -> HostWeightError:
        return bad_source(f"{self._label} does not fit the running {type(self._model).__name__}: {cause}.")


def _modules(model: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module with the prefix of its tensors' names, in which wrappers do not show."""
    if not any(name in model._modules for name in _WRAPPERS):
        yield path, model
    for name, child in [*model._modules.items()]:
        if child is not None:
            yield from _modules(child, path if name in _WRAPPERS else f"{path}{name}.")


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and the saved buffers. Unlike `state_dict`, it runs no hook."""
    return {
        path + name: tensor
        for path, module in _modules(model)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def _constants(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that no checkpoint has."""
    for path, module in _modules(model):
        unsaved = {name: module._buffers.get(name) for name in [*module._non_persistent_buffers_set]}
        for name, value in (unsaved | plain_attributes(module)).items():
            for number, tensor in enumerate(tensors_in(_copied(value))):
                yield f"{path}{name}#{number}", tensor


def _fresh_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return the attributes that could be empty caches, or say what those hold."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BUILT_IN
        and (
            value is None or (type(value) in (dict, list) and not value) or (type(value) in SCALARS and "cache" in name)
        )
    }


def _copied(value: Any) -> Any:
    """Copy a container, which a forward pass in another thread may be filling."""
    return value.copy() if type(value) in (dict, list) else value


def _fsdp_modules(model: torch.nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def _fsdp_data(model: torch.nn.Module) -> Iterator[Pair]:
    """Yield each shard with the flat tensor that FSDP gathers it from, which is mostly a view of it."""
    for module in _fsdp_modules(model):
        state = module._get_fsdp_state()
        for group in state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]:
            for parameter in group.fsdp_params if group else ():
                yield parameter.sharded_param._local_tensor, parameter._sharded_param_data


def _fsdp_copies(model: torch.nn.Module, pairs: Mapping[int, Pair]) -> list[Pair]:
    """Return the flat tensors that are no views. FSDP pads a tied shard once for each module that has it."""
    return [
        (data[: shard.numel()].view(shard.shape), pairs[id(shard)][1])
        for shard, data in _fsdp_data(model)
        if id(shard) in pairs and is_plain(data) and _key(data) != _key(shard)
    ]


def _key(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _strides(tensor: torch.Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _rebind(pairs: list[Pair]) -> None:
    for old, new in pairs:
        with torch.inference_mode(old.is_inference()):
            old.data = new


def _fill(pairs: list[Pair]) -> None:
    by_device = defaultdict(list)
    for target, source in pairs:
        by_device[target.device].append((target.detach(), source))
    for device, some in by_device.items():
        stream.synchronize(device)  # a call that has returned may have left kernels on any stream
        with DeviceCopier(device) as copier, torch.inference_mode():
            copier.fill(some)
        stream.synchronize(device)
