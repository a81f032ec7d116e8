"""The modules of a model or pipeline that a call to sleep, wake or offload acts on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping

import torch

from raywei.contracts.failures import FailureCode, ResolutionStage, bad_argument, fail
from raywei.offloading.storage_groups import tensors_of
from raywei.snapshot.origin import ModelOrigin, origin_of

_busy: dict[int, object] = {}  # by module
_busy_lock = threading.Lock()


def roots_of(model: object) -> dict[str, torch.nn.Module]:
    """Return a pipeline's models by name, or the one model under ""."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    components = model if isinstance(model, Mapping) else getattr(model, "components", None)
    if isinstance(components, Mapping) and (
        roots := {str(name): part for name, part in components.items() if isinstance(part, torch.nn.Module)}
    ):
        return roots
    raise bad_argument(f"model must be an nn.Module, a pipeline, or a dict of modules, not {model!r:.80}.")


def origins_in(model: object) -> list[ModelOrigin]:
    modules = (module for root in roots_of(model).values() for module in root.modules())
    return [*{origin: None for one in (model, *modules) if (origin := origin_of(one))}]


def tag_list(tags: object) -> list[str] | None:
    if tags is None:
        return None
    listed = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else [*tags]
    if not listed or not all(isinstance(tag, str) and tag for tag in listed):
        raise bad_argument(f"tags must name one or more components, or be None for all, not {tags!r:.80}.")
    return sorted(set(map(str, listed)))


class ModuleSelection:
    """The modules under `tags`. A tag is a pipeline's component, or the dotted name of a module."""

    def __init__(self, model: object, tags: list[str] | None = None) -> None:
        roots = roots_of(model)
        named = {
            name: module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }
        if unknown := [tag for tag in tags or () if tag not in named]:
            known = ", ".join(name for name in named if name and "." not in name) or "none"
            raise bad_argument(f"This {type(model).__name__} has no component {unknown[0]!r}. It has {known}.")
        self.modules = {
            name: module for name, module in named.items() if tags is None or any(_within(name, tag) for tag in tags)
        }
        around = [module for name, module in named.items() if any(_within(tag, name) for tag in tags or ())]
        self.origins = [*{origin: None for one in (*around, *self.modules.values()) if (origin := origin_of(one))}]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, module in self.modules.items():
            yield from tensors_of(name, module)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Raise if another thread is working on these modules, since two plans would undo each other."""
        own = dict.fromkeys(map(id, self.modules.values()))
        with _busy_lock:
            if not _busy.keys().isdisjoint(own):
                message = (
                    "Another thread is updating this model, or has called sleep, wake or offload. Try again after."
                )
                raise fail(ResolutionStage.LIFECYCLE, FailureCode.ACTIVE_LEASE, message, retryable=True)
            _busy.update(own)
        try:
            yield
        finally:
            with _busy_lock:
                for key in own:
                    del _busy[key]


def _within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")
