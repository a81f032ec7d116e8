"""Calling a domain's coordinator. It is created on first use and again if it died, and every call is bounded."""

from __future__ import annotations

import contextlib
import pkgutil
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from raywei.cluster import calls, ray_private
from raywei.cluster.kv import PROTOCOL, KVError, ray_kv
from raywei.cluster.nodes import last_line, placed_on, remote_failure
from raywei.common.deadline import Deadline, await_all, result_of
from raywei.contracts.failures import error_for

NAMESPACE = "raywei"
NAME_PREFIX = "coordinator-"
KEEPERS = "keeper/"  # see `coordinator.keeper`
DESCRIBED = "fact/described."  # see `admin.idle_nodes`
SILENCE_SECONDS = 30.0  # ample for a start or a restart on a busy node

_MOST_DEATHS = 4
_RESTART_SECONDS = 2.0
_PING_SECONDS = 0.5
_RECOVERY_SECONDS = 0.1

_pings: dict[str, tuple[float, Future[Any]]] = {}  # to silent coordinators, by name, and when each was sent
_overdue: dict[str, tuple[float, Future[Any]]] = {}  # the calls that `try_call` has stopped waiting for, likewise
# What a coordinator keeps of its creator's runtime_env. The rest may be secrets, and the actor outlives that job.
_NEEDED_VARIABLES = re.compile(
    r"(PYTHON|LD_|LC_|RAY_|OMP_|CONDA_).*|PATH|HOME|LANG|TMPDIR|VIRTUAL_ENV|XDG_CACHE_HOME|RAYWEI_(ROOT|CONFIG)"
)


class CoordinatorError(Exception):
    """The coordinator gave no answer. Callers go on without it."""


class _StillSilentError(Exception):
    """Another call has already waited for this coordinator in vain."""


