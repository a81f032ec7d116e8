"""Looking at a source, and at what this node has of it. Nothing here changes a store or a Hub cache."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raywei.checkpoint.request import CheckpointRequest
from raywei.contracts.config import RuntimeMode, StorageScope
from raywei.contracts.failures import HostWeightError, bad_source, unavailable
from raywei.integrations.results import SourceRead
from raywei.integrations.vllm import denial
from raywei.numa import binding
from raywei.prewarming.records import ArtifactRecord, PrewarmRecord, stored_records
from raywei.prewarming.source_files import open_reading, reading_of, wanted_files
from raywei.prewarming.tasks import Loader
from raywei.publishing.registry import Registry
from raywei.runtime.shared_metadata import node_metadata
from raywei.runtime.stores import each_domain
from raywei.settings import Settings, read_settings
from raywei.sources import hub_api, small_files
from raywei.sources.checkpoint import is_hub_id, is_one_file
from raywei.sources.download_cache import is_bulky
from raywei.sources.folder import Folder, RemoteFolder
from raywei.sources.hub import HubFolder
from raywei.sources.hub_headers import read_headers
from raywei.sources.hub_revision import Revision
from raywei.sources.uris import VersionUri, version_uri
from raywei.store import files, unpersisted
from raywei.store.artifact import open_artifact
from raywei.store.domain import read_domain
from raywei.store.metadata_cache import MetadataCache
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer import directory

_CONFIGS = ("config.json", "params.json", "model_index.json", "adapter_config.json")


class SourceState(NamedTuple):
    """What a source stands for now."""

    commit: str | None = None  # of a Hub model, unless the Hub does not answer, or a version's number
    size_bytes: int | None = None
    version_id: str | None = None
    version_key: str | None = None  # of the artifact that has a version's small files
    known_metadata: Mapping[str, Any] = {}
    warning: str | None = None


class LoaderSurvey(NamedTuple):
    environment: dict[str, str]
    records: list[PrewarmRecord]
    keys: set[str]  # of all that the node stores


class DomainState(NamedTuple):
    """What one of a node's stores has of one model."""

    root: str
    free_bytes: int
    sizes: dict[str, int | None]  # by the key of each artifact that is needed, if known. None for one that it lacks
    stale: list[str]  # why the source may need other artifacts than those
    faults: list[str]  # any other reasons why it is not ready
    is_disabled: bool  # by the node's or the deployment's own settings, whatever the driver's are


class _ReadOnlyMetadata(MetadataCache):
    """Keeps what it learns in memory. Unless it `computes`, it refuses what may take reading the weights."""

    def __init__(self, settings: Settings, *, computes: bool = False) -> None:
        super().__init__(StorePaths(root_of(settings)).sources, settings.timeout_seconds, settings=settings)
        self._computes = computes

    def here(self, name: str) -> Any:
        return self.used[name] if name in self.used else super().here(name)

    def adopt(self, sidecars: Mapping[str, Any]) -> None:
        self.used |= sidecars

    def share(self, name: str, value: object) -> None:
        self.adopt({name: value})

    def unrecorded(self) -> MetadataCache:
        return MetadataCache(None)

    def compute_once(self, *topic: object, compute: Callable[[], Any]) -> Any:
        if not self._computes:
            raise unavailable("It has not read the checkpoint for this layout.")
        return compute()

    @contextlib.contextmanager
    def lock(self, *topic: object) -> Iterator[Callable[[], None]]:
        yield lambda: None


def resolve(reading: SourceRead, settings: Settings) -> SourceState:
    """Ask what a branch or a name stands for."""
    if version := version_uri(reading.source):
        number = VersionUri.number_of(reading.revision or "") if version.number is None else version.number
        found = Registry(settings).find(version.name, number)
        return SourceState(str(found.number), found.size, found.id, found.keys[0])
    revision = reading.revision or "main"
    if not is_hub_id(reading.source) or hub_api.offline_reason(reading.access):
        return SourceState()
    if hub_api.is_commit(revision):
        return SourceState(revision)
    try:
        return SourceState(hub_api.resolve_commit(reading.source, revision, reading.access.token, is_warm=False))
    except HostWeightError as error:
        if not error.failure.retryable:
            raise
        return SourceState(warning=f"{error} So each node is judged by the commit that it has.")


def cached_state(reading: SourceRead, settings: Settings) -> SourceState:
    """Return the commit of a Hub branch that this node would load without the Hub."""
    branch = Revision(reading.source, reading.revision or "main", reading.access, _ReadOnlyMetadata(settings))
    return SourceState(branch.last_known())


