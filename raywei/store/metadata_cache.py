"""What has been learnt about sources, kept in the store so that a warm start need not look again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raywei.contracts.config import WaitPolicy
from raywei.contracts.failures import HostWeightError
from raywei.store import files, locks

if TYPE_CHECKING:
    from raywei.runtime.shared_metadata import SharedMetadata

_DIGEST = "digest."


class MetadataCache:
    """Best effort: with no folder, or a failing disk, it only forgets."""

    def __init__(self, folder: str | None, timeout: float, beyond: SharedMetadata | None = None) -> None:
        self._folder, self._beyond = folder, beyond
        self.timeout = timeout or WaitPolicy().coordination_timeout_seconds
        self.used: dict[str, Any] = {}  # which another node's memo can `adopt`

    def get(self, *topic: object) -> Any:
        name = name_of(topic)
        value = files.read_sidecar(f"{self._folder}/{name}") if self._folder else None
        if value is not None:
            self.used[name] = value
        return value

    def put(self, *topic: object, value: object) -> None:
        self.adopt({name_of(topic): value})

    def adopt(self, sidecars: Mapping[str, Any]) -> None:
        self.used |= sidecars
        for name, value in sidecars.items() if self._folder else ():
            files.write_sidecar(f"{self._folder}/{name}", value)

    def share(self, *topic: object, compute: Callable[[], Any]) -> Any:
        """Have one process in the cluster work out a topic that means the same on every node."""
        return self._beyond.once(name_of(topic), compute) if self._beyond else compute()

    def yield_election(self) -> None:
        """Let another node go first in the election that follows."""
        if self._beyond:
            self._beyond.yield_election()

    # A `version` names one version of one file for every node of any cluster.

    def digest(self, version: str) -> str | None:
        """If this node knows it."""
        return files.read_sidecar(f"{self._folder}/{_DIGEST}{version}") if self._folder else None

    def keep(self, digests: Mapping[str, str]) -> None:
        self.adopt({_DIGEST + version: digest for version, digest in digests.items()})

    def recall(self, versions: Sequence[str]) -> dict[str, str]:
        """Those that the cluster or the remote store knows."""
        return self._beyond.recall(versions) if self._beyond else {}

    def spread(self, digests: Mapping[str, str]) -> None:
        if self._beyond and digests:
            self._beyond.remember(digests)

    @contextlib.contextmanager
    def turn(self, *topic: object) -> Iterator[Callable[[], None]]:
        """Let one process at a time work a topic out. It calls what is yielded as it makes progress."""
        lock, path = None, f"{self._folder}/{name_of(topic)}.lock"
        if self._folder:
            with contextlib.suppress(OSError, HostWeightError):
                files.make_folder(self._folder)
                lock = locks.acquire(path, exclusive=True, timeout=self.timeout)
        if lock is None:
            yield lambda: None
            return
        with lock:
            try:
                yield lock.touch
            finally:
                with contextlib.suppress(OSError):
                    locks.remove(path)


def kept_digests(folder: str) -> dict[str, str]:
    names = [name for name in files.list_folder(folder) if name.startswith(_DIGEST)]
    return {name.removeprefix(_DIGEST): digest for name in names if (digest := files.read_sidecar(f"{folder}/{name}"))}


def name_of(topic: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(topic).encode()).hexdigest()
