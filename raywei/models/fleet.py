"""Carrying out orders on the cluster's nodes, through one short-lived actor on each."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from raywei.cluster.nodes import Node, last_line, placed_on
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage
from raywei.contracts.progress import Task, listening
from raywei.models.orders import Order
from raywei.models.warmed import NodeResult
from raywei.models.warming import warm_here
from raywei.settings import Settings, read_settings

_POLL_SECONDS = 0.5
_STARTUP_SECONDS = 60.0  # added to the time-out, so that a node's own waits end first, with their own cause

Progress = tuple[int, str, int, int]  # a count that rises, and the latest task's label, done and total


class Warmer:
    """The driver owns it, so an interrupted prewarm leaves nothing running."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._progress: Progress = (0, "Starting", 0, 0)

    def start(self, order: Order, given: dict[str, Any], default_root: object) -> Progress | NodeResult:
        def work() -> NodeResult:
            settings = read_settings(**given)
            with listening(self._hear):
                return warm_here(order, settings if settings.root else read_settings(**given, root=default_root))

        self._result = self._thread.submit(work)
        return self.poll()

    def poll(self) -> Progress | NodeResult:
        done, _ = concurrent.futures.wait([self._result], _POLL_SECONDS)
        return self._result.result() if done else self._progress

    def _hear(self, task: Task) -> None:
        label = f"Waiting: {task.label.lower()}" if task.where else task.label
        self._progress = (self._progress[0] + 1, label, task.done, task.total)


@dataclasses.dataclass
class _Errand:
    node: Node
    task: Task
    count: int = -1
    progressed: float = dataclasses.field(default_factory=time.monotonic)


class Fleet:
    """Each node reads its own settings. `root`, and whatever else was set for the driver but its root, overrides."""

    def __init__(self, settings: Settings, root: object, own_node: str) -> None:
        self._settings, self._own_node = settings, own_node
        self._given = settings.model_dump(include=settings.model_fields_set - {"root", "address"})
        if root is not None:
            self._given["root"] = root
        self._actors: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self, *nodes: str) -> None:
        """End the actors, by default all, so that their nodes may scale down."""
        import ray

        for node in nodes or list(self._actors):
            ray.kill(self._actors.pop(node))

    def run(self, order: Order, nodes: Sequence[Node], finished: Callable[[NodeResult], None]) -> None:
        started, patience = time.monotonic(), self._settings.timeout_seconds + _STARTUP_SECONDS
        calls = {self._start(node, order): _Errand(node, Task("Starting", where=str(node))) for node in nodes}
        for errand in calls.values():
            errand.task.advance()
        while calls:
            concurrent.futures.wait(calls, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
            for call, errand in list(calls.items()):
                node, stalled = errand.node, time.monotonic() - errand.progressed > patience
                if not (call.done() or stalled):
                    continue
                del calls[call]
                if call.done() and not call.exception() and isinstance(call.result(), NodeResult):
                    finished(call.result())
                elif stalled or call.exception():
                    failure = _failure(None if stalled else call.exception(), patience)
                    self.dismiss(node.id)
                    finished(NodeResult(order.name, node.id, node.host, None, time.monotonic() - started, (), failure))
                else:
                    count, errand.task.label, errand.task.done, errand.task.total = call.result()
                    errand.task.advance()
                    if count != errand.count:
                        errand.count, errand.progressed = count, time.monotonic()
                    calls[self._actors[node.id].poll.remote().future()] = errand

    def _start(self, node: Node, order: Order) -> Any:
        import ray

        if node.id not in self._actors:
            self._actors[node.id] = ray.remote(Warmer).options(**placed_on(node.id)).remote()
        # The driver's RAYWEI_ROOT is its own node's, unless that node's Ray was started with one.
        default_root = self._settings.root if node.id == self._own_node else None
        return self._actors[node.id].start.remote(order, self._given, default_root).future()


def _failure(fault: BaseException | None, patience: float) -> HostWeightFailure:
    if fault is None:
        message = f"The node made no progress for {patience:g} s."
        return HostWeightFailure(ResolutionStage.PRODUCTION, FailureCode.PRODUCTION_TIMEOUT, True, message)
    if isinstance(cause := getattr(fault, "cause", None), HostWeightError):
        return cause.failure
    message = f"The node could not run raywei, or was lost: {last_line(fault)}"
    return HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, message)
