"""Ray Serve LLM: a config that uses raywei, and the models that a Serve YAML deploys. It imports neither."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
from typing import Any, TypeVar

from raywei.contracts.failures import bad_argument
from raywei.contracts.text import folded
from raywei.integrations.vllm.options import Options
from raywei.integrations.vllm.prewarm import EngineLoader
from raywei.runtime.outside.uris import as_source
from raywei.settings import read_yaml

LLMConfig = TypeVar("LLMConfig")


def for_serve(llm_config: LLMConfig, **options: Any) -> LLMConfig:
    """A copy of a `ray.serve.llm.LLMConfig` whose engines load through raywei.

    `options` are the loader's: raywei's settings, `stage` and `compile_cache`.
    """
    given: Any = llm_config
    if not isinstance(getattr(given, "engine_kwargs", None), dict):
        raise bad_argument(f"for_serve takes a ray.serve.llm.LLMConfig, not {llm_config!r:.80}.")
    if unknown := Options.split(options)[1]:
        raise bad_argument(f"for_serve has no option {min(unknown)}.")
    # Built anew, since a config remembers the engine config that it has derived.
    fields = {name: getattr(given, name) for name in given.model_fields_set}
    fields["engine_kwargs"] = _with_raywei(given.engine_kwargs, options)
    if "://" in str(getattr(source := given.model_loading_config.model_source, "bucket_uri", source)):
        fields["callback_config"] = _with_mirror_callback(given.callback_config)
    return type(given)(**fields)  # type: ignore[no-any-return]


def _with_mirror_callback(config: Any) -> Any:
    from raywei.integrations.vllm.mirror import MirrorCallback

    theirs = (
        pkgutil.resolve_name(config.callback_class) if isinstance(config.callback_class, str) else config.callback_class
    )
    if issubclass(theirs, MirrorCallback):
        return config
    both = MirrorCallback if issubclass(MirrorCallback, theirs) else type(theirs.__name__, (MirrorCallback, theirs), {})
    return dataclasses.replace(config, callback_class=both)


def _with_raywei(arguments: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    if (other := folded(arguments.get("load_format", "auto"))) not in ("auto", "raywei"):
        raise bad_argument(f"load_format is {other} already, and raywei stands in only for the default loader.")
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
    if "remote" in plain:
        plain["remote"] = as_source(plain["remote"])  # so that vLLM's log does not show its keys
    extra = (arguments.get("model_loader_extra_config") or {}) | plain
    return arguments | {"load_format": "raywei", "model_loader_extra_config": extra}


def read_serve_config(path: str) -> list[EngineLoader]:
    """Of every model in it whose `load_format` is raywei."""
    loaders = []
    try:
        for application in read_yaml(path, "The Serve config").get("applications") or ():
            arguments = application.get("args") or {}
            single = [
                arguments[name] for name in ("llm_config", "prefill_config", "decode_config") if name in arguments
            ]
            for config in [*arguments.get("llm_configs", ()), *single]:
                if isinstance(config, str):
                    beside = os.path.join(os.path.dirname(path), config)
                    config = read_yaml(beside if os.path.exists(beside) else config, "The LLM config")
                engine = config.get("engine_kwargs") or {}
                if folded(engine.get("load_format")) == "raywei":  # vLLM takes any case
                    Options.split(engine.get("model_loader_extra_config") or {})  # before an engine is started
                    loaders.append(_loader_of(config, application.get("runtime_env") or {}))
    except (AttributeError, KeyError, TypeError) as fault:
        raise bad_argument(f"{path} is not a config of Serve LLM: {type(fault).__name__}: {fault}.") from None
    if not loaders:
        raise bad_argument(f"No model in {path} has `load_format: raywei` among its engine_kwargs.")
    return loaders


def _loader_of(config: dict[str, Any], outer: dict[str, Any]) -> EngineLoader:
    model = config["model_loading_config"]
    source = model.get("model_source") or model["model_id"]
    source = as_source(source if isinstance(source, str) else source.get("bucket_uri") or model["model_id"])
    inner, gpus = config.get("runtime_env") or {}, _gpus_per_rank(config)
    variables = {"VLLM_RAY_PER_WORKER_GPUS": str(gpus)} if 0 < gpus < 1 else {}
    variables |= (outer.get("env_vars") or {}) | (inner.get("env_vars") or {})
    environment, accelerator = outer | inner | {"env_vars": variables}, config.get("accelerator_type")
    accelerator = "A10G" if accelerator == "A10" else accelerator  # as Serve reads it
    return EngineLoader(model["model_id"], source, config["engine_kwargs"], gpus, accelerator, environment)


def _gpus_per_rank(config: dict[str, Any]) -> float:
    if (config.get("accelerator_config") or {}).get("kind") == "cpu":
        return 0
    group = config.get("placement_group_config") or {}
    bundles = group.get("bundles") or [group.get("bundle_per_worker") or {"GPU": 1}]
    return float(min(1, max(bundle.get("GPU", 0) for bundle in bundles)))
