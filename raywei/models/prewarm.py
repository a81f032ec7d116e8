"""`raywei.prewarm`: having every rank's artifact on every node ahead of time."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raywei.cluster import ray_private
from raywei.cluster.nodes import Node, alive_nodes
from raywei.cluster.protocol.world import BoardError
from raywei.contracts.failures import (
    BAD_INPUT_CODES,
    FailureCode,
    HostWeightError,
    ResolutionStage,
    bad_argument,
    error_for,
    fail,
)
from raywei.models.fleet import Fleet
from raywei.models.orders import Order, Selector, read_plan
from raywei.models.request import Request
from raywei.models.warmed import NodeResult, PrewarmReport
from raywei.models.warming import warm_here
from raywei.runtime.stores import join
from raywei.settings import Settings, read_settings
from raywei.sources import hub_api
from raywei.sources.checkpoint import is_hub_id
from raywei.sources.memo import Memo
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of

if TYPE_CHECKING:
    import torch

log = logging.getLogger("raywei")

Observer = Callable[[NodeResult], None]

_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 60.0


def prewarm(
    source: str | os.PathLike[str] | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    tp_size: int = 1,
    tp_plan: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    keys: Sequence[str] = (),
    plan: str | os.PathLike[str] | None = None,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    pin: bool | None = None,
    watch: bool = False,
    root: str | os.PathLike[str] | None = None,
    observer: Observer | None = None,
) -> PrewarmReport:
    """Warm one `source`, some `keys` or a YAML `plan` on all nodes, or those that have `labels` and `resources`.

    One node reads the checkpoint and the others import from it. With no Ray, this node is warmed. A node that
    fails stops no other: check `report.ok`. `observer` hears of each result as it comes; without one, failures
    are logged. Bad input that leaves nothing to warm raises.

    `pin=True` keeps the artifacts in memory until `pin=False`. `watch` goes on to warm nodes as they join,
    and returns when it is interrupted.
    """
    settings = read_settings(root=root)
    orders = make_orders(
        source,
        keys,
        plan,
        pin,
        Selector.of(labels, resources),
        token,
        dtype=dtype,
        tp_size=tp_size,
        tp_plan=tp_plan,
        revision=revision,
        subfolder=subfolder,
        variant=variant,
    )
    join(settings)
    return carry_out(orders, settings, root, watch=watch, observer=observer or _log_failure)


def make_orders(
    source: str | os.PathLike[str] | None,
    keys: Sequence[str],
    plan: str | os.PathLike[str] | None,
    pin: bool | None,
    selector: Selector,
    token: hub_api.Token,
    **options: Any,
) -> list[Order]:
    """`options` are a Request's."""
    if (source is not None) + bool(keys) + (plan is not None) != 1:
        raise bad_argument("Give one of these: a source, keys or a plan.")
    if source is not None:
        return [Order(Request(source, token=token, **options), pin=pin, selectors=(selector,))]
    if given := [name for name, value in options.items() if value != getattr(Request, name)]:
        raise bad_argument(f"{given[0]} goes with a source, not with keys or a plan.")
    if plan is not None:
        return read_plan(os.fsdecode(plan), token, pin, selector)
    return [Order(None, (keys,) if isinstance(keys, str) else tuple(keys), pin, (selector,))]


def carry_out(
    orders: list[Order], settings: Settings, root: object, *, watch: bool, observer: Observer, alone: bool = False
) -> PrewarmReport:
    """`alone` warms this node in this process, whatever Ray it is connected to."""
    results: dict[tuple[int, str | None], NodeResult] = {}

    def record(number: int, result: NodeResult) -> None:
        results[number, result.node] = result
        observer(result)

    if alone or (own_node := ray_private.connected_node()) is None:
        if watch or any(any(order.selectors) for order in orders):
            raise bad_argument("Choosing nodes and watching for them need a Ray cluster, and there is none.")
        for number, order in enumerate(orders):
            record(number, warm_here(order, settings))
    else:
        try:
            with Fleet(settings, root, own_node) as fleet:
                _Rollout(fleet, settings, record).run(orders, watch)
        except BoardError as fault:
            raise fail(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, str(fault), retryable=True) from fault
    report = PrewarmReport(tuple(results[key] for key in sorted(results, key=lambda key: key[0])))
    failures = [result.failure for result in report.results]
    if failures and failures[0] and all(failure and failure.code in BAD_INPUT_CODES for failure in failures):
        raise error_for(failures[0])
    return report


