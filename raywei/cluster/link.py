"""Calling a domain's coordinator: made on first use, made again if it died, and never waited on for long."""

from __future__ import annotations

import hashlib
import time
from typing import Any

from raywei.cluster.plasma import PROTOCOL
from raywei.store.domain import Domain
from raywei.store.patience import Patience

NAMESPACE = "raywei"
NAME_PREFIX = f"coordinator-v{PROTOCOL}-"

_SILENCE_SECONDS = 30.0  # ample for a start or a restart on a busy node
_MOST_DEATHS = 4


class CoordinatorError(Exception):
    """The coordinator gave no answer. Callers go on without it."""


class CoordinatorLink:
    def __init__(self, domain: Domain, node: str, idle_seconds: float) -> None:
        self.node = node
        self._domain, self._idle_seconds = domain, idle_seconds
        self._actor: Any = None
        self._outage: tuple[float, str] | None = None

    @property
    def name(self) -> str:
        # The path counts too, because a copy of a root has the same uuid.
        domain = ascii((self._domain.paths.root, self._domain.descriptor.domain_uuid))
        return f"{NAME_PREFIX}{self.node[:16]}-{hashlib.sha256(domain.encode()).hexdigest()[:16]}"

    def call(self, method: str, *args: object, timeout: float) -> Any:
        """After one failure, calls fail at once for a while, so that a load waits for a dead coordinator once."""
        if self._outage is None or time.monotonic() - self._outage[0] > _SILENCE_SECONDS:
            seconds = min(timeout, _SILENCE_SECONDS)
            try:
                return self._call(method, args, seconds)
            except TimeoutError:
                self._outage = time.monotonic(), f"did not answer within {seconds:.3g} s"
            except Exception as fault:
                self._outage = time.monotonic(), f"failed: {(str(fault).strip() or repr(fault)).splitlines()[-1]}"
            self._actor = None
        raise CoordinatorError(f"the coordinator {self.name} {self._outage[1]}")

    def _call(self, method: str, args: tuple[object, ...], seconds: float) -> Any:
        from ray.exceptions import ActorUnavailableError, RayActorError

        deadline, patience, deaths = time.monotonic() + seconds, Patience(seconds), 0
        while not patience.expired:
            try:
                self._actor = self._actor or self._get_or_create()
                # A future, because ray.get() complains inside an async actor such as a Serve replica.
                return getattr(self._actor, method).remote(*args).future().result(deadline - time.monotonic())
            except ActorUnavailableError:
                pass  # it is restarting
            except RayActorError:
                self._actor, deaths = None, deaths + 1
                if deaths == _MOST_DEATHS:
                    raise
            patience.pause(lambda: f"the coordinator {self.name} to start")
        raise TimeoutError

    def _get_or_create(self) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from raywei.cluster.coordinator import Coordinator

        actor = ray.remote(Coordinator).options(
            name=self.name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            max_restarts=-1,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
        )
        return actor.remote(self._domain.paths.root, self._idle_seconds)
