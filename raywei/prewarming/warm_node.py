"""Running one prewarm task on this node."""

from __future__ import annotations

import contextlib
import os
import socket
import time

from raywei.checkpoint.one_pass import fingerprinted
from raywei.checkpoint.request import require_fit, write_labels
from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.contracts.config import RuntimeMode, StorageClass, StorageScope
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.results import SourceRead
from raywei.numa import binding
from raywei.prewarming.results import NodeResult, PrewarmedArtifact
from raywei.prewarming.tasks import PrewarmTask
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.fallback import failure_of
from raywei.runtime.runtime import HostWeightRuntime
from raywei.runtime.shared_metadata import metadata_of
from raywei.runtime.stores import each_domain, store_from
from raywei.settings import Settings
from raywei.sources.checkpoint import open_folder
from raywei.store import files, pins
from raywei.store.artifact import open_artifact
from raywei.store.lease import HostWeightLease
from raywei.store.metadata_cache import MetadataCache
from raywei.store.roots import root_of
from raywei.transfer import directory
from raywei.transfer.remote_store import RemoteStore


def warm_here(task: PrewarmTask, settings: Settings) -> list[NodeResult]:
    """Produce or import all ranks' artifacts in each domain, and load them into plasma. There is no fallback."""
    return [_warm_domain(task, one) for one in each_domain(settings)]


def _warm_domain(task: PrewarmTask, settings: Settings) -> NodeResult:
    started, artifacts, failure = time.monotonic(), [], None
    settings = settings if task.staged or task.pin else settings.model_copy(update={"carrier": "file"})
    try:
        artifacts = _warm(task, settings.model_copy(update={"mode": RuntimeMode.REQUIRED}))
    except HostWeightError as error:
        failure = error.failure
    node, seconds = ray_private.connected_node(), time.monotonic() - started
    root = root_of(settings)
    if settings.scope is StorageScope.NUMA:
        root = f"{root}/numa{binding.own_node(settings.numa_node)}"
    return NodeResult(task.name, node, socket.gethostname(), root, seconds, tuple(artifacts), failure)


def _warm(task: PrewarmTask, settings: Settings) -> list[PrewarmedArtifact]:
    config, store = store_from(settings)
    runtime, paths = HostWeightRuntime(config, store), store.domain.paths
    store.start_coordinator()
    store.wants_whole_bundles = True
    had, producer, maker, warmed = directory.servable_keys(paths), None, None, []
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
            pinned = _set_pin(store, lease, task.pin)
            warmed.append(PrewarmedArtifact(identity, outcome, size, lease.carrier, lease.carrier_reason, pinned))
    if producer is not None:
        write_labels(paths, producer)
        producer.warn_of_narrowing(is_cold=True)
        producer.checkpoint.folder.close()
    for reading in task.readings:
        _read_early(reading, metadata_of(store))
    return warmed


def _read_early(reading: SourceRead, metadata: MetadataCache) -> None:
    metadata.adopt(reading.known_metadata)
    with contextlib.suppress(HostWeightError):  # a node without the source has its artifacts all the same
        folder = open_folder(
            reading.source, metadata, reading.access, revision=reading.commit, subfolder=reading.subfolder
        )
        folder.digests([name for name in reading.fingerprinted if folder.has(name)])
        folder.fetch(reading.fetched)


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


def _set_pin(store: ClusterStore, lease: HostWeightLease, pin: bool | None) -> bool:
    key = lease.identity.key
    path = store.domain.paths.pin(key)
    in_memory = store.domain.descriptor.storage_class is StorageClass.TMPFS
    if pin and lease.carrier != "plasma" and not in_memory and store.has_peers and store.settings.carrier != "file":
        message = f"{key[:12]} is stored, but cannot be pinned in memory: {lease.carrier_reason}."
        raise fail(ResolutionStage.CAPACITY, FailureCode.INSUFFICIENT_CAPACITY, message, retryable=True)
    with files.disk_errors(path):
        if pin is False:
            files.remove_file(path)
        elif pin:
            pins.pin(store.domain, key, store.settings.plasma_share)
    return os.path.exists(path)
