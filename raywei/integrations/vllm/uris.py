"""A model at a URI, which vLLM allows only its own loaders. It gets a folder without the weights instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from raywei.contracts.text import folded
from raywei.integrations.vllm.options import EXTRA, SOURCE, Options
from raywei.runtime.outside.uris import Uri, as_source
from raywei.settings import Settings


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


def small_files(uri: Uri, settings: Settings) -> str:
    """A local folder with the config and the tokenizer. Nodes with the same cache folder get the same path."""
    from raywei.models.request import memo_from
    from raywei.sources.mirror import MirrorFolder

    folder = MirrorFolder(uri, "", memo_from(settings))
    try:
        return folder.fetch_small()
    finally:
        folder.close()


def _localise(arguments: Any, uri: Uri) -> None:
    extra = getattr(arguments, EXTRA) or {}
    folder = small_files(uri, Options.split(extra)[0].settings)
    if as_source(arguments.tokenizer) == uri:
        arguments.tokenizer = folder
    arguments.model, arguments.served_model_name = folder, arguments.served_model_name or str(uri)
    setattr(arguments, EXTRA, extra | {SOURCE: uri})
