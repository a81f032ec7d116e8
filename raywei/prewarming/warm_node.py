"""Running one prewarm task on this node."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import socket
import time
from collections.abc import Sequence
from typing import Any

from raywei.checkpoint.one_pass import fingerprinted
from raywei.checkpoint.request import require_fit, write_labels
from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.contracts.config import HostWeightRuntimeConfig, RuntimeMode, StorageClass, StorageScope
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import ResolutionOutcome
from raywei.numa import binding
from raywei.prewarming.results import NodeResult, PrewarmedArtifact
from raywei.prewarming.source_files import Packed, bring, reading_of
from raywei.prewarming.tasks import OwnedPin, PrewarmTask
from raywei.runtime.attempt_log import prewarming
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.fallback import failure_of
from raywei.runtime.runtime import HostWeightRuntime
from raywei.runtime.shared_metadata import metadata_of
from raywei.runtime.stores import each_domain, store_from
from raywei.settings import Settings
from raywei.sources.checkpoint import is_one_file
from raywei.store import files, pin_owners
from raywei.store.artifact import open_artifact
from raywei.store.labels import SourceName, add_commit, read_label
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer import directory
from raywei.transfer.remote_store import RemoteStore

_Warmed = tuple[list[PrewarmedArtifact], str | None]  # and a warning


@prewarming()
def warm_here(task: PrewarmTask, settings: Settings) -> list[NodeResult]:
    """Produce or import all ranks' artifacts in each domain, and load them into plasma. There is no fallback."""
    return [_warm_domain(task, one) for one in each_domain(settings)]


def _warm_domain(task: PrewarmTask, settings: Settings) -> NodeResult:
    started, artifacts, failure, warning = time.monotonic(), list[PrewarmedArtifact](), None, None
    settings = settings if task.staged or task.pin else settings.model_copy(update={"carrier": "file"})
    try:
        artifacts, warning = _warm(task, settings.model_copy(update={"mode": RuntimeMode.REQUIRED}))
    except HostWeightError as error:
        failure = error.failure
    node, seconds = ray_private.connected_node(), time.monotonic() - started
    root = root_of(settings)
    if settings.scope is StorageScope.NUMA:
        root = f"{root}/numa{binding.own_node(settings.numa_node)}"
    return NodeResult(task.name, node, socket.gethostname(), root, seconds, tuple(artifacts), failure, warning)


def _warm(task: PrewarmTask, settings: Settings) -> _Warmed:
    """A pin stays on the old commit or version until the new one is in place, unless there is no room for both."""
    config, store = store_from(settings)
    store.start_coordinator()
    store.wants_whole_bundles = True
    had = directory.servable_keys(store.domain.paths)
    try:
        return _place(task, config, store, had)
    except HostWeightError as error:
        owner = task.pin.owner if isinstance(task.pin, OwnedPin) else None
        is_full = error.failure.stage is ResolutionStage.CAPACITY
        if not (owner and is_full and pin_owners.pinned_by(store.domain.paths, owner)):
            raise
    with pin_owners.making_way(store.domain, owner, settings.plasma_share):
        return _place(task, config, store, had)


def _place(task: PrewarmTask, config: HostWeightRuntimeConfig, store: ClusterStore, had: set[str]) -> _Warmed:
    runtime, paths = HostWeightRuntime(config, store), store.domain.paths
    producer, maker, warmed = None, None, []
    with contextlib.ExitStack() as leases:  # held to the end, or staging one rank could evict another
        if task.request is None:
            identities = [_identity_of(store, key, task.id) for key in task.keys]
        else:
            metadata = metadata_of(store)
            metadata.adopt(task.known_metadata)
            producer = task.request.producer(metadata, store.domain)
            maker = leases.enter_context(fingerprinted(producer, config, store))
            identities = list(producer.spec.outputs)
        for identity in identities:
            resolution = runtime.resolve(identity, producer=maker)
            if resolution.lease is None:
                raise failure_of(resolution.report)
            lease, outcome = leases.enter_context(resolution.lease), resolution.report.outcome
            if producer is not None:
                require_fit(producer, lease)
            if identity.key not in had:  # it may have come with an earlier rank, and now look like a hit
                imported = lease.provenance.provider_id is not None
                outcome = ResolutionOutcome.REMOTE_IMPORT if imported else ResolutionOutcome.LOCAL_PRODUCTION
            size = sum(tensor.nbytes for tensor in lease.tensors.values())
            warmed.append(PrewarmedArtifact(identity, outcome, size, lease.carrier, lease.carrier_reason, False))
        if producer is not None:  # before a pin can fail, so that what is stored has a name
            write_labels(paths, producer)
        _set_pins(store, warmed, task.pin)
    readings = task.readings
    if producer is not None:
        producer.warn_of_narrowing(is_cold=True)
        producer.checkpoint.folder.close()
    if producer and task.request and not (readings or is_one_file(task.request.source)):
        readings = (reading_of(task.request, producer.checkpoint.commit),)
    packed = functools.cache(lambda: _packed(task.small_files, store.settings.timeout_seconds))
    warnings = [bring(reading, metadata_of(store), packed) for reading in readings]
    if task.record is not None:
        task.record.completed(warmed).save(metadata_of(store))
    read = [SourceName(str(reading.source), reading.commit) for reading in task.readings]
    read += [SourceName(producer.checkpoint.label, producer.checkpoint.commit)] if producer else []
    return [_labelled(paths, artifact, read) for artifact in warmed], next(filter(None, warnings), None)


