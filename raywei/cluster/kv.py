"""Key-value stores with an atomic put-if-absent, on which elections and cohort votes are built."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from raywei.cluster import calls, ray_private

T = TypeVar("T")

PROTOCOL = 2  # of the coordinator's calls, its plasma sidecars, and all that raywei keeps in a key-value store


class KVError(Exception):
    """The key-value store gave no answer. A put that ends so may still take effect."""


class KVStore(ABC):
    """Holds JSON values, each stamped with the time of its put. Every fault is raised as a KVError."""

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

    def keys(self, prefix: str) -> list[str]:
        with self._answering():
            return sorted(self._ask(lambda: self._keys(prefix)))

    def items(self, prefix: str) -> dict[str, Any]:
        return {key: value for key, (_, value) in self.stamped(prefix).items()}

    def stamped(self, prefix: str) -> dict[str, tuple[float, Any]]:
        return self.read_stamped(self.keys(prefix))

    def read_stamped(self, keys: Sequence[str]) -> dict[str, tuple[float, Any]]:
        with self._answering():
            reads = (functools.partial(self._read, keys[start : start + 1000]) for start in range(0, len(keys), 1000))
            found = (data for read in reads for data in self._ask(read))
            return {key: json.loads(data) for key, data in zip(keys, found, strict=True) if data}

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            raise KVError(f"{self.name} failed: {(str(fault).strip() or repr(fault)).splitlines()[0]}") from fault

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


class RayKVStore(KVStore):
    """The key-value store of the cluster that this process is connected to."""

    name = "Ray's key-value store"
    _SCOPE = (f"raywei-v{PROTOCOL}".encode(), ray_private.CALL_SECONDS)  # the namespace, and Ray's time-out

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


ray_kv = RayKVStore()
