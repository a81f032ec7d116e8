"""The CPU as a device with a link, so that the real scheduling runs with no GPU.

A copy is made as late as CUDA would allow: when somebody waits for an event after it. So a staging buffer that is
reused too early, or a piece that is unregistered too early, gives wrong bytes or a fault.
"""

import collections
import contextlib
import threading
import weakref
from unittest import mock

import torch

from raywei.device import stream


class Event:
    def __init__(self, owner, position):
        self._owner, self._position = owner, position

    def synchronize(self):
        self._owner.run_until(self._position)


class FakeLink:
    """`before[name]` runs at the start of that call, and may raise or wait."""

    def __init__(self):
        self.before, self.calls, self.faults = {}, collections.Counter(), []
        self.registered, self.most_registered, self.pieces = {}, 0, []
        self.direct_bytes = self.staged_bytes = self.most_on_device = 0
        self._queue, self._done, self._lock = [], 0, threading.RLock()
        self._pinned, self._on_device = [], weakref.WeakKeyDictionary()

    @property
    def on_device(self):
        """The bytes that have been copied into storages that still exist."""
        return sum(self._on_device.values())

    @property
    def sent_bytes(self):
        return self.direct_bytes + self.staged_bytes

    def pinned(self, nbytes):
        self._call("pinned")
        self._pinned.append(torch.empty(nbytes, dtype=torch.uint8))
        return self._pinned[-1]

    def register(self, address, nbytes):
        self._call("register")
        with self._lock:
            self._expect(permissions(address) == "r--s", "a mapping that is not shared and read-only was registered")
            overlaps = any(start < address + nbytes and address < start + n for start, n in self.registered.items())
            self._expect(not overlaps, "memory was registered twice")
            self.registered[address] = nbytes
            self.pieces.append(nbytes)
            self.most_registered = max(self.most_registered, sum(self.registered.values()))

    def unregister(self, address):
        self._call("unregister")
        with self._lock:
            self._expect(permissions(address) == "r--s", "a piece was unmapped while it was registered")
            del self.registered[address]

    def fence(self):
        self._call("fence")
        return Event(self, 0)

    def follow(self, fence):
        self._call("follow")

    def copy(self, target, source):
        self._call("copy")
        with self._lock:
            is_staged = any(_within(source, buffer.data_ptr(), len(buffer)) for buffer in self._pinned)
            self.staged_bytes += len(source) * is_staged
            self.direct_bytes += len(source) * (not is_staged)
            storage = target.untyped_storage()
            self._on_device[storage] = storage.nbytes()
            self.most_on_device = max(self.most_on_device, self.on_device)
            target.fill_(0xAB)
            self._queue.append((weakref.ref(storage), target.storage_offset(), source, is_staged))

    def mark(self):
        self._call("mark")
        return Event(self, len(self._queue))

    def hand_over(self, done, targets):
        self._call("hand_over")
        done.synchronize()

    def run_until(self, position):
        with self._lock:
            while self._done < position:
                (ref, offset, source, is_staged), self._queue[self._done] = self._queue[self._done], None
                self._done += 1
                is_locked = is_staged or any(_within(source, *piece) for piece in self.registered.items())
                if self._expect(is_locked, "a copy's source was not page-locked") and self._expect(
                    ref() is not None, "a target was freed before its copy"
                ):
                    torch.empty(0, dtype=torch.uint8).set_(ref(), offset, source.shape).copy_(source)

    def _call(self, name):
        self.calls[name] += 1
        self.before.get(name, lambda: None)()

    def _expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)  # not raised, since the code under test would fall back and hide it
        return holds


@contextlib.contextmanager
def linked():
    fake = FakeLink()
    with mock.patch.dict(stream.STREAMS, cpu=lambda _: fake):
        yield fake
    assert fake.faults == []


def failing(after=0, fault=RuntimeError):
    """For `before`: that call works `after` times, and then raises."""
    left = iter(range(after))

    def call():
        if next(left, None) is None:
            raise fault("the driver says no")

    return call


def permissions(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]
    return None


def _within(tensor, start, nbytes):
    return start <= tensor.data_ptr() and tensor.data_ptr() + len(tensor) <= start + nbytes
