"""Having one process do a short job for all who need it at the same time.

Unlike an election it needs no coordinator and few calls. It fences nobody, so the job must be safe to do twice.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator

from raywei.cluster.kv import KVError, KVStore
from raywei.common.deadline import TICK_SECONDS, Deadline
from raywei.common.progress import show_waiting

TURNS = "turn/"

_OVER = "over"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0


@contextlib.contextmanager
def turn(kv: KVStore, name: str, seconds: float) -> Iterator[bool]:
    """Yield True to the first caller with this `name`.

    The others get False once that one has left its block, or after `seconds`, since it may have died.
    """
    key, token = TURNS + name, secrets.token_hex(8)
    kv.put(key, token, overwrite=False)
    if (holder := kv.read([key])[0]) == token:
        try:
            yield True
        finally:
            with contextlib.suppress(KVError):
                kv.put(key, _OVER)
        return
    deadline, pause = Deadline(seconds), _FIRST_PAUSE
    while holder not in (_OVER, None) and not deadline.expired:
        next_read = Deadline(min(pause, deadline.remaining))
        while not next_read.expired:
            show_waiting()
            time.sleep(min(next_read.remaining, TICK_SECONDS))
        holder, pause = kv.read([key])[0], min(1.5 * pause, _LONGEST_PAUSE)
    yield False
