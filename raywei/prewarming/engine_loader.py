"""A prewarm's loader for vLLM: a real engine, started in a placement group and then released."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from raywei.checkpoint.request import whole_number
from raywei.cluster.nodes import Node
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.contracts.parallel import MAX_TP_SIZE
from raywei.contracts.text import folded
from raywei.integrations.call import LoadContext, OpenedSource
from raywei.integrations.results import LoadResult, SourceRead
from raywei.integrations.vllm.heartbeat import following_workers
from raywei.integrations.vllm.offline import headers_for
from raywei.integrations.vllm.options import EXTRA, SOURCE
from raywei.integrations.vllm.uris import small_files
from raywei.prewarming.environment import describe_environment, variables_set, without_idle
from raywei.prewarming.source_files import changed_since
from raywei.prewarming.tasks import Placement
from raywei.prewarming.worker_pool import WorkerPool
from raywei.runtime.attempt_log import prewarming
from raywei.runtime.shared_metadata import node_metadata
from raywei.settings import Settings, read_settings, vllm_variables
from raywei.sources.checkpoint import is_hub_id
from raywei.sources.hub_api import Access, Token
from raywei.sources.uris import Uri
from raywei.transfer.remote_store import remote_uri

_MULTIPROCESSING = "VLLM_ENABLE_V1_MULTIPROCESSING"
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")
_DP_SIZE = "data_parallel_size"
_DEFAULTS = dict.fromkeys((*_SIZES, _DP_SIZE), 1) | {"enable_expert_parallel": False}


@dataclasses.dataclass(frozen=True)
class EngineLoader:
    name: str
    source: str
    arguments: dict[str, Any] = dataclasses.field(repr=False)
    gpus: float | None = None  # for each rank. None is one if any node to warm has one
    accelerator: str | None = None
    runtime_env: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in (*_SIZES, _DP_SIZE):
            if not 1 <= (size := whole_number(name, self.arguments.get(name, 1))) <= MAX_TP_SIZE:
                raise bad_argument(f"{name} must be from 1 to {MAX_TP_SIZE:,}, not {size}.")
        if not isinstance(extra := self.arguments.get(EXTRA) or {}, dict):
            raise bad_argument(f"{EXTRA} must be a mapping, not {extra!r:.80}.")
        for name in ("revision", "tokenizer_revision", "code_revision"):
            if not isinstance(revision := self.arguments.get(name), str | None):
                raise bad_argument(f"{name} must be text, and was read as {revision!s:.80}. Put it in quotes.")
        for name, value in (self.runtime_env.get("env_vars") or {}).items():
            if not isinstance(value, str):
                raise bad_argument(f"Ray takes only text in env_vars. Put the value of {name} in quotes.")

    @property
    def library(self) -> str:
        return "vllm"

    @property
    def options(self) -> dict[str, Any]:
        """In one form for flags and for a Serve config, so that either's prewarm serves the other."""
        idle = (EXTRA, "load_format", "served_model_name", "distributed_executor_backend")
        options = {name: value for name, value in self.arguments.items() if name not in idle}
        options = {name: value for name, value in options.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
        extra = self.arguments.get(EXTRA) or {}
        options |= {f"{EXTRA}.{name}": value for name, value in extra.items() if name not in Settings.model_fields}
        options |= {f"runtime_env.{name}": value for name, value in self.runtime_env.items() if name != "env_vars"}
        return options | without_idle(self.runtime_env.get("env_vars") or {})

    @property
    def token(self) -> Token:
        return self.arguments.get("hf_token")

    @property
    def store_settings(self) -> dict[str, Any]:
        extra = self.arguments.get(EXTRA) or {}
        return {name: extra[name] for name in ("root", "scope") if extra.get(name)}

    @property
    def mode(self) -> object:
        """The one that overrides its nodes', or None."""
        return folded((self.arguments.get(EXTRA) or {}).get("mode"))

    def hosts(self, nodes: Sequence[Node]) -> list[Node]:
        needs = ["GPU"] if (any(n.resources.get("GPU") for n in nodes) if self.gpus is None else self.gpus) else []
        needs += [f"accelerator_type:{self.accelerator}"] if self.accelerator else []
        return [node for node in nodes if not node.id or all(node.resources.get(name) for name in needs)]

    def environment(self) -> dict[str, str]:
        return describe_environment("vllm", vllm_variables(), uses_gpus=self.gpus != 0)

    def run(self, settings: Settings, pool: WorkerPool | None, placement: Placement | None) -> LoadResult:
        if pool is None or placement is None:
            if (made := self._start_engine(None, None, settings)) is None:
                raise bad_argument("Each DP rank of a MoE model needs a process. Connect to Ray, or use the command.")
            return made
        # Only vLLM can tell whether a model has experts, and a dense one needs the GPUs of just one DP rank.
        size = int(self.arguments.get(_DP_SIZE, 1))
        parts = self._run_in_group(
            size if self.arguments.get("enable_expert_parallel") else 1, settings, pool, placement
        )
        return _merged(self._run_in_group(size, settings, pool, placement) if parts == [None] else parts)

    def _run_in_group(self, dp_size: int, settings: Settings, pool: WorkerPool, placement: Placement) -> list[Any]:
        """Start an engine for each DP rank, in one placement group. Their cores all run beside its first bundle."""
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes, selectors = placement
        gpus = float(any(node.resources.get("GPU") for node in nodes)) if self.gpus is None else self.gpus
        # A serving cluster has no whole CPU to spare.
        bundle, ranks = ({"GPU": gpus}, self._ranks * dp_size) if gpus else ({"CPU": 0.001}, 1)
        bundle |= {f"accelerator_type:{self.accelerator}": 0.001} if self.accelerator else {}
        bundle |= {
            name: 0.001 for selector in selectors for name in selector.resources if name not in (*bundle, "memory")
        }
        labels = {name: value for selector in selectors for name, value in selector.labels.items()}
        group = placement_group([bundle] * ranks, "PACK", bundle_label_selector=[labels] * ranks if labels else None)
        try:
            ProgressTask("Starting, once the cluster has room for one replica", where="loader").advance()
            if not group.wait(settings.timeout_seconds):
                message = f"The cluster had no room for {ranks} of {bundle} within {settings.timeout_seconds:g} s."
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCTION_TIMEOUT, message, retryable=True)
            inside = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
            options = {"num_cpus": 0, "scheduling_strategy": inside, "runtime_env": self.runtime_env}
            # As Serve chooses. Inside a placement group vLLM would choose Ray, which it cannot use on a CPU.
            executor = "ray" if gpus else "mp" if self._ranks * dp_size > 1 else None
            with pool.group(dp_size, options, "The engine") as run:
                master = run([_free_address])[0] if dp_size > 1 else None
                places = [master and self._dp_variables(rank, master, gpus > 0) for rank in range(dp_size)]
                return run([functools.partial(self._start_engine, executor, place) for place in places])
        finally:
            remove_placement_group(group)

    @property
    def _ranks(self) -> int:
        return math.prod(int(self.arguments.get(name, 1)) for name in _SIZES)

    def _dp_variables(self, rank: int, master: tuple[str, int], on_ray: bool) -> dict[str, str]:
        """The variables that make an offline engine one rank of a DP deployment."""
        variables = {"VLLM_DP_SIZE": self.arguments[_DP_SIZE], "VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank}
        variables |= {"VLLM_DP_MASTER_IP": master[0], "VLLM_DP_MASTER_PORT": master[1]}
        if on_ray:
            bundles = range(rank * self._ranks, (rank + 1) * self._ranks)
            variables |= {"VLLM_DP_RANK_LOCAL": 0, "VLLM_RAY_BUNDLE_INDICES": ",".join(map(str, bundles))}
        return {name: str(value) for name, value in variables.items()}

    def _start_engine(
        self, executor: str | None, dp_variables: dict[str, str] | None, settings: Settings
    ) -> LoadResult | None:
        """Start an engine, and return what it loaded.

        Returns None, and starts nothing, if it is alone and its experts are split over several DP ranks.
        """
        started, environment = time.time(), self.environment()  # before vLLM sets variables of its own
        os.environ.update(dp_variables or {})  # only in an actor of the prewarm's own
        ours = {"mode": "required", "carrier": "file", "timeout_seconds": settings.timeout_seconds}
        if settings.remote:
            ours |= {"remote": remote_uri(settings.remote), "remote_on_miss": settings.remote_on_miss}
        if settings.root != read_settings().root:  # otherwise each worker has its own node's
            ours["root"] = str(settings.root)
        with _engine_in_this_process(), prewarming(), following_workers() as heartbeat_key:
            try:
                import vllm
            except ImportError as fault:
                raise bad_argument(f"vLLM cannot be imported ({fault}). Run `pip install 'raywei[vllm]'`.") from None
            extra = (self.arguments.get(EXTRA) or {}) | ours | {"raywei_heartbeat_key": heartbeat_key}
            model = self.source
            if isinstance(model, Uri):
                model, extra[SOURCE] = small_files(model, settings)
            arguments = self._for_one_dp_rank(vllm) | {"load_format": "raywei", EXTRA: extra}
            arguments |= {"distributed_executor_backend": executor} if executor else {}
            try:
                is_alone = dp_variables is None and self.arguments.get(_DP_SIZE, 1) > 1
                if is_alone and vllm.EngineArgs(model, **self._for_one_dp_rank(vllm)).create_model_config().is_moe:
                    return None
                with _configured_as_a_server():
                    engine = vllm.LLM(model, **arguments)
            except HostWeightError:
                raise
            except Exception as fault:
                message = f"vLLM did not start: {type(fault).__name__}: {fault}"
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
            try:
                workers: list[list[LoadResult]] = engine.collective_rpc("raywei_made")
                if dp_variables:  # a collective, so that no rank ends while another still warms up
                    engine.llm_engine.has_unfinished_requests()
            finally:
                engine.llm_engine.engine_core.shutdown()
            made = _merged([load for loads in workers for load in loads])
            readings = self._all_readings(made.readings, extra.get(SOURCE), engine.model_config, settings)
        return LoadResult(made.outcomes, readings, None if changed_since(started, readings) else environment)

    def _all_readings(
        self, by_workers: Sequence[SourceRead], pinned: object, model_config: Any, settings: Settings
    ) -> tuple[SourceRead, ...]:
        """Name the model as the deployment does, and add the sources that only the engine's own process has read."""
        revision, access = self.arguments.get("revision"), Access(self.token)
        # vLLM looks for a config in the default Hub cache, whichever one it has for weights.
        readings = [one._replace(access=access) for one in by_workers]
        own = next((one for one in readings if one.source in (self.source, pinned)), None)
        if own is not None:
            headers = headers_for(model_config) if is_hub_id(self.source) else None
            readings[readings.index(own)] = own._replace(source=self.source, revision=revision, headers=headers)
        if isinstance(draft := self.arguments.get("speculative_config"), dict) and draft.get("model") != self.source:
            # While the Hub does not answer, the workers know a draft only by its commit, and not by its branch.
            branch = draft.get("revision")
            readings = [one._replace(revision=branch) if one.source == draft.get("model") else one for one in readings]
        others = {self.arguments.get("hf_config_path"): revision, None if own else self.source: revision}
        if self.arguments.get("tokenizer") or self.arguments.get("tokenizer_revision"):
            tokenizer = self.arguments.get("tokenizer") or self.source
            others[tokenizer] = self.arguments.get("tokenizer_revision") or (
                revision if tokenizer == self.source else None
            )
        with (context := LoadContext(settings)).downloads:
            for name, branch in others.items():
                if name and not os.path.isfile(name):
                    readings.append(OpenedSource(context, name, node_metadata(settings), access, {}, branch).reading())
        return tuple(readings)

    def _for_one_dp_rank(self, vllm: Any) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if not name.startswith("data_parallel")}
        if self.gpus is not None:  # Serve's engine_kwargs also hold its HTTP front end's
            known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
            arguments = {name: value for name, value in arguments.items() if name in known}
        return arguments


