"""What raywei needs of a model library, and the hook through which it steps into that library's loader.

A loader builds an empty model, reads the weights into it, and finishes it. raywei lets it do the first and the
last, so that every argument means what it always does, and replaces only the reading.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from raywei.contracts.identity import RuntimeWeightLayout
from raywei.contracts.parallel import Parallel
from raywei.integrations.call import LoadCall
from raywei.integrations.interception import was_intercepted
from raywei.integrations.serving import changing_torch
from raywei.snapshot.devices import DeviceMap, device_map_of
from raywei.snapshot.tree import refusal
from raywei.snapshot.values import decode
from raywei.sources.folder import Folder

if TYPE_CHECKING:
    from raywei.integrations.files import ModelFiles

LoaderInfo = dict[str, Any]  # what reading the weights showed, as JSON

_MODELS = {"transformers": ("PreTrainedModel", "_BaseAutoModelClass"), "diffusers": ("ModelMixin", "AutoModel")}


class EmptyModel(abc.ABC):
    """A model that its library has built, before the weights are read. Call `read_weights` or `skip_weights`."""

    model: Any
    files: Sequence[object]  # that the library is about to read
    dtype: torch.dtype | None
    default_dtype: torch.dtype  # read during its turn, since another thread's loader changes it
    dtype_is_guessed = False  # because only the weights can tell
    may_follow_weights = False  # its class may change its modules by the names of the weights, which a stub lacks
    device_map: Mapping[str, Any] | None
    quantizer: Any
    mesh: DeviceMesh | None  # of tensor parallelism, if ranks split the model in any way
    is_captured_finished = False  # its loader goes on to cast weights, in steps that change nothing a second time
    is_always_rehearsed = False  # and not only if it is quantised
    distribution: Any = None  # the mesh in the library's own form, for a later pass

    @property
    def device(self) -> torch.device | None:
        """Its first accelerator if it has one, and else the CPU. None without a `device_map`."""
        return min(self.devices.values(), key=lambda device: device.type == "cpu", default=None)

    @property
    def devices(self) -> DeviceMap:
        if (places := {str(place) for place in (self.device_map or {}).values()}) & {"disk", "meta"}:
            raise refusal(f"its device_map puts it on {' and '.join(sorted(places))}, and not only on real devices")
        return device_map_of(self.device_map)

    @property
    def layout(self) -> RuntimeWeightLayout:
        """Which part of the model this rank has."""
        mesh = self.mesh
        return Parallel().layout(0) if mesh is None else Parallel(mesh.size()).layout(mesh.get_local_rank())

    def tell_quantizer(self, noted: Mapping[str, Any]) -> None:
        """Set the encoded attributes that its quantiser would have got from the real files."""
        for name, value in noted.items():
            vars(self.quantizer)[name] = decode(value)

    def remote_code(self) -> Mapping[str, Collection[str]]:
        """Return the modules that its library imported from its source, each with the files that it is made of."""
        return {}

    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the config as the arguments changed it, without the fields that never affect a tensor."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """Return whatever else decides the bytes, or raise a refusal for what cannot be cached."""

    @abc.abstractmethod
    def read_weights(self, watched: AbstractContextManager[object]) -> tuple[LoaderInfo, Collection[str]]:
        """Read the weights. Also returns those that the files lack, which are initialised inside `watched`."""

    @abc.abstractmethod
    def skip_weights(self, loader_info: LoaderInfo) -> None:
        """Set everything but the tensors as `read_weights` would have."""


class Meshes(NamedTuple):
    """What a later load needs of a split model's `EmptyModel`, so as to make no collective call."""

    mesh: DeviceMesh
    distribution: Any


class Ranks(NamedTuple):
    """The processes that make one call together."""

    group: Any  # None for the world
    tp_size: int
    dp_size: int = 1  # of FSDP, shards times replicas
    ep_size: int = 1

    @property
    def is_sharded(self) -> bool:
        """Whether they split the model in another way than by TP."""
        return self.dp_size > 1 or self.ep_size > 1

    @property
    def is_split(self) -> bool:
        return self.tp_size > 1 or self.is_sharded


