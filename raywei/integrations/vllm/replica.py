"""One Serve replica's part in a rollout: check a source, and swap to it or stay as it was."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from raywei.cluster.nodes import last_line, remote_failure
from raywei.common.deadline import Deadline
from raywei.common.progress import Heartbeat, ProgressTask, listening
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    ResolutionStage,
    bad_source,
    error_for,
    fail,
    unavailable,
)
from raywei.integrations.vllm.request_gate import RequestGate
from raywei.integrations.vllm.rollout_state import RolloutRegister, RolloutState, Weights, without_credentials
from raywei.settings import Settings
from raywei.sources.uris import as_source

if TYPE_CHECKING:
    from raywei.integrations.vllm.prefetch import CheckpointPrefetch

log = logging.getLogger("ray.serve")  # which a replica's log shows

T = TypeVar("T")

DRAIN_SECONDS = 300.0
_STARTED_SECONDS = 3600.0  # for which a replica stays in `RolloutState.started`
_RETRY_SECONDS = 0.05


class SwapLimits(NamedTuple):
    drain_seconds: float  # for the running requests
    timeout_seconds: float  # for each call to the engine


class ReplicaConfig(NamedTuple):
    id: str
    model: str
    configured: str  # the source in its config
    settings: Settings  # its loader's
    obstacle: str | None = None  # why it can take no rollout
    configured_weights: str = ""  # its `raywei_weights`

    @property
    def subject(self) -> tuple[str, str, str]:
        """What a rollout's record holds for."""
        return self.model, without_credentials(self.configured), without_credentials(self.configured_weights)


class ReplicaStatus(NamedTuple):
    config: ReplicaConfig
    weights: Weights | None  # None if it has an obstacle, or if something else has changed its weights
    nodes: tuple[str, ...] = ()
    outcome: str | None = None  # how it got them
    pause_seconds: float | None = None  # of the swap that returned this, if there was anything to do


class CheckedSource(NamedTuple):
    weights: Weights
    fingerprint: str
    is_cached: bool


