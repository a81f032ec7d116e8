"""`raywei.from_pretrained`."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from raywei.contracts.cohort import Cohort
from raywei.contracts.config import CarrierChoice, RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.integrations.ambient import default_modes
from raywei.integrations.call import LoadCall, LoadContext
from raywei.integrations.fallback import LoadedModel, load_ordinarily
from raywei.integrations.huggingface.lora import Adapter, ModelAdaptation
from raywei.integrations.huggingface.model_load import CachedLoad
from raywei.integrations.library import is_pipeline, library_of
from raywei.memory.openmp import single_threaded_if_forked
from raywei.runtime.connection import joined
from raywei.runtime.resolver import report_bad_input, require_cohort, resolver_for
from raywei.settings import read_settings
from raywei.snapshot.tree import refusal


@joined()
def from_pretrained(
    cls: Any,
    source: str | os.PathLike[str] | None,
    *args: Any,
    lora: str | os.PathLike[str] | None = None,
    lora_scale: float = 1.0,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(source, *args, **kwargs)`, for a model or pipeline of transformers or diffusers.

    The first caller in a cluster runs the library's loader and publishes the result. Every caller gets a model
    over the shared copy, to which it may write privately. `lora` is merged in, once, at `lora_scale`.

    What cannot be cached is loaded the ordinary way, with a warning and the reason in `raywei.report(model)`;
    in `required` mode it raises HostWeightError. TP and SP ranks must all call this, and are a cohort.
    """
    require_cohort(cohort)
    call = LoadCall(cls, source, args, kwargs)
    try:
        if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
            raise bad_argument(f"cls must be a class with from_pretrained, such as AutoModel, not {cls!r:.80}.")
        context = LoadContext(read_settings(root=root, mode=mode, carrier=carrier), cohort)
        adapter = adapter_for(call, context, lora, lora_scale)
    except HostWeightError as error:
        report_bad_input(cohort or _implied_cohort(call), error, root, mode)
        raise
    with single_threaded_if_forked(), default_modes(), context.downloads:
        return load_whole(call, context, adapter).result


def _implied_cohort(call: LoadCall) -> Cohort | None:
    with contextlib.suppress(Exception):
        if (library := library_of(call.cls)) and (ranks := library.ranks(call)):
            return Cohort.from_process_group(ranks.group)
    return None


def adapter_for(call: LoadCall, context: LoadContext, lora: object, scale: object) -> Adapter | None:
    if lora is None and scale != 1.0:
        raise bad_argument("lora_scale goes with lora.")
    return None if lora is None else Adapter(lora, scale, context, call.access)


def load_whole(call: LoadCall, context: LoadContext, adapter: Adapter | None) -> LoadedModel:
    if is_pipeline(call.cls):
        from raywei.integrations.huggingface.pipelines import PipelineLoad

        return PipelineLoad(call, context, adapter).run()
    adaptation = ModelAdaptation(adapter, lambda base: load_whole(base, context.for_base(), None)) if adapter else None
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
