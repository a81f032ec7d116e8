"""What to prewarm, and where."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import pydantic

from raywei.checkpoint.request import CheckpointRequest
from raywei.cluster.nodes import Node
from raywei.contracts.failures import bad_argument
from raywei.contracts.records import describe
from raywei.integrations.results import LoadResult, SourceRead
from raywei.settings import Settings
from raywei.sources.hub_api import Token
from raywei.sources.uris import Uri, as_source
from raywei.store.files import new_id
from raywei.store.keys import key_prefix

if TYPE_CHECKING:
    from raywei.prewarming.records import PrewarmRecord
    from raywei.prewarming.worker_pool import WorkerPool

_MOST_LISTED = 12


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

    def misses(self, nodes: Sequence[Node]) -> Iterator[str]:
        """For each label and resource that no node has, say what the nodes have instead."""
        pairs = {pair for node in nodes for pair in node.labels.items()}
        for name, value in self.labels.items() - pairs:
            near = [pair for pair in pairs if pair[0] == name]
            near = near or [pair for pair in pairs if not pair[0].startswith("ray.io/")]
            have = _listed(map("=".join, near)) or "only Ray's own labels"
            yield f"No node has the label {name}={value}. The nodes have {have}."
        for name, amount in self.resources.items():
            if not (most := max((node.resources.get(name, 0) for node in nodes), default=0)):
                names = {one for node in nodes for one in node.resources if not one.startswith(("node:", "object_"))}
                have = _listed(one for one in names if "_group_" not in one)  # those are placement groups' own
                yield f"No node has the resource {name}. The nodes have {have}."
            elif most < amount:
                yield f"No node has {amount:g} {name}. The most that one has is {most:g}."


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:_MOST_LISTED]) + f" and {len(ordered) - _MOST_LISTED} more" * (
        len(ordered) > _MOST_LISTED
    )


Placement = tuple[Sequence[Node], Sequence[Selector]]  # the nodes to warm, and what chose them


class Loader(Protocol):
    """Publishes a model's artifacts on some node, by running its library's loader."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> str: ...

    @property
    def library(self) -> str: ...

    @property
    def options(self) -> Mapping[str, Any]:
        """All its arguments that may change a key or a compile cache."""

    @property
    def token(self) -> Token: ...

    @property
    def runtime_env(self) -> Mapping[str, Any]: ...

    @property
    def store_settings(self) -> Mapping[str, Any]:
        """Those of raywei's settings by which the deployment chooses its store."""

    def hosts(self, nodes: Sequence[Node]) -> list[Node]:
        """Return those of the nodes that could run the model."""

    def environment(self) -> dict[str, str]:
        """Describe what the keys would depend on if it ran in this process."""

    def run(self, settings: Settings, pool: WorkerPool | None, placement: Placement | None) -> LoadResult:
        """`pool` is None without Ray, and `placement` is None where only this node is to be warmed."""


@dataclasses.dataclass(frozen=True)
class OwnedPin:
    """Stands for True or False, and ends the pins that `owner` has set on any other artifacts."""

    is_wanted: bool
    owner: str

    def __bool__(self) -> bool:
        return self.is_wanted


@dataclasses.dataclass(frozen=True)
class PrewarmTask:
    """One model: a checkpoint, a loader, or the keys of artifacts that some node has."""

    request: CheckpointRequest | None
    keys: tuple[str, ...] = ()
    pin: OwnedPin | bool | None = None  # None leaves pins as they are
    selectors: tuple[Selector, ...] = ()
    known_metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what the driver learnt from the Hub
    loader: Loader | None = None
    readings: tuple[SourceRead, ...] = ()
    small_files: Any = None  # a Ray reference to those of the readings that one process has downloaded for all
    record: PrewarmRecord | None = None  # of the loader's run that gave the keys
    staged: bool = True  # in plasma, even if it is not pinned
    everything: bool = False  # prewarm every artifact that any node has
    id: str = dataclasses.field(default_factory=new_id, compare=False)  # by which its nodes share a scan

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", tuple(map(key_prefix, self.keys)))

    @property
    def name(self) -> str:
        if self.everything:
            return "all artifacts"
        if self.loader is not None:
            return self.loader.name
        return source_name(self.request.source) if self.request else ", ".join(key[:12] for key in self.keys)

    def choose(self, nodes: list[Node], *, wait_for_workers: bool) -> list[Node]:
        """Return the nodes to warm. With no selector, those are all that have a CPU or GPU, so not a bare head."""
        if any(self.selectors):
            return [node for node in nodes if all(selector.matches(node) for selector in self.selectors)]
        workers = [node for node in nodes if node.resources.get("CPU") or node.resources.get("GPU")]
        return workers if workers or wait_for_workers else nodes


def source_name(source: str | os.PathLike[str]) -> str:
    """Return the source as plain text, without credentials."""
    return str(as_source(os.fsdecode(source)))


def absolute(source: str | os.PathLike[str]) -> str:
    """Make a path absolute, so that it means the same in any process. A Hub id or a URI stays as it is."""
    if isinstance(uri := as_source(source), Uri):
        return uri
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.lexists(path) else os.fspath(source)
