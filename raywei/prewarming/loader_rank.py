"""One rank of a prewarm's loader: from plain options to the call that the user will make."""

from __future__ import annotations

import datetime
import importlib
import os
import socket
import time
from typing import Any

import torch

from raywei.checkpoint.conversion import parse_dtype
from raywei.cluster import ray_private
from raywei.common.activity import counted_as_progress
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import bad_argument, bad_source
from raywei.integrations.call import LoadCall, LoadContext
from raywei.integrations.huggingface.pretrained import adapter_for, load_whole
from raywei.integrations.library import is_pipeline
from raywei.integrations.results import LoadResult
from raywei.prewarming.options import LibraryLoader
from raywei.prewarming.source_files import changed_since
from raywei.runtime.attempt_log import prewarming
from raywei.runtime.shared_metadata import metadata_of
from raywei.runtime.stores import store_from
from raywei.settings import Settings

_INDEX = "model_index.json"
_QUANTIZATIONS = {"int8": "Int8WeightOnlyConfig", "fp8": "Float8WeightOnlyConfig"}

dist: Any = torch.distributed
_hosted: list[Any] = []  # rank 0's store


def start_rendezvous(size: int) -> tuple[str, int]:
    """Start rank 0's TCPStore on the node's own address, since torch would listen on all addresses."""
    import ray.util

    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    _hosted.append(dist.TCPStore(host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()))
    return host, port


@prewarming()
def load_rank(loader: LibraryLoader, rank: int, address: tuple[str, int] | None, settings: Settings) -> LoadResult:
    context = LoadContext(settings.model_copy(update={"mode": RuntimeMode.REQUIRED, "carrier": "file"}))
    started, environment = time.time(), loader.environment()
    with counted_as_progress(f"Starting {loader.library}"):
        call = _call(loader, context)
    if address is not None:
        patience = datetime.timedelta(seconds=settings.timeout_seconds)
        store = _hosted[0] if rank == 0 else dist.TCPStore(*address, loader.tp_size, timeout=patience)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(loader.tp_size), LOCAL_RANK="0")  # it sees one GPU at most
        dist.init_process_group(store=store, rank=rank, world_size=loader.tp_size, timeout=patience)
        call = call.changed(**_tensor_parallel(loader, call))
    adapter = adapter_for(call, context, call.kwargs.get("lora"), call.kwargs.get("lora_scale", 1.0))
    with context.downloads:
        made = load_whole(call.changed("lora", "lora_scale"), context, adapter).report
    node, reports = ray_private.connected_node(), made.components.values() or [made]
    outcomes = {(node, report.identity.key): report.outcome for report in reports if report.identity}
    readings = tuple(source.reading() for source in context.sources)
    return LoadResult(outcomes, readings, None if changed_since(started, readings) else environment)


def _call(loader: LibraryLoader, context: LoadContext) -> LoadCall:
    library, call = _imported(loader.library), LoadCall(None, loader.source, (), loader.kwargs)
    folder = call.open(context, metadata_of(store_from(context.settings)[1]), {}).folder
    has_index = loader.library == "diffusers" and folder.has(_INDEX)
    if loader.kwargs.get("gguf_file"):  # whose header has the config
        config: dict[str, Any] = {"architectures": ["AutoModelForCausalLM"]}
    elif has_index or folder.has("config.json"):
        config = folder.read_json(_INDEX if has_index else "config.json")
    else:
        raise bad_source(f"{folder.label} has no config.json, so {loader.library} cannot load it.")
    cls = loader.cls or config.get("_class_name") or next(iter(config.get("architectures") or ()), None)
    if not isinstance(cls, type):
        if not isinstance(cls, str):
            raise bad_argument(f"{folder.label} does not say which class it was saved from. Name the class.")
        module, _, name = cls.rpartition(".")
        if (cls := getattr(_imported(module) if module else library, name, None)) is None:
            raise bad_argument(f"{module or loader.library} has no class {name}. Name the class that loads it.")

    kwargs = dict(loader.kwargs)
    for name in {"dtype", "torch_dtype"} & kwargs.keys():
        kwargs[name] = _dtype(kwargs[name])
    if isinstance(kwargs.get("device_map"), int | torch.device) or str(kwargs.get("device_map")).startswith("cuda:"):
        kwargs["device_map"] = torch.device(kwargs["device_map"]).type  # the key has no more, and Ray chose the GPU
    if isinstance(quantization := kwargs.get("quantization_config"), str | dict):
        kwargs["quantization_config"] = _quantization(quantization, library, config if is_pipeline(cls) else None)
    return LoadCall(cls, loader.source, (), kwargs)


def _dtype(given: Any) -> Any:
    if isinstance(given, dict):
        return {name: _dtype(value) for name, value in given.items()}
    return dtype.torch if given != "auto" and (dtype := parse_dtype(given)) else given


def _quantization(given: Any, library: Any, index: dict[str, Any] | None) -> Any:
    if index is None:
        if not isinstance(given, str) or given not in _QUANTIZATIONS:
            raise bad_argument(f"quantization_config must be int8, fp8 or a config object, not {given!r:.80}.")
        return library.TorchAoConfig(getattr(_imported("torchao.quantization"), _QUANTIZATIONS[given])())
    if not isinstance(given, dict) or not all(isinstance(index.get(name), list) for name in given):
        raise bad_argument("A pipeline's quantization_config names its models, as in {transformer: int8}.")
    owners = {name: _imported("transformers") if index[name][0] == "transformers" else library for name in given}
    configs = {name: _quantization(kind, owners[name], None) for name, kind in given.items()}
    return library.PipelineQuantizationConfig(quant_mapping=configs)


def _tensor_parallel(loader: LibraryLoader, call: LoadCall) -> dict[str, Any]:
    if loader.library == "transformers":
        return {"distributed_config": {"tp_size": loader.tp_size, "tp_plan": loader.tp_plan or "auto"}}
    if is_pipeline(call.cls):
        raise bad_argument("diffusers splits a model by TP, and not a pipeline. Name the model's subfolder.")
    if not torch.accelerator.is_available():  # diffusers refuses a CPU, on which it works; this process is raywei's
        torch.accelerator.device_count = lambda: 1
        tensor_parallel = _imported("diffusers.hooks.tensor_parallel")
        tensor_parallel._SUPPORTED_TP_DEVICES = (*tensor_parallel._SUPPORTED_TP_DEVICES, "cpu")
    return {"parallel_config": _imported("diffusers").TensorParallelConfig(loader.tp_size)}


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as fault:
        package = name.partition(".")[0]
        wanted = f"'raywei[{package}]'" if package in ("transformers", "diffusers") else package
        raise bad_argument(
            f"{socket.gethostname()} cannot import {name} ({fault}). Run `pip install {wanted}`."
        ) from None
