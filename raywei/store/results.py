"""How a failure shows in a StoreResult."""

from raywei.contracts.failures import FailureCode, HostWeightFailure
from raywei.contracts.reports import StoreResult, StoreStatus
from raywei.store.artifact import is_invalid

ABSENT = (StoreStatus.MISS, StoreStatus.INVALID)


def store_result(failure: HostWeightFailure) -> StoreResult:
    if failure.code is FailureCode.LOCAL_MISS:
        return StoreResult(StoreStatus.MISS)
    if failure.code is FailureCode.REMOTE_MISS:
        return StoreResult(StoreStatus.MISS, failure=failure)
    if failure.code in (FailureCode.REMOTE_TIMEOUT, FailureCode.ACTIVE_BUILD_TIMEOUT, FailureCode.PRODUCTION_TIMEOUT):
        return StoreResult(StoreStatus.TIMEOUT, failure=failure)
    return StoreResult(StoreStatus.INVALID if is_invalid(failure) else StoreStatus.FAILED, failure=failure)
