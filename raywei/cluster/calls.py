"""Blocking calls to Ray's GCS or to a process group's store, which by themselves notice no Ctrl-C."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from raywei.cluster import ray_private
from raywei.common import threads

T = TypeVar("T")

GCS_SECONDS = 30.0

_CLEANUP_SECONDS = 0.5  # for a call that tidies up after Ctrl-C
_RECOVERY_SECONDS = 0.1

_unanswered: list[tuple[object, threads.BackgroundCall[Any]]] = []  # with their clients


def ask(client: object, call: Callable[[], T], seconds: float) -> T:
    """Make the call in a thread, or raise TimeoutError.

    While an earlier call through `client` is unanswered, it fails at once. So an outage is waited for once, and
    is over as soon as the server answers.
    """
    if _unanswered:
        _unanswered[:] = [(owner, earlier) for owner, earlier in _unanswered if not earlier.done]
        oldest = next((earlier for owner, earlier in _unanswered if owner is client), None)
        if oldest is not None and not oldest.wait(_RECOVERY_SECONDS):
            raise TimeoutError("it has still not answered an earlier call")
    if isinstance(sys.exception(), KeyboardInterrupt):
        seconds = min(seconds, _CLEANUP_SECONDS)
    pending = threads.start("raywei-call", call)
    try:
        if not pending.wait(seconds):
            raise TimeoutError(f"it did not answer within {seconds:.3g} s")
    except BaseException:
        _unanswered.append((client, pending))
        raise
    return pending.result()


def ask_gcs(call: Callable[[], T]) -> T:
    return ask(ray_private.gcs(), call, GCS_SECONDS)