def validate(reading: SourceRead, request: CheckpointRequest | None, settings: Settings) -> SourceState:
    """Raise for all that can be told without reading weights. `request` is None for a library's model."""
    state = resolve(reading, settings)
    if state.version_id:
        return state
    is_hub, metadata = is_hub_id(reading.source), _ReadOnlyMetadata(settings, computes=os.path.lexists(reading.source))
    with tempfile.TemporaryDirectory(prefix="raywei-") as scratch, contextlib.ExitStack() as stack:
        # Opening a branch in the real Hub cache would move it there.
        access = reading.access._replace(**{"cache_dir": scratch} if state.commit else {"local_files_only": is_hub})
        revision = state.commit or reading.revision
        try:
            if request is None:
                folder = open_reading(reading._replace(access=access, commit=revision), metadata)
                stack.callback(folder.close)
                weights = _weights_of_model(folder)
            else:
                checkpoint = dataclasses.replace(request, revision=revision).checkpoint(metadata, access)
                stack.callback((folder := checkpoint.folder).close)
                weights = checkpoint.files
                request.producer(metadata, checkpoint=checkpoint)  # which checks the layout
        except HostWeightError:
            if state.warning:
                return state
            raise
        return state._replace(
            size_bytes=small_files.size(folder, weights), known_metadata=metadata.used if is_hub else {}
        )


def _weights_of_model(folder: Folder) -> list[str]:
    names, subfolders = folder.listing()
    if not any(name in _CONFIGS or name.endswith(".gguf") for name in names):
        raise bad_source(f"{folder.label} has no config.json, so it is not a model that a library can load.")
    weights = [name for name in names if is_bulky(name, 0)]
    if "model_index.json" in names:  # a pipeline's top-level weights count only if its subfolders have none
        nested = [path for inner in subfolders for path in small_files.files_under(folder, inner)]
        weights = [path for path in nested if is_bulky(path, 0)] or weights
    if not weights:
        raise bad_source(f"Cannot find any model weights at {folder.label}.")
    return [name for name in weights if name.endswith(".safetensors")] or weights


def survey_loader(loader: Loader, settings: Settings) -> LoaderSurvey:
    root = root_of(settings)
    return LoaderSurvey(loader.environment(), stored_records(StorePaths(root), loader), directory.keys_under(root))


def has_same_content(reading: SourceRead, settings: Settings) -> bool | None:
    """Whether a folder or a bucket is as it was read, or None if this node cannot tell.

    Only a real prewarm calls this, since it hashes a folder that this node has yet to, and keeps the digests.
    """
    with (
        contextlib.suppress(HostWeightError),
        contextlib.closing(open_reading(reading, node_metadata(settings))) as one,
    ):
        found = small_files.content_digest(one, reading.fingerprinted, may_read_weights=one.is_local)
        return None if found is None else found == reading.content
    return None


def examine_nothing(reason: str, settings: Settings) -> list[DomainState]:
    return _domain_states([], [reason], [], False, settings)


def examine_keys(keys: Sequence[str], pin: bool, settings: Settings) -> list[DomainState]:
    return _domain_states([ArtifactRecord(key=key, size_bytes=0) for key in keys], [], [], pin, settings)


def examine_record(
    record: PrewarmRecord, sources: Sequence[tuple[SourceRead, SourceState]], pin: bool, settings: Settings
) -> list[DomainState]:
    stale, faults = list[str](), list[str]()
    for reading, state in sources:
        try:
            _examine_source(reading, state, settings, stale, faults)
        except HostWeightError as error:
            faults.append(str(error))
    return _domain_states(record.artifacts, stale, faults, pin, settings)


def examine_request(request: CheckpointRequest, state: SourceState, pin: bool, settings: Settings) -> list[DomainState]:
    """Work out the keys as `raywei.load` would on this node."""
    stale, faults, keys = list[str](), list[str](), list[str]()
    metadata, access, commit = _ReadOnlyMetadata(settings), hub_api.Access(request.token, None, True), state.commit
    try:
        if state.version_key and state.version_key not in directory.keys_under(root_of(settings)):
            raise unavailable(f"It has not loaded version {commit}.")  # and opening that would import it
        if is_hub_id(request.source):
            last = Revision(str(request.source), request.revision or "main", access, metadata).last_known()
            commit = commit or last
            if last and last != commit:
                faults.append(_moved(reading_of(request), last, commit))
            else:
                faults += _lacking_from_hub(reading_of(request, commit), metadata)
            metadata.adopt(state.known_metadata)
        checkpoint = dataclasses.replace(request, revision=commit or request.revision).checkpoint(metadata, access)
        with contextlib.closing(checkpoint.folder) as folder:
            if not checkpoint.has_fingerprint:
                raise unavailable(f"{checkpoint.label} has changed, or this node has yet to read it.")
            keys = [identity.key for identity in request.producer(metadata, checkpoint=checkpoint).spec.outputs]
            if isinstance(folder, RemoteFolder) and not is_one_file(request.source):
                faults += _lacking(folder, reading_of(request))
    except HostWeightError as error:
        stale += [] if faults else [str(error)]
    needed = [ArtifactRecord(key=key, size_bytes=0) for key in dict.fromkeys(keys)]
    return _domain_states(needed, stale, faults, pin, settings)


