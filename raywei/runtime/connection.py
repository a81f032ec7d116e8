"""The Ray connection of a process that gave raywei only an address.

Ray ends a driver whose head has gone. So raywei joins for the length of one call, and then leaves.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator

from raywei.cluster import connection, ray_private
from raywei.cluster.coordinator_client import forget_unanswered_calls
from raywei.contracts.failures import BadInputError, HostWeightError
from raywei.settings import Settings
from raywei.store import files
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of

log = logging.getLogger("raywei")

_RETRY_PROBE_SECONDS = 0.5  # for a head whose silence was waited out before, by this process or another of the root
_unreachable: set[str] = set()


class _Calls:
    """The calls of raywei that are under way in this process, nested or in threads."""

    def __init__(self) -> None:
        self.lock, self.count = threading.Lock(), 0
        self.tried: set[str] = set()  # addresses, since the count was last 0
        self.is_connected = False  # by raywei


_calls = _Calls()
os.register_at_fork(after_in_child=_calls.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def joined(settings: Settings | None = None) -> Iterator[None]:
    """Wrap each public call in this. A connection that `join` makes inside it ends with the outermost block."""
    with _calls.lock:
        _calls.count += 1
    try:
        if settings is not None:
            join(settings)
        yield
    finally:
        with _calls.lock:
            _calls.count = max(0, _calls.count - 1)  # a fork may leave a block that its parent entered
            if not _calls.count:
                _calls.tried.clear()
                if _calls.is_connected:
                    _calls.is_connected = False
                    connection.disconnect()
                    forget_unanswered_calls()


def join(settings: Settings) -> None:
    """Connect to `settings.address`, if it is set and the process has no Ray. On failure, the node's store is used."""
    if settings.address is None:
        return
    with _calls.lock:
        if settings.address in _calls.tried:
            return
        if ray_private.is_client():  # one process cannot have both connections
            message = "raywei goes on without Ray, since this process is connected by Ray Client. %s"
            log.warning(message, connection.RUN_ON_A_NODE)
        elif not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            _calls.is_connected = _connect(settings.address, settings)
        if _calls.count:
            _calls.tried.add(settings.address)


def _connect(address: str, settings: Settings) -> bool:
    with files.disk_errors("the mount table"):
        sidecar = f"{StorePaths(root_of(settings)).own}/unreachable"
    was_unreachable = address in (*_unreachable, files.read_sidecar(sidecar))
    try:
        connection.connect(address, _RETRY_PROBE_SECONDS if was_unreachable else connection.PROBE_SECONDS)
    except BadInputError:
        raise
    except HostWeightError as error:
        log.warning("raywei goes on without Ray. %s", error)
        if isinstance(error.__cause__, TimeoutError):
            _unreachable.add(address)
            if os.path.isdir(os.path.dirname(sidecar)):
                files.write_sidecar(sidecar, address)
        return False
    _unreachable.discard(address)
    if was_unreachable:
        files.remove_tree(sidecar)
    return True
