"""One value that never expires and is changed by compare-and-swap, built on put-if-absent.

Each change goes into the slot after the highest, and old slots are deleted. A slow writer may therefore fill a slot
that was deleted long ago, so it believes only a highest slot that lists its change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raywei.cluster.kv import KVError, KVStore
from raywei.store.files import new_id

REGISTERS = "register/"

_KEPT_SLOTS = 3  # a listing that is not atomic, such as Redis's, then still sees one
_KEPT_CHANGES = 64


class Register:
    """`key` must be no other register's key plus a slash and more. Faults are raised as KVError."""

    def __init__(self, kv: KVStore, key: str) -> None:
        self._kv, self._prefix = kv, f"{REGISTERS}{key}/"

    def read(self) -> Any:
        """Return the value, or None if it was never set."""
        return self._highest()[1]["value"]

    def update(self, change: Callable[[Any], Any]) -> Any:
        """Replace the value with `change(value)`, and return that. `change` runs again if another writer came first."""
        number, entry, _ = self._highest()
        while (value := change(entry["value"])) != entry["value"]:
            slot, changes = number + 1, [*entry["changes"][1 - _KEPT_CHANGES :], new_id()[:16]]
            self._kv.put(self._key(slot), {"value": value, "changes": changes}, overwrite=False)
            number, entry, slots = self._highest()
            for old in slots[:-_KEPT_SLOTS]:
                self._kv.delete(self._key(old))
            if changes[-1] in entry["changes"]:
                break
            if number - slot >= _KEPT_CHANGES:
                raise KVError("this process was paused for so long that it cannot tell whether its change was made")
        return value

    def _highest(self) -> tuple[int, dict[str, Any], list[int]]:
        while slots := sorted(int(key.removeprefix(self._prefix)) for key in self._kv.keys(self._prefix)):
            if (entry := self._kv.read([self._key(slots[-1])])[0]) is not None:  # else it was replaced meanwhile
                return slots[-1], entry, slots
        return 0, {"value": None, "changes": []}, []

    def _key(self, slot: int) -> str:
        return f"{self._prefix}{slot}"


def register_keys(kv: KVStore, prefix: str) -> set[str]:
    """Return the keys of the registers that begin with `prefix`."""
    return {key.removeprefix(REGISTERS).rpartition("/")[0] for key in kv.keys(REGISTERS + prefix)}
