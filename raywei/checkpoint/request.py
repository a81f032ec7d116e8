"""The arguments of `load` and `prewarm` for one checkpoint, validated before anything is touched."""

from __future__ import annotations

import dataclasses
import operator
import os
from typing import Any, Literal

from raywei.checkpoint.conversion import parse_dtype, parse_keep_dtype
from raywei.checkpoint.mesh import Mesh
from raywei.checkpoint.planner import Planner
from raywei.checkpoint.producer import CheckpointProducer
from raywei.checkpoint.stages import PARTITION_VARIABLE
from raywei.checkpoint.tp_plan import Plan
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.parallel import MAX_TP_SIZE, Parallel, tp_size_of
from raywei.contracts.text import brief, folded
from raywei.sources.checkpoint import Checkpoint, open_checkpoint
from raywei.sources.hub_api import Access, Token
from raywei.sources.uris import as_source
from raywei.store.branches import record_branch
from raywei.store.domain import Domain
from raywei.store.labels import write_label
from raywei.store.lease import HostWeightLease
from raywei.store.metadata_cache import MetadataCache
from raywei.store.paths import StorePaths

_MAX_SOURCE_LENGTH = 16_384


@dataclasses.dataclass
class CheckpointRequest:
    source: str | os.PathLike[str]
    dtype: object = None
    tp_size: int = 1
    tp_plan: object = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    token: Token = None
    parallel: Parallel | None = None
    keep_dtype: object = None
    # Read here, so that a prewarm's nodes follow its driver.
    layer_partition: str | None = dataclasses.field(default_factory=lambda: os.environ.get(PARTITION_VARIABLE))

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike) or not os.fspath(self.source):
            raise bad_argument(f"source must be a Hub id, a folder, a file or a URI, not {brief(self.source)}.")
        if len(os.fspath(self.source)) > _MAX_SOURCE_LENGTH:
            raise bad_argument(f"source is past the limit of {_MAX_SOURCE_LENGTH:,} characters.")
        self.source = as_source(self.source)
        if self.parallel is not None:
            self.tp_size = tp_size_of(self.parallel, self.tp_size)
        self.tp_size = whole_number("tp_size", self.tp_size)
        if self.tp_size < 1:
            raise bad_argument(f"tp_size must be 1 or more, not {self.tp_size}.")
        if self.tp_size > MAX_TP_SIZE:
            raise bad_argument(f"tp_size is {self.tp_size:,}, past the limit of {MAX_TP_SIZE:,}.")
        self.mesh = Mesh(self.parallel or Parallel(self.tp_size))
        self._dtype, self._keep_dtype = parse_dtype(self.dtype), parse_keep_dtype(self.keep_dtype)
        self._plan: Plan | Literal["auto"] | None = None
        if self.tp_plan is not None:
            is_auto = isinstance(self.tp_plan, str) and folded(self.tp_plan) == "auto"
            self._plan = "auto" if is_auto else Plan.parse(self.tp_plan)

    def checkpoint(self, metadata: MetadataCache, access: Access | None = None) -> Checkpoint:
        where = {"revision": self.revision, "subfolder": self.subfolder, "variant": self.variant}
        return open_checkpoint(self.source, metadata, access or Access(self.token), **where)

    def producer(
        self, metadata: MetadataCache, domain: Domain | None = None, checkpoint: Checkpoint | None = None
    ) -> CheckpointProducer:
        checkpoint = checkpoint or self.checkpoint(metadata)
        record_branch(metadata, self.source, self.revision, checkpoint.commit)
        planner = Planner(checkpoint, metadata, self.mesh, self._plan, self.layer_partition)
        return CheckpointProducer(checkpoint, metadata, self._dtype, self._keep_dtype, self.mesh, planner, domain)

    def revisions(self, producer: CheckpointProducer) -> dict[str, str]:
        """Return the commit that the branch or tag resolved to, in the form that `at_revisions` takes."""
        return {self._branch: commit} if (commit := producer.checkpoint.commit) else {}

    def at_revisions(self, revisions: dict[str, str]) -> CheckpointRequest:
        return dataclasses.replace(self, revision=revisions[self._branch]) if self._branch in revisions else self

    @property
    def subject(self) -> object:
        """A value that tells this request from a cohort's other requests."""
        return os.fspath(self.source), self.revision, self.subfolder, self.variant, self._dtype and self._dtype.name

    @property
    def _branch(self) -> str:
        return f"the commit of {self.source}@{self.revision or 'main'}"

    def __repr__(self) -> str:
        return f"Request({self.source!r})"  # never the token


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise bad_argument(f"{name} must be a whole number, not {brief(value)}.")
    if (number := operator.index(value)).bit_length() > 64:
        raise bad_argument(f"{name} must fit in 64 bits.")
    return number


def require_fit(producer: CheckpointProducer, lease: HostWeightLease) -> None:
    """Close the lease and raise if its artifact is one that the plan would refuse to make. Only TP alone had such."""
    if (plan := producer.splitter().plan) is not None and producer.mesh.sizes[1:] == (1, 1, 1):
        try:
            plan.require_fit({name: tensor.shape for name, tensor in lease.tensors.items()}, producer.mesh.size)
        except HostWeightError:
            lease.close()
            raise


def write_labels(paths: StorePaths, producer: CheckpointProducer, *, replace: bool = True) -> None:
    dtype = producer.dtype.name.removeprefix("torch.") if producer.dtype else "as saved"
    for identity in producer.spec.outputs:
        write_label(
            paths, identity, producer.checkpoint.label, dtype, replace=replace, commit=producer.checkpoint.commit
        )
