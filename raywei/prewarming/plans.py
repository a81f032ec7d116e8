"""A YAML plan of models to prewarm."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Annotated, Any

import pydantic

from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.parallel import Parallel
from raywei.contracts.records import describe
from raywei.contracts.text import folded, unknown_key
from raywei.integrations.huggingface.lora_entries import with_sources
from raywei.prewarming.options import PrewarmOptions
from raywei.prewarming.tasks import PrewarmTask, Selector
from raywei.settings import filled_in, read_yaml
from raywei.sources.hub_api import Token

# The keys whose values stay text, though YAML would take 1.10 for a number and 2025-01-09 for a date.
VERBATIM = ("key", "revision", "tokenizer_revision", "code_revision", "subfolder", "variant", "labels")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _unquoted(value: Any) -> Any:
    """Read a word, an integer or a boolean that a template may have put in quotes."""
    if not isinstance(value, str):
        return value
    return int(value) if re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value) else _TRUTHS.get(folded(value), folded(value))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Choice = Annotated[str, pydantic.AfterValidator(folded)]


class _PlanEntry(pydantic.BaseModel, extra="forbid", strict=True):
    source: str | None = None
    key: str | list[str] | None = None
    dtype: _Choice | None = None
    tp: Annotated[int, pydantic.BeforeValidator(_unquoted)] = 1
    keep_dtype: Annotated[list[str] | None, pydantic.BeforeValidator(_listed)] = None
    tp_plan: Any = None  # which the request checks
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    pin: Annotated[bool | None, pydantic.BeforeValidator(_unquoted)] = None
    nodes: Selector = Selector()
    purpose: _Choice = pydantic.Field("tensors", alias="for")
    cls: str | None = pydantic.Field(None, alias="class")
    kwargs: dict[str, Any] | None = None
    parallel: dict[str, Any] | None = None


_KEYS = {field.alias or name for name, field in _PlanEntry.model_fields.items()}
# What vLLM, Serve and raywei's own functions call these keys, which spelling alone would not lead to.
_OTHER_NAMES = dict.fromkeys(("model", "model_id", "model_source", "name", "path", "repo", "repo_id"), "source")
_OTHER_NAMES |= dict.fromkeys(("tp_size", "tensor_parallel_size"), "tp") | {"engine_kwargs": "kwargs"}
_OTHER_NAMES |= dict.fromkeys(("branch", "commit"), "revision") | dict.fromkeys(("labels", "resources"), "nodes")


def read_plan(path: str, token: Token, pin: bool | None, selector: Selector) -> list[PrewarmTask]:
    """Read a plan's tasks. `pin` is the default for its entries, and `selector` narrows every entry's nodes."""
    content = read_yaml(path, "The plan", verbatim=VERBATIM)
    if unknown := content.keys() - {"models"}:
        raise bad_argument(f"The plan {path}: {min(unknown)}: {unknown_key(min(unknown), ['models'])}.")
    if not isinstance(content.get("models"), list) or not content["models"]:
        raise bad_argument(f"The plan {path} must hold just `models:`, with a list of one or more models.")
    tasks = []
    for number, written in enumerate(content["models"], 1):
        try:
            given = filled_in(written, _KEYS) if isinstance(written, dict) else {"source": written}
            if other := next((name for name in given if folded(name) in _OTHER_NAMES), None):
                raise bad_argument(f"{other}: unknown key, and the nearest is `{_OTHER_NAMES[folded(other)]}`.")
            entry = _PlanEntry.model_validate(given)
            task = _task(entry, os.path.dirname(os.path.expanduser(path)), token)
        except (pydantic.ValidationError, HostWeightError) as fault:
            cause = f"{describe(fault, _PlanEntry)}." if isinstance(fault, pydantic.ValidationError) else fault
            raise bad_argument(f"Model {number} of the plan {path}: {cause}") from None
        chosen = pin if entry.pin is None else entry.pin
        tasks.append(dataclasses.replace(task, pin=chosen, selectors=(entry.nodes, selector)))
    return tasks


def _task(entry: _PlanEntry, folder: str, token: Token) -> PrewarmTask:
    if (entry.source is None) == (not entry.key):
        raise bad_argument("it needs either a source or a key.")
    if entry.source is None:
        if extra := entry.model_fields_set - {"key", "pin", "nodes", "purpose"}:
            raise bad_argument(f"a key names finished tensors, so it takes no {min(extra)}.")
        return PrewarmTask(None, (entry.key,) if isinstance(entry.key, str) else tuple(entry.key or ()))

    def located(name: Any) -> Any:
        return (
            beside if name and isinstance(name, str) and os.path.lexists(beside := os.path.join(folder, name)) else name
        )

    try:
        parallel = None if entry.parallel is None else Parallel(**{n: _unquoted(v) for n, v in entry.parallel.items()})
    except (TypeError, ValueError) as fault:
        raise bad_argument(f"parallel is not valid: {fault}.") from None
    readers = {"lora": lambda lora: with_sources(lora, located), "dtype": folded, "torch_dtype": folded}
    kwargs = entry.kwargs and {n: readers[n](v) if n in readers else v for n, v in entry.kwargs.items()}
    same = entry.model_dump(include={"dtype", "keep_dtype", "tp_plan", "revision", "subfolder", "variant", "cls"})
    wanted = PrewarmOptions(tp_size=entry.tp, parallel=parallel, for_=entry.purpose, kwargs=kwargs, **same)
    return wanted.task(located(entry.source), token)
