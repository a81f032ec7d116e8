"""What a cohort's member does in a round, so that all get leases or all learn one cause."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from raywei.cluster.kv import BoardError
from raywei.consensus.election import Campaign, Job
from raywei.consensus.journal import Entry
from raywei.consensus.round import Round
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage
from raywei.contracts.records import CanonicalJson

UNKNOWN_VERDICT = CanonicalJson.from_value({"verdict": "unknown"})


class Offer(NamedTuple):
    """What a member brings to the first step."""

    key: str
    ready: bool  # it has its lease
    together: bool  # its producer is a GROUP_COHORT
    terms: dict[str, Any]  # must be equal on all ranks
    pins: dict[str, str]  # what it took branches to mean; all adopt the lowest rank's


class Share(Job, Protocol):
    """A member's own work. It has its lease once `find` is true, or `obtain` or `publish` returns."""

    async def prepare(self, pins: dict[str, str]) -> Offer: ...

    async def obtain(self) -> None:
        """Get the lease with no help from the other members."""

    def campaign(self, keys: Sequence[str]) -> Campaign: ...


async def take_part(round: Round, policy: dict[str, Any], share: Share) -> HostWeightFailure | None:
    """Return None if all members have their leases, and else the cause that all of them learn."""
    try:
        await round.join()
        await _work(round, policy, share)
    except HostWeightError as error:
        failure = error.failure
    except BoardError as fault:
        message = f"Cannot reach the other members: {fault}."
        failure = HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, message)
    else:
        return None
    with contextlib.suppress(BoardError):
        await round.abort(failure)
    if round.is_member and round.tally.decided:
        return round.tally.failure
    if round.is_member and round.voted_yes:
        # Falling back alone could leave this rank on the loader and the others on the cache.
        message = f"{failure.message} This rank had voted to use the cache, and cannot learn the verdict."
        return HostWeightFailure(ResolutionStage.LIFECYCLE, failure.code, False, message, UNKNOWN_VERDICT)
    return failure


async def _work(round: Round, policy: dict[str, Any], share: Share) -> None:
    offers = await _offer(round, policy, share)
    if any(offer["pins"].items() - round.tally.pins.items() for offer in offers):
        offers = await _offer(round, policy, share)
    if round.tally.committed:
        return
    if offers[0]["together"]:
        campaign = share.campaign([offer["key"] for offer in offers]) if round.me.rank == 0 else None
        try:
            await _produce_together(round, share, campaign)
        finally:
            if campaign:
                await campaign.resign()
    else:
        await share.obtain()
        await round.gather(ready=True)


async def _offer(round: Round, policy: dict[str, Any], share: Share) -> list[Entry]:
    try:
        facts = (await share.prepare(round.tally.pins))._asdict()
    except HostWeightError as error:
        # Brought to the step, because an abort would not reach those who have yet to join.
        facts = {"failure": round.blame(error.failure)}
    return await round.gather(policy=policy, **facts)


async def _produce_together(round: Round, share: Share, campaign: Campaign | None) -> None:
    """Rank 0 stands in the election for its cohort, so two cohorts never hold a part each."""
    elected = False
    while True:
        await round.gather(ready=await share.find())
        if round.tally.committed:
            return
        if elected:
            break
        if campaign and (elected := await campaign.win()):
            await share.survey()
        elected = (await round.gather(elected=elected))[0]["elected"]

    await share.produce()
    await round.gather()
    if campaign and not await campaign.seal():
        raise campaign.fenced()
    await round.gather()
    await share.publish()
    await round.gather(ready=True)
