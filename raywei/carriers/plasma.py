"""Artifacts as plasma objects: how the coordinator creates one, and how a rank maps it.

Ray's own mapping of plasma is shared and writable, so no rank uses it. Ranks open the store's memory
file through the raylet's descriptor and map it privately.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from pickle import PickleBuffer
from typing import Any, NamedTuple

from raywei.carriers.plasma_hold import PlasmaHold, hold_connections
from raywei.cluster import ray_private
from raywei.cluster.kv import PROTOCOL
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage, fail
from raywei.memory.mapping import Region, map_private
from raywei.numa import placement, syscalls, topology
from raywei.numa.placement import Span
from raywei.store import files, mounts
from raywei.store.paths import StorePaths

# By process and object id. Each takes two descriptors, so the leases of one copy share it.
_holds: weakref.WeakValueDictionary[tuple[int, str], PlasmaHold] = weakref.WeakValueDictionary()


class PlasmaError(HostWeightError):
    """Plasma cannot carry this artifact here and now, so its files are mapped. The message says why."""

    def __init__(self, reason: str | HostWeightFailure) -> None:  # unpickling passes the failure
        code = FailureCode.INSUFFICIENT_CAPACITY
        super().__init__(
            fail(ResolutionStage.CAPACITY, code, reason, retryable=True).failure if isinstance(reason, str) else reason
        )


class FileLocation(NamedTuple):
    """Where an address lies in a mapped file."""

    path: str
    inode: int
    offset: int
    mapping_size: int


class PlasmaObject(NamedTuple):
    """An artifact in plasma, as plain data: all that a process on the node needs to map it."""

    ref: list[str]
    size: int
    starts: list[int]  # of each file, from the start of the buffer
    store_fd: int  # the raylet's descriptor of the memory file
    place: FileLocation

    @classmethod
    def from_sidecar(cls, sidecar: Any) -> PlasmaObject:
        ref, size, starts, store_fd, place = sidecar
        return cls(ref, size, starts, store_fd, FileLocation(*place))


def object_name(node: str, key: str, fingerprint: str) -> str:
    """The name includes the files' fingerprint, so changed files never map to an old object."""
    return f"v{PROTOCOL}.{node}.{key}.{fingerprint[:32]}"


def listed_objects(paths: StorePaths) -> dict[str, PlasmaObject]:
    """Return the objects that have a sidecar on this process's Ray node, by name. Any of them may be gone."""
    node = ray_private.connected_node()
    names = [name for name in files.list_folder(paths.plasma) if name.startswith(f"v{PROTOCOL}.{node}.")]
    return {
        name: PlasmaObject.from_sidecar(sidecar)
        for name in names
        if (sidecar := files.read_sidecar(f"{paths.plasma}/{name}"))
    }


def is_listed(path: str, copy: PlasmaObject) -> bool:
    return bool(sidecar := files.read_sidecar(path)) and PlasmaObject.from_sidecar(sidecar).ref == copy.ref


def key_of(name: str) -> str:
    return name.split(".")[2]


def put_files(paths: list[str], numa_node: int | None) -> tuple[PlasmaObject, Any, object]:
    """Put files in one plasma object. It stays in place for as long as its buffer and its ref are kept."""
    if numa_node is None or numa_node not in topology.memory_nodes() or len(topology.nodes()) == 1:
        return _put_files(paths)
    with syscalls.preferring(numa_node):
        staged = _put_files(paths)
    # Plasma reuses its pages, which stay where their first user put them.
    with _memory_file(staged[0], "r+b") as span:
        placement.place_afresh(span, numa_node)
    if (found := sample(staged[0], numa_node)) and found.is_misplaced:
        raise PlasmaError(f"only {found.share:.0%} of plasma's pages could be placed on NUMA node {numa_node}")
    return staged


def sample(copy: PlasmaObject, numa_node: int) -> placement.Sample | None:
    """Sample where the object's pages lie. None if it is gone, or this process may not ask."""
    with contextlib.suppress(OSError):
        if (buffer := hold(copy)) is not None:
            with _memory_file(copy, "rb") as span:
                return placement.sample([span._replace(length=len(buffer))], numa_node)
    return None


