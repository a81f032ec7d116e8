"""The vLLM engines that a Serve YAML or an `LLMConfig` deploys. It imports neither Serve nor vLLM."""

from __future__ import annotations

import logging
import os
from typing import Any

from raywei.contracts.failures import bad_argument
from raywei.contracts.serve_yaml import llm_configs_in
from raywei.contracts.text import brief, folded
from raywei.integrations.vllm.options import EXTRA, Options
from raywei.prewarming.engine_loader import EngineLoader
from raywei.settings import read_yaml
from raywei.sources.hub_api import Token, own_token
from raywei.sources.uris import as_source

log = logging.getLogger("raywei")

_FIELDS = ("model_loading_config", "runtime_env", "accelerator_type", "accelerator_config", "placement_group_config")


def read_serve_config(path: str, token: Token = None) -> list[EngineLoader]:
    """Return a loader for each model in the config whose `load_format` is raywei."""
    loaders, others = [], 0
    if "applications" not in (content := read_yaml(path, "The Serve config")):
        raise bad_argument(
            f"{path} has no `applications:`. Give the file that `serve deploy` takes, or a RayService's serveConfigV2."
        )
    try:
        for application, holder, place in llm_configs_in(content):
            if isinstance(config := holder[place], str):
                beside = os.path.join(os.path.dirname(os.path.expanduser(path)), config)
                config = read_yaml(beside if os.path.exists(beside) else config, "The LLM config")
            engine = config.get("engine_kwargs") or {}
            if folded(engine.get("load_format")) == "raywei":  # vLLM takes any case
                Options.split(engine.get(EXTRA) or {})  # before an engine is started
                loaders.append(_loader_of(config, application.get("runtime_env") or {}, token))
            else:
                others += 1
    except (AttributeError, KeyError, TypeError) as fault:
        raise bad_argument(f"{path} is not a config of Serve LLM: {type(fault).__name__}: {fault}.") from None
    if not loaders:
        raise bad_argument(f"No model in {path} has `load_format: raywei` among its engine_kwargs.")
    if others:
        log.warning("raywei leaves out %d of the models in %s, for want of `load_format: raywei`.", others, path)
    return loaders


def is_llm_config(given: object) -> bool:
    """Whether it is a `ray.serve.llm.LLMConfig`, or a list that begins with one."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    return hasattr(first, "model_loading_config")


def loaders_of(given: Any, token: Token) -> list[EngineLoader]:
    """Return a loader for an `LLMConfig`, or for each in a list. As in Serve, it gets this process's token."""
    loaders = []
    for config in given if isinstance(given, list | tuple) else [given]:
        if not hasattr(config, "model_loading_config"):
            raise bad_argument(f"A list of LLMConfigs cannot hold {brief(config)}.")
        if folded(config.engine_kwargs.get("load_format")) != "raywei":
            raise bad_argument(f"{config.model_id} does not load through raywei. Pass it through raywei.for_serve.")
        Options.split(config.engine_kwargs.get(EXTRA) or {})
        fields = {name: getattr(config, name) for name in _FIELDS}
        plain = {name: one.model_dump() if hasattr(one, "model_dump") else one for name, one in fields.items()}
        loaders.append(_loader_of(plain | {"engine_kwargs": dict(config.engine_kwargs)}, {}, own_token(token)))
    return loaders


def _loader_of(config: dict[str, Any], outer: dict[str, Any], token: Token) -> EngineLoader:
    model = config["model_loading_config"]
    source = model.get("model_source") or model["model_id"]
    source = as_source(source if isinstance(source, str) else source.get("bucket_uri") or model["model_id"])
    inner, gpus = config.get("runtime_env") or {}, _gpus_per_rank(config)
    variables = {"VLLM_RAY_PER_WORKER_GPUS": str(gpus)} if 0 < gpus < 1 else {}
    variables |= (outer.get("env_vars") or {}) | (inner.get("env_vars") or {})
    environment, accelerator = outer | inner | {"env_vars": variables}, config.get("accelerator_type")
    accelerator = "A10G" if accelerator == "A10" else accelerator  # as Serve reads it
    arguments = ({} if token is None or "HF_TOKEN" in variables else {"hf_token": token}) | config["engine_kwargs"]
    return EngineLoader(model["model_id"], source, arguments, gpus, accelerator, environment)


def _gpus_per_rank(config: dict[str, Any]) -> float:
    if (config.get("accelerator_config") or {}).get("kind") == "cpu":
        return 0
    group = config.get("placement_group_config") or {}
    bundles = group.get("bundles") or [group.get("bundle_per_worker") or {"GPU": 1}]
    return float(min(1, max(bundle.get("GPU", 0) for bundle in bundles)))
