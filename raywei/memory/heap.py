"""Giving a private copy of the weights back to the kernel."""

import contextlib
import ctypes
import gc


def release_memory() -> None:
    """It may lie in reference cycles, and then in glibc's free lists."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
