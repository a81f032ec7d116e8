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
from raywei.store.paths import StorePaths


def deny(store: ClusterStore, identity: WeightArtifactIdentity, cause: str) -> None:
    """Refuse the key for good on this node, and for a day in the cluster. Remove the artifact unless it is leased."""
    files.write_sidecar(_sidecar(store.domain.paths, identity.key), cause)
    announce(_topic(identity.key), cause)
    store.cleanup(identity)


def require_not_denied(paths: StorePaths, key: str) -> None:
    if cause := files.read_sidecar(_sidecar(paths, key)):
        cure = f"To try it again, delete {_sidecar(paths, key)}."
    elif cause := announced(_topic(key)):
        cure = "That was on another node, and is forgotten after a day."
    else:
        return
    message = f"{key[:12]} is not used, because restoring it failed before. {cause} {cure}"
    raise fail(ResolutionStage.RESTORATION, FailureCode.ARTIFACT_DENIED, message, retryable=True)


def _topic(key: str) -> str:
    return f"unrestorable {key}"


def _sidecar(paths: StorePaths, key: str) -> str:
    return f"{paths.shared}/unrestorable/{key}"