@contextlib.contextmanager
def _memory_file(copy: PlasmaObject, mode: str, store_pid: int | None = None) -> Iterator[Span]:
    store_pid = store_pid or hold_connections(ray_private.plasma_socket_path())[0].store_pid
    with open(_memory_path(copy, store_pid), mode, buffering=0) as memory:
        if os.fstat(memory.fileno()).st_ino != copy.place.inode:
            raise PlasmaError("the raylet's memory file is not the one that the coordinator saw")
        yield Span(memory.fileno(), copy.place.offset, copy.size)


def _memory_path(copy: PlasmaObject, store_pid: int) -> str:
    return f"/proc/{store_pid}/fd/{copy.store_fd}"


def _put_files(paths: list[str]) -> tuple[PlasmaObject, Any, object]:
    mappings = []
    for path in paths:
        with open(path, "rb") as file:
            mappings.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        mappings[-1].madvise(mmap.MADV_SEQUENTIAL)
    staged = _put_buffers(mappings)
    for path, mapping in zip(paths, mappings, strict=True):
        # Drop the page cache, so that the node holds one copy. Mapped pages would stay.
        mapping.madvise(mmap.MADV_DONTNEED)
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return staged


def probe() -> None:
    """Put a few bytes, to raise any error that would keep every artifact out of plasma."""
    _put_buffers([b"probe"])


def _put_buffers(sources: list[Any]) -> tuple[PlasmaObject, Any, object]:
    import ray

    ref = ray.put([PickleBuffer(source) for source in sources])  # not NumPy, which would cost the coordinator 6 MiB
    stored = ref.future().result()  # ray.get() would complain in an async actor, though this is a thread
    exported = ray_private.export_ref(ref)
    buffer = ray_private.local_buffer(exported)
    base = _address(buffer)
    place = _locate(base)
    if mounts.filesystem_type(os.path.dirname(place.path)) not in mounts.IN_MEMORY:
        raise PlasmaError(f"Ray's object store is full or /dev/shm is too small, so Ray put it on disk in {place.path}")
    starts = [_address(part) - base for part in stored]
    if not all(0 <= start <= len(buffer) - len(source) for start, source in zip(starts, sources, strict=True)):
        raise PlasmaError("this Ray does not store buffers in place")
    store_pid = hold_connections(ray_private.plasma_socket_path())[0].store_pid
    return PlasmaObject(exported, len(buffer), starts, _find_descriptor(store_pid, place), place), buffer, ref


def hold(copy: PlasmaObject) -> Any:
    """Return Ray's buffer of the object, or None if it is gone or has moved."""
    buffer = ray_private.local_buffer(copy.ref)
    return (
        buffer if buffer is not None and len(buffer) == copy.size and _lies_at(_address(buffer), copy.place) else None
    )


def map_object(copy: PlasmaObject, sizes: list[int]) -> list[Region] | None:
    """Map the object's files copy-on-write, or return None if it is gone. This makes no call to the coordinator."""
    buffer = hold(copy)
    if buffer is None:
        return None
    connections = hold_connections(ray_private.plasma_socket_path())
    with _memory_file(copy, "rb", store_pid := connections[0].store_pid) as span:
        mapping, base, _ = map_private(*span, _memory_path(copy, store_pid))
    name = os.getpid(), copy.ref[0]
    plasma_hold = _holds[name] = _holds.get(name) or PlasmaHold(buffer, connections)
    mapping.keeps.append(plasma_hold)
    return [Region(mapping, base + start, size) for start, size in zip(copy.starts, sizes, strict=True)]


def _address(buffer: Any) -> int:
    view = (ctypes.c_size_t * 16)()  # room for a Py_buffer, whose first field is the address
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, 0)
    address: int = view[0]
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _lies_at(address: int, place: FileLocation) -> bool:
    start = address - place.offset
    with contextlib.suppress(OSError):  # a hundred times cheaper than reading the table of mappings
        if os.readlink(f"/proc/self/map_files/{start:x}-{start + place.mapping_size:x}") == place.path:
            return True
    return _locate(address)[:3] == place[:3]


def _locate(address: int) -> FileLocation:
    with open("/proc/self/maps", errors="surrogateescape") as table:
        for line in table:
            span, _, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end and path and inode != "0":
                return FileLocation(path[0], int(inode), int(offset, 16) + address - start, end - start)
    raise PlasmaError("Ray's buffer does not lie in a mapped file")


def _find_descriptor(pid: int, place: FileLocation) -> int:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{fd}") == place.path:
                return int(fd)
    raise PlasmaError(f"the raylet has no descriptor for {place.path}")
