"""Remembering that an artifact could not be restored.

The store's own denial is for damaged files, which it replaces. These files are whole, so importing or producing them
again would only repeat the failure. The key is therefore refused before any of that is tried.
"""

from __future__ import annotations

from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.runtime.cluster_store import ClusterStore
from raywei.store import files
from raywei.store.metadata_cache import announce, announced


def deny(store: ClusterStore, identity: WeightArtifactIdentity, cause: str) -> None:
    """Refuse the key for good on this node, and for a day in the cluster. Remove the artifact unless it is leased."""
    files.write_sidecar(_sidecar(store, identity), cause)
    announce(_topic(identity), cause)
    store.cleanup(identity)


def require_not_denied(store: ClusterStore, identity: WeightArtifactIdentity) -> None:
    if cause := files.read_sidecar(_sidecar(store, identity)):
        cure = f"To try it again, delete {_sidecar(store, identity)}."
    elif cause := announced(_topic(identity)):
        cure = "That was on another node, and is forgotten after a day."
    else:
        return
    message = f"{identity.key[:12]} is not used, because restoring it failed before. {cause} {cure}"
    raise fail(ResolutionStage.RESTORATION, FailureCode.ARTIFACT_DENIED, message, retryable=True)


def _topic(identity: WeightArtifactIdentity) -> str:
    return f"unrestorable {identity.key}"


def _sidecar(store: ClusterStore, identity: WeightArtifactIdentity) -> str:
    return f"{store.domain.paths.shared}/unrestorable/{identity.key}"
