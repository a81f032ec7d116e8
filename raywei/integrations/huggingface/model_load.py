"""Loading one model through the cache.

The library's loader runs on a stand-in folder. At the seam, the empty model gives the key, and the artifact
is resolved and restored into it. On a miss, the elected producer runs the same loader on the real files.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from raywei.checkpoint.request import memo_of
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.identity import AdaptationIdentity, WeightArtifactIdentity
from raywei.contracts.parallel import served_tp_size
from raywei.contracts.reports import HostWeightResolution, ResolutionReport
from raywei.contracts.text import plain
from raywei.device.copier import is_host
from raywei.integrations.ambient import default_arithmetic, default_modes
from raywei.integrations.call import Call, Setup, model_in
from raywei.integrations.fallback import Loaded, as_reported, blaming_the_loader, fall_back, loaded
from raywei.integrations.files import ModelFiles
from raywei.integrations.keys import identity_of
from raywei.integrations.library import Library, Seam, Skeleton, turn
from raywei.integrations.producers import LoaderRecording, Recording
from raywei.integrations.reports import ModelReport
from raywei.memory.heap import release_memory
from raywei.memory.openmp import single_threaded_if_forked
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.request import Wish
from raywei.runtime.resolver import Pins, Pursuit, tell
from raywei.settings import Settings
from raywei.snapshot.origin import Lineage, note_lineage
from raywei.snapshot.restore import ModelRestorer, RestorePlan
from raywei.snapshot.values import decode
from raywei.store.labels import write_label
from raywei.store.lease import HostWeightLease
from raywei.store.metadata_cache import Memo


class Adaptation(Protocol):
    """Something that is merged into the base model."""

    def open(self, memo: Memo, pins: Pins) -> Pins: ...

    def identity(self) -> AdaptationIdentity: ...

    def recording(
        self, identity: WeightArtifactIdentity, empty: Skeleton, store: ClusterStore, base: Call
    ) -> Recording:
        """The producer."""

    def load_ordinarily(self, base: Call) -> Any: ...


class _Stop(BaseException):
    """Leaves the library's loader at the seam."""


class _Building(TorchFunctionMode):
    """Watches an empty model being built. It skips initialising meta tensors, which is slow and changes nothing."""

    def __init__(self) -> None:
        self._random_state, self._drew = torch.get_rng_state(), False

    def rewind(self) -> None:
        """So that a seed gives the real load what it always does. Only if need be, since other threads draw too."""
        if self._drew:
            torch.set_rng_state(self._random_state)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            getattr(func, "__module__", None) == "torch.nn.init"
            and kwargs
            and getattr(kwargs.get("tensor"), "is_meta", False)
        ):
            return kwargs["tensor"]
        result = func(*args, **(kwargs or {}))
        if any(word in getattr(func, "__name__", "") for word in ("rand", "normal", "uniform")):
            self._drew |= getattr(result, "is_cpu", False)
        return result


