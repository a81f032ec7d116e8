"""A prewarm's options for one source, and running a library's loader for them. The driver imports no library."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from raywei.checkpoint.conversion import parse_dtype
from raywei.checkpoint.request import CheckpointRequest
from raywei.cluster.nodes import Node
from raywei.contracts.failures import bad_argument
from raywei.contracts.parallel import Parallel, served_tp_size
from raywei.contracts.text import folded
from raywei.integrations.huggingface.lora_entries import parse_lora, with_sources
from raywei.integrations.results import LoadResult
from raywei.prewarming.engine_loader import EngineLoader
from raywei.prewarming.environment import describe_environment
from raywei.prewarming.tasks import Placement, PrewarmTask, absolute, source_name
from raywei.prewarming.worker_pool import WorkerPool
from raywei.settings import Settings, precision_overrides
from raywei.sources import hub_api

LIBRARIES = ("transformers", "diffusers", "vllm")

_OURS = ("root", "mode", "carrier", "cohort", "distributed_config", "parallel_config", "tp_size", "tp_plan")


@dataclasses.dataclass(frozen=True)
class PrewarmOptions:
    dtype: object = None
    tp_size: int = 1
    tp_plan: object = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    parallel: Parallel | None = None
    for_: str = "tensors"
    cls: type | str | None = None
    kwargs: Mapping[str, Any] | None = None
    keep_dtype: object = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "for_", folded(self.for_))

    def task(self, source: str | os.PathLike[str], token: hub_api.Token) -> PrewarmTask:
        if self.for_ not in ("tensors", *LIBRARIES):
            raise bad_argument(f"A prewarm is for one of tensors, {', '.join(LIBRARIES)}, not {self.for_!r:.80}.")
        if self.for_ != "tensors" and self.keep_dtype is not None:
            raise bad_argument(
                f"keep_dtype goes with a prewarm for tensors. {self.for_} chooses each tensor's dtype itself."
            )
        if self.for_ == "vllm":
            return PrewarmTask(None, loader=self._engine_loader(source, token))
        where = self.revision, self.subfolder, self.variant
        if self.for_ == "tensors":
            if self.cls is not None or self.kwargs is not None:
                raise bad_argument(f"A class and kwargs go with a prewarm for one of {', '.join(LIBRARIES)}.")
            split = self.tp_size, self.tp_plan
            return PrewarmTask(
                CheckpointRequest(source, self.dtype, *split, *where, token, self.parallel, self.keep_dtype)
            )
        server = f"A prewarm for {self.for_}"
        size = self.tp_size if self.parallel is None else served_tp_size(self.parallel, self.tp_size, server)
        size = CheckpointRequest(source, self.dtype, size).tp_size  # which checks them
        if not isinstance(self.kwargs, Mapping | None) or not isinstance(self.cls, type | str | None):
            raise bad_argument("kwargs must be a mapping, and cls a class or its name.")
        if self.tp_plan is not None and self.for_ != "transformers":
            raise bad_argument(f"{self.for_} splits a model by its class's own plan, so it takes no tp_plan.")
        kwargs = dict(self.kwargs or {})
        if taken := [name for name in _OURS if name in kwargs]:
            raise bad_argument(f"The prewarm sets {taken[0]} itself. Use its own options, such as the TP size.")
        for name, value in zip(("dtype", "revision", "subfolder", "variant"), (self.dtype, *where), strict=True):
            if value is not None and kwargs.setdefault(name, value) != value:
                raise bad_argument(f"{name} is given twice, as {value!r} and as {kwargs[name]!r}.")
        parse_lora(kwargs.get("lora"), kwargs.get("lora_scale", 1.0))  # which checks them
        if "lora" in kwargs:
            kwargs["lora"] = with_sources(kwargs["lora"], absolute)
        kwargs["token"] = hub_api.own_token(kwargs.get("token", token))
        return PrewarmTask(
            None,
            loader=LibraryLoader(
                source_name(source), self.for_, absolute(source), self.cls, size, self.tp_plan, kwargs
            ),
        )

    def _engine_loader(self, source: str | os.PathLike[str], token: hub_api.Token) -> EngineLoader:
        if given := [name for name in ("tp_plan", "subfolder", "variant", "cls") if getattr(self, name) is not None]:
            raise bad_argument(f"vLLM takes no {given[0]}.")
        if not isinstance(self.kwargs, Mapping | None):
            raise bad_argument("kwargs must be a mapping of vLLM's engine arguments.")
        size, dtype = CheckpointRequest(source, self.dtype, self.tp_size).tp_size, parse_dtype(self.dtype)
        ours: dict[str, Any] = {"dtype": dtype and dtype.name.removeprefix("torch."), "revision": self.revision}
        ours |= {"tensor_parallel_size": size if size > 1 else None}
        if self.parallel is not None:
            plain = dataclasses.replace(self.parallel, pipeline_parallel_size=1, enable_expert_parallel=False)
            ours["tensor_parallel_size"] = served_tp_size(plain, size, "A prewarm for vLLM")
            ours |= {
                name: getattr(self.parallel, name) for name in ("pipeline_parallel_size", "enable_expert_parallel")
            }
            if self.parallel.data_parallel_size > 1:  # over which vLLM splits a model's experts too
                ours["data_parallel_size"] = self.parallel.data_parallel_size
        arguments = {"hf_token": hub_api.own_token(token), **(self.kwargs or {})}
        for name, value in ours.items():
            if value is not None and arguments.setdefault(name, value) != value:
                raise bad_argument(f"{name} is given twice, as {value!r} and as {arguments[name]!r}.")
        return EngineLoader(source_name(source), absolute(source), arguments)


@dataclasses.dataclass(frozen=True)
class LibraryLoader:
    name: str
    library: str
    source: str
    cls: type | str | None
    tp_size: int
    tp_plan: object
    kwargs: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def options(self) -> dict[str, Any]:
        return self.kwargs | {"class": self.cls, "tp_size": self.tp_size, "tp_plan": self.tp_plan}

    @property
    def token(self) -> hub_api.Token:
        return self.kwargs.get("token")

    @property
    def runtime_env(self) -> dict[str, Any]:
        return {}

    @property
    def store_settings(self) -> dict[str, Any]:
        return {}

    def hosts(self, nodes: Sequence[Node]) -> list[Node]:
        with_gpus = [node for node in nodes if node.resources.get("GPU") or not node.id]
        return with_gpus if self._needs_gpu(bool(with_gpus)) else [*nodes]

    def environment(self) -> dict[str, str]:
        return describe_environment(self.library, precision_overrides(), uses_gpus=self._needs_gpu(True))

    def _needs_gpu(self, has_gpus: bool) -> bool:
        device = self.kwargs.get("device_map")
        return has_gpus if device == "auto" or self.tp_size > 1 else device not in (None, "cpu")

    def run(self, settings: Settings, pool: WorkerPool | None, placement: Placement | None) -> LoadResult:
        if placement is None and self.tp_size == 1:
            return self._load(0, None, settings)
        if pool is None:
            raise bad_argument(f"{self.library} needs a process for each TP rank. Connect to Ray, or use the command.")
        options = self._options(placement)
        who = "The loader, which needs a free GPU for each rank," if options["num_gpus"] else "The loader"
        with pool.group(self.tp_size, options, who) as run:
            address = run([self._start_rendezvous])[0] if self.tp_size > 1 else None
            parts = run([functools.partial(self._load, rank, address) for rank in range(self.tp_size)])
        first: LoadResult = parts[0]
        return first._replace(outcomes={where: how for part in parts for where, how in part.outcomes.items()})

    def _options(self, placement: Placement | None) -> dict[str, Any]:
        """Return the options of the loader's actors. They take no CPU, since a serving cluster has none to spare."""
        import ray

        nodes, selectors = placement or ((), ())
        has_gpus = any(node.resources.get("GPU") for node in nodes) if nodes else "GPU" in ray.cluster_resources()
        if self._needs_gpu(has_gpus):
            # By labels and not by node, so that an autoscaler can add one.
            labels = {name: value for selector in selectors for name, value in selector.labels.items()}
            resources = {name: 0.001 for s in selectors for name in s.resources if name not in ("CPU", "GPU", "memory")}
            return {"num_cpus": 0, "num_gpus": 1, "label_selector": labels, "resources": resources}
        among = {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"} if nodes else {}
        return {"num_cpus": 0, "num_gpus": 0, "label_selector": among}

    def _start_rendezvous(self, _: Settings) -> tuple[str, int]:
        from raywei.prewarming.loader_rank import start_rendezvous

        return start_rendezvous(self.tp_size)

    def _load(self, rank: int, address: tuple[str, int] | None, settings: Settings) -> LoadResult:
        from raywei.prewarming.loader_rank import load_rank

        return load_rank(self, rank, address, settings)
