"""`raywei.from_pretrained`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raywei.contracts.cohort import Cohort
from raywei.contracts.config import CarrierChoice, RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.integrations.ambient import default_modes
from raywei.integrations.call import LoadCall, LoadContext
from raywei.integrations.fallback import LoadedModel, load_ordinarily
from raywei.integrations.huggingface.lora import Adapter, ModelAdaptation
from raywei.integrations.huggingface.lora_entries import parse_lora
from raywei.integrations.huggingface.model_load import CachedLoad
from raywei.integrations.library import is_modular_pipeline, is_pipeline, library_of
from raywei.memory.openmp import single_threaded_if_forked
from raywei.runtime.connection import joined
from raywei.runtime.resolver import report_bad_input, require_cohort, resolver_for
from raywei.settings import read_settings
from raywei.snapshot.tree import refusal

_Lora = str | os.PathLike[str] | Mapping[str, Any]


@joined()
def from_pretrained(
    cls: Any,
    source: str | os.PathLike[str] | None,
    *args: Any,
    lora: _Lora | Sequence[_Lora] | None = None,
    lora_scale: float | Sequence[float] = 1.0,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(source, *args, **kwargs)`, for a model or pipeline of transformers or diffusers.

    The first caller in a cluster runs the library's loader and publishes the result. Every caller gets a model
    over the shared copy, to which it may write privately. `lora` is an adapter or a list of them, which are merged
    in order, once, at `lora_scale`. An adapter may also be a mapping with its `source`, `scale` and `component`.

    What cannot be cached is loaded the ordinary way, with a warning and the reason in `raywei.report(model)`;
    in `required` mode it raises HostWeightError. TP and SP ranks must all call this, and are a cohort.
    """
    require_cohort(cohort)
    call = LoadCall(cls, source, args, kwargs)
    try:
        if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
            raise bad_argument(f"cls must be a class with from_pretrained, such as AutoModel, not {cls!r:.80}.")
        context = LoadContext(read_settings(root=root, mode=mode, carrier=carrier), cohort)
        adapters = adapter_for(call, context, lora, lora_scale)
    except HostWeightError as error:
        report_bad_input(cohort or implied_cohort(call), error, root, mode)
        raise
    with loading(context):
        return load_whole(call, context, adapters).result


@contextlib.contextmanager
def loading(context: LoadContext) -> Iterator[None]:
    with single_threaded_if_forked(), default_modes(), context.downloads:
        yield


def implied_cohort(call: LoadCall) -> Cohort | None:
    with contextlib.suppress(Exception):
        if (library := library_of(call.cls)) and (ranks := library.ranks(call)):
            return Cohort.from_process_group(ranks.group)
    return None


def adapter_for(call: LoadCall, context: LoadContext, lora: object, scale: object) -> list[Adapter]:
    return [Adapter(entry, context, call.access) for entry in parse_lora(lora, scale)]


def load_whole(call: LoadCall, context: LoadContext, adapters: Sequence[Adapter] = ()) -> LoadedModel:
    call = dataclasses.replace(call, settings=context.settings)
    if is_pipeline(call.cls):
        from raywei.integrations.huggingface.pipelines import PipelineLoad

        return PipelineLoad(call, context, adapters).run()
    if is_modular_pipeline(call.cls):
        from raywei.integrations.huggingface.modular import load_modular

        return load_modular(call, context, bool(adapters))
    adaptation = (
        ModelAdaptation(adapters, lambda base, lora: load_whole(base, context.for_base(), lora)) if adapters else None
    )
    try:
        if (library := library_of(call.cls)) is None:
            raise refusal(f"{call.cls.__name__} is not a model or pipeline of transformers or diffusers")
    except HostWeightError as error:
        resolver, disabled = (
            resolver_for(context.settings, None, "from_pretrained"),
            context.settings.mode is RuntimeMode.DISABLED,
        )
        report = resolver.attempts.conclude(None).report if disabled else resolver.give_up(error)
        return load_ordinarily(
            report,
            call,
            context,
            resolver.cohort,
            lambda: adaptation.load_ordinarily(call) if adaptation else call.run(),
        )
    return CachedLoad(call, library, context, adaptation).run()
