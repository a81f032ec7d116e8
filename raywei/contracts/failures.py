"""Typed failures. Inner layers raise them as HostWeightError; the runtime turns them into reports."""

from enum import StrEnum

from raywei.contracts.records import EMPTY, CanonicalJson, Name, record
from raywei.contracts.text import plain_lines, without_logins


class ResolutionStage(StrEnum):
    CONFIGURATION = "configuration"
    DOMAIN = "domain"
    LOOKUP = "lookup"
    VALIDATION = "validation"
    REMOTE = "remote"
    PRODUCTION = "production"
    CAPACITY = "capacity"
    RESTORATION = "restoration"
    CANONICAL_LOADING = "canonical_loading"
    LIFECYCLE = "lifecycle"


class FailureCode(StrEnum):
    ACTIVE_BUILD_TIMEOUT = "active_build_timeout"
    ACTIVE_LEASE = "active_lease"
    ARTIFACT_DENIED = "artifact_denied"
    ARTIFACT_TOO_LARGE = "artifact_too_large"
    CANONICAL_SOURCE_FAILED = "canonical_source_failed"
    CHECKSUM_MISMATCH = "checksum_mismatch"
    COHORT_POLICY_MISMATCH = "cohort_policy_mismatch"
    DOMAIN_POLICY_MISMATCH = "domain_policy_mismatch"
    DOMAIN_UNAVAILABLE = "domain_unavailable"
    ENOSPC = "enospc"
    IDENTITY_COLLISION = "identity_collision"
    INSUFFICIENT_CAPACITY = "insufficient_capacity"
    INVALID_CONFIG = "invalid_config"
    LOCAL_MISS = "local_miss"
    MANIFEST_CORRUPT = "manifest_corrupt"
    MANIFEST_INCOMPATIBLE = "manifest_incompatible"
    NUMA_PLACEMENT_INVALID = "numa_placement_invalid"
    PRODUCER_FAILED = "producer_failed"
    PRODUCER_UNAVAILABLE = "producer_unavailable"
    PRODUCER_UNSUPPORTED = "producer_unsupported"
    PRODUCTION_TIMEOUT = "production_timeout"
    PUBLICATION_FAILED = "publication_failed"
    QUARANTINE_FAILED = "quarantine_failed"
    REMOTE_ARTIFACT_INVALID = "remote_artifact_invalid"
    REMOTE_AUTH_FAILED = "remote_auth_failed"
    REMOTE_MISS = "remote_miss"
    REMOTE_TIMEOUT = "remote_timeout"
    REMOTE_UNAVAILABLE = "remote_unavailable"
    RESTORER_UNAVAILABLE = "restorer_unavailable"
    RESTORE_COMMIT_FAILED = "restore_commit_failed"
    RESTORE_PREFLIGHT_FAILED = "restore_preflight_failed"
    STORAGE_CLASS_MISMATCH = "storage_class_mismatch"
    STORE_LIMIT_EXCEEDED = "store_limit_exceeded"
    UNSUPPORTED = "unsupported"


@record()
class HostWeightFailure:
    stage: ResolutionStage
    code: FailureCode
    retryable: bool
    message: Name
    details: CanonicalJson = EMPTY


class HostWeightError(RuntimeError):
    """A failure, raised. `failure.code` says which kind."""

    def __init__(self, failure: HostWeightFailure) -> None:
        super().__init__(failure)  # the one argument, so that the error pickles across Ray
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.message


class BadInputError(HostWeightError, ValueError):
    """The caller's arguments or checkpoint are at fault, so no fallback can help."""


BAD_INPUT_CODES = (FailureCode.INVALID_CONFIG, FailureCode.CANONICAL_SOURCE_FAILED, FailureCode.COHORT_POLICY_MISMATCH)


def error_for(failure: HostWeightFailure) -> HostWeightError:
    return BadInputError(failure) if failure.code in BAD_INPUT_CODES else HostWeightError(failure)


def fail(stage: ResolutionStage, code: FailureCode, message: str, *, retryable: bool = False) -> HostWeightError:
    # A name may hold terminal escapes, or bytes that are not UTF-8, which pydantic refuses.
    return error_for(HostWeightFailure(stage, code, retryable, plain_lines(without_logins(message))))


def bad_argument(message: str) -> HostWeightError:
    return fail(ResolutionStage.CONFIGURATION, FailureCode.INVALID_CONFIG, message)


def bad_source(message: str) -> HostWeightError:
    return fail(ResolutionStage.CANONICAL_LOADING, FailureCode.CANONICAL_SOURCE_FAILED, message)
