"""A root's stored settings: vLLM-Omni's two files, and raywei's own."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from raywei.contracts.config import StorageClass, StorageScope
from raywei.contracts.records import JsonRecord, Name, Version1, record


@record()
class DomainDescriptor(JsonRecord):
    """The contents of domain.json."""

    schema_version: Version1
    backend: Literal["local_filesystem"]
    domain_uuid: Name
    domain_id: Name
    scope: StorageScope
    storage_class: StorageClass
    filesystem_type: Name


@record()
class DomainLimits(JsonRecord):
    """The contents of domain-policy.json."""

    schema_version: Version1
    policy_version: PositiveInt
    max_artifact_bytes: PositiveInt | None
    max_store_bytes: PositiveInt | None
    min_free_bytes: NonNegativeInt
    eviction: Name


@record()
class MaintenancePolicy(JsonRecord):
    """The contents of raywei/policy.json, which vLLM-Omni would refuse. Its version covers all of `raywei/`."""

    schema_version: Version1 = 1
    eviction: Literal["none", "lru"] = "none"
    keep_free_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0  # eviction aims for it, and no build is refused
    scrub_bytes_per_second: NonNegativeInt = 0


NO_MAINTENANCE = MaintenancePolicy()
DEFAULT_MAINTENANCE = MaintenancePolicy(
    eviction="lru", keep_free_fraction=0.1
)  # of a root that is created with no capacity policy