def _merged(parts: list[LoadResult]) -> LoadResult:
    readings = {(one.source, one.commit, one.revision): one for part in reversed(parts) for one in part.readings}
    outcomes = {where: how for part in parts for where, how in part.outcomes.items()}
    environment = parts[0].environment if all(part.environment for part in parts) else None
    return LoadResult(outcomes, (*readings.values(),), environment)


def _configured_as_a_server() -> contextlib.AbstractContextManager[object]:
    """Give `vllm.LLM` the batch sizes of `vllm serve` and Serve, for which it then compiles."""
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.llm_engine import LLMEngine

    build = LLMEngine.from_engine_args

    def build_server(**arguments: Any) -> Any:
        return build(**arguments | {"usage_context": UsageContext.OPENAI_API_SERVER})

    return mock.patch.object(LLMEngine, "from_engine_args", build_server)


def _free_address(_: Settings) -> tuple[str, int]:
    import ray.util

    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as free:
        return host, free.getsockname()[1]


@contextlib.contextmanager
def _engine_in_this_process() -> Iterator[None]:
    """Run the engine core in this process, so that its errors arrive here. The caller's own engines are unaffected."""
    before = vllm_variables()
    try:
        with variables_set(before | {_MULTIPROCESSING: "0"}):
            yield
    finally:
        for name in vllm_variables().keys() - before.keys():  # one model's VLLM_MLA_DISABLE would change the next's key
            del os.environ[name]
        if envs := sys.modules.get("vllm.envs"):  # an engine freezes vLLM's view of the environment
            envs.disable_envs_cache()
