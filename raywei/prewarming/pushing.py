"""Pushing artifacts to the remote store, each from one node that has it."""

from __future__ import annotations

import dataclasses
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from raywei.admin.domains import find_domains, on_domains
from raywei.admin.revisions import Revisions, StoredModel
from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import placed_on
from raywei.common import threads
from raywei.contracts.failures import HostWeightError, ResolutionStage, bad_argument
from raywei.prewarming.records import PrewarmRecord
from raywei.prewarming.results import NodeResult, PushedArtifact
from raywei.prewarming.worker_pool import WorkerPool
from raywei.runtime.shared_metadata import known_in_cluster
from raywei.settings import Settings
from raywei.store import files
from raywei.store.domain import Domain, read_domain
from raywei.store.metadata_cache import kept_digests
from raywei.store.roots import root_of
from raywei.transfer import directory
from raywei.transfer.remote_store import RemoteStore

log = logging.getLogger("raywei")

_SURVEY_SECONDS = 60.0
_RETRY_SECONDS = 60.0


class Holder(NamedTuple):
    node: str | None  # None for a root of this process's own
    root: str


@dataclasses.dataclass
class Inventory:
    """The artifacts and digests that the nodes can push."""

    holders: dict[str, list[Holder]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    names: dict[str, str | None] = dataclasses.field(default_factory=dict)
    models: dict[str, set[StoredModel]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)


def remote_of(settings: Settings) -> RemoteStore:
    if not settings.remote:
        raise bad_argument("There is no remote store to push to. Set RAYWEI_REMOTE, as in s3://bucket/raywei.")
    return RemoteStore(settings.remote, settings.timeout_seconds)


def take_inventory(settings: Settings) -> Inventory:
    refs, problems = find_domains(root_of(settings))
    own = {ref.instance_id for ref in find_domains(root_of(settings), cluster=False)[0]}
    refs = [ref._replace(nodes=()) if ref.instance_id in own else ref for ref in refs]
    answers, silent = on_domains(_inventory_of, refs, _SURVEY_SECONDS)
    inventory = Inventory(problems=[*problems, *silent])
    for ref, (names, digests) in answers.items():
        inventory.digests |= digests
        for key, named in names.items():
            inventory.holders[key].append(Holder(ref.nodes[0] if ref.nodes else None, ref.root))
            inventory.names[key] = inventory.names.get(key) or named["name"]
            inventory.models[key] |= {StoredModel.of(named)} if named["name"] else set()
    return inventory


def push(keys: Sequence[str], inventory: Inventory, settings: Settings, *, force: bool = False) -> list[PushedArtifact]:
    """Upload from all nodes in parallel. If a node fails through its own fault, another with that artifact tries."""
    remote, results = remote_of(settings), dict[str, PushedArtifact]()
    untried = {key: [*inventory.holders[key]] for key in keys}
    while untried := {key: holders for key, holders in untried.items() if holders}:
        shares: dict[str | None, list[tuple[str, str]]] = defaultdict(list)
        for key, holders in untried.items():
            # This process first, since it is the one that is sure to have the keys.
            holders.sort(key=lambda holder: (holder.node is not None, len(shares.get(holder.node, ()))))
            node, root = holders.pop(0)
            shares[node].append((root, key))
        for result in _push_shares(shares, settings, force):
            results[result.key] = dataclasses.replace(result, name=inventory.names.get(result.key))
            if result.failure is None or result.failure.stage is ResolutionStage.REMOTE:
                del untried[result.key]
    if any(result.failure is None for result in results.values()):
        try:
            remote.remember_missing(inventory.digests | (known_in_cluster() if ray_private.connected_node() else {}))
        except (HostWeightError, KVError) as fault:  # only the nodes may have the keys
            log.warning("raywei could not push its sources' digests, so a new cluster may read those again: %s", fault)
    return [results[key] for key in keys]


class AutoPusher:
    """Pushes what a prewarm has warmed, each artifact once."""

    def __init__(self, settings: Settings, *, alone: bool) -> None:
        remote_of(settings)  # so that a lack of it costs no prewarm
        self._settings, self._alone = settings, alone
        self._due: dict[str, float] = {}
        self.pushed: dict[str, PushedArtifact] = {}

    def catch_up(self, results: Iterable[NodeResult]) -> None:
        inventory = Inventory()
        for result in results:
            for key in (artifact.identity.key for artifact in result.artifacts):
                if result.root and self._due.get(key, 0) <= time.monotonic():
                    inventory.holders[key].append(Holder(None if self._alone else result.node, result.root))
                    inventory.names[key] = result.model
        for done in push([*inventory.holders], inventory, self._settings):
            self.pushed[done.key] = done
            self._due[done.key] = time.monotonic() + _RETRY_SECONDS if done.failure else float("inf")
            if done.failure:
                log.warning("raywei could not push %s of %s: %s", done.key[:12], done.name, done.failure.message)

    def push_record(self, record: PrewarmRecord) -> None:
        """With it, the next cluster's prewarm needs no engine."""
        try:
            remote_of(self._settings).write_prewarm(record.name, record.model_dump())
        except HostWeightError as error:
            log.warning("raywei could not push the record of %s: %s", record.source, error)


def _push_shares(
    shares: Mapping[str | None, list[tuple[str, str]]], settings: Settings, force: bool
) -> list[PushedArtifact]:
    def there(node: str, share: list[tuple[str, str]]) -> list[PushedArtifact]:
        try:
            with WorkerPool(settings, None, node).group(1, placed_on(node), f"Node {node[:8]}") as run:
                results: list[PushedArtifact] = run([functools.partial(_push_here, share, force)])[0]
            return results
        except HostWeightError as error:
            return [PushedArtifact(key, None, 0, False, error.failure) for _, key in share]

    others = [threads.start("raywei-push", functools.partial(there, n, share)) for n, share in shares.items() if n]
    here = _push_here(shares.get(None, []), force, settings)
    return here + [result for other in others for result in other.result()]


def _push_here(share: list[tuple[str, str]], force: bool, settings: Settings) -> list[PushedArtifact]:
    remote, results, remembered = remote_of(settings), [], set()
    for root, key in share:
        try:
            with files.disk_errors(root):
                uploaded, size = remote.push(domain := read_domain(root), key, force=force)
                if root not in remembered:
                    remote.remember_missing(kept_digests(domain.paths.sources))
                    remembered.add(root)
            results.append(PushedArtifact(key, None, size, uploaded))
        except HostWeightError as error:
            results.append(PushedArtifact(key, None, 0, False, error.failure))
            if error.failure.stage is ResolutionStage.REMOTE:  # which each of the rest would meet too
                return results + [dataclasses.replace(results[-1], key=rest) for _, rest in share[len(results) :]]
    return results


def _inventory_of(domain: Domain) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    revisions = Revisions(domain.paths)
    named = {key: revisions.name(key) for key in directory.servable_keys(domain.paths)}
    return named, kept_digests(domain.paths.sources)
