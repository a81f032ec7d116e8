"""The callback that keeps Serve LLM from downloading a bucket mirror's weights to every node."""

from __future__ import annotations

from typing import Any

from ray.llm._internal.common.callbacks.base import CallbackBase
from ray.llm._internal.common.utils.download_utils import NodeModelDownloadable

from raywei.contracts.text import folded
from raywei.integrations.vllm.options import EXTRA, SOURCE
from raywei.sources.uris import Uri, is_readable


class MirrorCallback(CallbackBase):
    """Makes Serve download only the config and tokenizer. raywei's loader gets the weights, if no node has them."""

    async def on_before_node_init(self) -> None:
        config: Any = self.llm_config
        engine = config.get_engine_config()
        uri = engine.mirror_config and engine.mirror_config.bucket_uri
        if uri and is_readable(uri) and folded(config.engine_kwargs.get("load_format")) == "raywei":
            self.ctx.worker_node_download_model = NodeModelDownloadable.EXCLUDE_SAFETENSORS
            for arguments in (config.engine_kwargs, engine.engine_kwargs):
                arguments[EXTRA] = (arguments.get(EXTRA) or {}) | {SOURCE: Uri(uri)}
        await super().on_before_node_init()
