"""The key-value stores of cohorts that do not vote through Ray's."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from raywei.cluster import calls
from raywei.cluster.kv import PROTOCOL, KVStore
from raywei.consensus import expiry
from raywei.consensus.journal import HEADS, JOURNALS
from raywei.store import files, mounts
from raywei.store.paths import StorePaths

T = TypeVar("T")

SWEEP_SECONDS = 600.0


class GroupKVStore(KVStore):
    """The store of a torch process group. Unlike a collective, using it cannot leave the group broken or waiting."""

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
        """Call it once all ranks have met in the latest journal. None of them reads an earlier one after that."""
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


class FileKVStore(KVStore):
    """A folder in the store, for cohorts on one node that have neither Ray nor a process group."""

    def __init__(self, paths: StorePaths) -> None:
        # One per boot, because its files are not synced.
        self.name = self._folder = f"{paths.kv_stores}/v{PROTOCOL}.{mounts.boot_id()}"
        self._paths = paths

    def sweep(self) -> bool:
        with self._answering():
            for name in files.list_folder(self._paths.kv_stores):
                if not name.endswith(mounts.boot_id()):
                    files.remove_tree(f"{self._paths.kv_stores}/{name}")
        return sweep(self)

    def _read(self, keys: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for key in keys:
            try:
                found.append(files.read_bounded(self._path(key)))
            except FileNotFoundError:
                found.append(None)
        return found

    def _put(self, key: str, data: bytes, overwrite: bool) -> None:
        files.make_folder(self._paths.kv_stores)
        with contextlib.suppress(FileExistsError):
            files.write_atomic(self._path(key), data, durable=False, replace=overwrite)

    def _delete(self, key: str) -> None:
        files.remove_file(self._path(key))

    def _keys(self, prefix: str) -> list[str]:
        return [key for name in files.list_folder(self._folder) if (key := name.replace("+", "/")).startswith(prefix)]

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key.replace('/', '+')}"


def sweep(kv: KVStore) -> bool:
    """Delete what has expired, unless another process has swept lately. Says whether this one did."""
    now, token = time.time(), files.new_id()
    kv.put(turn := f"sweep/{now // SWEEP_SECONDS:.0f}", token, overwrite=False)
    if kv.read([turn]) != [token]:
        return False
    found = {key: stamped for prefix in expiry.EXPIRING for key, stamped in kv.stamped(prefix).items()}
    heads = {key: value for key, (_, value) in found.items() if key.startswith(HEADS)}
    for key in expiry.expired({key: now - stamp for key, (stamp, _) in found.items()}, heads):
        kv.delete(key)
    return True
