"""Boards: the shared key-value stores on which processes agree. Each has an atomic put-if-absent."""

from __future__ import annotations

import contextlib
import functools
import json
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from raywei.cluster import calls, ray_private
from raywei.cluster.plasma import PROTOCOL
from raywei.cluster.protocol import expiry
from raywei.cluster.protocol.journal import HEADS, JOURNALS
from raywei.cluster.protocol.world import BoardError
from raywei.store import files, mounts
from raywei.store.paths import StorePaths

T = TypeVar("T")

SWEEP_SECONDS = 600.0


class Board(ABC):
    """JSON values, each stamped with the time of its put. Every fault is a BoardError."""

    name: str

    def read(self, keys: Sequence[str]) -> list[Any]:
        with self._answering():
            return [data and json.loads(data)[1] for data in self._ask(lambda: self._read(keys))]

    def put(self, key: str, value: Any, *, overwrite: bool = True) -> None:
        with self._answering():
            data = json.dumps([time.time(), value], separators=(",", ":")).encode()
            self._ask(lambda: self._put(key, data, overwrite))

    def delete(self, key: str) -> None:
        with self._answering():
            self._ask(lambda: self._delete(key))

    def items(self, prefix: str) -> dict[str, Any]:
        return {key: value for key, (_, value) in self.stamped(prefix).items()}

    def sweep(self) -> bool:
        """Delete what has expired, unless another process has swept lately. Says whether this one did."""
        now, token = time.time(), files.new_id()
        self.put(turn := f"sweep/{now // SWEEP_SECONDS:.0f}", token, overwrite=False)
        if self.read([turn]) != [token]:
            return False
        found = {key: stamped for prefix in expiry.EXPIRING for key, stamped in self.stamped(prefix).items()}
        heads = {key: value for key, (_, value) in found.items() if key.startswith(HEADS)}
        for key in expiry.expired({key: now - stamp for key, (stamp, _) in found.items()}, heads):
            self.delete(key)
        return True

    def stamped(self, prefix: str) -> dict[str, tuple[float, Any]]:
        with self._answering():
            keys = sorted(self._ask(lambda: self._keys(prefix)))
            reads = (functools.partial(self._read, keys[start : start + 1000]) for start in range(0, len(keys), 1000))
            found = (data for read in reads for data in self._ask(read))
            return {key: json.loads(data) for key, data in zip(keys, found, strict=True) if data}

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            raise BoardError(f"{self.name} failed: {(str(fault).strip() or repr(fault)).splitlines()[0]}") from fault

    def _ask(self, call: Callable[[], T]) -> T:
        return call()

    @abstractmethod
    def _read(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def _put(self, key: str, data: bytes, overwrite: bool) -> None: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    @abstractmethod
    def _keys(self, prefix: str) -> list[str]: ...


class RayBoard(Board):
    """The key-value store of the cluster that this process is connected to."""

    name = "Ray's key-value store"
    # The namespace, and Ray's time-out. A call goes on after its caller has given up, to see the outage end.
    _SCOPE = (f"raywei-v{PROTOCOL}".encode(), 600.0)

    def _ask(self, call: Callable[[], T]) -> T:
        return calls.ask_gcs(call)

    def _read(self, keys: Sequence[str]) -> list[bytes | None]:
        encoded = [key.encode() for key in keys]
        found = ray_private.gcs().internal_kv_multi_get(encoded, *self._SCOPE)
        return [found.get(key) for key in encoded]

    def _put(self, key: str, data: bytes, overwrite: bool) -> None:
        ray_private.gcs().internal_kv_put(key.encode(), data, overwrite, *self._SCOPE)

    def _delete(self, key: str) -> None:
        ray_private.gcs().internal_kv_del(key.encode(), False, *self._SCOPE)

    def _keys(self, prefix: str) -> list[str]:
        return [key.decode() for key in ray_private.gcs().internal_kv_keys(prefix.encode(), *self._SCOPE)]


class GroupBoard(Board):
    """The store of a torch process group. Unlike a collective, it cannot leave the group broken or waiting."""

    name = "the process group's store"
    _PREFIX = f"raywei-v{PROTOCOL}/"

    # For each group, the keys of journals that this process has written.
    _written: ClassVar[weakref.WeakKeyDictionary[Any, set[str]]] = weakref.WeakKeyDictionary()

    def __init__(self, group: Any, timeout: float) -> None:
        self._group, self._timeout = group, max(timeout, calls.GCS_SECONDS)
        self._journal = ""  # the one that was last written to

    def put(self, key: str, value: Any, *, overwrite: bool = True) -> None:
        if key.startswith(JOURNALS):
            self._written.setdefault(self._group, set()).add(key)
            self._journal = key.rpartition("/")[0]
        super().put(key, value, overwrite=overwrite)

    def delete_earlier_journals(self) -> None:
        """Call it once all ranks have met in the latest journal, since none of them reads an earlier one again."""
        name, written = self._journal.rpartition("/")[0], self._written.get(self._group, set())
        for key in [key for key in written if key.startswith(f"{name}/") and not key.startswith(f"{self._journal}/")]:
            self.delete(key)
            written.discard(key)

    def _ask(self, call: Callable[[], T]) -> T:
        return calls.ask(self._group, call, self._timeout)

    def _read(self, keys: Sequence[str]) -> list[bytes | None]:
        # With nothing to swap in, this reads a key at once; get() would wait for an absent one.
        store = self._group.get_group_store()
        found = (store.compare_set(self._PREFIX + key, "-", "-") for key in keys)
        return [None if data == b"-" else data for data in found]

    def _put(self, key: str, data: bytes, overwrite: bool) -> None:
        if overwrite:
            self._group.get_group_store().set(self._PREFIX + key, data)
        else:
            self._group.get_group_store().compare_set(self._PREFIX + key, "", data)

    def _delete(self, key: str) -> None:
        try:
            self._group.get_group_store().delete_key(self._PREFIX + key)
        except RuntimeError:  # not every kind of store can delete
            self._put(key, b"-", overwrite=True)

    def _keys(self, prefix: str) -> list[str]:
        return []  # it is never swept: see `delete_earlier_journals`


class FileBoard(Board):
    """A folder in the store, for cohorts on one node that have neither Ray nor a process group."""

    def __init__(self, paths: StorePaths) -> None:
        # One per boot, because its files are not synced.
        self.name = self._folder = f"{paths.boards}/v{PROTOCOL}.{mounts.boot_id()}"
        self._paths = paths

    def sweep(self) -> bool:
        with self._answering():
            for name in files.list_folder(self._paths.boards):
                if not name.endswith(mounts.boot_id()):
                    files.remove_tree(f"{self._paths.boards}/{name}")
        return super().sweep()

    def _read(self, keys: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for key in keys:
            try:
                found.append(files.read_bounded(self._path(key)))
            except FileNotFoundError:
                found.append(None)
        return found

    def _put(self, key: str, data: bytes, overwrite: bool) -> None:
        files.make_folder(self._paths.boards)
        with contextlib.suppress(FileExistsError):
            files.write_whole(self._path(key), data, durable=False, replace=overwrite)

    def _delete(self, key: str) -> None:
        files.remove_file(self._path(key))

    def _keys(self, prefix: str) -> list[str]:
        return [key for name in files.list_folder(self._folder) if (key := name.replace("+", "/")).startswith(prefix)]

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key.replace('/', '+')}"
