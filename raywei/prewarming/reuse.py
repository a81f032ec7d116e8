"""Finding the record of an earlier prewarm that spares this one its engine."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pydantic

from raywei.cluster.nodes import Node
from raywei.contracts.failures import HostWeightError, HostWeightFailure, unavailable
from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.results import LoadResult, SourceRead
from raywei.prewarming import survey
from raywei.prewarming.environment import variables_set
from raywei.prewarming.records import PrewarmRecord, record_name, recorded_arguments
from raywei.prewarming.tasks import Loader
from raywei.prewarming.worker_pool import Work, WorkerPool
from raywei.settings import Settings, read_settings
from raywei.sources.checkpoint import is_hub_id
from raywei.store.roots import root_of
from raywei.transfer import directory
from raywei.transfer.remote_store import RemoteStore

log = logging.getLogger("raywei")


class Fleet:
    """Runs work on a prewarm's nodes. With no pool, the only node is this process."""

    def __init__(self, pool: WorkerPool | None, settings: Settings, root: object) -> None:
        self.pool, self.settings, self._root = pool, settings, root

    def ask(self, works: Mapping[str, Work], nodes: Sequence[Node], loader: Loader | None) -> dict[str, Any]:
        """Return each node's answer or its HostWeightFailure. `works` and the result are by node id."""
        if self.pool is not None:
            return self.pool.ask(works, [node for node in nodes if node.id in works], loader)
        answers = {}
        for node, work in works.items():
            try:
                with self.as_deployed(loader) as settings:
                    answers[node] = work(settings)
            except HostWeightError as error:
                answers[node] = error.failure
        return answers

    @contextlib.contextmanager
    def as_deployed(self, loader: Loader | None) -> Iterator[Settings]:
        """Give this process the loader's variables, as its actors get them, and yield the settings of its store."""
        variables = (loader and loader.runtime_env.get("env_vars")) or {}
        for name in ("HF_HOME", "HF_HUB_CACHE"):  # which the Hub's client reads once, at its import
            if name in variables and variables[name] != os.environ.get(name):
                raise unavailable(f"With no Ray cluster, the {name} of its runtime_env cannot apply. Export it first.")
        given = dict(loader.store_settings if loader else {}) | ({} if self._root is None else {"root": self._root})
        names = [name for name in ("root", "scope") if name in given or f"RAYWEI_{name.upper()}" in variables]
        with variables_set(variables):
            yield self.settings.model_copy(update={name: getattr(read_settings(**given), name) for name in names})

    def ask_all(self, work: Work, nodes: Sequence[Node], loader: Loader | None) -> dict[str, Any]:
        return self.ask({node.id: work for node in nodes}, nodes, loader)

    def ask_first(self, work: Work, nodes: Sequence[Node], loader: Loader | None) -> Any:
        (answer,) = self.ask_all(work, nodes[:1], loader).values()
        return answer

    def stored_on_nodes(self) -> set[str]:
        """Return the keys on any node, chosen or not."""
        root = root_of(self.settings)
        keys = directory.keys_under(root)
        if self.pool is not None:
            keys |= directory.every_key(None if self._root is None else root)[0]
        return keys

    def stored_anywhere(self) -> set[str]:
        """Return the keys on any node and in the remote store."""
        keys = self.stored_on_nodes()
        with contextlib.suppress(HostWeightError):
            keys |= self.remote.stored_keys() if self.remote else set()
        return keys

    @functools.cached_property
    def remote(self) -> RemoteStore | None:
        return RemoteStore(self.settings.remote, self.settings.timeout_seconds) if self.settings.remote else None

    def pushed_record(self, name: str) -> PrewarmRecord | None:
        with contextlib.suppress(HostWeightError, pydantic.ValidationError):
            if self.remote and (data := self.remote.read_prewarm(name)):
                return record if (record := PrewarmRecord.model_validate_json(data)).name == name else None
        return None


def recorded_result(loader: Loader, nodes: Sequence[Node], fleet: Fleet) -> LoadResult | None:
    """Return what the loader would, if an earlier run had the same inputs and its artifacts still exist."""
    if not (hosts := loader.hosts(nodes)) or (arguments := recorded_arguments(loader)) is None:
        return None
    surveys = fleet.ask_all(functools.partial(survey.survey_loader, loader), hosts, loader)
    surveys = {node: found for node, found in surveys.items() if not isinstance(found, HostWeightFailure)}
    names = {record_name(loader.library, str(loader.source), arguments, one.environment) for one in surveys.values()}
    if len(names) != 1:  # the nodes differ, so the engine may give other keys this time
        return None
    (name,) = names
    records = [record for one in surveys.values() for record in one.records if record.name == name]
    records += filter(None, [fleet.pushed_record(name)])
    if (record := max(records, key=lambda one: one.time, default=None)) is None:
        return None
    # A node that was warmed with it comes first, since it knows the sources while the Hub does not answer.
    hosts = sorted((node for node in hosts if node.id in surveys), key=lambda n: record not in surveys[n.id].records)
    readings = record.readings(loader)
    if not all(_is_unchanged(reading, loader, hosts, fleet) for reading in readings):
        return None
    on_hosts = {key for one in surveys.values() for key in one.keys}
    keys = _best_keys(record, on_hosts) or _best_keys(record, fleet.stored_anywhere())
    if keys is None or not _are_usable([key for key in keys if key in on_hosts], loader, hosts, fleet):
        return None
    log.info("raywei starts no engine for %s, since an earlier prewarm has made its artifacts.", loader.name)
    outcomes = {(hosts[0].id or None, key): ResolutionOutcome.LOCAL_HIT for key in keys}
    return LoadResult(outcomes, tuple(readings), record.environment)


def _is_unchanged(reading: SourceRead, loader: Loader, hosts: Sequence[Node], fleet: Fleet) -> bool:
    if reading.commit:
        state = fleet.ask_first(functools.partial(survey.resolve, reading), hosts, loader)
        if isinstance(state, HostWeightFailure):
            return False
        if is_hub_id(reading.source) and state.commit is None:  # an engine would go on with what its node has, too
            state = fleet.ask_first(functools.partial(survey.cached_state, reading), hosts, loader)
        return isinstance(state, survey.SourceState) and (
            state.version_id == reading.content if state.version_id else state.commit == reading.commit
        )
    answers = fleet.ask_all(functools.partial(survey.has_same_content, reading), hosts, loader).values()
    return True in answers and False not in answers


def _are_usable(keys: Sequence[str], loader: Loader, hosts: Sequence[Node], fleet: Fleet) -> bool:
    """Whether each artifact has a copy that is not damaged. Only an engine could make one again."""
    answers = fleet.ask_all(functools.partial(survey.examine_keys, keys, False), hosts, loader).values()
    states = [state for answer in answers if isinstance(answer, list) for state in answer]
    return all(any(state.sizes[key] is not None for state in states) for key in keys)


def _best_keys(record: PrewarmRecord, stored: Collection[str]) -> list[str] | None:
    keys = [next((key for key in artifact.keys if key in stored), "") for artifact in record.artifacts]
    return keys if keys and all(keys) else None
