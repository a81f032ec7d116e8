"""Models at a URI. vLLM allows one only for its own loaders, so it is given a folder without weights instead."""

from __future__ import annotations

import functools
import posixpath
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raywei.contracts.text import folded
from raywei.integrations.vllm.options import EXTRA, SOURCE, Options
from raywei.settings import Settings
from raywei.sources.uris import Uri, as_source, is_readable

if TYPE_CHECKING:
    from raywei.sources.mirror import BucketFolder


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


def small_files(uri: Uri, settings: Settings) -> str:
    """Download the config and the tokenizer. The folder's path is equal on nodes with the same cache folder."""
    from raywei.runtime.shared_metadata import node_metadata
    from raywei.sources.mirror import BucketFolder

    folder = BucketFolder(uri, "", node_metadata(settings))
    try:
        return fetch_for_building(folder)
    finally:
        folder.close()


def fetch_for_building(folder: BucketFolder) -> str:
    """Download the small files, and a sentence-transformers model's pooling and head, which vLLM skips if absent."""
    modules = folder.read_json("modules.json") if folder.has("modules.json") else []
    modules = modules.get("modules", []) if isinstance(modules, dict) else modules
    paths = [module.get("path") for module in modules if not str(module.get("type")).endswith("Transformer")]
    folder.fetch([posixpath.normpath(path) for path in paths if path and posixpath.normpath(path) != "."])
    return folder.fetch_small()


def _localise(arguments: Any, uri: Uri) -> None:
    extra = getattr(arguments, EXTRA) or {}
    folder = small_files(uri, Options.split(extra)[0].settings)
    if as_source(arguments.tokenizer) == uri:
        arguments.tokenizer = folder
    arguments.model, arguments.served_model_name = folder, arguments.served_model_name or str(uri)
    setattr(arguments, EXTRA, extra | {SOURCE: uri})
