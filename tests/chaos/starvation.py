"""Telling a process that gets no CPU from one that is stuck, by the time that its threads spend on the run queue."""

import collections
import contextlib
import os
from pathlib import Path

from tests.chaos.history import TIMEOUT


class RunQueueWatch:
    """A process that sleeps or is blocked spends none there, so a busy machine excuses no hang."""

    def __init__(self):
        self._samples = {}  # by pid: when, and how long each thread had waited by then

    def starved(self, pids, now):
        """Those of which a thread has waited for over half of the last time-out, each with the start of that time."""
        self._samples = {pid: self._samples.get(pid, collections.deque()) for pid in pids}
        found = {}
        for pid, samples in self._samples.items():
            samples.append((now, waited := _waited(pid)))
            while len(samples) > 1 and samples[1][0] <= now - TIMEOUT:
                samples.popleft()
            then, before = samples[0]
            longest = max((seconds - before.get(thread, 0) for thread, seconds in waited.items()), default=0)
            if longest > max(TIMEOUT, now - then) / 2:
                found[pid] = then
        return found


def _waited(pid):
    found = {}
    with contextlib.suppress(OSError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found[thread] = int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[1]) / 1e9
    return found