class CachedLoad:
    """`again` repeats a load that this is a part of, for an `adaptation` that must not be kept."""

    def __init__(
        self,
        call: Call,
        library: Library,
        setup: Setup,
        adaptation: Adaptation | None = None,
        again: Callable[[Setup], object] | None = None,
    ) -> None:
        self._again = again
        self._call, self._library, self._setup, self._adaptation = call, library, setup, adaptation
        self._pursuit = Pursuit(setup.settings, setup.cohort, "from_pretrained")
        self._building, self._cleanup = _Building(), contextlib.ExitStack()
        self._tp_size, self._has_produced, self._has_copied = 1, False, False
        self._recording: Recording | None = None
        self._resolution: HostWeightResolution | None = None
        self._plan: RestorePlan | None = None
        self._empty: Skeleton | None = None

    def run(self) -> Loaded:
        try:
            with self._cleanup:
                return self._run()
        finally:
            vars(self).clear()  # its callbacks form cycles, which would keep a deleted model's memory and lease

    def _run(self) -> Loaded:
        if self._setup.settings.mode is RuntimeMode.DISABLED:
            return self._fall_back(self._pursuit.attempts.conclude(None).report)
        if failed := self._meet() or self._pursuit.agree(self._call.subject, self._open):
            return self._fall_back(failed)
        try:
            result = self._load_on_stand_in()
        except _Stop:
            result = None
        except HostWeightError as error:
            if self._resolution is None:
                self._resolve(functools.partial(_raise, error))  # so that the cohort hears of it
            elif self._pursuit.cohort is None:
                self._resolution = HostWeightResolution(self._pursuit.give_up(error))
            else:
                raise  # after the verdict, this member must not take another path than the rest
        assert self._resolution is not None
        report, lease = self._resolution.report, self._resolution.lease
        if lease is None:
            return self._fall_back(report)
        return self._conclude(result, report, lease)

    def _meet(self) -> ResolutionReport | None:
        """Ranks that load together are a cohort, whether or not they say so."""
        given = self._setup.cohort
        try:
            with blaming_the_loader():
                ranks = self._library.ranks(self._call)
            self._tp_size = ranks.tp_size if ranks else 1
            if ranks and given is None:
                self._pursuit.cohort = Cohort.from_process_group(ranks.group)
        except HostWeightError as error:
            tell(given, error, self._setup.settings.root, self._setup.settings.mode)
            return self._pursuit.give_up(error)
        return None

    def _open(self, pins: Pins) -> Pins:
        cohort, size = self._pursuit.cohort, self._tp_size
        if cohort and cohort.parallel and (planned := served_tp_size(cohort.parallel, 1, "from_pretrained")) != size:
            raise bad_argument(f"The cohort's tensor_parallel_size is {planned}, but the arguments ask for {size}.")
        if cohort and cohort.size % size:
            raise bad_argument(f"The cohort has {cohort.size} members, but all {size} TP ranks must be among them.")
        if self._adaptation and size > 1:
            raise bad_argument("lora cannot be merged into a model that is split by TP. Merge and save it first.")
        store = self._pursuit.open()[1]
        with blaming_the_loader():
            source = self._call.open(self._setup, memo_of(store), pins)
            self._files = ModelFiles(source, self._call, self._library)
            # Here, since a rank that failed to start its loader would miss the loader's collectives.
            self._stand_in = self._cleanup.enter_context(self._files.stand_in())
            return source.pins | (self._adaptation.open(memo_of(store), pins) if self._adaptation else {})

    def _load_on_stand_in(self) -> Any:
        folder = self._stand_in
        with blaming_the_loader():
            call = self._call.at(folder).changed("variant", "use_safetensors")
            try:
                result = self._pass(call, Seam(folder, self._resolve_and_restore, None, self._building, torch.float32))
            except _Stop:
                if self._plan is None or self._resolution is None or self._resolution.lease is None:
                    raise
                saved = decode(self._plan.layout["notes"]["dtype"])
                result = self._pass(call, Seam(folder, self._restore_again, self._empty, _Building(), saved))
            self._library.rename(model_in(result), folder, self._call)
        return result

    def _pass(self, call: Call, seam: Seam) -> Any:
        with seam.opened():
            return self._library.prepare(call, seam.earlier).fresh().run()

    def _resolve_and_restore(self, empty: Skeleton) -> None:
        self._empty = empty
        with turn.given_up():
            lease = self._resolve(lambda: self._wish(empty))
        if lease is None:
            raise _Stop
        self._plan = self._plan or self._plan_restore(empty, lease)
        if empty.dtype_is_guessed and decode(self._plan.layout["notes"]["dtype"]) != empty.dtype:
            raise _Stop
        _restore(empty, self._plan)

    def _restore_again(self, empty: Skeleton) -> None:
        assert self._resolution is not None
        assert self._resolution.lease is not None
        _restore(empty, self._plan_restore(empty, self._resolution.lease))

    def _resolve(self, wish: Callable[[], Wish]) -> HostWeightLease | None:
        def prepare(_: Pins) -> Wish:
            with blaming_the_loader():
                return wish()

        self._resolution = self._pursuit.resolve(self._call.subject, prepare)
        return self._resolution.lease

    def _wish(self, empty: Skeleton) -> Wish:
        (config, store), files, adaptation = self._pursuit.open(), self._files, self._adaptation

        def identify(skeleton: Skeleton) -> WeightArtifactIdentity:
            adapted = adaptation.identity() if adaptation else AdaptationIdentity()
            return identity_of(skeleton, self._call, self._library, files.checkpoint.fingerprint, adapted)

        identity = identify(empty)
        if adaptation is None:
            self._recording = LoaderRecording(identity, empty, store, self._call, self._library, files, identify)
        else:
            base = self._library.prepare(self._call.pinned(files.source.pins), None)
            self._recording = adaptation.recording(identity, empty, store, base)
        self._recording.before_loading = self._building.rewind
        wish = Wish(config, store, identity, self._recording, terms={"tp_size": self._tp_size})
        wish.accept = functools.partial(self._plan_restore, empty)
        if empty.mesh is not None:
            wish.terms |= {
                "the checkpoint's fingerprint": identity.source.fingerprint[:16],
                "dtype": identity.representation.dtype,
                "quantization_config": identity.representation.metadata.encoded.decode(),
                "the model": identity.component.metadata.encoded.decode(),
            }
        return wish

    def _plan_restore(self, empty: Skeleton, lease: HostWeightLease) -> RestorePlan:
        self._plan = None  # a plan holds a copy on the device, which may not have room for two
        if not _is_shared(empty):
            self._has_copied = True
            self._drop_own_copy()
        self._plan = ModelRestorer(device=empty.device, mesh=empty.mesh).plan_restore(empty.model, lease)
        return self._plan

    def _drop_own_copy(self) -> None:
        if self._recording is not None and self._recording.result is not None:
            self._recording.result, self._has_produced = None, True
            release_memory()

    def _conclude(self, result: Any, report: ResolutionReport, lease: HostWeightLease) -> Loaded:
        assert self._plan is not None
        identity, store = lease.identity, self._pursuit.open()[1]
        regions = () if self._has_copied else lease.mapped_regions
        lease.close()  # the model's tensors keep the hold, if they are still over it
        self._drop_own_copy()
        # On a hit too, since the load that produced it may have been interrupted before this.
        name = self._files.checkpoint.label
        write_label(store.domain.paths, identity, name, _form(identity), replace=self._has_produced)
        unused = self._plan.layout["notes"]["unexpected"]
        if unused and not self._has_produced:  # as the library says when it reads them
            message = "%d weights of %s were not used by %s, such as %s."
            logging.getLogger(self._library.name).warning(
                message, len(unused), plain(self._call.label), identity.component.name, plain(unused[0])
            )
        self._library.finish(model_in(result), self._call)
        again = self._again or functools.partial(
            _load, self._call.pinned(self._files.source.pins), self._library, self._adaptation
        )
        settings = self._setup.settings
        produce = functools.partial(_produce, again, settings)
        note_lineage(model_in(result), Lineage(identity, settings, self._pursuit.cohort, produce, regions=regions))
        told = ModelReport(report.outcome, lease.carrier, None, identity, report.attempts)
        return as_reported(loaded(result, told, self._plan.layout), self._call, self._setup)

    def _fall_back(self, report: ResolutionReport) -> Loaded:
        ordinary = fall_back(self._pursuit, report, self._call, self._setup, self._load_ordinarily)
        note_lineage(model_in(ordinary.result), Lineage(None, self._setup.settings, self._pursuit.cohort))
        return ordinary

    def _load_ordinarily(self) -> Any:
        call = self._call.pinned(self._pursuit.pins)
        if (result := self._salvage()) is None:
            self._building.rewind()
            if self._adaptation is None:
                with default_arithmetic():
                    return call.run()
            result = self._adaptation.load_ordinarily(self._library.prepare(call, None))
        self._library.finish(model_in(result), call)
        return result

    def _salvage(self) -> Any:
        """The producer's own model, if it can be the fallback. Every other copy is freed, to make room for that."""
        # TP ranks all load again, since that makes collective calls and some may have no result.
        result = self._recording.result if self._recording and self._tp_size == 1 else None
        self._plan = self._empty = self._recording = None
        if self._has_copied:
            release_memory()
        return result


