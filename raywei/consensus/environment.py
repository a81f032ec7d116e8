"""All that a state machine can see and do."""

from __future__ import annotations

from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class ProcessId(NamedTuple):
    """One attempt by one process, and the domain that it works in."""

    session_id: str  # never used twice
    instance_id: str  # the same for all who share a root, whatever they call it; "" if it has no usable root
    node: str  # "" without Ray
    root: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def heartbeat(self) -> str:
        """The key whose value changes as it makes progress, and goes when it is done."""
        return f"pulse/{self.session_id}"


class Environment(Protocol):
    """A board of JSON values that all parties share, a clock, and news of deaths."""

    @property
    def me(self) -> ProcessId: ...

    def now(self) -> float: ...

    async def read(self, keys: Sequence[str]) -> list[Any]:
        """Each key's value or None, read in order."""

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        """Without `overwrite`, the first put of a key wins. Only a read tells which one that was."""

    async def is_dead(self, process_id: ProcessId) -> bool:
        """True only when it is certain. It may take many calls to find out."""

    async def pause(self, seconds: float, awaited: str, heartbeat: Any) -> None:
        """Sleep, and show what is awaited and how far it is. A pause counts as progress: each wait is bounded."""


def drive(machine: Coroutine[Any, Any, T]) -> T:
    """Run a machine in a world that blocks and never suspends. It needs no event loop, and disturbs none."""
    try:
        machine.send(None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    raise RuntimeError("A state machine awaited something outside its world.")
