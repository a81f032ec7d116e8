"""Calling a domain's coordinator: made on first use, made again if it died, and never waited on for long."""

from __future__ import annotations

import time
from concurrent.futures import Future
from typing import Any

from raywei.cluster.nodes import last_line, placed_on
from raywei.cluster.plasma import PROTOCOL
from raywei.store.patience import Patience, result_of

NAMESPACE = "raywei"
NAME_PREFIX = "coordinator-"
SILENCE_SECONDS = 30.0  # ample for a start or a restart on a busy node

_MOST_DEATHS = 4


class CoordinatorError(Exception):
    """The coordinator gave no answer. Callers go on without it."""


class CoordinatorLink:
    """To the coordinator of the domain `place`, which `node` knows as `root`. The node may be any in the cluster."""

    def __init__(self, node: str, root: str, place: str, idle_seconds: float) -> None:
        self.node, self.name = node, f"{NAME_PREFIX}v{PROTOCOL}-{node[:16]}-{place}"
        self._arguments = root, place, idle_seconds
        self._actor: Any = None
        self._outage: tuple[float, str] | None = None

    def call(self, method: str, *args: object, timeout: float) -> Any:
        """After one failure, calls fail at once for a while, so that a load waits for a dead coordinator once."""
        if self._outage is None or time.monotonic() - self._outage[0] > SILENCE_SECONDS:
            seconds = min(timeout, SILENCE_SECONDS)
            try:
                return self._call(method, args, seconds)
            except TimeoutError:
                self._outage = time.monotonic(), f"did not answer within {seconds:.3g} s"
            except Exception as fault:
                self._outage = time.monotonic(), f"failed: {last_line(fault)}"
            self.forget()
        raise CoordinatorError(f"the coordinator {self.name} {self._outage[1]}")

    def submit(self, method: str, *args: object) -> Future[Any]:
        """One try, not waited for. A future, because ray.get() complains in an async actor such as a Serve replica."""
        try:
            self._actor = actor = self._actor or self._get_or_create()
            return getattr(actor, method).remote(*args).future()  # type: ignore[no-any-return]
        except Exception as fault:
            return _failed(fault)

    def forget(self) -> None:
        """Look the actor up again for the next call."""
        self._actor = None

    def _call(self, method: str, args: tuple[object, ...], seconds: float) -> Any:
        from ray.exceptions import ActorUnavailableError, RayActorError

        deadline, patience, deaths = time.monotonic() + seconds, Patience(seconds), 0
        while not patience.expired:
            try:
                return result_of(self.submit(method, *args), deadline - time.monotonic())
            except ActorUnavailableError:
                pass  # it is restarting
            except RayActorError:
                self.forget()
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise
            patience.pause(lambda: f"the coordinator {self.name} to start")
        raise TimeoutError

    def _get_or_create(self) -> Any:
        import ray

        from raywei.cluster.coordinator import Coordinator

        actor = ray.remote(Coordinator).options(
            name=self.name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            enable_task_events=False,
            **placed_on(self.node),
        )
        return actor.remote(*self._arguments)


def _failed(fault: Exception) -> Future[Any]:
    """Not in the frame that caught it, where it would form a cycle that keeps the callers' leases."""
    future: Future[Any] = Future()
    future.set_exception(fault)
    return future


def end_coordinators() -> list[str]:
    """End every coordinator in the connected cluster, of any version, and return their names."""
    import ray

    ended = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == NAMESPACE and actor["name"].startswith(NAME_PREFIX):
            try:
                ray.kill(ray.get_actor(actor["name"], NAMESPACE))
            except ValueError:
                continue  # it ended just now
            ended.append(actor["name"])
    return sorted(ended)
