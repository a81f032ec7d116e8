"""The identity of an artifact: everything that decides its bytes, and nothing else."""

import hashlib
from functools import cached_property

from pydantic import NonNegativeInt, PositiveInt

from raywei.contracts.records import (
    EMPTY,
    CanonicalJson,
    IdentityValidationError,
    JsonRecord,
    Name,
    Version1,
    canonical_bytes,
    record,
)


@record(IdentityValidationError)
class WeightSourceIdentity(JsonRecord):
    model_id: Name
    revision: Name
    fingerprint: Name
    metadata: CanonicalJson = EMPTY


@record(IdentityValidationError)
class ComponentIdentity(JsonRecord):
    name: Name
    ownership: Name
    metadata: CanonicalJson = EMPTY


@record(IdentityValidationError)
class WeightRepresentation(JsonRecord):
    name: Name
    dtype: Name
    metadata: CanonicalJson = EMPTY


@record(IdentityValidationError)
class RuntimeWeightLayout(JsonRecord):
    name: Name
    tensor_parallel_size: PositiveInt = 1
    tensor_parallel_rank: NonNegativeInt = 0
    sequence_parallel_size: PositiveInt = 1
    sequence_parallel_backend: Name = "none"
    metadata: CanonicalJson = EMPTY

    def __post_init__(self) -> None:
        rank, size = self.tensor_parallel_rank, self.tensor_parallel_size
        if rank >= size:
            raise ValueError(f"tensor_parallel_rank {rank} is outside tensor_parallel_size {size}")


@record(IdentityValidationError)
class AdaptationIdentity(JsonRecord):
    kind: Name = "base"
    fingerprint: Name | None = None
    metadata: CanonicalJson = EMPTY

    def __post_init__(self) -> None:
        if self.kind != "base" and self.fingerprint is None:
            raise ValueError(f"an adaptation of kind {self.kind!r} needs a fingerprint")


@record(IdentityValidationError)
class ProducerIdentity(JsonRecord):
    producer_id: Name
    version: Name
    implementation_fingerprint: Name
    manifest_schema: Name
    restorer_schema: Name


@record(IdentityValidationError)
class WeightArtifactIdentity(JsonRecord):
    schema_version: Version1
    source: WeightSourceIdentity
    component: ComponentIdentity
    representation: WeightRepresentation
    layout: RuntimeWeightLayout
    adaptation: AdaptationIdentity
    producer: ProducerIdentity

    @cached_property
    def canonical_bytes(self) -> bytes:
        return canonical_bytes(self.to_dict())

    @cached_property
    def key(self) -> str:
        """The artifact's name in every store."""
        return hashlib.sha256(self.canonical_bytes).hexdigest()
