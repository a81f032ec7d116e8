"""All that a state machine can see and do: a key-value store, a clock, and news of deaths."""

from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class ProcessId(NamedTuple):
    """One session of one process, and the domain that it works in."""

    session_id: str  # never used twice
    instance_id: str  # see `Domain.instance_id`; "" if the process has no usable root
    node: str  # "" without Ray
    root: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def heartbeat_key(self) -> str:
        """Its value changes as the process makes progress, and is deleted when the session ends."""
        return f"heartbeat/{self.session_id}"


class Environment(Protocol):
    """`Session` implements it for a rank, and `CoordinatorEnvironment` for the coordinator."""

    def now(self) -> float: ...

    async def read(self, keys: Sequence[str]) -> list[Any]:
        """Return each key's JSON value or None, read in order."""

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        """Without `overwrite`, the first put of a key wins. Only a read tells which one that was."""

    async def is_dead(self, process: ProcessId) -> bool:
        """True only when it is certain. It may take many calls to find out."""

    async def pause(self, seconds: float, awaited: str, heartbeat: Any) -> None:
        """Sleep, and show the user what is awaited and its `heartbeat`. Others see a pause as progress."""


class RankEnvironment(Environment, Protocol):
    """The environment of a process that can be elected, or be a member of a cohort."""

    @property
    def me(self) -> ProcessId: ...

    def start_heartbeat(self) -> None:
        """Call it once other processes may wait for this one."""

    async def ask_coordinator(self, method: str, *args: Any, seconds: float) -> Any:
        """Call a method of the domain's `ElectionService`. None means no answer in `seconds`; it may still run."""


def drive(machine: Coroutine[Any, Any, T]) -> T:
    """Run a state machine in an environment that blocks and never suspends. It needs no event loop."""
    try:
        machine.send(None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    raise RuntimeError("A state machine awaited something outside its environment.")
