"""The methods that raywei gives a vLLM worker, for `collective_rpc`."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from raywei.cluster import ray_private
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.call import OpenedSource
from raywei.integrations.fallback import loader_errors
from raywei.integrations.reports import ModelReport, report
from raywei.integrations.vllm import drafts
from raywei.integrations.vllm.ranks import EngineRanks
from raywei.integrations.vllm.reload import Reload, identity_for
from raywei.integrations.vllm.source import Source, checkpoint_in
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of
from raywei.settings import engine_address
from raywei.sources.local import LocalFolder
from raywei.store import unpersisted
from raywei.store.roots import root_of

if TYPE_CHECKING:
    from raywei.integrations.vllm.engine_load import EngineLoad

log = logging.getLogger("vllm.raywei")

_HASHED_AT_ONCE_BYTES = 256 << 20


class WorkerMethods:
    """Adds `raywei_serving` and `raywei_check` to a worker, and has its `reload_weights` go through the cache."""

    def __init__(self, worker: Any, loads: list[EngineLoad]) -> None:
        """`loads` has the target's, and later its draft's."""
        self._worker, self._loads, self._vllm = worker, loads, worker.vllm_config
        self._vllm_reload, self._vllm_update = worker.reload_weights, getattr(worker, "update_weights", None)
        self._is_lost = False  # while the model holds a mixture
        self._connection, self._has_stayed = contextlib.ExitStack(), False
        worker.raywei_serving, worker.raywei_check = self.serving, self.check
        worker.reload_weights = self.reload_weights
        if self._vllm_update is not None:
            worker.update_weights = self.update_weights

    def serving(self) -> dict[str, Any]:
        """Say what this rank serves. It has no source once something other than a reload has written its weights."""
        load = self._loads[0]
        made, is_known = report(self._worker.get_model()), not (self._is_lost or load.watch.is_overwritten)
        return {
            "source": str(load.source) if is_known else None,
            "key": made.identity and made.identity.key,
            "outcome": made.outcome.value,
            "carrier": made.carrier,
            "node": load.node,
            "root": os.fspath(root_of(load.settings)),
        }

    def check(self, source: object) -> dict[str, Any]:
        """Say whether this rank can reload from a source, with no vote. It changes nothing, and reads no weights.

        The key is None for an engine that is not cached, and for a large source that has not been fingerprinted.
        """
        load = self._loads[0]
        try:
            with self._working(load) as ranks, loader_errors():
                pinned, opened = ranks.pin(source, load.small_files)
                key = self._key_of(opened) if load.template else None
                paths = ranks.resolver.open()[1].domain.paths if key else None
        except HostWeightError as error:  # raising on all ranks would leave their answers in the executor's queues
            return {"error": str(error)}
        is_cached = bool(key and paths and (os.path.isdir(paths.artifact(key)) or unpersisted.exists(paths, key)))
        return {"source": str(pinned), "key": key, "cached": is_cached}

    def reload_weights(
        self, weights_iterator: Any = None, weights_path: Any = None, is_checkpoint_format: bool = True
    ) -> None:
        """Stand in for vLLM's method. With no path, reload the source that is served."""
        load = self._loads[0]
        if weights_iterator is not None:
            load.watch.record_overwrite()
            self._vllm_reload(weights_iterator, weights_path, is_checkpoint_format)
            return
        try:
            with self._working(load) as ranks:
                ranks.join()
                self._reload(ranks, load.source if weights_path is None else weights_path)
        except HostWeightError as error:
            if self._answers_last():
                raise
            log.error("raywei: %s", error)

    def update_weights(self, *arguments: Any, **options: Any) -> Any:
        """A weight transfer engine may write past the model's `load_weights`."""
        self._loads[0].watch.record_overwrite()
        assert self._vllm_update is not None
        return self._vllm_update(*arguments, **options)

    @property
    def _runner_module(self) -> Any:
        return sys.modules[self._worker.model_runner.reload_weights.__module__]

    def _key_of(self, opened: OpenedSource) -> str | None:
        checkpoint, folder, template = checkpoint_in(opened.folder)[0], opened.folder, self._loads[0].template
        is_small = isinstance(folder, LocalFolder) and folder.size(checkpoint.files) <= _HASHED_AT_ONCE_BYTES
        if template is None or not (checkpoint.has_fingerprint or is_small):
            return None
        return identity_for(template.identity, checkpoint).key

    def _answers_last(self) -> bool:
        """vLLM's executor stops reading at the first rank that raised, and would take the others' answers for those
        of its next call. So only the last rank raises the error that all have agreed on.
        """
        parallel = self._vllm.parallel_config
        is_own_engine = parallel.distributed_executor_backend == "external_launcher"
        return bool(is_own_engine or self._worker.rank % parallel.world_size == parallel.world_size - 1)

    @contextlib.contextmanager
    def _working(self, load: EngineLoad) -> Iterator[EngineRanks]:
        ranks = EngineRanks(self._vllm, load.config, load.settings)
        with joined(), ranks.context.downloads, set_current_vllm_config(self._vllm):
            yield ranks
            # Joining and leaving take longer than a swap. An engine whose own process is on Ray ends with that
            # cluster anyway, so its worker stays.
            if not self._has_stayed and ray_private.connected_node() and load.settings.address == engine_address():
                self._has_stayed = True
                self._connection.enter_context(joined())

    def _reload(self, ranks: EngineRanks, given: object) -> None:
        load, started = self._loads[0], time.monotonic()
        if load.template is None and given is load.source:  # which raywei may never have been able to open
            self._reload_by_vllm(ranks, load.source, None)
            return
        is_immutable = given is load.source and bool(load.source.revision)
        source, opened = ranks.pin(given, None if is_immutable else load.small_files)
        if reason := self._reload_model(load, ranks, opened, self._where_vllm_writes):
            self._reload_by_vllm(ranks, source, reason)
            return
        self._record_success(source)
        made = report(self._worker.get_model())
        log.info(
            "raywei: reloaded %s, %s on %s, in %.2f s", source, made.outcome, made.carrier, time.monotonic() - started
        )
        if self._loads[1:] and drafts.shares_checkpoint(self._vllm):
            self._reload_draft(self._loads[1], opened)

    def _reload_model(
        self, load: EngineLoad, ranks: EngineRanks, opened: OpenedSource, around: Callable[[Callable[[], None]], None]
    ) -> str | None:
        """Returns the reason if nothing was done, because only vLLM can reload this model."""
        if load.template is None or load.built is None:
            return "the engine did not start from the cache"
        if not hasattr(self._runner_module, "reload_weights"):
            return "its model runner reloads in a way of its own"
        reload = Reload(ranks, load.loader, load.settings, load.built, load.template, opened)
        with load.watch.ignoring(), set_default_torch_dtype(load.config.dtype):
            if reason := reload.prepare():
                return reason
            error = reload.commit(around)
            lost = error and reload.undo(around, is_stored=report(load.built.model).identity is not None)
        load.watch.record_shared(reload.rebound)
        if error is None:
            load.template = reload.template
            load.watch.record_swap(reload.report)
            return None
        cause = f"{str(error).rstrip('.')}. {lost or 'The old weights are back'}"
        if lost:
            load.watch.record_swap(ModelReport(ResolutionOutcome.FAILED, "private", cause))
        raise self._lose(cause) if lost and load is self._loads[0] else _failed(cause)

    def _where_vllm_writes(self, swap: Callable[[], None]) -> None:
        """Run the swap inside vLLM's own method, which makes room on the device and clears what depends on weights."""

        def write(*_: Any, **__: Any) -> None:
            swap()

        template = self._loads[0].template
        with mock.patch.object(self._runner_module, "reload_weights", write):
            self._vllm_reload(is_checkpoint_format=not (template and template.is_processed))

    def _reload_draft(self, load: EngineLoad, opened: OpenedSource) -> None:
        """The target checks each drafted token, so a draft that stays behind costs only speed."""
        runner = self._worker.model_runner
        try:
            with self._working(load) as ranks, getattr(runner, "draft_context", contextlib.nullcontext)():
                ranks.join()
                reason = self._reload_model(load, ranks, opened, lambda swap: swap())
            getattr(runner, "on_target_weights_replaced", lambda: None)()
        except HostWeightError as error:
            reason = str(error)
        if reason:
            log.warning("raywei has not reloaded the draft: %s", reason)

    def _reload_by_vllm(self, ranks: EngineRanks, source: Source, reason: str | None) -> None:
        load = self._loads[0]
        if reason and load.template is not None:
            log.warning("raywei reloads %s without its cache: %s", source, reason)

        def reload() -> None:
            with source.in_place_of(load.config):
                self._vllm_reload()

        def require_untouched() -> None:
            if load.watch.is_overwritten:
                raise RuntimeError("vLLM had begun to write them")

        if failed := ranks.run("reload the weights", reload):
            error = failure_of(failed)
            raise self._lose(str(error)) if ranks.run("keep the old weights", require_untouched) else error
        load.watch.record_overwrite()
        load.watch.is_overwritten = False  # since its source is known
        self._record_success(source)

    def _record_success(self, source: Source) -> None:
        load = self._loads[0]
        load.source, load.node = source, ray_private.connected_node() or load.node
        if self._is_lost:
            self._is_lost, self._worker.model_runner.execute_model = False, self._execute_model

    def _lose(self, cause: str) -> HostWeightError:
        """Make the engine end at its next step, rather than compute with a mixture."""
        message = f"{cause.rstrip('.')}. The engine ends at its next step, unless a reload succeeds first"

        def refuse(*_: Any, **__: Any) -> None:
            raise _failed(f"A reload failed: {cause}")

        if not self._is_lost:
            self._is_lost, self._execute_model = True, self._worker.model_runner.execute_model
        self._worker.model_runner.execute_model = refuse
        return _failed(message)


def _failed(message: str) -> HostWeightError:
    return fail(ResolutionStage.RESTORATION, FailureCode.RESTORE_COMMIT_FAILED, f"{message.rstrip('.')}.")
