"""Making vLLM's compile hash name a model by its source, and not by the folder that a node has for it.

That folder differs between a prewarm and Serve's bucket mirror, between nodes, and with HF_HUB_OFFLINE.
"""

from __future__ import annotations

import functools
from typing import Any

from raywei.integrations.vllm.source import Source
from raywei.store.labels import SourceName

_factors: dict[str, dict[str, str]] = {}  # by the folder


def hash_by_source(model_config: Any, uri: str | None) -> None:
    """Call it in a worker before the model is built. `uri` is that of the weights, if the model's folder has none."""
    source = Source.of(model_config.model, model_config.revision)
    if uri:  # a name's versions share their compiled code, as a branch's commits do
        _factors[model_config.model] = {"model": SourceName(str(uri)).model}
    elif source.snapshot:
        _factors[model_config.model] = {"model": source.name, "revision": model_config.revision or "main"}
    else:
        return
    _patch(model_config.__class__)


@functools.cache
def _patch(config_class: Any) -> None:
    factors = config_class.compile_factors
    config_class.compile_factors = lambda self: factors(self) | _factors.get(self.model, {})
