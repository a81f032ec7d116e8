"""Loading a real vLLM model in this process, as a worker does, with no engine around it."""

import contextlib
import copy
import functools
import tempfile

import cpu_shim_worker  # it patches torch and vLLM, as in a worker
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

import raywei
from raywei.memory.views import as_bytes
from testkit.vllm_engine import ARGUMENTS


@functools.cache
def join_world():
    """Returns the folder of the world's store, which the cache keeps alive."""
    folder = tempfile.TemporaryDirectory()
    init_distributed_environment(1, 0, f"file://{folder.name}/world", 0, "gloo")
    return folder


@contextlib.contextmanager
def configured(model, **arguments):
    _ROPE_DICT.clear()  # or the models of one process would share these modules
    config = EngineArgs(str(model), **ARGUMENTS | arguments).create_engine_config()
    with set_current_vllm_config(config):
        join_world()
        destroy_model_parallel()  # since only a MoE model's config makes an expert-parallel group
        ensure_model_parallel_initialized(1, 1)
        yield config


class Loaded:
    def __init__(self, **arguments):
        with configured(**arguments) as self.config:
            self.model = get_model(vllm_config=self.config)
            if self.config.speculative_config:
                self.draft = copy.copy(self)
                self.draft.model = cpu_shim_worker.load_draft(self.model, self.config)

    @property
    def report(self):
        return raywei.report(self.model)

    @property
    def how(self):
        return self.report.outcome, self.report.identity and self.report.identity.representation.name

    @property
    def weights(self):
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        for task, pooler in getattr(getattr(self.model, "pooler", None), "poolers_by_task", {}).items():
            tensors += pooler.named_parameters(task)
        return {name: (t.dtype, t.shape, t.stride(), hash(as_bytes(t.data).numpy().tobytes())) for name, t in tensors}

    def reload(self, path=None):
        with set_current_vllm_config(self.config), torch.no_grad():
            reload_weights(self.config, self.model, None, path and str(path), True)


def by_default(checkpoint, **arguments):
    return Loaded(**checkpoint | arguments)


def cached(checkpoint, options=None, **arguments):
    extra = checkpoint.get("model_loader_extra_config", {}) | (options or {})
    return Loaded(**checkpoint | arguments | {"load_format": "raywei", "model_loader_extra_config": extra})


class Runner:
    """vLLM's own method, and what it calls."""

    reload_weights = StandaloneCPUModelRunner.reload_weights
    reset_encoder_cache = reset_mm_cache = reset_lora_state = execute_model = lambda self: None

    def get_model(self):
        return self.model


class Serving(Loaded):
    """A model with a worker, which raywei finds on the stack and gives its methods."""

    reload_weights, _kv_cache_reclaimable, rank = Worker.reload_weights, False, 0

    def __init__(self, checkpoint, options=None, **arguments):
        extra = {"compile_cache": False} | (options or {})
        arguments = checkpoint | arguments | {"load_format": "raywei", "model_loader_extra_config": extra}
        with configured(**arguments) as self.config:
            self.vllm_config, self.model_runner = self.config, Runner()
            self.model = self.model_runner.model = get_model(vllm_config=self.config)
            self.model_runner.vllm_config = self.config
            if self.config.speculative_config:
                self.draft = Loaded.__new__(Loaded)
                self.draft.model = cpu_shim_worker.load_draft(self.model, self.config)
        self.compile_or_warm_up_model()

    def compile_or_warm_up_model(self):
        pass

    def get_model(self):
        return self.model

    def reload(self, path=None):
        self.reload_weights(weights_path=path and str(path))