class Library(abc.ABC):
    name: str
    weights_name: str
    side_files: tuple[str, ...] = ("config.json",)
    settled: Collection[str]  # arguments that change no bytes, or that the empty model accounts for
    own_attributes: Collection[str]  # that `skip_weights` sets
    unrehearsed: Collection[str] = ()  # attributes of any object that may differ between a stub and the real files

    @abc.abstractmethod
    def weight_files(self, variant: str | None) -> tuple[list[str], list[str]]:
        """Return the safetensors names and the pickle names that the library looks for, in its order."""

    @abc.abstractmethod
    def check(self, call: LoadCall, folder: Folder, config: Mapping[str, Any]) -> None:
        """Raise a refusal if the call would use anything but the side files and the weights."""

    @abc.abstractmethod
    def ranks(self, call: LoadCall) -> Ranks | None: ...

    @abc.abstractmethod
    def rename(self, model: Any, old: str, call: LoadCall) -> None:
        """Make a model that was loaded from the folder `old` say that `call` loaded it."""

    def named_file(self, call: LoadCall, folder: Folder) -> str | None:
        """Return the file of weights if the call names one, or raise a refusal."""
        return None

    def stub_of(self, name: str, files: ModelFiles) -> Callable[[str], None]:
        """Learn what the loader needs of the `named_file`. Returns a function that writes its stub at a path."""
        raise NotImplementedError

    def side_file_apart(self, call: LoadCall) -> str | None:
        """Return the path of a side file that the library reads from outside the model's own folder, if any."""
        return None

    def prepare(self, call: LoadCall, earlier: EmptyModel | Meshes | None) -> LoadCall:
        """Adjust a call that runs under a LoaderHook. After an `earlier` pass, it must make no collective call."""
        return call

    def finish(self, model: Any, call: LoadCall) -> None:  # noqa: B027
        """Do what `prepare` held back."""


class LeaveLoader(BaseException):
    """Raised in the loader hook to leave the library's loader early."""


@dataclasses.dataclass
class LoaderHook:
    """While it is open, this thread's loader calls `visit` instead of reading the weights in `folder`."""

    folder: str
    files: ModelFiles
    visit: Callable[[EmptyModel], None]
    earlier: EmptyModel | Meshes | None = None
    watcher: AbstractContextManager[object] = dataclasses.field(
        default_factory=contextlib.nullcontext
    )  # of the building
    saved_dtype: torch.dtype | None = None  # what to say when the library asks a stub folder's weights
    asked_dtype: bool = False
    is_stub: bool = False
    distribution: Any = None  # as in `EmptyModel`
    visited: bool = False
    building: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        token = _open.set(self)
        try:
            with loader_lock, self.building:
                self.building.enter_context(changing_torch())
                self.building.enter_context(self.watcher)
                yield
        finally:
            _open.reset(token)
        if not self.visited:
            raise refusal("its loader reads weights in a way of its own")


class _LoaderLock:
    """The loaders patch torch while they build, so two threads at once would get wrong models."""

    _lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def is_held(self) -> bool:
        """Whether this thread is in a library's loader on raywei's behalf."""
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    @contextlib.contextmanager
    def given_up(self) -> Iterator[None]:
        """Release the lock for a wait inside a loader."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()


loader_lock = _LoaderLock()
os.register_at_fork(after_in_child=lambda: setattr(_LoaderLock, "_lock", threading.RLock()))

_open: ContextVar[LoaderHook | None] = ContextVar("raywei_seam", default=None)


def active_hook() -> LoaderHook | None:
    hook = _open.get()
    return None if hook is None or hook.visited else hook


def take_hook(folder: object) -> LoaderHook | None:
    if (hook := active_hook()) is None or str(folder) != hook.folder:
        return None
    hook.visited = True
    hook.building.close()
    return hook


def library_of(cls: type) -> Library | None:
    """Return the library of a model class or an Auto class, or None."""
    for name, bases in _MODELS.items():
        if _descends(cls, name, bases):
            try:
                return importlib.import_module(f"raywei.integrations.huggingface.{name}").LIBRARY  # type: ignore[no-any-return]
            except (ImportError, AttributeError) as fault:
                raise refusal(f"raywei does not know this version of {name} ({fault})") from fault
    return None


def is_pipeline(cls: type) -> bool:
    return _descends(cls, "diffusers", ("DiffusionPipeline", "AutoPipelineFor"))


def is_modular_pipeline(cls: type) -> bool:
    return any(
        (base.__module__.partition(".")[0], base.__name__) == ("diffusers", "ModularPipeline") for base in cls.__mro__
    )


def _descends(cls: type, package: str, bases: tuple[str, ...]) -> bool:
    return any(base.__module__.startswith(f"{package}.") and base.__name__.startswith(bases) for base in cls.__mro__)


def _builds_itself(cls: type) -> bool:
    """Whether a model's own code runs while it is built, where it could use what its `from_pretrained` has set."""
    own = [base for base in cls.__mro__[:-1] if base.__module__.partition(".")[0] not in (*_MODELS, "torch")]
    return not is_pipeline(cls) and any(vars(base).keys() & {"__init__", "_init_weights"} for base in own)


def require_usual_loader(cls: type, usual: Collection[type], names: Collection[str]) -> None:
    """Refuse a class that overrides the loader. It may read other files, or change weights behind the key."""

    def code(owner: type, name: str) -> object:
        method = getattr(owner, name, None)
        return method and getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", method)

    for name in names:
        if name == "from_pretrained" and was_intercepted(cls) and not _builds_itself(cls):
            continue
        if all(code(cls, name) is not code(owner, name) for owner in usual):
            raise refusal(f"{cls.__name__} has its own {name}")
