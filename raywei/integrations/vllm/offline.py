"""Starting an engine on a Hub model whose small files are cached, while the Hub does not answer."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raywei.contracts.failures import FailureCode, HostWeightError
from raywei.contracts.text import folded

log = logging.getLogger("vllm.raywei")


def survive_hub_outages(engine_arguments: Any) -> None:
    """Patch vLLM's `EngineArgs`. It changes nothing for another load format."""
    create = engine_arguments.create_engine_config

    @functools.wraps(create)
    def prepare_and_create(self: Any, *arguments: Any, **options: Any) -> Any:
        if folded(self.load_format) == "raywei":
            _supply_headers()
            _use_snapshots(self)
        return create(self, *arguments, **options)

    engine_arguments.create_engine_config = prepare_and_create


def headers_for(model_config: Any) -> str | None:
    """Return the checkpoint's tensor headers, packed, if vLLM has read them to settle this config.

    It does so for tied embeddings, some quantisations and a missing dtype. A node with neither the Hub nor the weights
    would otherwise build another model, which has another key.
    """
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    from raywei.sources.hub_headers import pack_headers

    model, revision = model_config.model, model_config.revision
    written = get_hf_file_to_dict("config.json", model, revision) or {}
    has_dtype = written.get("dtype") or written.get("torch_dtype")
    if has_dtype and not (model_config.quantization or model_config.word_embeddings_untied_by_checkpoint):
        return None
    return pack_headers(found) if (found := get_safetensors_params_metadata(model, revision=revision)) else None


@functools.cache
def _supply_headers() -> None:
    from vllm.transformers_utils import config

    from raywei.sources.hub_headers import read_headers

    read: Callable[[Path], dict[str, Any]] = config._read_safetensors_metadata_in_dir
    config._read_safetensors_metadata_in_dir = lambda folder: read_headers(str(folder)) or read(folder)


def _use_snapshots(arguments: Any) -> None:
    """Do what vLLM does under HF_HUB_OFFLINE. It would otherwise stop at the first file that it cannot ask about."""
    model, revision, token = arguments.model, arguments.revision, arguments.hf_token
    arguments.model = _snapshot_in_outage(model, revision, token)
    if arguments.model != model:
        arguments.served_model_name = arguments.served_model_name or model
    of_tokenizer = arguments.tokenizer_revision or (revision if arguments.tokenizer == model else None)
    arguments.tokenizer = _snapshot_in_outage(arguments.tokenizer, of_tokenizer, token)
    arguments.hf_config_path = _snapshot_in_outage(arguments.hf_config_path, revision, token)
    if isinstance(draft := arguments.speculative_config, dict) and "/" in str(draft.get("model")):
        arguments.speculative_config = draft | {
            "model": _snapshot_in_outage(draft["model"], draft.get("revision"), token)
        }


def _snapshot_in_outage(name: Any, revision: str | None, token: Any) -> Any:
    from huggingface_hub import try_to_load_from_cache

    from raywei.sources import hub_api
    from raywei.sources.checkpoint import is_hub_id

    if not is_hub_id(name) or hub_api.offline_reason(hub_api.Access()):
        return name
    signs = ("config.json", "params.json", "tokenizer_config.json")
    cached = (try_to_load_from_cache(name, sign, revision=revision) for sign in signs)
    if (path := next((one for one in cached if isinstance(one, str)), None)) is None:
        return name
    try:
        hub_api.resolve_commit(name, revision or "main", token, is_warm=True)
    except HostWeightError as error:
        if error.failure.code is FailureCode.REMOTE_UNAVAILABLE:
            log.warning("raywei starts on the cached files of %s: %s", name, error)
            return os.path.dirname(path)
    return name
