"""The metadata cache: digests, Hub listings and remembered failures, on this node and in the cluster."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, ray_kv
from raywei.common.progress import ProgressTask, ThrottledListener
from raywei.contracts.config import WaitPolicy
from raywei.contracts.failures import HostWeightError
from raywei.settings import Settings
from raywei.store import files, locks

_DIGEST = "digest."
_TOUCH_SECONDS = 0.05


class DigestSharing(Protocol):
    """How the digests of sources reach other nodes and clusters. `runtime.shared_metadata` implements it."""

    def compute_once(self, topic: str, compute: Callable[[], Any]) -> Any: ...

    def yield_election(self) -> None: ...

    def recall(self, names: Sequence[str]) -> dict[str, str]: ...

    def remember(self, digests: Mapping[str, str]) -> None: ...


class MetadataCache:
    """Values by topic, in a `folder` of the store. It is best effort: with no folder, or a failing disk, it forgets."""

    def __init__(
        self,
        folder: str | None,
        timeout: float = 0,
        digests: DigestSharing | None = None,
        settings: Settings | None = None,
    ) -> None:
        self._folder, self._digests = folder, digests
        self.settings = settings  # which name the store that published versions are read through
        self.timeout = timeout or WaitPolicy().coordination_timeout_seconds
        self.used: dict[str, Any] = {}  # which another node's cache can `adopt`

    @property
    def reaches_cluster(self) -> bool:
        return self._digests is not None

    def get(self, *topic: object) -> Any:
        name = name_of(topic)
        value = self.here(name)
        if value is not None:
            self.used[name] = value
        return value

    def put(self, *topic: object, value: object) -> None:
        self.adopt({name_of(topic): value})

    def adopt(self, sidecars: Mapping[str, Any]) -> None:
        self.used |= sidecars
        for name, value in sidecars.items() if self._folder else ():
            files.write_sidecar(f"{self._folder}/{name}", value)

    def unrecorded(self) -> MetadataCache:
        """Return a view for what holds on this node alone, which must stay out of `used`."""
        return MetadataCache(self._folder, self.timeout)

    def share(self, name: str, value: object) -> None:
        """Keep a value on this node, and announce it to the cluster."""
        self.adopt({name: value})
        announce(name, value)

    def here(self, name: str) -> Any:
        return files.read_sidecar(f"{self._folder}/{name}") if self._folder else None

    def forget_here(self, name: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                files.remove_file(f"{self._folder}/{name}")

    def shared(self, name: str) -> list[Any]:
        """Return this node's value and the cluster's, where they exist."""
        return [value for value in (self.here(name), announced(name)) if value is not None]

    def learn(self, name: str) -> Any:
        """Return this node's value, or else the cluster's, which is then kept on this node."""
        if (value := self.here(name)) is None and (value := announced(name)) is not None:
            self.adopt({name: value})
        return value

    def compute_once(self, *topic: object, compute: Callable[[], Any]) -> Any:
        """Have one process in the cluster compute a topic that means the same on every node."""
        return self._digests.compute_once(name_of(topic), compute) if self._digests else compute()

    def yield_election(self) -> None:
        """Let another process go first in the election that follows."""
        if self._digests:
            self._digests.yield_election()

    # A `version` names one version of one file for every node of any cluster.

    def digest(self, version: str) -> str | None:
        """Return the digest of a file's version, if this node knows it."""
        return self.here(_DIGEST + version)  # type: ignore[no-any-return]

    def keep(self, digests: Mapping[str, str]) -> None:
        self.adopt({_DIGEST + version: digest for version, digest in digests.items()})

    def recall(self, versions: Sequence[str]) -> dict[str, str]:
        """Return those digests that the cluster or the remote store knows."""
        return self._digests.recall(versions) if self._digests else {}

    def spread(self, digests: Mapping[str, str]) -> None:
        if self._digests and digests:
            self._digests.remember(digests)

    @contextlib.contextmanager
    def lock(self, *topic: object) -> Iterator[Callable[[], None]]:
        """Let one process of this node at a time compute a topic. Call what is yielded to show progress."""
        held, path = None, f"{self._folder}/{name_of(topic)}.lock"
        if self._folder:
            with contextlib.suppress(OSError, HostWeightError):
                files.make_folder(self._folder)
                held = locks.acquire(path, exclusive=True, timeout=self.timeout)
        if held is None:
            yield lambda: None
            return
        with held:
            try:
                yield functools.partial(ThrottledListener(held.touch, _TOUCH_SECONDS), ProgressTask("Computing"))
            finally:
                with contextlib.suppress(OSError):
                    locks.remove(path)


def announce(name: str, value: object) -> None:
    """Keep a value in the cluster for a day, if there is one and it answers."""
    if ray_private.connected_node():
        with contextlib.suppress(KVError):
            ray_kv.put(f"fact/{name}", value)


def announced(name: str) -> Any:
    with contextlib.suppress(KVError):
        return ray_kv.read([f"fact/{name}"])[0] if ray_private.connected_node() else None
    return None


def kept_digests(folder: str) -> dict[str, str]:
    names = [name for name in files.list_folder(folder) if name.startswith(_DIGEST)]
    return {name.removeprefix(_DIGEST): digest for name in names if (digest := files.read_sidecar(f"{folder}/{name}"))}


def name_of(topic: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(topic).encode()).hexdigest()
