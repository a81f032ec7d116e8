"""A YAML plan of models to prewarm."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import pydantic

from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.parallel import Parallel
from raywei.contracts.records import describe
from raywei.integrations.loaders import Wanted
from raywei.models.orders import Order, Selector
from raywei.settings import read_yaml
from raywei.sources.hub_api import Token


class _Entry(pydantic.BaseModel, extra="forbid", strict=True):
    source: str | None = None
    key: str | list[str] | None = None
    dtype: str | None = None
    tp: int = 1
    tp_plan: dict[str, Any] | None = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    pin: bool | None = None
    nodes: Selector = Selector()
    purpose: str = pydantic.Field("tensors", alias="for")
    cls: str | None = pydantic.Field(None, alias="class")
    kwargs: dict[str, Any] | None = None
    parallel: dict[str, Any] | None = None


def read_plan(path: str, token: Token, pin: bool | None, selector: Selector) -> list[Order]:
    """`pin` is for the entries that do not say. `selector` narrows every entry's nodes."""
    content = read_yaml(path, "The plan")
    if content.keys() != {"models"} or not isinstance(content["models"], list) or not content["models"]:
        raise bad_argument(f"The plan {path} must hold just `models:`, with a list of one or more models.")
    orders = []
    for number, written in enumerate(content["models"], 1):
        try:
            given = {n: v for n, v in written.items() if v is not None} if isinstance(written, dict) else None
            entry = _Entry.model_validate({"source": written} if given is None else given)
            order = _order(entry, os.path.dirname(os.path.expanduser(path)), token)
        except (pydantic.ValidationError, HostWeightError) as fault:
            cause = f"{describe(fault)}." if isinstance(fault, pydantic.ValidationError) else fault
            raise bad_argument(f"Model {number} of the plan {path}: {cause}") from None
        chosen = pin if entry.pin is None else entry.pin
        orders.append(dataclasses.replace(order, pin=chosen, selectors=(entry.nodes, selector)))
    return orders


def _order(entry: _Entry, folder: str, token: Token) -> Order:
    if (entry.source is None) == (not entry.key):
        raise bad_argument("it needs either a source or a key.")
    if entry.source is None:
        if extra := entry.model_fields_set - {"key", "pin", "nodes", "purpose"}:
            raise bad_argument(f"a key names finished tensors, so it takes no {min(extra)}.")
        return Order(None, (entry.key,) if isinstance(entry.key, str) else tuple(entry.key or ()))

    def located(name: Any) -> Any:
        return (
            beside if name and isinstance(name, str) and os.path.lexists(beside := os.path.join(folder, name)) else name
        )

    try:
        parallel = None if entry.parallel is None else Parallel(**entry.parallel)
    except (TypeError, ValueError) as fault:
        raise bad_argument(f"parallel is not valid: {fault}.") from None
    kwargs = entry.kwargs and {
        name: located(value) if name == "lora" else value for name, value in entry.kwargs.items()
    }
    same = entry.model_dump(include={"dtype", "tp_plan", "revision", "subfolder", "variant", "cls"})
    wanted = Wanted(tp_size=entry.tp, parallel=parallel, for_=entry.purpose, kwargs=kwargs, **same)
    return wanted.order(located(entry.source), token)
