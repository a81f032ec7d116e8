"""vLLM's entry point, which runs in each of its processes."""

import functools
import sys

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import register_model_loader

from raywei.cluster import ray_private
from raywei.integrations.vllm.loader import RayweiLoader
from raywei.integrations.vllm.offline import survive_hub_outages
from raywei.integrations.vllm.uris import accept_uris
from raywei.settings import export_engine_address


@functools.cache
def register() -> None:
    register_model_loader("raywei")(RayweiLoader)
    accept_uris(EngineArgs)
    survive_hub_outages(EngineArgs)
    if node := ray_private.connected_node():  # the engine's subprocesses would have no way to find this cluster
        export_engine_address(sys.modules["ray"].get_runtime_context().gcs_address, node)
