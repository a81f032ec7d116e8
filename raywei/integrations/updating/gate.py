"""Keeping other threads out of a model for a moment.

Nothing is installed in a model until then, so one that is never updated pays nothing. The calls that are under way by
that time are found on the threads' stacks.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from raywei.common.deadline import Deadline
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.integrations.library import is_modular_pipeline, is_pipeline
from raywei.offloading.selection import roots_of

_RUNNING = frozenset({"__call__", "_wrapped_call_impl", "_call_impl", "forward", "generate"})
# Unlike a hook, torch.compile neither traces this attribute nor guards on it, and a copy of the module leaves it out.
_SLOT = "_compiled_call_impl"


class CallGate:
    """While it is closed, a thread that calls one of the model's modules waits, unless its call was admitted.

    A call is a thread's outermost method of the model, of one of its modules, or of a pipeline that has it.
    """

    def __init__(self, model: object, timeout: float) -> None:
        self._name, self._timeout = type(model).__name__, timeout
        self._modules = {id(module): module for root in roots_of(model).values() for module in root.modules()}
        self._owners = {id(model), *self._modules}
        kinds = {type(model), *map(type, self._modules.values())}
        self._methods = _RUNNING.union(*map(dir, kinds))
        self._changed = threading.Condition()
        self._closed_by: int | None = None
        self._admitted: set[FrameType] = set()
        self._waiting: set[int] = set()  # threads

    def require_outside(self) -> None:
        if call := self._call_in(sys._getframe(), _RUNNING):
            raise bad_argument(f"A {self._name} cannot be updated from inside its own {call.f_code.co_name}.")

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """Close the gate to new calls. Those under way go on: see `wait_until_idle`."""
        with self._closed():
            with self._changed:
                self._admitted = {*self._calls(self._methods).values()}
                self._changed.notify_all()
            yield

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Stop each call at its next module. A compiled one may have none, and then runs to its end."""
        with self._closed():
            deadline = Deadline(self._timeout)
            while running := [call for thread, call in self._calls(_RUNNING).items() if thread not in self._waiting]:
                if deadline.expired:
                    raise self._still_running(running[0])
                deadline.pause(lambda: f"the calls of a {self._name} to reach their next module")
            yield

    def wait_until_idle(self, seconds: float) -> HostWeightError | None:
        """Wait for the admitted calls to end. Returns an error that names one that has not."""
        deadline = Deadline(seconds)
        while running := self._admitted.intersection(_frames_of_all()):
            if deadline.expired:
                return self._still_running(running.pop())
            deadline.pause(lambda: f"the calls of a {self._name} to end")
        self._admitted = set()
        return None

    def admit_waiting(self) -> None:
        with self._changed:
            calls = self._calls(self._methods)
            self._admitted |= {call for thread, call in calls.items() if thread in self._waiting}
            self._changed.notify_all()

    def block(self, reason: str) -> None:
        """Make every call raise, until `unblock`. Call it while the gate is closed."""
        self.unblock()
        for module in self._modules.values():
            interceptor = vars(module)[_SLOT]
            interceptor.inner = _Interceptor(module, _Refusal(reason), interceptor.inner)

    def unblock(self) -> None:
        for module in self._modules.values():
            if isinstance(getattr((interceptor := vars(module)[_SLOT]).inner, "check", None), _Refusal):
                interceptor.inner = interceptor.inner.inner

    @contextlib.contextmanager
    def _closed(self) -> Iterator[None]:
        with self._changed:
            self._closed_by = threading.get_ident()
        installed = [(one, _Interceptor(one, self._wait, getattr(one, _SLOT))) for one in self._modules.values()]
        try:
            for module, interceptor in installed:
                vars(module)[_SLOT] = interceptor
            yield
        finally:
            for module, interceptor in installed:
                if vars(module).get(_SLOT) is interceptor:
                    vars(module)[_SLOT] = interceptor.inner
                    if interceptor.inner is None:
                        del vars(module)[_SLOT]
            with self._changed:
                self._closed_by, self._admitted = None, set()
                self._changed.notify_all()

    def _wait(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._waiting.add(me)
            try:
                # The thread that closed it has a deadline.
                while self._closed_by not in (None, me) and self._admitted.isdisjoint(_stack(sys._getframe())):
                    self._changed.wait()
            finally:
                self._waiting.discard(me)

    def _calls(self, names: frozenset[str]) -> dict[int, FrameType]:
        """Return each other thread's call."""
        found = {thread: self._call_in(frame, names) for thread, frame in sys._current_frames().items()}
        return {thread: call for thread, call in found.items() if call and thread != threading.get_ident()}

    def _call_in(self, innermost: FrameType, names: frozenset[str]) -> FrameType | None:
        for frame in reversed([*_stack(innermost)]):
            code = frame.f_code
            if code.co_name in names and code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                if id(owner) in self._owners or self._is_pipeline_around(owner):
                    return frame
        return None

    def _is_pipeline_around(self, owner: object) -> bool:
        if not (is_pipeline(type(owner)) or is_modular_pipeline(type(owner))):
            return False
        return any(id(unwrapped(part)) in self._modules for part in [*vars(owner).values()])

    def _still_running(self, call: FrameType) -> HostWeightError:
        message = (
            f"The {self._name} was not updated, since a call of its {call.f_code.co_name} in another thread was still "
            f"running after {self._timeout:g} s. Try again, or raise RAYWEI_TIMEOUT_SECONDS."
        )
        return fail(ResolutionStage.LIFECYCLE, FailureCode.ACTIVE_LEASE, message, retryable=True)


class _Interceptor:
    """Stands in for a module's `_call_impl`, or for the `inner` function that stood in for it before."""

    def __init__(self, module: torch.nn.Module, check: Callable[[], None], inner: Any) -> None:
        self._module, self.check, self.inner = module, check, inner

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _untraced(self.check)
        return (self.inner or self._module._call_impl)(*args, **kwargs)


class _Refusal:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self) -> None:
        raise fail(ResolutionStage.LIFECYCLE, FailureCode.RESTORE_COMMIT_FAILED, self._reason)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _untraced(check: Callable[[], None]) -> None:
    check()


def unwrapped(model: Any) -> Any:
    """Return the module inside what `torch.compile` returned."""
    return model._modules.get("_orig_mod", model) if isinstance(model, torch.nn.Module) else model


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frames_of_all() -> Iterator[FrameType]:
    for frame in sys._current_frames().values():
        yield from _stack(frame)