@dataclasses.dataclass
class _Progress:
    """Of one order."""

    number: int
    order: Order
    keys: tuple[str, ...] = ()  # once a node has them
    due: dict[str, float] = dataclasses.field(default_factory=dict)  # when each known node is to be tried again


class _Rollout:
    def __init__(self, fleet: Fleet, settings: Settings, record: Callable[[int, NodeResult], None]) -> None:
        self._fleet, self._settings, self._record = fleet, settings, record

    def run(self, orders: list[Order], watch: bool) -> None:
        rollouts = []
        for number, order in enumerate(orders):
            try:
                if not watch and not order.choose([*alive_nodes().values()], wait_for_workers=False):
                    raise bad_argument(f"No node has {' and '.join(map(str, filter(None, order.selectors)))}.")
                rollouts.append(_Progress(number, _settled(order, self._settings)))
            except HostWeightError as error:
                self._record(number, NodeResult(order.name, None, None, None, 0.0, (), error.failure))
        try:
            while rollouts:
                for rollout in rollouts:
                    chosen = rollout.order.choose([*alive_nodes().values()], wait_for_workers=watch)
                    if nodes := [node for node in chosen if rollout.due.get(node.id, 0) <= time.monotonic()]:
                        self._warm(rollout, nodes)
                self._fleet.dismiss()
                if not watch:
                    break
                time.sleep(_WATCH_SECONDS)
        except KeyboardInterrupt:
            if not watch:
                raise

    def _warm(self, rollout: _Progress, nodes: list[Node]) -> None:
        """Each node works the keys out as its ranks will. One that cannot read the source is given another's."""
        order, sourceless = rollout.order, {}

        def learn(result: NodeResult) -> None:
            rollout.keys = rollout.keys or tuple(artifact.identity.key for artifact in result.artifacts)

        def finish(result: NodeResult) -> None:
            learn(result)
            rollout.due[result.node or ""] = time.monotonic() + _RETRY_SECONDS if result.failure else float("inf")
            self._record(rollout.number, dataclasses.replace(result, model=order.name))

        def finish_or_hold(result: NodeResult) -> None:
            if result.failure and result.failure.code is FailureCode.CANONICAL_SOURCE_FAILED:
                sourceless[result.node] = result
            else:
                finish(result)

        self._fleet.run(order, nodes, finish_or_hold)
        if sourceless and not rollout.keys:  # perhaps only the driver can read it
            learn(
                warm_here(dataclasses.replace(order, pin=None), self._settings.model_copy(update={"carrier": "file"}))
            )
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
        path = os.path.expanduser(request.source)
        source = os.path.abspath(path) if os.path.lexists(path) else request.source
        return dataclasses.replace(order, request=dataclasses.replace(request, source=source))
    sources = StorePaths(root_of(settings)).sources
    memo = Memo(sources if os.path.isdir(sources) else None, settings.timeout_seconds)
    request = request.pinned(request.pins(request.producer(memo)))
    request = dataclasses.replace(request, token=hub_api.own_token(request.token))
    return dataclasses.replace(order, request=request, notes=memo.used)


def _log_failure(result: NodeResult) -> None:
    if result.failure:
        where = f" on {result.host}" if result.host else ""
        log.warning("raywei could not prewarm %s%s: %s", result.model, where, result.failure.message)
