"""What to prewarm, and where: from arguments or from a YAML plan."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from raywei.cluster.nodes import Node
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.records import describe
from raywei.models.request import Request
from raywei.settings import read_yaml
from raywei.sources.hub_api import Token

_KEY = re.compile(r"[0-9a-f]{8,64}")


class Selector(pydantic.BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """Nodes that have all of these labels, and at least these amounts of resources in total."""

    labels: dict[str, str] = {}
    resources: dict[str, Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]] = {}

    @classmethod
    def of(cls, labels: object, resources: object) -> Selector:
        try:
            return cls.model_validate({"labels": labels or {}, "resources": resources or {}})
        except pydantic.ValidationError as fault:
            raise bad_argument(f"Bad choice of nodes: {describe(fault)}.") from None

    def __bool__(self) -> bool:
        return bool(self.labels or self.resources)

    def __str__(self) -> str:
        labels = (f"the label {name}={value}" for name, value in self.labels.items())
        return " and ".join([*labels, *(f"{amount:g} {name}" for name, amount in self.resources.items())])

    def matches(self, node: Node) -> bool:
        enough = all(node.resources.get(name, 0) >= amount for name, amount in self.resources.items())
        return enough and self.labels.items() <= node.labels.items()


@dataclasses.dataclass(frozen=True)
class Order:
    """One model: a checkpoint, or the keys of artifacts that some node has."""

    request: Request | None
    keys: tuple[str, ...] = ()
    pin: bool | None = None  # None leaves pins as they are
    selectors: tuple[Selector, ...] = ()
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what the driver learnt from the Hub

    def __post_init__(self) -> None:
        for key in self.keys:
            if not (isinstance(key, str) and _KEY.fullmatch(key)):
                raise bad_argument(f"{key!r} is not a key, or 8 or more of its first digits. `raywei ls` shows keys.")

    @property
    def name(self) -> str:
        return os.fsdecode(self.request.source) if self.request else ", ".join(key[:12] for key in self.keys)

    def choose(self, nodes: list[Node], *, wait_for_workers: bool) -> list[Node]:
        """With no selector, all nodes that can run something, which leaves out a bare head."""
        if any(self.selectors):
            return [node for node in nodes if all(selector.matches(node) for selector in self.selectors)]
        workers = [node for node in nodes if node.resources.get("CPU") or node.resources.get("GPU")]
        return workers if workers or wait_for_workers else nodes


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
    if entry.purpose != "tensors":
        raise bad_argument(f"this version of raywei prewarms only `for: tensors`, not {entry.purpose!r}.")
    if (entry.source is None) == (not entry.key):
        raise bad_argument("it needs either a source or a key.")
    if entry.source is None:
        if extra := entry.model_fields_set - {"key", "pin", "nodes", "purpose"}:
            raise bad_argument(f"a key names finished tensors, so it takes no {min(extra)}.")
        return Order(None, (entry.key,) if isinstance(entry.key, str) else tuple(entry.key or ()))
    beside = os.path.join(folder, entry.source)
    source = beside if entry.source and os.path.lexists(beside) else entry.source
    return Order(
        Request(source, entry.dtype, entry.tp, entry.tp_plan, entry.revision, entry.subfolder, entry.variant, token)
    )
