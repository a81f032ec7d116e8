"""Loading in one thread while other threads run a model.

A library changes the whole process while it builds a model: it sets the default dtype, patches `torch.nn` and draws
random numbers. An update has its model's calls wait through those steps, and through no others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple


class Serving(NamedTuple):
    hold: Callable[[], AbstractContextManager[object]]  # makes the calls wait. It may be nested
    computes: bool  # the load quantises or merges, so torch's precision flags matter from its start to its end


serving: ContextVar[Serving | None] = ContextVar("raywei_serving", default=None)


def changing_torch() -> AbstractContextManager[object]:
    """Wrap a step of a loader that other threads must not see. It does nothing outside an update."""
    return contextlib.nullcontext() if (current := serving.get()) is None else current.hold()
