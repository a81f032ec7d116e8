"""The one way in which artifacts enter a domain, whether they are produced or imported: prepare, write, commit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raywei.store import files, locks, publication
from raywei.store.domain import Domain
from raywei.store.eviction import sweep_abandoned
from raywei.store.staging import StagingFolder


class Installation:
    """One attempt to make `wanted` exist, with any other `keys` of its bundle. Call `discard` at the end.

    With a `session_id`, its owner was elected. It then holds no lock while it writes, so that a successor can take
    over if it is paused. Without one, use `install`.
    """

    def __init__(
        self, domain: Domain, wanted: str, timeout: float, keys: Sequence[str] = (), session_id: str | None = None
    ) -> None:
        self.domain, self.wanted, self.timeout, self.keys = domain, wanted, timeout, keys or [wanted]
        self.staged: list[StagingFolder] = []  # which the writer adds to
        self.label: Any = None  # that came with an import
        self._is_elected, self._owner = session_id is not None, session_id or files.new_id()
        self._parent = domain.paths.staging if self._is_elected else domain.paths.tmp

    def prepare(self) -> bool:
        """Quarantine an invalid copy, and clear what dead writers left. False if a valid copy is there."""
        with self._build_locks():
            is_absent = publication.clear_invalid(self.domain, self.wanted, self.timeout)
        if is_absent:
            sweep_abandoned(self.domain)
        files.make_folder(self._parent)
        return is_absent

    def folder(self, key: str) -> str:
        """Where to write an artifact. No load can see it there."""
        return f"{self._parent}/{key}.{self._owner}"

    def commit(self) -> bool:
        """Rename the staged artifacts into place, and say whether `wanted` was new."""
        if not self.staged:
            return False
        with self._build_locks():
            is_new = publication.publish(self.domain, self.staged, self.wanted, self.timeout)
        if self.label is not None:
            files.write_sidecar(self.domain.paths.label(self.wanted), self.label)
        return is_new

    def discard(self) -> None:
        """Remove whatever was not published."""
        while self.staged:
            self.staged.pop().discard()

    def _build_locks(self) -> contextlib.AbstractContextManager[None]:
        held = contextlib.nullcontext()
        return publication.build_locks(self.domain, self.keys, self.timeout) if self._is_elected else held


Write = Callable[[Installation], None]  # writes into the installation's folders, and adds them to `staged`


def install(domain: Domain, wanted: str, write: Write, timeout: float, keys: Sequence[str] = ()) -> bool:
    """Install under the build locks, which then are the election. Says whether this process published `wanted`."""
    installation = Installation(domain, wanted, timeout, keys)
    with publication.build_locks(domain, installation.keys, timeout):
        try:
            if installation.prepare():
                write(installation)
            return installation.commit()
        finally:
            installation.discard()


@contextlib.contextmanager
def root_locks(domain: Domain, keys: Sequence[str], timeout: float) -> Iterator[None]:
    """With no Ray, these elect one writer among all NUMA domains of a root."""
    with contextlib.ExitStack() as stack:
        for key in sorted(keys) if domain.node is not None else ():
            files.make_folder(domain.paths.numa_locks)
            lock = locks.acquire(f"{domain.paths.numa_locks}/{key}.build", exclusive=True, timeout=timeout)
            stack.enter_context(stack.enter_context(lock).showing_progress())
        yield
