"""Progress for a loader that reports none, read from what the kernel counts."""

from __future__ import annotations

import contextlib
import glob
import resource
import threading
import time
from collections.abc import Iterator

from raywei.common import threads
from raywei.common.progress import ProgressTask

_LOOK_SECONDS = 0.2
_STOP_SECONDS = 1.0
# Per look, and above what a process that only polls or sends heartbeats uses.
_LEAST_CPU_SECONDS, _LEAST_BYTES = 0.002, 64 << 10


@contextlib.contextmanager
def counted_as_progress(label: str, *, children: bool = False) -> Iterator[None]:
    """Report progress while this thread uses the CPU, or this process or its `children` read or write."""
    task, done = ProgressTask(label), threading.Event()
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def watch() -> None:
        seconds, moved = time.clock_gettime(clock), _bytes_moved(children)
        while not done.wait(_LOOK_SECONDS):
            earlier, (seconds, moved) = (seconds, moved), (time.clock_gettime(clock), _bytes_moved(children))
            if seconds - earlier[0] >= _LEAST_CPU_SECONDS or moved - earlier[1] >= _LEAST_BYTES:
                task.advance()

    task.advance()
    watcher = None
    try:
        watcher = threads.start_daemon("raywei-heartbeat", watch)
        yield
    finally:
        done.set()
        if watcher is not None:
            watcher.join(_STOP_SECONDS)


def _bytes_moved(children: bool) -> int:
    moved = resource.getrusage(resource.RUSAGE_SELF).ru_majflt * _LEAST_BYTES  # reads through a mapping
    pids = ["self"]
    for path in glob.glob("/proc/self/task/*/children") if children else ():
        with contextlib.suppress(OSError), open(path) as listed:
            pids += listed.read().split()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as counters:
            moved += sum(int(line.split()[1]) for line in counters if line.startswith(("rchar", "wchar", "read_bytes")))
    return moved
