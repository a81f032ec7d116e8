"""A prewarm's loader for vLLM: one real engine, started in a placement group and then released."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from raywei.checkpoint.request import whole_number
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.contracts.parallel import MAX_TP_SIZE
from raywei.integrations.results import LoadResult
from raywei.integrations.vllm.heartbeat import following_workers
from raywei.integrations.vllm.options import EXTRA, SOURCE
from raywei.integrations.vllm.uris import small_files
from raywei.prewarming.tasks import Placement
from raywei.prewarming.worker_pool import WorkerPool
from raywei.settings import Settings, read_settings
from raywei.sources.uris import Uri
from raywei.transfer.remote_store import remote_uri

_MULTIPROCESSING = "VLLM_ENABLE_V1_MULTIPROCESSING"
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")


@dataclasses.dataclass(frozen=True)
class EngineLoader:
    name: str
    source: str
    arguments: dict[str, Any] = dataclasses.field(repr=False)
    gpus: float | None = None  # for each rank. None is one if any node to warm has one
    accelerator: str | None = None
    runtime_env: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in (*_SIZES, "data_parallel_size"):
            if not 1 <= (size := whole_number(name, self.arguments.get(name, 1))) <= MAX_TP_SIZE:
                raise bad_argument(f"{name} must be from 1 to {MAX_TP_SIZE:,}, not {size}.")
        if not isinstance(extra := self.arguments.get(EXTRA) or {}, dict):
            raise bad_argument(f"{EXTRA} must be a mapping, not {extra!r:.80}.")

    def run(self, settings: Settings, pool: WorkerPool | None, placement: Placement | None) -> LoadResult:
        if pool is None or placement is None:
            return self._start_engine(False, settings)
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes, selectors = placement
        gpus = float(any(node.resources.get("GPU") for node in nodes)) if self.gpus is None else self.gpus
        # A serving cluster has no whole CPU to spare.
        bundle, ranks = ({"GPU": gpus}, self._ranks) if gpus else ({"CPU": 0.001}, 1)
        bundle |= {f"accelerator_type:{self.accelerator}": 0.001} if self.accelerator else {}
        bundle |= {
            name: 0.001 for selector in selectors for name in selector.resources if name not in (*bundle, "memory")
        }
        labels = {name: value for selector in selectors for name, value in selector.labels.items()}
        group = placement_group([bundle] * ranks, "PACK", bundle_label_selector=[labels] * ranks if labels else None)
        try:
            if not group.wait(settings.timeout_seconds):
                message = f"The cluster had no room for {ranks} of {bundle} within {settings.timeout_seconds:g} s."
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCTION_TIMEOUT, message, retryable=True)
            inside = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
            options = {"num_cpus": 0, "scheduling_strategy": inside, "runtime_env": self.runtime_env}
            with pool.group(1, options, "The engine") as run:
                made: LoadResult = run([functools.partial(self._start_engine, gpus > 0)])[0]
            return made
        finally:
            remove_placement_group(group)

    @property
    def _ranks(self) -> int:
        return math.prod(int(self.arguments.get(name, 1)) for name in _SIZES)

    def _start_engine(self, on_ray: bool, settings: Settings) -> LoadResult:
        """Start an engine, and return what it loaded. `on_ray` makes its workers actors, as Serve does on GPUs."""
        ours = {"mode": "required", "carrier": "file", "timeout_seconds": settings.timeout_seconds}
        if settings.remote:
            ours |= {"remote": remote_uri(settings.remote), "remote_on_miss": settings.remote_on_miss}
        if settings.root != read_settings().root:  # otherwise each worker has its own node's
            ours["root"] = str(settings.root)
        with _engine_in_this_process(), following_workers() as heartbeat_key:
            try:
                import vllm
            except ImportError as fault:
                raise bad_argument(f"vLLM cannot be imported ({fault}). Run `pip install 'raywei[vllm]'`.") from None
            extra = (self.arguments.get(EXTRA) or {}) | ours | {"raywei_heartbeat_key": heartbeat_key}
            model = self.source
            if isinstance(model, Uri):
                model, extra = small_files(model, settings), extra | {SOURCE: model}
            arguments = {"load_format": "raywei", EXTRA: extra} | (
                {"distributed_executor_backend": "ray"} if on_ray else {}
            )
            try:
                engine = vllm.LLM(model, **self._for_one_replica(vllm, model) | arguments)
            except HostWeightError:
                raise
            except Exception as fault:
                message = f"vLLM did not start: {type(fault).__name__}: {fault}"
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
            try:
                parts: list[LoadResult] = engine.collective_rpc("raywei_made")
            finally:
                engine.llm_engine.engine_core.shutdown()
        return LoadResult({where: how for part in parts for where, how in part.outcomes.items()}, parts[0].readings)

    def _for_one_replica(self, vllm: Any, model: str) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if not name.startswith("data_parallel")}
        if self.gpus is not None:  # Serve's engine_kwargs also hold its HTTP front end's
            known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
            arguments = {name: value for name, value in arguments.items() if name in known}
        is_dp = self.arguments.get("data_parallel_size", 1) > 1
        if is_dp and vllm.EngineArgs(model, **arguments).create_model_config().is_moe:
            raise bad_argument("A prewarm cannot split experts over DP ranks. Deploy once, and then use --all.")
        return arguments


@contextlib.contextmanager
def _engine_in_this_process() -> Iterator[None]:
    """Run the engine core in this process, so that its errors arrive here. The caller's own engines are unaffected."""
    before = os.environ.get(_MULTIPROCESSING)
    os.environ[_MULTIPROCESSING] = "0"
    try:
        yield
    finally:
        os.environ.pop(_MULTIPROCESSING) if before is None else os.environ.update({_MULTIPROCESSING: before})
        if envs := sys.modules.get("vllm.envs"):  # an engine freezes vLLM's view of the environment
            envs.disable_envs_cache()
