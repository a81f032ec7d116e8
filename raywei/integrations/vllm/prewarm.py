"""A prewarm's loader for vLLM: one real engine, started in a placement group and then released."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.models.fleet import Fleet
from raywei.models.heartbeat import counted_as_progress
from raywei.models.orders import Placement
from raywei.models.warmed import Made
from raywei.settings import Settings, read_settings

_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


@dataclasses.dataclass(frozen=True)
class EngineLoader:
    name: str
    source: str
    arguments: dict[str, Any] = dataclasses.field(repr=False)
    on_gpus: bool | None = None  # None: if any node to warm has one
    accelerator: str | None = None
    runtime_env: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def run(self, settings: Settings, fleet: Fleet | None, placement: Placement | None) -> Made:
        if fleet is None or placement is None:
            return self._start_engine(False, settings)
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes, selectors = placement
        on_gpus = any(node.resources.get("GPU") for node in nodes) if self.on_gpus is None else self.on_gpus
        # A serving cluster has no whole CPU to spare.
        bundle, ranks = ({"GPU": 1.0}, self._ranks) if on_gpus else ({"CPU": 0.001}, 1)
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
            with fleet.crew(1, options, "The engine") as run:
                made: Made = run([functools.partial(self._start_engine, on_gpus)])[0]
            return made
        finally:
            remove_placement_group(group)

    @property
    def _ranks(self) -> int:
        return functools.reduce(lambda ranks, name: ranks * int(self.arguments.get(name, 1)), _SIZES, 1)

    def _start_engine(self, on_ray: bool, settings: Settings) -> Made:
        """`on_ray` makes its workers actors, as Serve does on GPUs."""
        ours = {"mode": "required", "carrier": "file", "timeout_seconds": settings.timeout_seconds}
        if settings.root != read_settings().root:  # otherwise each worker has its own node's
            ours["root"] = str(settings.root)
        extra = (self.arguments.get("model_loader_extra_config") or {}) | ours
        arguments = self.arguments | {"load_format": "raywei", "model_loader_extra_config": extra}
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a failure's cause arrives here
        with counted_as_progress("Starting vLLM", children=True):
            try:
                import vllm
            except ImportError as fault:
                raise bad_argument(f"vLLM cannot be imported ({fault}). Run `pip install 'raywei[vllm]'`.") from None
            # Serve's engine_kwargs also hold its HTTP front end's.
            known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
            arguments = {n: v for n, v in arguments.items() if n in known or self.on_gpus is None}
            try:
                engine = vllm.LLM(
                    self.source, **arguments | ({"distributed_executor_backend": "ray"} if on_ray else {})
                )
            except HostWeightError:
                raise
            except Exception as fault:
                message = f"vLLM did not start: {type(fault).__name__}: {fault}"
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
            parts: list[Made] = engine.collective_rpc("raywei_made")
            engine.llm_engine.engine_core.shutdown()
        return Made({where: how for part in parts for where, how in part.outcomes.items()}, parts[0].readings)
