"""Putting a source's small files on a node, where the libraries look for them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from raywei.checkpoint.request import CheckpointRequest
from raywei.contracts.failures import HostWeightError
from raywei.integrations.results import SourceRead
from raywei.runtime.shared_metadata import node_metadata
from raywei.settings import Settings
from raywei.sources.checkpoint import is_hub_id, open_folder
from raywei.sources.folder import Folder
from raywei.sources.hub import HubFolder
from raywei.sources.hub_api import Access
from raywei.sources.hub_headers import write_headers
from raywei.sources.hub_revision import Revision
from raywei.sources.small_files import content_digest, files_under, small_names
from raywei.sources.uris import Uri
from raywei.store import files
from raywei.store.branches import record_branch
from raywei.store.metadata_cache import MetadataCache

Packed = Mapping[tuple[str, str | None, str], bytes]  # by a folder's label, its commit and a file's name

_MOST_PACKED_BYTES = 256 << 20  # each node downloads the rest for itself
# The libraries look for these in any model. While the Hub is down, each that may exist costs 23 s of retries.
_OPTIONAL_FILES = """
    added_tokens.json special_tokens_map.json tokenizer.json tokenizer_config.json tokenizer.model tekken.json
    vocab.json vocab.txt merges.txt spiece.model sentencepiece.bpe.model chat_template.jinja chat_template.json
    config.json generation_config.json adapter_config.json hf_quant_config.json modules.json custom_generate/generate.py
    preprocessor_config.json processor_config.json video_preprocessor_config.json audio_tokenizer_config.json
""".split()


def reading_of(request: CheckpointRequest, commit: str | None = None) -> SourceRead:
    where = os.fspath(request.source), commit, request.subfolder, Access(request.token)
    return SourceRead(*where, (), (), {}, request.revision)


def open_reading(reading: SourceRead, metadata: MetadataCache) -> Folder:
    return open_folder(reading.source, metadata, reading.access, revision=reading.commit, subfolder=reading.subfolder)


def wanted_files(folder: Folder, reading: SourceRead) -> list[str]:
    return sorted({*small_names(folder), *(path for name in reading.fetched for path in files_under(folder, name))})


def changed_since(started: float, readings: Sequence[SourceRead]) -> bool:
    """Whether a local folder's small files were written while a loader ran. Its keys may then be of the old ones."""
    try:
        folders = [open_reading(one, MetadataCache(None)) for one in readings if os.path.isdir(one.source)]
        return any(os.stat(f"{one.label}/{name}").st_ctime > started for one in folders for name in small_names(one))
    except (HostWeightError, OSError):
        return True


def pack(readings: Sequence[SourceRead], settings: Settings) -> tuple[Sequence[SourceRead], Packed]:
    """Download the Hub's small files once for all nodes. Returns them, and the readings with what was learnt."""
    packed, learnt, room = {}, [], _MOST_PACKED_BYTES
    for reading in readings:
        if is_hub_id(reading.source):
            (metadata := node_metadata(settings)).adopt(reading.known_metadata)
            with contextlib.suppress(HostWeightError, OSError):  # each node then tries for itself, and reports it
                folder = open_reading(reading, metadata)
                names = wanted_files(folder, reading) if isinstance(folder, HubFolder) else []
                snapshot = folder.fetch(names)
                for name in names:
                    if (size := os.path.getsize(path := f"{snapshot}/{name}")) <= room:
                        packed[folder.label, folder.commit, name], room = Path(path).read_bytes(), room - size
            reading = reading._replace(known_metadata=metadata.used)
        learnt.append(reading)
    return learnt, packed


def bring(reading: SourceRead, metadata: MetadataCache, packed: Callable[[], Packed]) -> str | None:
    """Do all the reading that a load of this source would, but for its weights. Returns what it could not do."""
    metadata.adopt(reading.known_metadata)
    try:
        with contextlib.closing(open_reading(reading, metadata)) as folder:
            if isinstance(folder, HubFolder):
                _bring_from_hub(folder, reading, metadata, packed)
            elif reading.content:  # so that neither a load nor a check has to hash it
                content_digest(folder, reading.fingerprinted, may_read_weights=True)
            folder.fetch(wanted_files(folder, reading))
    except HostWeightError as error:
        # A node without the folder has its artifacts all the same.
        is_remote = isinstance(reading.source, Uri) or is_hub_id(reading.source)
        return f"It lacks the config and tokenizer of {reading.source}: {error}" if is_remote else None
    return None


def _bring_from_hub(
    folder: HubFolder, reading: SourceRead, metadata: MetadataCache, packed: Callable[[], Packed]
) -> None:
    for name in folder.lacking(names := wanted_files(folder, reading)):
        folder.install(name, packed().get((folder.label, folder.commit, name), b""))
    snapshot = folder.fetch(names)
    folder.mark_absent(_OPTIONAL_FILES)
    if reading.headers:
        with files.disk_errors(snapshot):
            write_headers(snapshot, reading.headers)
    # Last, so that the branch never leads to a snapshot that lacks them.
    Revision(reading.source, reading.revision or "main", reading.access, metadata).set(folder.commit)
    record_branch(metadata, reading.source, reading.revision, folder.commit)