def _examine_source(
    reading: SourceRead, state: SourceState, settings: Settings, stale: list[str], faults: list[str]
) -> None:
    metadata = _ReadOnlyMetadata(settings)
    if state.version_id:  # whose small files come from the cluster
        stale += [] if state.version_id == reading.content else [_moved(reading, reading.commit, state.commit)]
    elif version_uri(reading.source):
        stale.append(f"{reading.source} cannot be looked up.")
    elif is_hub_id(reading.source) and reading.commit:
        if (commit := state.commit or cached_state(reading, settings).commit) not in (None, reading.commit):
            stale.append(_moved(reading, reading.commit, commit))
        else:
            faults += _lacking_from_hub(reading, metadata)
    else:
        with contextlib.closing(open_reading(reading, metadata)) as folder:
            content = small_files.content_digest(folder, reading.fingerprinted, may_read_weights=False)
            if content != reading.content:
                unread = "" if content else ", or this node has yet to read it"
                stale.append(f"{folder.label} has changed since the prewarm{unread}.")
            elif isinstance(folder, RemoteFolder):
                faults += _lacking(folder, reading)


def _lacking_from_hub(reading: SourceRead, metadata: MetadataCache) -> list[str]:
    """Say what the node would need the Hub for."""
    access, commit = reading.access._replace(local_files_only=True), reading.commit
    if not (commit and Revision(reading.source, commit, access, metadata).last_known()):
        return [f"It would need the Hub for {reading.source}."]
    folder = open_reading(reading._replace(access=access), metadata)
    if isinstance(folder, HubFolder) and (lacking := _lacking(folder, reading)):
        return lacking
    if reading.headers and not read_headers(folder.fetch([])):
        return [f"It lacks the tensor headers of {reading.source}."]
    if not Revision(reading.source, branch := reading.revision or "main", access, metadata).is_at(commit):
        return [f"Its Hub cache does not have {branch} of {reading.source} at {commit[:7]}."]
    return []


def _lacking(folder: HubFolder | RemoteFolder, reading: SourceRead) -> list[str]:
    names = folder.lacking(wanted_files(folder, reading))
    more = f" and {len(names) - 3} more files" if len(names) > 3 else ""
    return [f"It lacks {', '.join(names[:3])}{more} of {folder.label}."] if names else []


def _moved(reading: SourceRead, old: str | None, new: str | None) -> str:
    if version_uri(reading.source):
        return f"{reading.source} moved from version {old} to {new}."
    return f"{reading.revision or 'main'} of {reading.source} moved from {str(old)[:7]} to {str(new)[:7]}."


def _domain_states(
    needed: Sequence[ArtifactRecord], stale: list[str], faults: list[str], pin: bool, settings: Settings
) -> list[DomainState]:
    states, is_disabled = [], read_settings().mode is RuntimeMode.DISABLED
    for one in each_domain(settings):
        root = root_of(one) + (f"/numa{binding.own_node(one.numa_node)}" if one.scope is StorageScope.NUMA else "")
        paths, sizes, own = StorePaths(root, root_of(one)), dict[str, int | None](), list[str]()
        stored = directory.servable_keys(paths)
        for artifact in needed:
            key = next((key for key in artifact.keys if key in stored), artifact.key)
            name, sizes[key] = f"the {'compile cache' if artifact.generation else 'artifact'} {key[:12]}", None
            try:
                sizes[key] = _stored_size(paths, key, settings) if key in stored else None
            except HostWeightError as error:
                own.append(f"Its copy of {name} is not usable: {error}")
                continue
            if key not in stored:
                own.append(f"It lacks {name}.")
            elif pin and not artifact.generation and not os.path.exists(paths.pin(key)):
                own.append(f"It has not pinned {name}.")
        nearest = next(folder for folder in (Path(root), *Path(root).parents) if folder.exists())
        states.append(DomainState(root, shutil.disk_usage(nearest).free, sizes, stale, [*faults, *own], is_disabled))
    return states


def _stored_size(paths: StorePaths, key: str, settings: Settings) -> int:
    """Make the checks that a load makes of a stored artifact."""
    denial.require_not_denied(paths, key)
    unpersisted.await_persistence(paths, key, settings.timeout_seconds)
    with (
        files.disk_errors(paths.root),
        open_artifact(read_domain(paths.root), key, settings.timeout_seconds, deny=False) as artifact,
        artifact.lock,
    ):
        return artifact.size
