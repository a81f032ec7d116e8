"""Running prewarm tasks on the cluster's nodes, through short-lived actors."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from typing_extensions import Self

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import Node, ask_ray, last_line, placed_on, remote_failure
from raywei.common import threads
from raywei.common.deadline import Deadline
from raywei.common.progress import Heartbeat, ProgressTask
from raywei.contracts.failures import (
    FailureCode,
    HostWeightFailure,
    ResolutionStage,
    bad_argument,
    error_for,
    unavailable,
)
from raywei.prewarming.results import NodeResult
from raywei.prewarming.tasks import Loader, PrewarmTask
from raywei.prewarming.warm_node import warm_here
from raywei.settings import Settings, read_settings
from raywei.sources.uris import scrub

_POLL_SECONDS = 0.5
_STARTUP_SECONDS = 60.0  # added to the time-out, so that a node's own waits end first, with their own cause

Work = Callable[[Settings], Any]  # given its node's settings


class Done(NamedTuple):
    result: Any


class _Defaults(NamedTuple):
    """The driver's settings that choose a store. A node's own come first, since its ranks go by those."""

    scope: dict[str, Any]
    root: object  # only for the driver's own node
    node: str


class PrewarmWorker:
    """An actor that runs one piece of work at a time. The driver owns it, so an interrupt leaves nothing running."""

    def start(self, work: Work, given: dict[str, Any], defaults: _Defaults) -> Heartbeat | Done:
        def run() -> Done:
            own = read_settings(**given)
            lacking = {} if "scope" in own.model_fields_set else defaults.scope
            if not own.root and ray_private.connected_node() == defaults.node:
                lacking = lacking | {"root": defaults.root}
            return Done(work(read_settings(**lacking | given)))

        self._result = threads.start("raywei-warm", run)
        return self.poll()

    def poll(self) -> Heartbeat | Done:
        return self._result.result() if self._result.wait(_POLL_SECONDS) else self._result.progress.latest


@dataclasses.dataclass
class _RunningTask:
    number: int
    actor: Any
    task: ProgressTask
    deadline: Deadline
    has_started: bool = False


class WorkerPool:
    """Each node reads its own settings. `root` overrides them, as do the driver's, apart from its `_Defaults`."""

    def __init__(self, settings: Settings, root: object, own_node: str) -> None:
        self._timeout = settings.timeout_seconds + _STARTUP_SECONDS
        self._given = settings.model_dump(include=settings.model_fields_set - {"root", "address"})
        scope: dict[str, Any] = {name: self._given.pop(name) for name in ("scope", "numa_node") if name in self._given}
        self._defaults = _Defaults(scope, settings.root, own_node)
        if root is not None:
            self._given["root"] = root
        self._actors: dict[tuple[str, str], Any] = {}  # by node and runtime environment

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self, *nodes: str) -> None:
        """End the actors, by default all, so that their nodes may scale down."""
        _kill([self._actors.pop(name) for name in [*self._actors] if not nodes or name[0] in nodes])

    def run(
        self,
        task: PrewarmTask,
        nodes: Sequence[Node],
        finished: Callable[[NodeResult], None],
        loader: Loader | None = None,
    ) -> None:
        """Warm the nodes. The variables of the `loader`'s runtime environment may say where their caches are."""
        started, works = time.monotonic(), {node.id: functools.partial(warm_here, task) for node in nodes}
        variables = loader.runtime_env.get("env_vars") if loader else None
        for node, end in self._on_nodes(works, nodes, {"env_vars": variables}, loader):
            if isinstance(end, Done):
                for result in end.result:
                    finished(result)
            else:
                finished(NodeResult(task.name, node.id, node.host, None, time.monotonic() - started, (), end))

    def ask(self, works: Mapping[str, Work], nodes: Sequence[Node], loader: Loader | None) -> dict[str, Any]:
        """Run each node's work in the loader's runtime environment. Returns the results and failures, by node id."""
        ends = self._on_nodes(works, nodes, loader.runtime_env if loader else {}, loader)
        return {node.id: end.result if isinstance(end, Done) else end for node, end in ends}

    def _on_nodes(
        self, works: Mapping[str, Work], nodes: Sequence[Node], runtime_env: Mapping[str, Any], loader: Loader | None
    ) -> Iterator[tuple[Node, Done | HostWeightFailure]]:
        runtime_env, jobs = {name: value for name, value in runtime_env.items() if value}, []
        for node in nodes:
            if (name := (node.id, repr(runtime_env))) not in self._actors:
                self._actors[name] = _start_worker(placed_on(node.id) | {"runtime_env": runtime_env or None})
            jobs.append((self._actors[name], works[node.id], str(node)))
        for number, end in self._follow(jobs, "The node", loader.store_settings if loader else {}):
            if not isinstance(end, Done):
                self.dismiss(nodes[number].id)
            yield nodes[number], end

    @contextlib.contextmanager
    def group(self, size: int, options: dict[str, Any], who: str) -> Iterator[Callable[[Sequence[Work]], list[Any]]]:
        """Start `size` actors, and yield a function that runs one call on each or raises the first failure."""
        actors = [_start_worker(options) for _ in range(size)]
        label = "Starting, once a GPU is free" if options.get("num_gpus") else "Starting"

        def run(works: Sequence[Work]) -> list[Any]:
            results, names = {}, (f"loader {number}" if size > 1 else "loader" for number in range(size))
            for number, end in self._follow(list(zip(actors, works, names, strict=False)), who, {}, label):
                if not isinstance(end, Done):
                    raise error_for(end)
                results[number] = end.result
            return [results[number] for number in sorted(results)]

        try:
            yield run
        finally:
            _kill(actors)

    def _follow(
        self, jobs: list[tuple[Any, Work, str]], who: str, defaults: Mapping[str, Any], label: str = "Starting"
    ) -> Iterator[tuple[int, Done | HostWeightFailure]]:
        calls, given = {}, {**defaults, **self._given}
        for number, (actor, work, where) in enumerate(jobs):
            running = _RunningTask(number, actor, ProgressTask(label, where=where), Deadline(self._timeout))
            calls[actor.start.remote(work, given, self._defaults).future()] = running
            running.task.advance()
        while calls:
            concurrent.futures.wait(calls, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
            for call, running in list(calls.items()):
                if not (call.done() or running.deadline.expired):
                    continue
                del calls[call]
                if call.done() and call.exception():
                    yield running.number, _lost(who, call.exception())
                elif call.done() and isinstance(call.result(), Done):
                    yield running.number, call.result()
                elif running.deadline.expired:
                    what = "made no progress for" if running.has_started else "could not be started within"
                    message, code = f"{who} {what} {self._timeout:g} s.", FailureCode.PRODUCTION_TIMEOUT
                    yield running.number, HostWeightFailure(ResolutionStage.PRODUCTION, code, True, message)
                else:
                    latest, running.has_started = call.result(), True
                    running.task.label = f"Waiting: {latest.label.lower()}" if latest.where else latest.label
                    running.task.done, running.task.total = latest.done, latest.total
                    running.task.advance()
                    running.deadline.observe(latest.number)
                    calls[running.actor.poll.remote().future()] = running


def _start_worker(options: dict[str, Any]) -> Any:
    import ray

    try:
        return ask_ray(ray.remote(PrewarmWorker).options(**options).remote)
    except (TypeError, ValueError, KVError) as fault:
        cause = fault.__cause__ if isinstance(fault, KVError) else fault
        if not (options.get("runtime_env") and isinstance(cause, TypeError | ValueError)):
            raise
        raise bad_argument(f"Ray refuses the model's runtime_env: {scrub(str(cause))}") from None


def _kill(actors: Sequence[Any]) -> None:
    import ray

    with contextlib.suppress(KVError):  # they end with the driver too
        for actor in actors:
            ask_ray(functools.partial(ray.kill, actor))


def _lost(who: str, fault: BaseException) -> HostWeightFailure:
    return remote_failure(fault) or unavailable(f"{who} could not run raywei, or was lost: {last_line(fault)}").failure
