"""`raywei.for_serve`, which makes a Ray Serve LLM config use raywei. Importing this needs neither Serve nor vLLM."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
from typing import Any, TypeVar

from raywei.contracts.failures import bad_argument
from raywei.contracts.text import folded
from raywei.integrations.vllm.options import Options
from raywei.sources.uris import as_source

LLMConfig = TypeVar("LLMConfig")


def for_serve(llm_config: LLMConfig, **options: Any) -> LLMConfig:
    """A copy of a `ray.serve.llm.LLMConfig` whose engines load through raywei, and which takes rollouts.

    `options` are the loader's: raywei's settings, `stage` and `compile_cache`.
    """
    given: Any = llm_config
    if not isinstance(getattr(given, "engine_kwargs", None), dict):
        raise bad_argument(f"for_serve takes a ray.serve.llm.LLMConfig, not {llm_config!r:.80}.")
    # Built anew, since a config remembers the engine config that it has derived.
    fields = {name: getattr(given, name) for name in given.model_fields_set}
    fields["engine_kwargs"] = with_raywei(given.engine_kwargs, options, "for_serve")
    if "://" in str(getattr(source := given.model_loading_config.model_source, "bucket_uri", source)):
        fields["callback_config"] = _with_mirror_callback(given.callback_config)
    fields["server_cls"] = _with_rollouts(given.server_cls)
    return type(given)(**fields)  # type: ignore[no-any-return]


def _with_rollouts(theirs: Any) -> Any:
    from raywei.integrations.vllm.server import LLMServer, ServeLLMServer

    if theirs is None or issubclass(LLMServer, theirs):
        return LLMServer
    if issubclass(theirs, LLMServer) or not issubclass(theirs, ServeLLMServer):  # the latter has no vLLM engine
        return theirs
    return type(theirs.__name__, (LLMServer, theirs), {})


def _with_mirror_callback(config: Any) -> Any:
    from raywei.integrations.vllm.mirror import MirrorCallback

    theirs = (
        pkgutil.resolve_name(config.callback_class) if isinstance(config.callback_class, str) else config.callback_class
    )
    if issubclass(theirs, MirrorCallback):
        return config
    both = MirrorCallback if issubclass(MirrorCallback, theirs) else type(theirs.__name__, (MirrorCallback, theirs), {})
    return dataclasses.replace(config, callback_class=both)


def with_raywei(arguments: dict[str, Any], options: dict[str, Any], caller: str) -> dict[str, Any]:
    """Return vLLM's engine arguments with raywei as the loader, and with its `options`."""
    if unknown := Options.split(options)[1]:
        raise bad_argument(f"{caller} has no option {min(unknown)}.")
    if (other := folded(arguments.get("load_format", "auto"))) not in ("auto", "raywei"):
        raise bad_argument(f"load_format is {other} already, and raywei stands in only for the default loader.")
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
    if "remote" in plain:
        plain["remote"] = as_source(plain["remote"])  # so that vLLM's log does not show its keys
    extra = (arguments.get("model_loader_extra_config") or {}) | plain
    return arguments | {"load_format": "raywei", "model_loader_extra_config": extra}
