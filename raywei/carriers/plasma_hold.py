"""Keeping plasma from reusing bytes that this process, or a fork of it, still maps.

Plasma keeps an object for as long as some client connection has it in use. Holding Ray's buffer is
not enough: `ray.shutdown()` closes the connection, and a forked child shares it, so that a release
by either process ends the hold of both.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import errno
import os
import socket
import struct
import threading
import weakref

_libc = ctypes.CDLL(None)

# Immortal, so that neither a forked child nor an exiting interpreter releases anything by accident.
_buffers: dict[object, object] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_buffers))


class Connection:
    """A duplicate of one of this process's sockets to plasma, which keeps it open past `ray.shutdown()`."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        # Not __del__, during which another thread could still take this object from `_connections`.
        weakref.finalize(self, os.close, self.fd).atexit = False

    @property
    def store_pid(self) -> int:
        credentials, size = ctypes.create_string_buffer(12), ctypes.c_uint32(12)
        _libc.getsockopt(self.fd, socket.SOL_SOCKET, socket.SO_PEERCRED, credentials, ctypes.byref(size))
        return int(struct.unpack("3i", credentials.raw)[0])


_connections: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()  # by inode
_connections_lock = threading.Lock()


def hold_connections(socket_path: str) -> list[Connection]:
    """Duplicate every socket of Ray's whose peer is the plasma store."""
    peer = struct.pack("H", socket.AF_UNIX) + os.fsencode(socket_path)
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint32()

    def leads_there(fd: int) -> bool:
        size.value = len(address)
        # Through libc: wrapping a descriptor in socket.socket can make it non-blocking for its owner.
        return (
            not _libc.getpeername(fd, address, ctypes.byref(size)) and address.raw[: size.value].rstrip(b"\0") == peer
        )

    held: dict[int, Connection] = {}
    with _connections_lock:
        known = dict(_connections)
        duplicates = {connection.fd for connection in known.values()}
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd in duplicates or not leads_there(fd):
                continue
            # It may be a duplicate that another thread is closing, and its number may then be reused.
            try:
                connection = Connection(fd)
            except OSError as fault:
                if fault.errno == errno.EBADF:
                    continue
                raise
            if leads_there(connection.fd):
                inode = os.fstat(connection.fd).st_ino
                held[inode] = _connections[inode] = known.setdefault(inode, connection)
    if not held:
        raise OSError(f"this process has no socket to {socket_path}")
    return list(held.values())


class PlasmaHold:
    """Holds Ray's buffer until this object has gone from this process and from all of its forks."""

    def __init__(self, buffer: object, connections: list[Connection]) -> None:
        self._token: object = None
        self._watch, self._holding = os.pipe()  # each fork inherits a writing end
        self._pid, self._token = os.getpid(), object()
        self._connections = connections
        _buffers[self._token] = buffer

    def __del__(self) -> None:
        if self._token is None:
            return
        os.close(self._holding)
        if os.getpid() != self._pid:
            os.close(self._watch)
            return
        os.set_blocking(self._watch, False)
        try:
            _release(self._watch, self._token)
        except BlockingIOError:
            os.set_blocking(self._watch, True)
            # Not threading.Thread, which takes locks that a finaliser may have interrupted.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(_release, (self._watch, self._token))


def _release(watch: int, token: object) -> None:
    os.read(watch, 1)  # returns once no process holds a writing end
    os.close(watch)
    del _buffers[token]
