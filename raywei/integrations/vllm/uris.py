"""Models at a URI. vLLM allows one only for its own loaders, so it is given a folder without weights instead."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raywei.contracts.text import folded
from raywei.integrations.vllm.options import EXTRA, SOURCE, Options
from raywei.settings import Settings
from raywei.sources.uris import Uri, as_source, is_readable

if TYPE_CHECKING:
    from raywei.sources.folder import RemoteFolder

_held: dict[str, RemoteFolder] = {}  # by the local folder


def accept_uris(engine_arguments: type) -> None:
    """Patch vLLM's `EngineArgs`. It changes nothing for another load format, or for a model that is no URI."""

    def localising(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def localise_and_call(self: Any, *arguments: Any, **options: Any) -> Any:
            if folded(self.load_format) == "raywei" and isinstance(uri := as_source(self.model), Uri):
                _localise(self, uri)
            return method(self, *arguments, **options)

        return localise_and_call

    for name in ("create_model_config", "create_engine_config"):
        setattr(engine_arguments, name, localising(getattr(engine_arguments, name)))

    # Offline, vLLM looks for every model but its own kinds of URI in the Hub's cache, before any of those calls.
    module: Any = sys.modules[engine_arguments.__module__]
    find_offline = module.get_model_path
    module.get_model_path = lambda model, *more: model if is_readable(str(model)) else find_offline(model, *more)


def small_files(uri: Uri, settings: Settings) -> tuple[str, Uri]:
    """Download the config and the tokenizer. Returns their folder, and the URI with a version's number.

    The folder's path is equal on nodes with the same cache folder. This process holds a version's until it ends,
    since vLLM reads it again, and it would be removed with the version.
    """
    from raywei.runtime.shared_metadata import node_metadata
    from raywei.sources.checkpoint import open_uri

    folder = open_uri(uri, node_metadata(settings))
    if folder.commit:
        _held[path := fetch_for_building(folder)] = folder
        return path, Uri(folder.label)
    with contextlib.closing(folder):
        return fetch_for_building(folder), uri


def fetch_for_building(folder: RemoteFolder) -> str:
    """Download the small files, and a sentence-transformers model's pooling and head, which vLLM skips if absent."""
    from raywei.sources.small_files import module_folders

    folder.fetch(module_folders(folder))
    return folder.fetch_small()


def _localise(arguments: Any, uri: Uri) -> None:
    extra = getattr(arguments, EXTRA) or {}
    folder, pinned = small_files(uri, Options.split(extra)[0].settings)
    if as_source(arguments.tokenizer) == uri:
        arguments.tokenizer = folder
    arguments.model, arguments.served_model_name = folder, arguments.served_model_name or str(uri)
    setattr(arguments, EXTRA, extra | {SOURCE: pinned})
