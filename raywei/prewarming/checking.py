"""Saying whether each node is ready, and what a prewarm would do where it is not. It changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import Node, alive_nodes
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    bad_argument,
    fail,
    unavailable,
)
from raywei.integrations.results import SourceRead
from raywei.prewarming import survey
from raywei.prewarming.engine_loader import EngineLoader
from raywei.prewarming.records import PrewarmRecord, record_name, recorded_arguments
from raywei.prewarming.results import NodeResult, PrewarmReport
from raywei.prewarming.reuse import Fleet
from raywei.prewarming.source_files import reading_of
from raywei.prewarming.survey import DomainState, LoaderSurvey, SourceState
from raywei.prewarming.tasks import Loader, PrewarmTask, absolute
from raywei.prewarming.worker_pool import Work, WorkerPool
from raywei.settings import Settings
from raywei.sources import hub_api
from raywei.sources.checkpoint import is_hub_id
from raywei.store.keys import full_key, is_key

log = logging.getLogger("raywei")

# "complete" is for a node that has the artifacts, and lacks small files or a pin.
Action = Literal["nothing", "complete", "import", "produce", "unknown"]

_DISABLED = "The engine would not use the cache, since its model_loader_extra_config has `mode: disabled`."
_DISABLED_ON_NODE = "Its ranks would not use the cache, since RAYWEI_MODE or its config file says `disabled`."
_NO_WORKER = "It has no CPU or GPU for a rank, and neither has any other node."


@dataclasses.dataclass(frozen=True)
class NodeReadiness:
    node: str | None
    host: str
    root: str | None
    action: Action
    reasons: tuple[str, ...]  # why it is not ready
    keys: tuple[str, ...] = ()  # where they are known
    size_bytes: int | None = None  # of all its artifacts, once some node has them
    free_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class ModelCheck:
    model: str
    library: str
    nodes: tuple[NodeReadiness, ...] = ()
    commit: str | None = None
    source_bytes: int | None = None
    failure: HostWeightFailure | None = None  # for which a prewarm would fail

    @property
    def is_ready(self) -> bool:
        return self.failure is None and bool(self.nodes) and not any(node.reasons for node in self.nodes)


def check_tasks(tasks: list[PrewarmTask], settings: Settings, root: object, *, alone: bool) -> list[ModelCheck]:
    """With `alone`, look only at this node."""
    own_node = None if alone else ray_private.connected_node()
    if own_node is None and any(any(task.selectors) for task in tasks):
        raise bad_argument("Choosing nodes needs a Ray cluster, and there is none.")
    try:
        with WorkerPool(settings, root, own_node) if own_node else contextlib.nullcontext() as pool:
            nodes = [*alive_nodes().values()] if pool else [Node("", socket.gethostname(), {}, {})]
            checker = _Checker(Fleet(pool, settings, root))
            return [checker.check(task, task.choose(nodes, wait_for_workers=False)) for task in tasks]
    except KVError as fault:
        raise unavailable(str(fault)) from fault


def as_report(checks: Sequence[ModelCheck]) -> PrewarmReport:
    results = [NodeResult(one.model, None, None, None, 0.0, (), one.failure) for one in checks if one.failure]
    for check in checks:
        for node in check.nodes:
            said = " ".join(node.reasons)
            miss = fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, said).failure if said else None
            results.append(NodeResult(check.model, node.node, node.host, node.root, 0.0, (), miss))
    return PrewarmReport(tuple(results))


class _Checker:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def check(self, task: PrewarmTask, nodes: list[Node]) -> ModelCheck:
        model = ModelCheck(task.name, task.loader.library if task.loader else "tensors" if task.request else "keys")
        if not nodes:
            message = f"No node has {' and '.join(map(str, filter(None, task.selectors)))}."
            return dataclasses.replace(model, failure=bad_argument(message).failure)
        source: SourceState | HostWeightFailure = SourceState()
        if task.loader is not None:
            hosts = task.loader.hosts(nodes)
            source = self._validate_loader(task.loader, hosts or nodes)
            answers = self._examine_loader(task.loader, source, hosts, bool(task.pin))
            if not (nodes := hosts) and isinstance(source, SourceState):
                source = unavailable("None of the chosen nodes has the accelerator that it needs.").failure
        elif task.request is not None:
            source, answers = self._examine_request(task, nodes)
        else:
            if not (
                keys := sorted(self._fleet.stored_on_nodes()) if task.everything else [*map(self._whole, task.keys)]
            ):
                return dataclasses.replace(model, failure=unavailable("No node has any artifact.").failure)
            answers = self._fleet.ask_all(functools.partial(survey.examine_keys, keys, bool(task.pin)), nodes, None)
        sizes = {k: n for a in answers.values() if isinstance(a, list) for s in a for k, n in s.sizes.items() if n}
        rows = tuple(row for node in nodes for row in self._rows(task, node, answers[node.id], sizes))
        model = dataclasses.replace(model, nodes=rows)
        if model.library == "keys" and any(row.action == "produce" for row in rows):
            source = unavailable("Neither a node nor the remote store has it.").failure
        if isinstance(source, HostWeightFailure):
            if not model.is_ready:
                return dataclasses.replace(model, failure=source)
            source = SourceState(warning=f"{source.message} The nodes are ready without that source.")
        if source.warning:
            log.warning("%s", source.warning)
            if source.size_bytes is None and any(row.action == "produce" for row in rows):
                model = dataclasses.replace(model, failure=unavailable("Its source cannot be reached.").failure)
        return dataclasses.replace(model, commit=source.commit, source_bytes=source.size_bytes)

    def _whole(self, prefix: str) -> str:
        """A prefix of no key stays as it is, and each node then says that it lacks that artifact."""
        if is_key(prefix) or not any(key.startswith(prefix) for key in self._stored):
            return prefix
        return full_key(prefix, self._stored)

    def _examine_request(self, task: PrewarmTask, nodes: list[Node]) -> tuple[Any, dict[str, Any]]:
        assert task.request is not None
        token = hub_api.own_token(task.request.token)
        request = dataclasses.replace(task.request, source=absolute(task.request.source), token=token)
        is_branch = is_hub_id(request.source) and not hub_api.is_commit(request.revision or "main")
        if is_branch and (offline := hub_api.offline_reason(hub_api.Access(token))):
            log.warning("%s, so each node is judged by the commit of %s that it has.", offline, task.name)
        validate = functools.partial(survey.validate, reading_of(request), request)
        try:
            source: Any = validate(self._fleet.settings)
        except HostWeightError as error:  # the nodes may have a folder, or a cached model, that the driver lacks
            source = self._fleet.ask_first(validate, nodes, None) if self._fleet.pool else None
            source = source if isinstance(source, SourceState) else error.failure
        state = source if isinstance(source, SourceState) else SourceState()
        if state is not source:  # a branch may have moved to the very commit that is not valid
            with contextlib.suppress(HostWeightError):
                state = survey.resolve(reading_of(request), self._fleet.settings)
        examine = functools.partial(survey.examine_request, request, state, bool(task.pin))
        return source, self._fleet.ask_all(examine, nodes, None)

    def _validate_loader(self, loader: Loader, nodes: Sequence[Node]) -> Any:
        revision, subfolder = (loader.options.get(name) or None for name in ("revision", "subfolder"))
        reading = SourceRead(loader.source, None, subfolder, hub_api.Access(loader.token), (), (), {}, revision)
        return self._fleet.ask_first(functools.partial(survey.validate, reading, None), nodes, loader)

    def _examine_loader(self, loader: Loader, source: Any, nodes: list[Node], pin: bool) -> dict[str, Any]:
        answers = self._fleet.ask_all(functools.partial(survey.survey_loader, loader), nodes, loader)
        surveys: dict[str, LoaderSurvey] = {n: one for n, one in answers.items() if isinstance(one, LoaderSurvey)}
        records = sorted((record for one in surveys.values() for record in one.records), key=lambda one: one.time)
        arguments, works = recorded_arguments(loader), dict[str, Work]()
        newest, pushed = {record.name: record for record in records}, functools.cache(self._fleet.pushed_record)
        states: dict[tuple[str, str], Any] = {}
        if isinstance(source, SourceState):  # or else its branch may have moved to a commit that is not valid
            states[str(loader.source), loader.options.get("revision") or "main"] = source

        def state_of(reading: SourceRead) -> Any:
            if (what := (str(reading.source), reading.revision or "main")) not in states:
                states[what] = self._fleet.ask_first(functools.partial(survey.resolve, reading), nodes, loader)
            return states[what] if isinstance(states[what], SourceState) else SourceState()

        for node, found in surveys.items():
            name = record_name(loader.library, str(loader.source), arguments or {}, found.environment)
            record = next((one for one in found.records if one.name == name), None) or newest.get(name) or pushed(name)
            if record is None or arguments is None:
                reason = _why_unrecorded(loader, [*newest.values()], arguments, found.environment)
                works[node] = functools.partial(survey.examine_nothing, reason)
            else:
                sources = [(reading, state_of(reading)) for reading in record.readings(loader)]
                works[node] = functools.partial(survey.examine_record, record, sources, pin)
        return answers | self._fleet.ask(works, nodes, loader)

    def _rows(self, task: PrewarmTask, node: Node, answer: Any, sizes: Mapping[str, int]) -> list[NodeReadiness]:
        if isinstance(answer, HostWeightFailure):
            return [NodeReadiness(node.id or None, node.host, None, "unknown", (answer.message,))]
        rows = []
        for state in answer:
            keys = () if state.stale else tuple(state.sizes)
            size = sum(sizes[key] for key in keys) if keys and all(key in sizes for key in keys) else None
            reasons = (*_why_unused(task, node, state), *state.stale, *state.faults)
            where = node.id or None, node.host, state.root
            rows.append(NodeReadiness(*where, self._action(state, sizes), reasons, keys, size, state.free_bytes))
        return rows

    def _action(self, state: DomainState, on_chosen_nodes: Mapping[str, int]) -> Action:
        if state.stale or (state.faults and not state.sizes):
            return "produce"
        if not (lacking := [key for key, size in state.sizes.items() if size is None]):
            return "complete" if state.faults else "nothing"
        exists = (key in on_chosen_nodes or key in self._stored for key in lacking)
        return "import" if all(exists) else "produce"

    @functools.cached_property
    def _stored(self) -> set[str]:
        return self._fleet.stored_anywhere()


def _why_unused(task: PrewarmTask, node: Node, state: DomainState) -> list[str]:
    """Say why no rank would hit in this store, whatever it holds."""
    if node.id and not task.choose([node], wait_for_workers=True):
        return [_NO_WORKER]
    if isinstance(task.loader, EngineLoader) and task.loader.mode:
        return [_DISABLED] if task.loader.mode == "disabled" else []
    return [_DISABLED_ON_NODE] if state.is_disabled else []


def _why_unrecorded(
    loader: Loader, records: list[PrewarmRecord], arguments: Mapping[str, str] | None, environment: Mapping[str, str]
) -> str:
    if arguments is None:
        return "One of its arguments is a function or the like, so no prewarm can be compared with it."
    if not records:
        return f"No prewarm of {loader.source} for {loader.library} is on record."
    nearest = min((record.differences(arguments, environment) for record in reversed(records)), key=len)
    return f"It differs from the nearest prewarm on record: {'; '.join(nearest)}."
