"""Progress for a loader that reports none, read from what the kernel counts."""

from __future__ import annotations

import contextlib
import resource
import threading
import time
from collections.abc import Iterator

from raywei.contracts.progress import Task

_LOOK_SECONDS = 0.2
# Per look, and above what a process that only polls or sends heartbeats uses.
_LEAST_CPU_SECONDS, _LEAST_BYTES = 0.002, 64 << 10


@contextlib.contextmanager
def counted_as_progress(label: str) -> Iterator[None]:
    """Keep waiters patient for as long as this thread computes, or this process reads or writes."""
    task, done = Task(label), threading.Event()
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def watch() -> None:
        seconds, moved = time.clock_gettime(clock), _bytes_moved()
        while not done.wait(_LOOK_SECONDS):
            earlier, (seconds, moved) = (seconds, moved), (time.clock_gettime(clock), _bytes_moved())
            if seconds - earlier[0] >= _LEAST_CPU_SECONDS or moved - earlier[1] >= _LEAST_BYTES:
                task.advance()

    watcher = threading.Thread(target=watch, name="raywei-heartbeat", daemon=True)
    task.advance()
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _bytes_moved() -> int:
    moved = resource.getrusage(resource.RUSAGE_SELF).ru_majflt * _LEAST_BYTES  # reads through a mapping
    with contextlib.suppress(OSError), open("/proc/self/io") as counters:
        moved += sum(int(line.split()[1]) for line in counters if line.startswith(("rchar", "wchar", "read_bytes")))
    return moved
