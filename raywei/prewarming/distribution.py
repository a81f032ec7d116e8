"""Carrying out a prewarm's orders, so that every rank's artifact is on every node ahead of time."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator

from raywei.cluster import ray_private
from raywei.cluster.kv import BoardError
from raywei.cluster.nodes import Node, alive_nodes
from raywei.contracts.config import StorageScope
from raywei.contracts.failures import (
    BAD_INPUT_CODES,
    FailureCode,
    HostWeightError,
    ResolutionStage,
    bad_argument,
    error_for,
    fail,
)
from raywei.integrations.results import Made
from raywei.prewarming.pushing import Follower
from raywei.prewarming.results import NodeResult, PrewarmReport, credited
from raywei.prewarming.tasks import Order, absolute
from raywei.prewarming.warm_node import warm_here
from raywei.prewarming.worker_pool import Fleet
from raywei.settings import Settings
from raywei.sources import hub_api
from raywei.sources.checkpoint import is_hub_id
from raywei.store.metadata_cache import Memo
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer import directory

Observer = Callable[[NodeResult], None]

_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 60.0


@contextlib.contextmanager
def _reporting_ray_failures() -> Iterator[None]:
    try:
        yield
    except BoardError as fault:
        raise fail(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, str(fault), retryable=True) from fault


@_reporting_ray_failures()
def carry_out(
    orders: list[Order],
    settings: Settings,
    root: object,
    *,
    watch: bool,
    observer: Observer,
    alone: bool = False,
    push: bool = False,
) -> PrewarmReport:
    """`alone` warms this node in this process, whatever Ray it is connected to."""
    results: dict[tuple[int, str | None, str | None], NodeResult] = {}

    if push:  # which is how the remote store comes to have what others require of it
        settings = settings.model_copy(update={"remote_on_miss": "try"})
    follower = Follower(settings, alone=alone) if push else None

    def after_round() -> None:
        if follower:
            follower.catch_up(results.values())

    def record(number: int, result: NodeResult) -> None:
        if result.node:
            results.pop((number, result.node, None), None)  # it had not answered at all
        results[number, result.node, result.root] = result
        observer(result)

    if orders[0].everything:
        orders, failures = _each_artifact(orders[0], settings, root, alone)
        for failure in failures:
            record(-1, failure)
    if alone or (own_node := ray_private.connected_node()) is None:
        if watch or any(any(order.selectors) for order in orders):
            raise bad_argument("Choosing nodes and watching for them need a Ray cluster, and there is none.")
        for number, order in enumerate(orders):
            for result in _warm_alone(order, settings, root):
                record(number, result)
        after_round()
    else:
        with Fleet(settings, root, own_node) as fleet:
            _Rollout(fleet, settings, record).run(orders, watch, after_round)
    pushed = tuple(follower.pushed.values()) if follower else ()
    report = PrewarmReport(tuple(results[key] for key in sorted(results, key=lambda key: key[0])), pushed)
    ends = [result.failure for result in report.results]
    if ends and ends[0] and all(failure and failure.code in BAD_INPUT_CODES for failure in ends):
        raise error_for(ends[0])
    return report


def _each_artifact(order: Order, settings: Settings, root: object, alone: bool) -> tuple[list[Order], list[NodeResult]]:
    """They are not staged, since all of them may be many times what plasma holds."""
    keys, faults = directory.keys_under(root_of(settings)), dict[str, str]()
    if not alone and ray_private.connected_node():
        theirs, faults = directory.every_key(None if root is None else root_of(settings))
        keys |= theirs
    failures = []
    for node, fault in faults.items():
        error = fail(
            ResolutionStage.DOMAIN,
            FailureCode.DOMAIN_UNAVAILABLE,
            f"Node {node[:8]} cannot list its artifacts: {fault}",
        )
        failures.append(dataclasses.replace(_failed(order, error), node=node))
    return [dataclasses.replace(order, keys=(key,), staged=False, everything=False) for key in sorted(keys)], failures


def _warm_alone(order: Order, settings: Settings, root: object) -> list[NodeResult]:
    if order.loader is None:
        return warm_here(order, settings)
    started, node = time.monotonic(), ray_private.connected_node()
    try:
        made = order.loader.run(settings, Fleet(settings, root, node) if node else None, None)
    except HostWeightError as error:
        return [_failed(order, error)]
    results = (credited(made, one) for one in warm_here(Order(None, made.keys, order.pin), settings))
    return [dataclasses.replace(result, model=order.name, seconds=time.monotonic() - started) for result in results]


def _failed(order: Order, error: HostWeightError) -> NodeResult:
    return NodeResult(order.name, None, None, None, 0.0, (), error.failure)


@dataclasses.dataclass
class _Progress:
    """Of one order."""

    number: int
    order: Order
    keys: tuple[str, ...] = ()  # once a node has them
    made: Made | None = None  # once its loader has run
    due: dict[str, float] = dataclasses.field(default_factory=dict)  # when each known node is to be tried again


class _Rollout:
    def __init__(self, fleet: Fleet, settings: Settings, record: Callable[[int, NodeResult], None]) -> None:
        self._fleet, self._settings, self._record = fleet, settings, record

    def run(self, orders: list[Order], watch: bool, after_round: Callable[[], None]) -> None:
        rollouts = []
        for number, order in enumerate(orders):
            try:
                if not watch and not order.choose([*alive_nodes().values()], wait_for_workers=False):
                    raise bad_argument(f"No node has {' and '.join(map(str, filter(None, order.selectors)))}.")
                rollouts.append(_Progress(number, _settled(order, self._settings)))
            except HostWeightError as error:
                self._record(number, _failed(order, error))
        try:
            while rollouts:
                for rollout in rollouts:
                    chosen = rollout.order.choose([*alive_nodes().values()], wait_for_workers=watch)
                    if nodes := [node for node in chosen if rollout.due.get(node.id, 0) <= time.monotonic()]:
                        self._warm(rollout, nodes)
                self._fleet.dismiss()
                after_round()
                if not watch:
                    break
                time.sleep(_WATCH_SECONDS)
        except KeyboardInterrupt:
            if not watch:
                raise

    def _warm(self, rollout: _Progress, nodes: list[Node]) -> None:
        """Each node works the keys out as its ranks will. One that cannot read the source is given another's."""
        order, sourceless, failed = rollout.order, {}, set()

        def learn(result: NodeResult) -> None:
            rollout.keys = rollout.keys or tuple(artifact.identity.key for artifact in result.artifacts)

        def finish(result: NodeResult) -> None:
            learn(result)
            if result.failure:
                failed.add(result.node)
            again = result.node in failed  # for any of its domains
            rollout.due[result.node or ""] = time.monotonic() + _RETRY_SECONDS if again else float("inf")
            result = credited(rollout.made, result) if rollout.made else result
            self._record(rollout.number, dataclasses.replace(result, model=order.name))

        def finish_or_hold(result: NodeResult) -> None:
            if result.failure and result.failure.code is FailureCode.CANONICAL_SOURCE_FAILED:
                sourceless[result.node] = result
            else:
                finish(result)

        if order.loader is not None:
            try:
                rollout.made = rollout.made or order.loader.run(self._settings, self._fleet, (nodes, order.selectors))
            except HostWeightError as error:
                rollout.due |= {node.id: time.monotonic() + _RETRY_SECONDS for node in nodes}
                self._record(rollout.number, _failed(order, error))
            else:
                nodes = order.choose([*alive_nodes().values()], wait_for_workers=False)  # it may have scaled up
                nodes = [node for node in nodes if rollout.due.get(node.id, 0) <= time.monotonic()]
                self._fleet.run(
                    Order(None, rollout.made.keys, order.pin, readings=rollout.made.readings), nodes, finish
                )
            return
        self._fleet.run(order, nodes, finish_or_hold)
        if sourceless and not rollout.keys:  # perhaps only the driver can read it
            own = self._settings.model_copy(update={"carrier": "file", "scope": StorageScope.NODE})
            learn(warm_here(dataclasses.replace(order, pin=None), own)[0])
        if rollout.keys:
            self._fleet.run(Order(None, rollout.keys, order.pin), [n for n in nodes if n.id in sourceless], finish)
        else:
            for result in sourceless.values():
                finish(result)


def _settled(order: Order, settings: Settings) -> Order:
    """An order that means the same on every node: by absolute path, or by commit and with the driver's token."""
    request = order.request
    if request is None:
        return order
    if not is_hub_id(request.source):
        return dataclasses.replace(order, request=dataclasses.replace(request, source=absolute(request.source)))
    sources = StorePaths(root_of(settings)).sources
    memo = Memo(sources if os.path.isdir(sources) else None, settings.timeout_seconds)
    request = request.pinned(request.pins(request.producer(memo)))
    request = dataclasses.replace(request, token=hub_api.own_token(request.token))
    return dataclasses.replace(order, request=request, notes=memo.used)
