"""The vLLM engines that a Serve YAML deploys. It imports neither Serve nor vLLM."""

from __future__ import annotations

import os
from typing import Any

from raywei.contracts.failures import bad_argument
from raywei.contracts.text import folded
from raywei.integrations.vllm.options import Options
from raywei.prewarming.engine_loader import EngineLoader
from raywei.settings import read_yaml
from raywei.sources.uris import as_source


def read_serve_config(path: str) -> list[EngineLoader]:
    """Return a loader for each model in the config whose `load_format` is raywei."""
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
