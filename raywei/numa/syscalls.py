"""The kernel's NUMA calls. Several return success and move nothing, so check the result with `nodes_of`."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from array import array
from collections.abc import Iterable, Iterator

from raywei.numa import topology

_GENERIC = {"get_mempolicy": 236, "set_mempolicy": 237, "move_pages": 239}
_CALLS = {
    "x86_64": {"get_mempolicy": 239, "set_mempolicy": 238, "move_pages": 279},
    "ppc64le": {"get_mempolicy": 260, "set_mempolicy": 261, "move_pages": 301},
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
}
_MPOL_PREFERRED = 1  # not MPOL_BIND, under which a full node brings the OOM killer
_MPOL_MF_MOVE = 2
_MASK_BITS = 1024
_Mask = ctypes.c_uint64 * (_MASK_BITS // 64)

_libc = ctypes.CDLL(None, use_errno=True)


def obstacle(node: int) -> str | None:
    """Why this process cannot both place pages on `node` and check that they lie there."""
    if node not in (known := topology.nodes()):
        return f"this host has no NUMA node {node}, only {', '.join(map(str, known))}"
    if node not in topology.memory_nodes():
        return f"NUMA node {node} has no memory, or none in this process's cpuset"
    if len(known) == 1:
        return None
    try:
        nodes_of([])
        _policy()
    except OSError as fault:
        advice = " In a container, add the SYS_NICE capability" if fault.errno == errno.EPERM else ""
        return f"the system call {fault.filename} fails here: {fault.strerror}.{advice}".rstrip(".")
    return None


def nodes_of(addresses: Iterable[int], *, move_to: int | None = None) -> array[int]:
    """The node of each page, or a negative number for one that this process has not touched.

    `move_to` first moves there those pages that nothing else maps.
    """
    pages = array("Q", addresses)
    status = array("i", [-1]) * len(pages)
    count, start, answers = len(pages), pages.buffer_info()[0], status.buffer_info()[0]
    if move_to is not None:
        targets = array("i", [move_to]) * count
        with contextlib.suppress(OSError):  # a full node; the query below tells what came of it
            _call("move_pages", 0, count, start, targets.buffer_info()[0], answers, _MPOL_MF_MOVE)
    _call("move_pages", 0, count, start, 0, answers, 0)
    return status


@contextlib.contextmanager
def preferring(node: int) -> Iterator[None]:
    """Have the pages that this thread, and the threads that it starts, newly allocate come from `node`."""
    with contextlib.ExitStack() as stack:
        try:
            mode, mask = _policy()
            prefer(node)
            stack.callback(_call, "set_mempolicy", mode, ctypes.addressof(mask), _MASK_BITS + 1)
        except OSError:
            with contextlib.suppress(OSError):  # with no policy, a page comes from the node of the CPU that asks
                before = os.sched_getaffinity(0)
                os.sched_setaffinity(0, topology.cpus_of(node))
                stack.callback(os.sched_setaffinity, 0, before)
        yield


def prefer(node: int) -> None:
    if node >= _MASK_BITS:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), "set_mempolicy")
    mask = _Mask()
    mask[node // 64] = 1 << node % 64
    _call("set_mempolicy", _MPOL_PREFERRED, ctypes.addressof(mask), _MASK_BITS + 1)


def current_cpu() -> int:
    return int(_libc.sched_getcpu())


def _policy() -> tuple[int, ctypes.Array[ctypes.c_uint64]]:
    mode, mask = ctypes.c_int(), _Mask()
    _call("get_mempolicy", ctypes.addressof(mode), ctypes.addressof(mask), _MASK_BITS, 0, 0)
    return mode.value, mask


def _call(name: str, *arguments: int) -> None:
    number = _CALLS.get(os.uname().machine, {}).get(name)
    if number is None or _libc.syscall(*map(ctypes.c_long, (number, *arguments))) < 0:
        code = errno.ENOSYS if number is None else ctypes.get_errno()
        raise OSError(code, os.strerror(code), name)