class ServeReplica:
    """Runs one operation at a time, each to its end even if its caller has gone.

    `end` is called if the engine's weights are in an unknown state. It must have Serve replace this replica.
    """

    def __init__(
        self, config: ReplicaConfig, register: RolloutRegister, prefetch: CheckpointPrefetch, end: Callable[[], None]
    ) -> None:
        self.gate, self.heartbeat = RequestGate(), Heartbeat()
        self._config, self._register, self._prefetch, self._end = config, register, prefetch, end
        self._engine: Any = None  # vLLM's AsyncLLM
        self._lock, self._tasks = asyncio.Lock(), set[asyncio.Task[Any]]()
        self._epoch_at_start = 0
        self._expiry: asyncio.TimerHandle | None = None
        self._in_full: dict[str, str] = {}  # vLLM's workers name a URI without its credentials and its query
        self._remember(config.configured)

    async def read_target(self) -> str | None:
        """Return what to build the engine on, instead of the configured weights.

        It writes nothing, since a config whose engine never starts must not void the running replicas' rollout.
        """
        state = self._own(await asyncio.to_thread(self._register.read))
        self._epoch_at_start = state.epoch
        return state.target

    async def attach(self, engine: Any, target: str | None) -> None:
        """Take the engine that was built on `target`, and follow a rollout that has come meanwhile.

        A driver waits for the replicas in `started`, so each rollout is either seen here or reaches this one later.
        """
        self._remember(target or "")
        self._engine, limits = engine, SwapLimits(DRAIN_SECONDS, self._config.settings.timeout_seconds)

        def record_start(state: RolloutState) -> RolloutState:
            state, now = self._own(state), time.time()
            recent = {replica: at for replica, at in state.started.items() if at > now - _STARTED_SECONDS}
            return state.changed(started=recent | {self._config.id: now}) if state.target in (target, None) else state

        while (wanted := (await asyncio.to_thread(self._register.update, record_start)).target) not in (target, None):
            assert wanted is not None
            await self._run(self._swap(wanted, None, None, limits))
            target = wanted
        if target and (await asyncio.to_thread(self._register.read)).epoch != self._epoch_at_start:
            await self._run(self._swap(target, None, None, limits))  # its folder may have been rolled out anew

    async def status(self, limits: SwapLimits) -> ReplicaStatus:
        if self._config.obstacle:
            return ReplicaStatus(self._config, None)
        return await self._run(self._status(limits))

    async def check(self, source: str, limits: SwapLimits) -> CheckedSource:
        """Resolve the source, and raise if this engine cannot take it. It goes on serving."""
        return await self._run(self._check(source, limits))

    async def swap(self, source: str, fingerprint: str | None, epoch: int, limits: SwapLimits) -> ReplicaStatus:
        """Move to a pinned source. After an error this replica has its old weights, or it ends."""
        return await self._run(self._swap(source, fingerprint, epoch, limits))

    def _own(self, state: RolloutState) -> RolloutState:
        return state.for_config(*self._config.subject)

    def _remember(self, source: str) -> None:
        if (shown := without_credentials(source)) != source:
            self._in_full[shown] = source

    async def _run(self, operation: Coroutine[Any, Any, T]) -> T:
        async def in_turn() -> T:
            async with self._lock:
                try:
                    with listening(self._hear):
                        return await operation
                except Exception as fault:
                    raise _as_error(fault) from fault

        task = asyncio.create_task(in_turn())
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    def _hear(self, task: ProgressTask) -> None:
        shown = self.heartbeat[1:4] if task.where is not None else (task.label, task.done, task.total)
        self.heartbeat = Heartbeat(self.heartbeat.number + 1, *shown)

    async def _status(self, limits: SwapLimits) -> ReplicaStatus:
        ranks = await self._ask_ranks("raywei_serving", limits)
        sources = {self._in_full.get(rank["source"], rank["source"]) for rank in ranks}
        weights = Weights(source=sources.pop(), keys=_keys(ranks)) if len(sources) == 1 and all(sources) else None
        nodes = tuple(sorted({rank["node"] for rank in ranks if rank["node"]}))
        return ReplicaStatus(self._config, weights, nodes, ranks[0]["outcome"])

    async def _check(self, source: str, limits: SwapLimits) -> CheckedSource:
        ProgressTask("Checking").advance()
        if await _within(limits, "is_sleeping", self._engine.is_sleeping()):
            raise unavailable("Its engine is asleep or paused. Wake it first.")
        if self._expiry:
            self._expiry.cancel()
        try:
            pinned = await self._prefetch.open(source, (await self._status(limits)).nodes, limits.timeout_seconds)
        finally:  # a bucket's download is kept for the swap, which a dead driver never asks for
            self._expiry = asyncio.get_running_loop().call_later(limits.timeout_seconds, self._release_later)
        self._remember(pinned.source)
        ranks = await self._ask_ranks("raywei_check", limits, source=pinned.source)
        if error := next((rank["error"] for rank in ranks if "error" in rank), None):
            raise bad_source(error)
        weights = Weights(source=pinned.source, keys=_keys(ranks))
        return CheckedSource(weights, pinned.fingerprint, all(rank["cached"] for rank in ranks))

    def _release_later(self) -> None:
        self._tasks.add(task := asyncio.create_task(self._run(self._prefetch.close())))
        task.add_done_callback(self._tasks.discard)

    async def _swap(self, source: str, fingerprint: str | None, epoch: int | None, limits: SwapLimits) -> ReplicaStatus:
        try:
            before, wanted = await self._status(limits), await self._check(source, limits)
            if fingerprint not in (None, wanted.fingerprint):
                raise bad_source(f"{as_source(source)} has changed since the rollout began.")
            if before.weights and before.weights.keys and before.weights.equals(wanted.weights):
                return before
            if not wanted.is_cached:
                await self._prefetch.fetch()
            if epoch is not None:
                (await asyncio.to_thread(self._register.read)).fenced(epoch)
            ProgressTask("Draining").advance()
            async with self.gate.closed(limits.drain_seconds):
                started = time.monotonic()
                await self._clear_caches(limits)  # first too: it fails while vLLM runs a request that passed no gate
                after = await self._reload_or_restore(wanted.weights, before.weights, limits)
                pause = time.monotonic() - started
            log.info("raywei: swapped to %s, with a pause of %.2f s", wanted.weights, pause)
            return after._replace(pause_seconds=pause)
        finally:
            await self._prefetch.close()

    async def _reload_or_restore(self, new: Weights, old: Weights | None, limits: SwapLimits) -> ReplicaStatus:
        ProgressTask("Swapping").advance()
        try:
            return await self._reload(new, limits)
        except Exception as fault:
            error = _as_error(fault)
        ProgressTask("Restoring").advance()
        try:
            now = (await self._status(limits)).weights
            if old is None:
                raise unavailable("it does not know where they came from")
            if not (now and now.equals(old) and now.keys == old.keys):
                await self._reload(old, limits)
        except Exception as fault:
            message = f"{error} It could not get its old weights back, so Serve replaces it: {_as_error(fault)}"
            log.error("raywei: %s", message)
            self.gate.refuse("This replica lost its weights in a rollout, and is being replaced.")
            self._end()
            raise _failed(message) from fault
        raise error

    async def _reload(self, weights: Weights, limits: SwapLimits) -> ReplicaStatus:
        await self._ask_ranks("reload_weights", limits, weights_path=weights.source)
        await self._clear_caches(limits)
        status = await self._status(limits)
        if not (status.weights and status.weights.equals(weights)):
            raise _failed(f"{weights} no longer holds the weights that were checked.")
        return status

    async def _clear_caches(self, limits: SwapLimits) -> None:
        """vLLM refuses while any block is in use, as that of a cancelled request is for a moment."""
        deadline, engine = Deadline(min(limits)), self._engine
        while not await _within(limits, "reset_prefix_cache", engine.reset_prefix_cache(reset_connector=True)):
            if deadline.expired:
                raise _failed("vLLM did not clear its prefix cache: it has a request, or its KV connector cannot.")
            await asyncio.sleep(_RETRY_SECONDS)
        await _within(limits, "reset_encoder_cache", engine.reset_encoder_cache())

    async def _ask_ranks(self, method: str, limits: SwapLimits, **arguments: str) -> Any:
        return await _within(limits, method, self._engine.collective_rpc(method, kwargs=arguments))


async def _within(limits: SwapLimits, name: str, call: Awaitable[T]) -> T:
    # Shielded, since vLLM's client sets the result of a late answer without looking whether it was cancelled.
    try:
        return await asyncio.wait_for(asyncio.shield(call), limits.timeout_seconds)
    except asyncio.TimeoutError:
        raise unavailable(f"vLLM did not answer {name} within {limits.timeout_seconds:g} s.") from None


def _keys(ranks: list[Any]) -> tuple[str, ...]:
    return tuple(rank["key"] for rank in ranks) if all(rank["key"] for rank in ranks) else ()


def _failed(message: str) -> HostWeightError:
    return fail(ResolutionStage.RESTORATION, FailureCode.RESTORE_COMMIT_FAILED, message)


def _as_error(fault: Exception) -> HostWeightError:
    """The driver may have no vLLM with which to unpickle any other error."""
    failure = remote_failure(fault) or (fault.failure if isinstance(fault, HostWeightError) else None)
    return error_for(failure) if failure else _failed(f"{last_line(fault).rstrip('.')}.")