def _is_shared(empty: Skeleton) -> bool:
    """Whether its weights stay on the host, and are not copied to a device."""
    return is_host(empty.device) if empty.device else torch.get_default_device().type == "cpu"


def _load(call: Call, library: Library, adaptation: Adaptation | None, setup: Setup) -> None:
    CachedLoad(call, library, setup, adaptation).run()


def _produce(load: Callable[[Setup], object], settings: Settings, cohort: Cohort | None) -> None:
    """Load a model again, only so that its artifact is made again."""
    setup = Setup(settings.model_copy(update={"mode": RuntimeMode.REQUIRED}), cohort)
    with torch.random.fork_rng(devices=[]), single_threaded_if_forked(), default_modes(), setup.downloads:
        load(setup)
    release_memory()


def _restore(empty: Skeleton, plan: RestorePlan) -> None:
    plan.commit()
    empty.skip_weights(plan.layout["notes"])
    if empty.quantizer and not empty.quantizer.pre_quantized:
        config = empty.quantizer.quantization_config.quant_type
        if any(
            getattr(c, "set_inductor_config", False) for c in (config, *getattr(config, "fqn_to_config", {}).values())
        ):
            from torchao.quantization.utils import recommended_inductor_config_setter

            recommended_inductor_config_setter()  # as quantising does; it changes how a GPU multiplies


def _raise(error: HostWeightError) -> Any:
    raise error


def _form(identity: WeightArtifactIdentity) -> str:
    form = identity.representation
    parts = [form.dtype.removeprefix("torch.").replace("-", " "), form.metadata.to_value().get("quantization")]
    return ", ".join(filter(None, [*parts, identity.adaptation.fingerprint and identity.adaptation.kind]))
