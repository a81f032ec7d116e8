"""Running a prewarm's tasks, so that every rank's artifact is on every node ahead of time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import Node, alive_nodes
from raywei.contracts.config import StorageScope
from raywei.contracts.failures import (
    BAD_INPUT_CODES,
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    bad_argument,
    error_for,
    fail,
    unavailable,
)
from raywei.integrations.results import LoadResult
from raywei.prewarming.pushing import AutoPusher
from raywei.prewarming.records import PrewarmRecord, record_of
from raywei.prewarming.results import NodeResult, PrewarmReport, credited
from raywei.prewarming.reuse import Fleet, recorded_result
from raywei.prewarming.source_files import pack, reading_of
from raywei.prewarming.tasks import Loader, PrewarmTask, absolute
from raywei.prewarming.warm_node import warm_here
from raywei.prewarming.worker_pool import WorkerPool
from raywei.publishing.registry import Registry
from raywei.settings import Settings
from raywei.sources import hub_api
from raywei.sources.checkpoint import is_hub_id
from raywei.sources.uris import version_uri
from raywei.store.metadata_cache import MetadataCache
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer import directory

log = logging.getLogger("raywei")

Observer = Callable[[NodeResult], None]

_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 60.0


@contextlib.contextmanager
def _reporting_ray_failures() -> Iterator[None]:
    try:
        yield
    except KVError as fault:
        raise unavailable(str(fault)) from fault


@_reporting_ray_failures()
def run_prewarm(
    tasks: list[PrewarmTask],
    settings: Settings,
    root: object,
    *,
    watch: bool,
    observer: Observer,
    alone: bool = False,
    push: bool = False,
) -> PrewarmReport:
    """Run the tasks on the cluster. With `alone`, warm only this node, in this process, even if Ray is connected."""
    results: dict[tuple[int, str | None, str | None], NodeResult] = {}
    records: dict[int, PrewarmRecord | None] = {}  # by task

    if push:  # which is how the remote store comes to have what others require of it
        settings = settings.model_copy(update={"remote_on_miss": "try"})
    pusher = AutoPusher(settings, alone=alone) if push else None

    def after_round() -> None:
        if pusher:
            pusher.catch_up(results.values())
            for (number, _, _), result in results.items():
                if result.artifacts and (unpushed := records.pop(number, None)):
                    pusher.push_record(unpushed.completed(result.artifacts))

    def record(number: int, result: NodeResult) -> None:
        if result.node:
            results.pop((number, result.node, None), None)  # it had not answered at all
        if result.node and watch:
            results.pop((number, None, None), None)  # its source or its loader had failed
        results[number, result.node, result.root] = result
        if result.warning:
            log.warning("%s has the weights of %s. %s", result.host, result.model, result.warning)
        observer(result)

    if tasks[0].everything:
        tasks, failures = _each_artifact(tasks[0], settings, root, alone)
        for failure in failures:
            record(-1, failure)
    if alone or (own_node := ray_private.connected_node()) is None:
        if watch or any(any(task.selectors) for task in tasks):
            raise bad_argument("Choosing nodes and watching for them need a Ray cluster, and there is none.")
        for number, task in enumerate(tasks):
            warmed, records[number] = _warm_alone(task, settings, root)
            for result in warmed:
                record(number, result)
        after_round()
    else:
        with WorkerPool(settings, root, own_node) as pool:
            _Distribution(pool, Fleet(pool, settings, root), record, records).run(tasks, watch, after_round)
    pushed = tuple(pusher.pushed.values()) if pusher else ()
    report = PrewarmReport(tuple(results[key] for key in sorted(results, key=lambda key: key[0])), pushed)
    ends = [result.failure for result in report.results]
    if ends and ends[0] and all(failure and failure.code in BAD_INPUT_CODES for failure in ends):
        raise error_for(ends[0])
    return report


def _each_artifact(
    task: PrewarmTask, settings: Settings, root: object, alone: bool
) -> tuple[list[PrewarmTask], list[NodeResult]]:
    """Make one task per stored artifact. They stay out of plasma, which all of them together may far exceed."""
    keys, faults = directory.keys_under(root_of(settings)), dict[str, HostWeightFailure]()
    if not alone and ray_private.connected_node():
        theirs, faults = directory.every_key(None if root is None else root_of(settings))
        keys |= theirs
    failures = []
    for node, fault in faults.items():
        error = fail(
            ResolutionStage.DOMAIN,
            FailureCode.DOMAIN_UNAVAILABLE,
            f"Node {node[:8]} cannot list its artifacts: {fault.message}",
        )
        failures.append(dataclasses.replace(_failed(task, error), node=node))
    return [dataclasses.replace(task, keys=(key,), staged=False, everything=False) for key in sorted(keys)], failures


def _warm_alone(task: PrewarmTask, settings: Settings, root: object) -> tuple[list[NodeResult], PrewarmRecord | None]:
    if task.loader is None:
        return warm_here(task, settings), None
    started, node = time.monotonic(), ray_private.connected_node()
    try:
        with Fleet(None, settings, root).as_deployed(task.loader) as own:
            made = _reused(task.loader, [Node("", socket.gethostname(), {}, {})], Fleet(None, own, root))
            made = made or task.loader.run(own, WorkerPool(own, root, node) if node else None, None)
            spread = PrewarmTask(None, made.keys, task.pin, readings=made.readings, record=record_of(task.loader, made))
            results = [credited(made, one) for one in warm_here(spread, own)]
    except HostWeightError as error:
        return [_failed(task, error)], None
    seconds = time.monotonic() - started
    return [dataclasses.replace(result, model=task.name, seconds=seconds) for result in results], spread.record


def _reused(loader: Loader, nodes: list[Node], fleet: Fleet) -> LoadResult | None:
    """A library's loader runs in any case. On a hit it is quick, and it learns what its loads need offline."""
    return recorded_result(loader, nodes, fleet) if loader.library == "vllm" else None