class CoordinatorClient:
    """A client of the coordinator of the domain `instance_id`, which lies at `root` on any `node` of the cluster."""

    def __init__(self, node: str, root: str, instance_id: str, idle_seconds: float) -> None:
        self.node, self.name = node, f"{NAME_PREFIX}v{PROTOCOL}-{node[:16]}-{instance_id}"
        self._arguments = root, instance_id, idle_seconds
        self._actor: Any = None
        self._failure: tuple[float, str] | None = None
        self._connection = ray_private.connected_node() and ray_private.gcs()

    @property
    def is_connected(self) -> bool:
        """Whether the Ray connection that it was made in is still open. Actor handles end with that."""
        return bool(ray_private.connected_node()) and ray_private.gcs() is self._connection

    def call(self, method: str, *args: object, timeout: float) -> Any:
        """Return the method's result, or raise its HostWeightError, or CoordinatorError if there is no answer.

        A silent coordinator is waited for once. Later calls, in any process, only check that it is still silent.
        """
        seconds = min(timeout, SILENCE_SECONDS)
        if self._failure and time.monotonic() - self._failure[0] < SILENCE_SECONDS:
            problem = self._failure[1]
        elif self._has_unanswered_ping():
            problem = "has still not answered"
        else:
            try:
                return self._call(method, args, seconds)
            except _StillSilentError:
                problem = "has still not answered"
            except TimeoutError:
                problem = f"did not answer within {seconds:.3g} s"
                self._record_silence(seconds)
            except Exception as fault:
                if failure := remote_failure(fault):
                    raise error_for(failure) from None
                problem = f"failed: {last_line(fault)}"
                self._failure = time.monotonic(), problem
            self.forget()
        raise CoordinatorError(f"the coordinator {self.name} {problem}")

    def submit(self, method: str, *args: object) -> Future[Any]:
        """Make one call without waiting. It returns a future, because `ray.get` complains in an async actor."""
        try:
            if not self.is_connected:  # Ray's calls would start a cluster
                raise ConnectionError("this process has left the Ray cluster")
            self._actor = actor = self._actor or calls.ask(ray_private.gcs(), self._get_or_create, calls.GCS_SECONDS)
            return getattr(actor, method).remote(*args).future()  # type: ignore[no-any-return]
        except Exception as fault:
            return _failed(fault)

    def try_call(self, method: str, *args: object, seconds: float, tick: Callable[[], None]) -> Any:
        """For work that the caller can also do itself. Returns None if the coordinator fails or takes over `seconds`.

        After that it is not asked again until it has answered. `tick` is called during the wait.
        """
        sent, answer = _overdue.get(self.name, (0.0, None))
        if answer is not None:
            has_answered = answer.done() and not answer.exception()
            if not has_answered and time.monotonic() - sent < (_RESTART_SECONDS if answer.done() else SILENCE_SECONDS):
                return None
            _overdue.pop(self.name, None)
            self.forget()
        await_all([answer := self.submit(method, *args)], seconds, tick)
        if answer.done() and not answer.exception():
            return answer.result()
        _overdue[self.name] = time.monotonic(), answer
        return None

    def start(self) -> None:
        """Create the actor if need be, without waiting. `try_call` returns None until it is up."""
        _overdue[self.name] = time.monotonic(), self.submit("ping")

    def forget(self) -> None:
        """Look the actor up again for the next call."""
        self._actor = None

    def _call(self, method: str, args: tuple[object, ...], seconds: float) -> Any:
        from ray.exceptions import ActorUnavailableError, RayActorError

        deadline, deaths = Deadline(seconds), 0
        while not deadline.expired:
            try:
                return result_of(self._unless_silent(self.submit(method, *args), seconds), deadline.remaining)
            except ActorUnavailableError:
                pass  # it is restarting
            except RayActorError:
                self.forget()
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise
            deadline.pause(lambda: f"the coordinator {self.name} to start")
        raise TimeoutError

    def _unless_silent(self, answer: Future[Any], seconds: float) -> Future[Any]:
        """If the call is slow, check whether another process has already given up on this coordinator."""
        await_all([answer], min(seconds, _PING_SECONDS))
        with contextlib.suppress(KVError):
            noted = None if answer.done() else ray_kv.read([silence_key(self.name)])[0]
            if noted and noted["actor"] == repr(self._actor) and noted["seconds"] >= seconds:
                await_all([ping := self._ping()], _PING_SECONDS)
                if not (ping.done() or answer.done()):
                    raise _StillSilentError
                ray_kv.delete(silence_key(self.name))
        return answer

    def _record_silence(self, seconds: float) -> None:
        if self._actor is not None:
            self._ping()
            with contextlib.suppress(KVError):
                ray_kv.put(silence_key(self.name), {"actor": repr(self._actor), "seconds": seconds})

    def _ping(self) -> Future[Any]:
        _pings[self.name] = time.monotonic(), (ping := self.submit("ping"))
        return ping

    def _has_unanswered_ping(self) -> bool:
        sent, ping = _pings.get(self.name, (0.0, None))
        if ping is not None and time.monotonic() - sent < SILENCE_SECONDS:  # else Ray may have dropped it
            await_all([ping], _RECOVERY_SECONDS)
            if not ping.done():
                return True
        _pings.pop(self.name, None)
        return False

    def _get_or_create(self) -> Any:
        import ray

        with contextlib.suppress(ValueError):  # there is none yet
            return ray.get_actor(self.name, NAMESPACE)
        # Ray merges an actor's variables with its creator's, so they can only be blanked.
        inherited = ray.get_runtime_context().runtime_env.get("env_vars", {})
        blanked = {name: "" for name in inherited if not _NEEDED_VARIABLES.fullmatch(name)}
        # By name, since the coordinator's own code calls coordinators through this module.
        kind = pkgutil.resolve_name("raywei.coordinator.actor:Coordinator")
        actor = ray.remote(kind).options(
            name=self.name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            enable_task_events=False,
            runtime_env={"env_vars": blanked} if blanked else None,
            **placed_on(self.node),
        )
        return actor.remote(*self._arguments)


def forget_unanswered_calls() -> None:
    """For a process that leaves the cluster, and so will never get their answers."""
    _pings.clear()
    _overdue.clear()


def silence_key(name: str) -> str:
    """The key that says that a coordinator gave no answer. The coordinator deletes it when it runs again."""
    return f"fact/silent.{name}"


def _failed(fault: Exception) -> Future[Any]:
    """Wrap an error in a future. In the frame that caught it, that would form a cycle that keeps leases alive."""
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
    with contextlib.suppress(KVError):
        for key in ray_kv.keys(KEEPERS):
            ray_kv.delete(key)
    return sorted(ended)
