"""Keeping torch's CPU operators off OpenMP's threads, where those would hang or end the process.

A forked child inherits OpenMP's record of its parent's threads but not the threads, and waits for them for ever.
Under a thread limit, OpenMP exits the process. `torch.set_num_threads` cannot help: it changes the setting for
threads that start later too, and starts a pool of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Run the calling thread's torch operators in that thread alone. Other threads are not affected."""
    import torch

    library, before = _torch_library(), torch.get_num_threads()  # the first call also applies torch's own setting
    with contextlib.ExitStack() as restore:
        if hasattr(library, "omp_set_num_threads"):
            restore.callback(library.omp_set_num_threads, before)
            library.omp_set_num_threads(1)
        if hasattr(library, "MKL_Set_Num_Threads_Local"):  # matrix products on x86 have a count of their own
            restore.callback(library.MKL_Set_Num_Threads_Local, library.MKL_Set_Num_Threads_Local(1))
        yield


@contextlib.contextmanager
def single_threaded_if_forked() -> Iterator[None]:
    """Use one thread only in a forked child, so that a library's loader otherwise keeps its speed."""
    with single_threaded() if _is_forked() else contextlib.nullcontext():
        yield


def _is_forked() -> bool:
    """The kernel is asked, because the fork may have come before raywei was imported."""
    try:
        with open("/proc/self/stat", "rb") as status:
            return bool(int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return True


@functools.cache
def _torch_library() -> ctypes.CDLL:
    """Open torch's extension module, through which its OpenMP and MKL symbols can be found."""
    import torch

    return ctypes.CDLL(torch._C.__file__)
