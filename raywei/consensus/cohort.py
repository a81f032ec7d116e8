"""The steps that each member of a cohort goes through, so that all get leases or all learn one cause."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from raywei.cluster.kv import KVError
from raywei.consensus.election import ElectedWork, Election
from raywei.consensus.election_service import Term
from raywei.consensus.journal import JournalEntry
from raywei.consensus.round import Round
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage
from raywei.contracts.records import CanonicalJson

UNKNOWN_VERDICT = CanonicalJson.from_value({"verdict": "unknown"})


class Vote(NamedTuple):
    """What a member submits at the first step of a round."""

    key: str
    ready: bool  # it has its lease
    together: bool  # its producer is a GROUP_COHORT
    shared_config: dict[str, Any]  # must be equal on all ranks
    revisions: dict[str, str]  # what it took branches to mean; all adopt the lowest rank's


class MemberWork(ElectedWork, Protocol):
    """The work of one member. It has its lease once `find` is true, or `obtain` or `publish` returns."""

    async def prepare(self, revisions: dict[str, str]) -> Vote: ...

    async def obtain(self) -> None:
        """Get the lease with no help from the other members."""

    def election(self, keys: Sequence[str]) -> Election | None:
        """Rank 0 must have one. Another member has one if it can wait in it, which spares it polling the round."""


async def take_part(round: Round, policy: dict[str, Any], member: MemberWork) -> HostWeightFailure | None:
    """Every member calls this once per round. It returns None on all of them, or one failure on all of them.

    The exception is a member that has voted yes and then loses the key-value store. Its failure has the details
    UNKNOWN_VERDICT, and it must not fall back.
    """
    return await settle(round, lambda: _work(round, policy, member))


async def settle(round: Round, work: Callable[[], Awaitable[None]]) -> HostWeightFailure | None:
    """Join the round, go through the steps of `work`, and return the verdict as `take_part` does."""
    try:
        await round.join()
        await work()
    except HostWeightError as error:
        failure = error.failure
    except KVError as fault:
        message = f"Cannot reach the other members: {fault}."
        failure = HostWeightFailure(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, True, message)
    else:
        return None
    with contextlib.suppress(KVError):
        await round.abort(failure)
    if round.is_member and round.state.decided:
        return round.state.failure
    if round.is_member and round.voted_yes:
        # Falling back alone could leave this rank on the loader and the others on the cache.
        message = f"{failure.message} This rank had voted to use the cache, and cannot learn the verdict."
        return HostWeightFailure(ResolutionStage.LIFECYCLE, failure.code, False, message, UNKNOWN_VERDICT)
    return failure


async def _work(round: Round, policy: dict[str, Any], member: MemberWork) -> None:
    votes = await _vote(round, policy, member)
    if any(vote["revisions"].items() - round.state.revisions.items() for vote in votes):
        votes = await _vote(round, policy, member)
    if round.state.committed:
        return
    if votes[0]["together"]:
        async with member.election([vote["key"] for vote in votes]) or contextlib.nullcontext() as election:
            await _produce_together(round, member, election)
    else:
        await member.obtain()
        await round.gather(ready=True)


async def _vote(round: Round, policy: dict[str, Any], member: MemberWork) -> list[JournalEntry]:
    try:
        facts = (await member.prepare(round.state.revisions))._asdict()
    except HostWeightError as error:
        # Brought to the step, because an abort would not reach those who have yet to join.
        facts = {"failure": round.blame(error.failure)}
    return await round.gather(policy=policy, **facts)


async def _produce_together(round: Round, member: MemberWork, election: Election | None) -> None:
    """Run a GROUP_COHORT producer. Rank 0 is the cohort's one candidate, so two cohorts never hold a part each."""
    candidate, elected = election if round.me.rank == 0 else None, False
    while True:
        await round.gather(ready=await member.find())
        if round.state.committed:
            return
        if elected:
            break
        if candidate and (elected := await candidate.acquire()):
            await member.rescan()
        lost = candidate.term._asdict() if candidate and candidate.term and not elected else None
        if lost := (await round.gather(lost=lost))[0]["lost"]:
            if election:
                await election.wait(Term(**lost))
            await round.gather()
        elected = not lost
    await member.produce()
    await round.gather()
    if candidate and not await candidate.commit():
        raise candidate.fenced()
    await round.gather()
    await member.publish()
    await round.gather(ready=True)
