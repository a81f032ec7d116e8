"""Returning freed host memory to the kernel."""

import contextlib
import ctypes
import gc


def release_memory() -> None:
    """Collect reference cycles, and then trim glibc's free lists."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
