"""Saying how a missed identity differs from the nearest one that is stored."""

from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import HostWeightStore
from raywei.contracts.reports import StoreResult


def explained(found: StoreResult, store: HostWeightStore, identity: WeightArtifactIdentity) -> StoreResult:
    return found
