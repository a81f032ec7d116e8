"""The result of a check. An error keeps the cache from working; with a warning it works, but worse."""

from typing import Literal, NamedTuple

Check = Literal[
    "version", "settings", "shared_memory", "object_store", "filesystem", "permissions", "store", "numa", "coordinators"
]


class DoctorFinding(NamedTuple):
    check: Check
    level: Literal["ok", "warning", "error"]
    message: str
    mend: str | None = None