def _failed(task: PrewarmTask, error: HostWeightError) -> NodeResult:
    return NodeResult(task.name, None, None, None, 0.0, (), error.failure)


@dataclasses.dataclass
class _TaskState:
    """How far one task has come."""

    number: int
    task: PrewarmTask
    settle_at: float | None = 0.0  # when its source is to be resolved. None once it is
    keys: tuple[str, ...] = ()  # once a node has them
    made: LoadResult | None = None  # once its loader has run
    version: int | None = None  # that its source's name stands for
    due: dict[str, float] = dataclasses.field(default_factory=dict)  # when each known node is to be tried again


class _Distribution:
    def __init__(
        self,
        pool: WorkerPool,
        fleet: Fleet,
        record: Callable[[int, NodeResult], None],
        records: dict[int, PrewarmRecord | None],
    ) -> None:
        self._pool, self._fleet, self._settings = pool, fleet, fleet.settings
        self._record, self._records = record, records

    def run(self, tasks: list[PrewarmTask], watch: bool, after_round: Callable[[], None]) -> None:
        states = []
        for number, task in enumerate(tasks):
            if watch or task.choose([*alive_nodes().values()], wait_for_workers=False):
                states.append(_TaskState(number, task))
            else:
                lacking = " and ".join(map(str, filter(None, task.selectors)))
                self._record(number, _failed(task, bad_argument(f"No node has {lacking}.")))
        try:
            while states := [state for state in states if self._settle(state)]:
                for state in (state for state in states if state.settle_at is None):
                    self._follow_name(state)
                    chosen = state.task.choose([*alive_nodes().values()], wait_for_workers=watch)
                    if nodes := [node for node in chosen if state.due.get(node.id, 0) <= time.monotonic()]:
                        self._warm(state, nodes)
                self._pool.dismiss()
                after_round()
                if not watch:
                    break
                time.sleep(_WATCH_SECONDS)
        except KeyboardInterrupt:
            if not watch:
                raise

    def _settle(self, state: _TaskState) -> bool:
        """Resolve the task's source, if that is due. False if it failed, and a later try would too."""
        if state.settle_at is not None and state.settle_at <= time.monotonic():
            try:
                state.task, state.settle_at = _settled(state.task, self._settings), None
            except HostWeightError as error:
                self._record(state.number, _failed(state.task, error))
                state.settle_at = time.monotonic() + _RETRY_SECONDS
                return error.failure.retryable
        return True

    def _follow_name(self, state: _TaskState) -> None:
        """Start the task over when the name that it warms has moved to another version."""
        uri = version_uri(state.task.name)
        if uri is None or uri.number is not None:
            return
        with contextlib.suppress(HostWeightError):  # warming meets it too, and reports it
            if (current := Registry(self._settings).read(uri.name).current) != state.version:
                state.version, state.keys, state.made, state.due = current, (), None, {}

    def _warm(self, state: _TaskState, nodes: list[Node]) -> None:
        """Warm the nodes. Each computes the keys as its ranks will; one that cannot read the source gets another's."""
        task, sourceless, failed = state.task, {}, set()
        if state.version is not None and task.request is not None and task.request.revision is None:
            task = dataclasses.replace(task, request=dataclasses.replace(task.request, revision=str(state.version)))

        def learn(result: NodeResult) -> None:
            state.keys = state.keys or tuple(artifact.identity.key for artifact in result.artifacts)

        def finish(result: NodeResult) -> None:
            learn(result)
            if result.failure:
                failed.add(result.node)
            again = result.node in failed  # for any of its domains
            state.due[result.node or ""] = time.monotonic() + _RETRY_SECONDS if again else float("inf")
            result = credited(state.made, result) if state.made else result
            self._record(state.number, dataclasses.replace(result, model=task.name))

        def finish_or_hold(result: NodeResult) -> None:
            if result.failure and result.failure.code is FailureCode.CANONICAL_SOURCE_FAILED:
                sourceless[result.node] = result
            else:
                finish(result)

        if (loader := task.loader) is not None:
            try:
                state.made = state.made or _reused(loader, nodes, self._fleet)
                state.made = made = state.made or loader.run(self._settings, self._pool, (nodes, task.selectors))
            except HostWeightError as error:
                state.due |= {node.id: time.monotonic() + _RETRY_SECONDS for node in nodes}
                self._record(state.number, _failed(task, error))
            else:
                chosen = task.choose([*alive_nodes().values()], wait_for_workers=False)  # it may have scaled up
                nodes = [node for node in chosen if state.due.get(node.id, 0) <= time.monotonic()]
                self._records[state.number] = record = record_of(loader, made)
                spread = PrewarmTask(None, made.keys, task.pin, readings=made.readings, record=record)
                ran_on = {node for node, _ in made.outcomes}
                first = sorted(loader.hosts(chosen), key=lambda node: node.id not in ran_on)
                self._pool.run(self._with_small_files(spread, first, loader), nodes, finish, loader)
            return
        task = self._with_small_files(task, [], None)
        self._pool.run(task, nodes, finish_or_hold)
        if sourceless and not state.keys:  # perhaps only the driver can read it
            own = self._settings.model_copy(update={"carrier": "file", "scope": StorageScope.NODE})
            learn(warm_here(dataclasses.replace(task, pin=None), own)[0])
        if state.keys:
            by_key = dataclasses.replace(task, request=None, keys=state.keys)
            self._pool.run(by_key, [node for node in nodes if node.id in sourceless], finish)
        else:
            for result in sourceless.values():
                finish(result)

    def _with_small_files(self, task: PrewarmTask, nodes: list[Node], loader: Loader | None) -> PrewarmTask:
        """Have the first of the nodes, or else the driver, download the Hub's small files for all."""
        if not any(is_hub_id(reading.source) for reading in task.readings):
            return task
        import ray

        work = functools.partial(pack, task.readings)
        answer = self._fleet.ask_first(work, nodes, loader) if nodes else work(self._settings)
        if isinstance(answer, HostWeightFailure):
            return task
        return dataclasses.replace(task, readings=tuple(answer[0]), small_files=ray.put(answer[1]))


def _settled(task: PrewarmTask, settings: Settings) -> PrewarmTask:
    """Make a task mean the same on every node: by absolute path, or by commit and with the driver's token."""
    request = task.request
    if request is None:
        return task
    if not is_hub_id(request.source):
        return dataclasses.replace(task, request=dataclasses.replace(request, source=absolute(request.source)))
    sources = StorePaths(root_of(settings)).sources
    metadata = MetadataCache(sources if os.path.isdir(sources) else None, settings.timeout_seconds)
    producer = request.producer(metadata)
    request = dataclasses.replace(request, token=hub_api.own_token(request.token))
    readings = (reading_of(request, producer.checkpoint.commit)._replace(known_metadata=metadata.used),)
    request = request.at_revisions(request.revisions(producer))
    return dataclasses.replace(task, request=request, known_metadata=metadata.used, readings=readings)
