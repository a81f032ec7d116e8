"""The files beside a model's weights, which the libraries read for themselves, such as the config and tokenizer."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from raywei.sources.download_cache import is_bulky
from raywei.sources.folder import Folder, RemoteFolder, unreadable
from raywei.sources.hub import HubFolder
from raywei.store.metadata_cache import name_of

_UNREAD = re.compile(  # by any loader
    r"\..*|(licen[cs]e|notice).*|.*\.(md|pdf|png|jpe?g|gif|webp|svg|mp[34]|wav|flac|parquet|arrow|ipynb|zip|tar|tar\.gz)",
    re.IGNORECASE,
)
_TEMPLATES = "additional_chat_templates"


def module_folders(folder: Folder) -> list[str]:
    """Return the subfolders with a sentence-transformers model's pooling and head."""
    modules = folder.read_json("modules.json") if folder.has("modules.json") else []
    modules = modules.get("modules", []) if isinstance(modules, dict) else modules
    paths = [module.get("path") for module in modules if not str(module.get("type")).endswith("Transformer")]
    return [posixpath.normpath(path) for path in paths if path and posixpath.normpath(path) != "."]


def small_names(folder: Folder) -> list[str]:
    """List the small files directly in the folder, and all files of the subfolders that belong with them."""
    names = [
        name for name in folder.listing()[0] if not (_UNREAD.fullmatch(name) or is_bulky(name, size(folder, [name])))
    ]
    subfolders = [_TEMPLATES]
    with contextlib.suppress(AttributeError, TypeError):  # some other library's modules.json
        subfolders += module_folders(folder)
    return sorted({*names, *(name for inner in subfolders for name in files_under(folder, inner))})


def files_under(folder: Folder, name: str) -> list[str]:
    """List the files under a name: itself if it is a file, and none if it does not exist."""
    if isinstance(folder, HubFolder | RemoteFolder):
        return folder.files_under(name)
    path = Path(folder.label, name)
    return [os.path.relpath(one, folder.label) for one in (path, *sorted(path.rglob("*"))) if one.is_file()]


def size(folder: Folder, names: Sequence[str]) -> int:
    if isinstance(folder, HubFolder | RemoteFolder):
        return folder.size(names)
    return sum(path.stat().st_size for name in names if (path := Path(folder.label, name)).is_file())


def content_digest(folder: Folder, weights: Sequence[str], *, may_read_weights: bool) -> str | None:
    """Digest the weights, the small files and the names of the rest. None if that would take reading the weights."""
    small = small_names(folder)
    asked = [name for name in (*weights, *(() if folder.is_local else small)) if folder.has(name)]
    if not (may_read_weights or folder.knows_digests(asked)):
        return None
    try:
        read = [
            hashlib.sha256(path.read_bytes()).hexdigest()
            for name in small
            if folder.is_local and (path := Path(folder.label, name)).is_file()
        ]
    except OSError as fault:
        raise unreadable(fault.filename or folder.label, fault) from None
    listed = sorted(name for name in folder.listing()[0] if not _UNREAD.fullmatch(name))
    return name_of((listed, small, asked, folder.digests(asked), read))
