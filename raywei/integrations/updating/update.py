"""`raywei.update` and `raywei.prepare_update`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from raywei.common.deadline import Deadline
from raywei.consensus.cohort import UNKNOWN_VERDICT
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import CarrierChoice, RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument, error_for
from raywei.contracts.text import brief
from raywei.integrations.call import LoadContext
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.huggingface.pretrained import loading
from raywei.integrations.library import is_modular_pipeline, is_pipeline
from raywei.integrations.reports import ModelReport, report
from raywei.integrations.updating.gate import CallGate, unwrapped
from raywei.integrations.updating.twins import ModelUpdate, NewSource
from raywei.integrations.updating.votes import Facts, Steps, as_failures, in_round, open_store
from raywei.offloading.selection import ModuleSelection, origins_in
from raywei.runtime.connection import joined
from raywei.runtime.resolver import require_cohort
from raywei.runtime.shared_metadata import metadata_of
from raywei.settings import Settings, read_settings

if TYPE_CHECKING:
    from raywei.integrations.updating.pipelines import PipelineUpdate

_FIRST_DRAIN_SECONDS = 0.05


@joined()
def update(
    model: Any,
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
) -> ModelReport:
    """Give a model or pipeline of transformers or diffusers the weights of `source`, in place. Returns its report.

    It is `prepare_update` and then `commit`. Other threads may go on calling the model, and each of their calls
    runs on one version. If the model has these weights already, nothing is loaded, so a follower may poll.
    """
    where: dict[str, Any] = {"revision": revision, "subfolder": subfolder, "variant": variant, "token": token}
    with prepare_update(model, source, **where, root=root, mode=mode, carrier=carrier, cohort=cohort) as prepared:
        return prepared.commit()


@joined()
def prepare_update(
    model: Any,
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
) -> PreparedUpdate:
    """Fetch and check the weights of `source`, while the model goes on serving its own.

    The source is loaded with the arguments and settings that the model was, except for those given here. All members
    of `cohort`, by default the one that loaded the model, must call it. It returns on all, or raises on all.
    A source that differs in more than its weights raises HostWeightError, which is then also a ValueError.
    """
    require_cohort(cohort)
    where = {"revision": revision, "subfolder": subfolder, "variant": variant, "token": token}
    prepared = PreparedUpdate(unwrapped(model), cohort, {"root": root, "mode": mode, "carrier": carrier})
    try:
        prepared._prepare(source, {name: value for name, value in where.items() if value is not None})
    except BaseException:
        prepared.close()
        raise
    return prepared


class PreparedUpdate:
    """New weights that are leased and fit the model. `commit` swaps them in, and `close` lets them go."""

    def __init__(self, model: Any, cohort: Cohort | None, given: Mapping[str, Any]) -> None:
        self._model, self._lock, self._is_closed = model, threading.RLock(), False
        self._parts: list[ModelUpdate] = []
        self._pipeline: PipelineUpdate | None = None
        self._cohort, self._settings = cohort, Settings()
        self._bad_input: HostWeightError | None = None  # held back, so that the cohort hears of it
        self.is_needed = False
        """False if every rank has these weights already. `commit` then does nothing."""
        try:
            origins = origins_in(model)
            self._cohort = cohort or next((origin.cohort for origin in origins if origin.cohort), None)
            self._settings = next((origin.settings for origin in origins if origin.settings), None) or read_settings()
            given = {name: value for name, value in given.items() if value is not None}
            self._settings = read_settings(**dict(self._settings) | given)
        except HostWeightError as error:
            self._bad_input = error_for(error.failure)

    @joined()
    def commit(self) -> ModelReport:
        """Wait for the model's calls to end, swap, and return its report. New calls wait meanwhile.

        All members of the cohort must call it. Either all have the new weights afterwards, or all raise and have the
        old ones. A rank that cannot tell which, or cannot go back, refuses calls until an update succeeds.
        """
        with self._lock, contextlib.closing(self):
            if self._is_closed:
                raise bad_argument("This update has been committed or closed. Prepare it again.")
            if self.is_needed:
                self._commit()
            return report(self._model)

    def close(self) -> None:
        """Let go of the weights that the model does not use. It needs no other rank, and may be called again."""
        with self._lock:
            for part in self._parts:
                if part.swap is not None:
                    part.swap.close()
                    part.swap = None
            self._is_closed, self._parts, self._pipeline = True, [], None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, name: Any, options: Mapping[str, Any]) -> None:
        settings, stale = self._settings, list[ModelUpdate]()
        context = LoadContext(settings, self._cohort)
        source = NewSource(name, options, context, metadata_of(open_store(settings), settings.timeout_seconds))

        def begin() -> Facts:
            self._inspect(name)
            stack.enter_context(ModuleSelection(self._model).claimed())
            return find()

        def find() -> Facts:
            current = self._pipeline.find(source) if self._pipeline else [self._parts[0].find(source)]
            layout = str([(part.component, part.has_split_twin) for part in self._parts])
            return {"current": current, "commits": source.revisions, "shared_config": {"the models": layout}}

        def agree_on_source(steps: Steps) -> None:
            found = steps.take(begin)
            commits = {branch: commit for facts in reversed(found) for branch, commit in facts["commits"].items()}
            if any(facts["commits"].items() - commits.items() for facts in found):  # it moved between their looks
                source.revisions = commits
                found = steps.take(find)
            # A rank that has been restarted may be ahead of the others, and takes part all the same.
            stale.extend(part for n, part in enumerate(self._parts) if not all(f["current"][n] for f in found))
            steps.take(lambda: None, is_last=True)

        def accept() -> Facts:
            if self._bad_input:
                raise self._bad_input
            self._accept_twins(stale, context, split)
            return {"shared_config": {f"the weights of {p.component or 'the model'}": p.fingerprint for p in stale}}

        split: dict[ModelUpdate, LoadedModel] = {}
        with contextlib.ExitStack() as stack, loading(context):
            stack.callback(split.clear)
            in_round("update", self._cohort, settings, agree_on_source)
            if not stale:
                return
            for part in stale:
                try:  # outside the rounds, since such a load has rounds of its own
                    with as_failures():
                        split |= {part: part.load(context, self._gate)} if part.has_split_twin else {}
                except HostWeightError as error:
                    self._bad_input = self._bad_input or error_for(error.failure)

            def check(steps: Steps) -> None:
                steps.take(lambda: None)  # from here on, the others see this rank's progress or death
                steps.take(accept, is_last=True)

            in_round("prepare_update", self._cohort, settings, check)
        self.is_needed = True

    def _inspect(self, source: object) -> None:
        if self._bad_input:
            raise self._bad_input
        if not (isinstance(source, str | os.PathLike) and os.fspath(source)) or os.path.isfile(source):
            raise bad_argument(f"source must be a Hub id, a folder or a URI, not {brief(source)}.")
        kind = type(self._model)
        if is_modular_pipeline(kind):
            raise bad_argument("A ModularPipeline has no one source. Update each of its models.")
        if is_pipeline(kind):
            from raywei.integrations.updating.pipelines import PipelineUpdate

            self._pipeline = PipelineUpdate(self._model)
        self._parts = self._pipeline.parts if self._pipeline else [ModelUpdate(self._model)]
        self._gate = CallGate(self._model, self._settings.timeout_seconds)
        self._gate.require_outside()

    def _accept_twins(
        self, stale: list[ModelUpdate], context: LoadContext, loaded: dict[ModelUpdate, LoadedModel]
    ) -> None:
        if self._pipeline and (merged := [part for part in stale if part.recipe.adapters is None]):
            loaded |= zip(merged, self._pipeline.load(context, self._gate, merged), strict=True)
        for part in stale:
            part.accept(loaded.pop(part) if part in loaded else part.load(context, self._gate))

    def _commit(self) -> None:
        gate, timeout = self._gate, self._settings.timeout_seconds
        swapping: list[ModelUpdate] = []
        applied: list[ModelUpdate] = []

        def begin() -> None:
            gate.require_outside()
            stack.enter_context(ModuleSelection(self._model).claimed())
            for part in self._parts:
                part.require_unchanged()

        def drain(seconds: float, deadline: Deadline) -> Facts:
            if (error := gate.wait_until_idle(min(seconds, deadline.remaining))) and deadline.expired:
                raise error
            if error is None:  # again, since the model may have been moved or changed since it was prepared
                swapping[:] = [part for part in self._parts if part.needs_swap]
                for part in swapping:
                    assert part.swap is not None
                    part.swap.plan()
            return {"is_idle": error is None}

        def swap() -> None:
            for part in swapping:
                assert part.swap is not None
                applied.append(part)
                part.swap.apply()

        def run(steps: Steps) -> None:
            steps.take(begin)  # so that no rank stops serving before all have come
            stack.enter_context(gate.draining())
            deadline, seconds = Deadline(timeout), _FIRST_DRAIN_SECONDS if self._cohort else timeout
            while not all(facts["is_idle"] for facts in steps.take(functools.partial(drain, seconds, deadline))):
                # A call that one rank has begun may need the same call on a rank where it waits at the gate.
                if gate.wait_until_idle(0) is None:
                    gate.admit_waiting()
                seconds = min(2 * seconds, timeout / 4)
            steps.take(swap, is_last=True)

        with contextlib.ExitStack() as stack:
            try:
                in_round("commit", self._cohort, self._settings, run)
            except BaseException as fault:
                if applied:
                    self._go_back(applied, fault)
                raise
            gate.unblock()
            for part in self._parts:
                if part.swap is not None:
                    part.conclude(part in applied)
            if self._pipeline:
                self._pipeline.conclude()

    def _go_back(self, applied: list[ModelUpdate], fault: BaseException) -> None:
        is_known = fault.failure.details != UNKNOWN_VERDICT if isinstance(fault, HostWeightError) else not self._cohort
        cause = None if is_known else "this rank could not learn whether the others made it"
        try:
            for part in applied:
                assert part.swap is not None
                part.swap.undo()
        except Exception as second:
            cause = f"its old weights could not be restored ({second})"
        if cause:
            for part in applied:
                part.forget_weights()
            name = type(self._model).__name__
            self._gate.block(f"An update of this {name} failed, and {cause}. Update it again, or restart it.")
