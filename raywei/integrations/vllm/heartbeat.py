"""How a prewarm hears that its engine's workers, which may be on other nodes, are still at work."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, RayKVStore
from raywei.common import threads
from raywei.common.activity import counted_as_progress
from raywei.common.progress import ProgressTask, listening
from raywei.store.files import new_id

_LABEL, _SECONDS = "Starting vLLM", 1.0


@contextlib.contextmanager
def following_workers() -> Iterator[str]:
    """Yields the name for them to pulse under. This thread's own work counts too."""
    name, task, done = f"engine/{new_id()}", ProgressTask(_LABEL), threading.Event()

    def follow() -> None:
        heard = None
        while not done.wait(_SECONDS) and ray_private.connected_node():
            with contextlib.suppress(KVError):
                earlier, (heard,) = heard, RayKVStore().read([name])
                if heard != earlier:
                    task.advance()
        if heard is not None:
            with contextlib.suppress(KVError):
                RayKVStore().delete(name)

    follower = threads.start_daemon("raywei-engine", follow)
    try:
        with counted_as_progress(_LABEL):
            yield name
    finally:
        done.set()
        if follower:
            follower.join()


def start_heartbeat(name: str, until: contextlib.ExitStack) -> None:
    due = 0.0

    def pulse(_: ProgressTask) -> None:
        nonlocal due
        if time.monotonic() >= due and ray_private.connected_node():
            due = time.monotonic() + _SECONDS
            with contextlib.suppress(KVError):
                RayKVStore().put(name, new_id())

    with listening(pulse):
        until.enter_context(counted_as_progress(_LABEL, children=True))  # compilers run as subprocesses
