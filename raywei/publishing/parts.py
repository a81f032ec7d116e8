"""A version's own artifacts, and the schema `raywei.version/1` of what they hold."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from raywei.checkpoint.streaming import file_groups
from raywei.contracts.dtypes import DTYPES
from raywei.contracts.failures import FailureCode, bad_source, error_for
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import (
    BundleWriter,
    ProductionMetadata,
    ProductionSourceMode,
    TensorWriteSpec,
    WeightProductionSpec,
)
from raywei.contracts.reports import StoreStatus
from raywei.publishing.registry import Registry
from raywei.runtime.attempt_log import AttemptLog
from raywei.runtime.request import ResolveRequest
from raywei.store.header import StoredTensor
from raywei.store.labels import PUBLISHED, write_label
from raywei.store.lease import HostWeightLease
from raywei.transfer.names import PRODUCER

if TYPE_CHECKING:
    import torch

TABLE = "/table"  # a tensor of JSON. No path of a file or of a tensor begins with a slash
HEADERS = "/headers"  # likewise: the metadata of the safetensors files, by their stem

Runs = list[list[list[int]]]  # for each dimension, the start and stop of each range of it that a shard holds


class LocalShard(NamedTuple):
    """What one rank has of one of the trainer's tensors."""

    dtype: str
    shape: tuple[int, ...]  # its own, and not the whole tensor's
    read: Callable[[], torch.Tensor]
    runs: Runs | None = None  # None if it is the whole tensor


class Entry(NamedTuple):
    """One tensor of the checkpoint: the trainer's tensor `source`, or a strided view of it."""

    stem: str  # of its files, with their folder, such as "unet/diffusion_pytorch_model"
    name: str
    dtype: str
    shape: Sequence[int]
    source: str
    source_shape: Sequence[int]
    view: Sequence[Any] | None = None  # its strides and its offset, in elements

    @property
    def stored(self) -> StoredTensor:
        return StoredTensor(self.name, DTYPES[self.dtype], tuple(self.shape))


def file_shard(data: bytes) -> LocalShard:
    import numpy
    import torch

    return LocalShard("torch.uint8", (len(data),), lambda: torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy()))


def write_part(
    registry: Registry, identity: WeightArtifactIdentity, shards: Mapping[str, LocalShard], table: object, label: str
) -> HostWeightLease:
    """Return a lease once the part is on disk."""
    producer = _PartProducer(identity, {**shards, TABLE: file_shard(json.dumps(table).encode())})
    result = ResolveRequest(registry.config, registry.store, identity, producer).build()
    if result.lease is None:
        assert result.failure is not None
        raise error_for(result.failure)
    label_part(registry, identity, label)
    return result.lease


def lease_part(registry: Registry, identity: WeightArtifactIdentity, label: str) -> HostWeightLease:
    """Lease a part from this node, a peer or the remote store."""
    attempts = AttemptLog(registry.settings.mode)
    result = ResolveRequest(registry.config, registry.store, identity, None).resolve(attempts)
    if result.lease is not None:
        if result.status is not StoreStatus.HIT:
            label_part(registry, identity, label)
        return result.lease
    assert result.failure is not None
    if result.failure.code is not FailureCode.PRODUCER_UNAVAILABLE:
        raise error_for(result.failure)
    cause = result.failure.message.partition(" It cannot be produced")[0]
    raise bad_source(f"{label} cannot be read, since no node gives its {identity.component.name}. {cause}")


def label_part(registry: Registry, identity: WeightArtifactIdentity, label: str) -> None:
    write_label(registry.store.domain.paths, identity, label, PUBLISHED)


def table_of(lease: HostWeightLease) -> Any:
    return json.loads(lease.tensors[TABLE].numpy().tobytes())


class _PartProducer:
    def __init__(self, identity: WeightArtifactIdentity, shards: Mapping[str, LocalShard]) -> None:
        self.spec = WeightProductionSpec(PRODUCER.producer_id, (identity,), ProductionSourceMode.CHECKPOINT_STREAM)
        self._shards = shards

    def produce(self, writer: BundleWriter) -> ProductionMetadata:
        specs = [TensorWriteSpec(name, one.shape, DTYPES[one.dtype].torch) for name, one in self._shards.items()]
        for file_name, group in file_groups(specs):
            with writer.open_tensor_file(file_name, group) as file:
                for spec in group:
                    file.write_tensor(spec.name, self._shards[spec.name].read())
        return ProductionMetadata(PRODUCER.manifest_schema, PRODUCER.restorer_schema)
