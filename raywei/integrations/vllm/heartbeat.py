"""Heartbeats from a prewarm's vLLM workers, which may be on other nodes, to the process that started them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, ray_kv
from raywei.common import threads
from raywei.common.activity import counted_as_progress
from raywei.common.progress import ProgressTask, ThrottledListener, listening
from raywei.store.files import new_id

_LABEL, _SECONDS = "Starting vLLM", 1.0


@contextlib.contextmanager
def following_workers() -> Iterator[str]:
    """Yield a key for the workers' heartbeats, and count those, and this thread's own work, as progress."""
    name, task, done = f"engine/{new_id()}", ProgressTask(_LABEL), threading.Event()

    def follow() -> None:
        heard = None
        while not done.wait(_SECONDS) and ray_private.connected_node():
            with contextlib.suppress(KVError):
                earlier, (heard,) = heard, ray_kv.read([name])
                if heard != earlier:
                    task.advance()
        if heard is not None:
            with contextlib.suppress(KVError):
                ray_kv.delete(name)

    follower = threads.start_daemon("raywei-engine", follow)
    try:
        with counted_as_progress(_LABEL):
            yield name
    finally:
        done.set()
        if follower:
            follower.join()


def start_heartbeat(name: str, until: contextlib.ExitStack) -> None:
    """In a worker: write under `name` while this process works, until the stack is closed."""

    def send(_: object) -> None:
        if ray_private.connected_node():
            with contextlib.suppress(KVError):
                ray_kv.put(name, new_id())

    with listening(ThrottledListener(send, _SECONDS)):
        until.enter_context(counted_as_progress(_LABEL, children=True))  # compilers run as subprocesses
