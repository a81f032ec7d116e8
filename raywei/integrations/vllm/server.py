"""The Serve LLM server class that takes rollouts. Its uses of Serve LLM's private API are all here."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import ray
from ray import serve
from ray.llm._internal.serve.core.server import llm_server
from ray.serve.llm import deployment

from raywei.cluster.kv import ray_kv
from raywei.contracts.failures import HostWeightError
from raywei.contracts.text import folded
from raywei.integrations.vllm.options import EXTRA, Options
from raywei.integrations.vllm.prefetch import CheckpointPrefetch
from raywei.integrations.vllm.replica import ReplicaConfig, ServeReplica, log
from raywei.integrations.vllm.rollout_state import RolloutRegister
from raywei.integrations.vllm.uris import small_files
from raywei.publishing.api import hold
from raywei.sources.uris import Uri, as_source, version_uri

ServeLLMServer = llm_server.LLMServer  # the base of the public class, and of its siblings

_MODEL_METHODS = ("chat", "completions", "embeddings", "transcriptions", "score")
_LAST_ANSWER_SECONDS = 2.0  # in which a replica that must end tells the driver why


class LLMServer(deployment.LLMServer):
    """Serve LLM's server, with weights that `raywei.rollout` can change. Subclass it for a server of your own.

    It has the same name, since Serve names the deployment after its class.
    """

    _raywei: ServeReplica | None = None

    async def start(self) -> None:
        server: Any = self
        try:
            context = serve.get_replica_context()
        except serve.exceptions.RayServeException:  # not a replica, so no rollout can reach it
            await super().start()  # type: ignore[no-untyped-call]
            return
        config = _config_of(server._llm_config, context.replica_id.unique_id)
        register = RolloutRegister(ray_kv, context.app_name, context.deployment)
        self._raywei = replica = ServeReplica(
            config, register, CheckpointPrefetch(_ours(server._llm_config)), _end_replica
        )
        if version_uri(config.configured):  # Serve may build the engine's config, and so fetch these, on another node
            await asyncio.to_thread(small_files, Uri(config.configured), config.settings)
        if target := await replica.read_target():
            log.info("raywei: starting on %s, which was rolled out", as_source(target))
            for arguments in (server._llm_config.engine_kwargs, server._llm_config.get_engine_config().engine_kwargs):
                arguments[EXTRA] = (arguments.get(EXTRA) or {}) | {"raywei_weights": as_source(target)}
        await super().start()  # type: ignore[no-untyped-call]
        await asyncio.to_thread(_hold_configured, register, config)
        if not config.obstacle:
            for name in _MODEL_METHODS:
                setattr(server.engine, name, replica.gate.around_stream(getattr(server.engine, name)))
            await replica.attach(server.engine._engine_client, target)

    async def __serve_build_asgi_app__(self) -> Any:
        """With direct streaming, requests reach vLLM's own app and not the engine's methods."""
        app = await super().__serve_build_asgi_app__()  # type: ignore[no-untyped-call]
        if self._raywei:
            llm_server._add_middleware_to_built_app(app, self._raywei.gate.around_app)
        return app

    async def raywei_rollout(self, operation: str, *arguments: Any) -> Any:
        """Only a rollout's driver calls this."""
        assert self._raywei is not None
        if operation == "heartbeat":
            return self._raywei.heartbeat
        operations: dict[str, Any] = {name: getattr(self._raywei, name) for name in ("status", "check", "swap")}
        return await operations[operation](*arguments)


def _ours(llm_config: Any) -> dict[str, Any]:
    """The engine's arguments, or none if they are for another loader."""
    return llm_config.engine_kwargs if folded(llm_config.engine_kwargs.get("load_format")) == "raywei" else {}


def _config_of(llm_config: Any, replica: str) -> ReplicaConfig:
    arguments, source = _ours(llm_config), llm_config.model_loading_config.model_source
    source = getattr(source, "bucket_uri", source) or llm_config.model_id
    obstacle = None
    if not arguments:
        obstacle = "does not load through raywei. Add `load_format: raywei` to its engine_kwargs"
    elif arguments.get("data_parallel_size", 1) > 1:
        obstacle = "uses data parallelism, whose engines cannot pause one at a time"
    revision = llm_config.engine_kwargs.get("revision")
    configured = "" if obstacle else f"{source}@{revision}" if revision and "://" not in source else source
    options = Options.split(arguments.get(EXTRA) or {})[0]
    weights = str(options.raywei_weights or "")
    return ReplicaConfig(replica, llm_config.model_id, configured, options.settings, obstacle, weights)


def _hold_configured(register: RolloutRegister, config: ReplicaConfig) -> None:
    """Keep the versions that later replicas start from, and release those of an earlier config."""
    state, sources = register.read(), [config.configured, config.configured_weights]
    with contextlib.suppress(HostWeightError):  # the next replica tries again
        if any(map(version_uri, [*sources, state.configured, state.configured_weights])):
            hold(f"{register.key}/configured", sources, config.settings)
        if state.current and state.for_config(*config.subject) != state:
            hold(register.key, [], config.settings)


def _end_replica() -> None:
    """Failing its health checks instead would leave it among the router's choices for half a minute."""
    asyncio.get_running_loop().call_later(_LAST_ANSWER_SECONDS, ray.kill, ray.get_runtime_context().current_actor)
