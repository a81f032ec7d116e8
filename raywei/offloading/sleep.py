"""`raywei.sleep` and `raywei.wake`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Literal

from raywei.common.activity import counted_as_progress
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import BadInputError, FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.offloading.plans import MemoryDelta, ReleasePlan, WakePlan
from raywei.offloading.selection import ModuleSelection, origins_in, tag_list
from raywei.offloading.slices import LeaseSet
from raywei.offloading.storage_groups import groups_of
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of
from raywei.runtime.resolver import Revisions, require_cohort, resolver_for
from raywei.runtime.runtime import HostWeightRuntime
from raywei.settings import read_settings
from raywei.store.files import new_id

log = logging.getLogger("raywei")

Commit = Callable[[], MemoryDelta]


@dataclasses.dataclass(frozen=True)
class Acknowledgement:
    """One rank's answer to `sleep` or `wake`. After an ERROR, the model is as it was on every rank."""

    task_id: str  # the same on all of a cohort's ranks
    status: Literal["SUCCESS", "ERROR"]
    rank: int
    freed_bytes: int = 0  # of the device's memory; on a CPU, of this process's resident pages
    error_msg: str | None = None
    kept_bytes: int = 0  # that sleep had to keep, because no artifact has them or something else views them


@joined()
def sleep(
    model: object,
    level: int = 1,
    *,
    tags: str | Iterable[str] | None = None,
    cohort: Cohort | None = None,
    task_id: str | None = None,
    runtime: HostWeightRuntime | None = None,
) -> Acknowledgement:
    """Free the memory of a model or pipeline, or of the components in `tags`. Using them raises until `wake`.

    Level 1 keeps the lease, and level 2 gives it up too. Weights that differ from the artifact's are kept in host
    memory. All members of `cohort`, by default the one that loaded the model, must call it: all sleep, or none does.
    `runtime` has the artifact of a model that a ModelRestorer restored. Only bad arguments raise.
    """

    def plan(selection: ModuleSelection, lease_set: LeaseSet) -> Commit:
        if type(level) is not int or level not in (1, 2):
            raise bad_argument(f"level must be 1, which keeps the lease, or 2, which gives it up, not {level!r:.80}.")
        if not isinstance(runtime, HostWeightRuntime | None):
            raise bad_argument(f"runtime must be a raywei.HostWeightRuntime, not {runtime!r:.80}.")
        for origin in selection.origins:
            if origin.settings is None and runtime is not None:
                origin.runtime = runtime
        groups = groups_of(selection.tensors())
        for offloader in {group.offloaded_by for group in groups if group.offloaded_by}:
            offloader.rest()
        release = ReleasePlan(groups, selection.origins, level, lease_set)

        def commit() -> MemoryDelta:
            for group in groups:
                group.is_asleep = True
            return release.commit()

        return commit

    call = _SleepCall("sleep", model, tags, cohort, task_id)
    return call.acknowledge(lambda: call.run(plan, f" at level {level!r:.20}"))


@joined()
def wake(
    model: object,
    tags: str | Iterable[str] | None = None,
    *,
    cohort: Cohort | None = None,
    task_id: str | None = None,
) -> Acknowledgement:
    """Bring back all that sleeps, or the components in `tags`, bit for bit.

    After level 2 the artifact is resolved again: from this node, a peer, or else the model's own loader.
    All members of `cohort`, by default the one that loaded the model, must call it: all wake, or none does.
    """

    def plan(selection: ModuleSelection, lease_set: LeaseSet) -> Commit:
        try:
            return WakePlan([group for group in groups_of(selection.tensors()) if group.is_asleep], lease_set).commit
        except HostWeightError as error:
            if error.failure.code is not FailureCode.PRODUCER_UNAVAILABLE:
                raise
            message = f"Its artifact is gone. Publish or prewarm it, and wake the model again. {error}"
            raise fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, message, retryable=True) from None

    def run() -> MemoryDelta:
        try:
            return call.run(plan)
        except HostWeightError as error:
            # All ranks have learnt this one cause, so all run their loaders, which may make collective calls.
            origins = ModuleSelection(model, call.tags).origins if error.failure.code is FailureCode.LOCAL_MISS else []
            if not (producers := [origin.produce for origin in origins if origin.produce]):
                raise
        for produce in producers:
            try:
                produce(call.cohort)
            except Exception as fault:
                message = f"Its artifact is gone, and could not be made again: {fault}"
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
        return call.run(plan)

    call = _SleepCall("wake", model, tags, cohort, task_id)
    return call.acknowledge(run)


class _SleepCall:
    def __init__(self, name: str, model: object, tags: object, cohort: Cohort | None, task_id: object) -> None:
        require_cohort(cohort)
        self._name, self._model = name, model
        self._task_id, self._refusal = task_id if isinstance(task_id, str) else new_id(), ""
        self.tags, origins = None, []
        try:
            origins = origins_in(model)
            self.tags = tag_list(tags)
            if not isinstance(task_id, str | None):
                raise bad_argument(f"task_id must be a string, not {task_id!r:.80}.")
        except BadInputError as error:
            self._refusal = str(error)  # held back, so that the cohort hears of it
        self.cohort = cohort or next((origin.cohort for origin in origins if origin.cohort), None)
        self._settings = next((origin.settings for origin in origins if origin.settings), None) or read_settings()

    def acknowledge(self, run: Callable[[], MemoryDelta]) -> Acknowledgement:
        rank = self.cohort.rank if self.cohort else 0
        try:
            freed, kept = run()
        except BadInputError:
            raise
        except HostWeightError as error:
            log.warning("raywei.%s failed, and left the model as it was: %s", self._name, str(error))
            return Acknowledgement(self._task_id, "ERROR", rank, error_msg=str(error))
        return Acknowledgement(self._task_id, "SUCCESS", rank, freed, kept_bytes=kept)

    def run(self, plan: Callable[[ModuleSelection, LeaseSet], Commit], how: str = "") -> MemoryDelta:
        """All members call this. Each makes its plan, which is its vote, and commits only if all have succeeded."""
        commits: list[Commit] = []

        def prepare(revisions: Revisions) -> Revisions:
            if not commits:
                if self._refusal:
                    raise bad_argument(self._refusal)
                selection = ModuleSelection(self._model, self.tags)
                stack.enter_context(selection.claimed())
                try:
                    with counted_as_progress(f"Preparing to {self._name}"):
                        commits.append(plan(selection, stack.enter_context(contextlib.closing(LeaseSet()))))
                except HostWeightError:
                    raise
                except Exception as fault:
                    log.debug("Preparing to %s raised", self._name, exc_info=True)
                    message = f"{type(fault).__name__}: {fault}"
                    raise fail(ResolutionStage.LIFECYCLE, FailureCode.RESTORE_PREFLIGHT_FAILED, message) from None
            return {"the task": revisions.get("the task", self._task_id)}

        # A disabled cache touches nothing, not even a cohort's key-value store.
        cohort = None if self._settings.mode is RuntimeMode.DISABLED else self.cohort
        resolver = resolver_for(self._settings, cohort, f"{self._name} of {', '.join(self.tags or ['all'])}{how}")
        with contextlib.ExitStack() as stack:
            stack.callback(commits.clear)  # an error's traceback must not keep what was planned on the device
            failed = resolver.agree("sleep or wake", prepare)
            self._task_id = resolver.revisions.get("the task", self._task_id)
            if failed is not None:
                raise failure_of(failed)
            return commits[0]()