def _packed(reference: Any, timeout: float) -> Packed:
    if reference is not None:
        import ray

        with contextlib.suppress(ray.exceptions.RayError):  # the node then downloads them
            return ray.get(reference, timeout=timeout)  # type: ignore[no-any-return]
    return {}


def _labelled(paths: StorePaths, artifact: PrewarmedArtifact, read: Sequence[SourceName]) -> PrewarmedArtifact:
    """A node that had the artifact got no label with it, so it is told here of a new commit with the same weights."""
    key = artifact.identity.key
    source = read_label(paths, key).source
    for one in read:
        if one.commit and f"{source.model}/".startswith(f"{one.model}/"):
            add_commit(paths, key, source := SourceName(source.name, one.commit))
    return dataclasses.replace(artifact, name=str(source.at_commit) or None, pinned=os.path.exists(paths.pin(key)))


def _identity_of(store: ClusterStore, prefix: str, task_id: str) -> WeightArtifactIdentity:
    """Return the identity of the artifact whose key has this prefix. It is imported first, for its manifest."""
    domain, timeout = store.domain, store.settings.timeout_seconds
    keys = directory.stored_keys(domain.paths) | directory.keys_under(domain.paths.base)
    keys = {key for key in keys if key.startswith(prefix)}
    if node := ray_private.connected_node():
        with contextlib.suppress(KVError):
            directory.scan_nodes(domain, node, timeout)
            if not (keys := keys | directory.keys_beginning(prefix)):
                directory.scan_nodes(domain, node, timeout, again_for=task_id)
                keys = directory.keys_beginning(prefix)
    remote = RemoteStore(store.settings.remote, timeout) if store.settings.remote and not keys else None
    if remote is not None:
        keys = {key for key in remote.stored_keys() if key.startswith(prefix)}
    if len(keys) > 1:
        raise bad_argument(f"{prefix} begins {len(keys)} keys. Give more of its digits.")
    if remote is not None and keys:
        return remote.identity_of(keys.pop())
    key = keys.pop() if keys else prefix
    with files.disk_errors(domain.paths.root):
        store.import_key(key, timeout, wait=True)
        with open_artifact(domain, key, timeout) as artifact:
            return artifact.manifest.identity


def _set_pins(store: ClusterStore, warmed: list[PrewarmedArtifact], pin: OwnedPin | bool | None) -> None:
    """Pin all of the artifacts or none. The caller leases them."""
    if pin is None:
        return
    domain, keys = store.domain, [artifact.identity.key for artifact in warmed]
    in_memory = domain.descriptor.storage_class is StorageClass.TMPFS
    for artifact in warmed if pin and store.has_peers and store.settings.carrier != "file" and not in_memory else ():
        if artifact.carrier != "plasma":
            message = (
                f"{artifact.identity.key[:12]} is stored, but cannot be pinned in memory: {artifact.carrier_reason}."
            )
            raise fail(ResolutionStage.CAPACITY, FailureCode.INSUFFICIENT_CAPACITY, message, retryable=True)
    owner = pin.owner if isinstance(pin, OwnedPin) else pin_owners.BY_HAND
    with files.disk_errors(domain.paths.pins):
        for key in keys:
            if pin:
                pin_owners.pin(domain, key, store.settings.plasma_share, owner)
            else:
                pin_owners.unpin(domain, key)
        if isinstance(pin, OwnedPin):
            pin_owners.release(domain, owner, but=keys)
