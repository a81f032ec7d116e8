"""One member's side of a cohort's round: joining, and passing steps together.

At each step the members post slips, and the chair, rank 0, writes them into one entry. The chair watches
the members and they watch the chair, so the work per poll does not grow with the square of the size.
"""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

from raywei.cluster.kv import BoardError
from raywei.consensus.environment import World
from raywei.consensus.journal import Entry, Journal
from raywei.consensus.peer_wait import Watch
from raywei.consensus.round_state import Member, Tally, encode_failure
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage, error_for

COHORT = "cohort."

_STRAGGLER_SECONDS = 5.0  # how long a roster that is known to be wrong waits for others who should hear of it
_RIVAL_SECONDS = 10.0  # how long a silent member keeps a rank that another also claims
_PACE_PER_MEMBER = 0.001  # so that a cohort of any size puts the same load on the board


class Round:
    def __init__(self, world: World, cohort: str, me: Member, patience: float) -> None:
        self._world, self._cohort, self._patience = world, cohort, patience
        self.me = me
        self.tally = Tally()
        self.voted_yes = False  # while so, the others may have committed
        self._journal: Journal | None = None
        self._step = 0

    @property
    def is_member(self) -> bool:
        return self.me.who.ticket in self.tally.members

    async def join(self) -> None:
        name = COHORT + hashlib.sha256(ascii(self._cohort).encode()).hexdigest()[:32]
        journal, tally = await Journal.current(self._world, name), Tally()
        tally.fold(journal.entries)
        while not tally.has_seen(self.me.who.ticket):
            if tally.admits:
                await journal.append("join", cohort=self._cohort, who=self.me.who, member=self.me[1:])
            else:
                journal, tally = await journal.successor(), Tally()
            tally.fold(journal.entries)
        self._journal, self.tally = journal, tally

    async def gather(self, **facts: Any) -> list[Entry]:
        """Pass the next step, and return what each rank brought. If all bring `ready`, the round is committed.

        It raises the round's failure, but only if that came before the step was complete. So either all
        members go on to the work that follows, which may hold a collective, or none does.
        """
        assert self._journal is not None
        tally, journal, ticket = self.tally, self._journal, self.me.who.ticket
        watch = Watch(self._world, self._patience, _PACE_PER_MEMBER * max(self.me.size, 8))
        brought: dict[str, Any] = {}
        while len(tally.steps) <= self._step or not self.is_member:
            if ticket in tally.late:
                cause = f"had given up on this call, and gone on to its next, when rank {self.me.rank} came"
                raise error_for(self._failure(FailureCode.ACTIVE_BUILD_TIMEOUT, cause))
            if not self.is_member:
                raise error_for(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"took {self.me} for dead"))
            if tally.failure:
                raise error_for(tally.failure)
            version, (chair, *others) = len(journal.entries), tally.roster
            chairing = chair.who.ticket == ticket
            whole = not tally.missing or (tally.may_be_all and watch.quiet_for(version) >= _STRAGGLER_SECONDS)
            if whole and ticket not in brought:
                brought[ticket] = facts
                if not chairing:
                    await self._post(facts)
            late = [member for member in (others if chairing else [chair]) if member.who.ticket not in brought]
            if whole and not late:
                self.voted_yes = bool(facts.get("ready"))
                await self._append("pass", brought=brought)
            elif await self._wait(watch, late if whole else []):
                brought |= await journal.sync([member.who.ticket for member in late] if chairing else [])
                tally.fold(journal.entries)
            if len(journal.entries) != version:
                brought = {}
        self.voted_yes = tally.committed
        self._step += 1
        return tally.steps[self._step - 1]

    async def abort(self, failure: HostWeightFailure) -> None:
        """Bring the round to a verdict. That is `failure`, unless it had another already."""
        while self.is_member and not self.tally.decided:
            await self._append("abort", failure=self.blame(failure))

    def blame(self, failure: HostWeightFailure) -> list[Any]:
        return encode_failure(failure, f"Rank {self.me.rank} of the cohort {self._cohort}: ")

    async def _post(self, facts: dict[str, Any]) -> None:
        assert self._journal is not None
        self.voted_yes = bool(facts.get("ready"))
        await self._journal.post(facts)

    async def _wait(self, watch: Watch, late: list[Member]) -> bool:
        """Pause for the `late`, or with none for the missing ranks. False if it wrote of a death or a time-out."""
        assert self._journal is not None
        tally, members = self.tally, {member.who: member for member in late}
        names = _listed(late or [self._absent(rank) for rank in tally.missing])
        gone = await watch.wait([*members], len(self._journal.entries), f"{names} of the cohort {self._cohort}")
        if not gone and tally.admits and watch.silent_seconds >= _RIVAL_SECONDS:
            # What an earlier start left may be hung, or have had no ticket by which to tell that it died.
            gone = next((member.who for member in late if tally.has_rival(member)), None)
        if gone and tally.admits:
            await self._append("gone", ticket=gone.ticket)
        elif gone:
            await self._give_up(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"lost {members[gone]}, which died"))
        elif watch.expired:
            code = FailureCode.PRODUCTION_TIMEOUT if late else FailureCode.ACTIVE_BUILD_TIMEOUT
            cause = f"waited {self._patience:g} s for {'progress from ' if late else ''}{names}"
            await self._give_up(tally.roster_fault() or self._failure(code, cause))
        return not (gone or watch.expired)

    async def _give_up(self, failure: HostWeightFailure) -> None:
        """One try only: if another entry came first, there is news, and the cause may no longer hold."""
        await self._append("abort", failure=encode_failure(failure))

    async def _append(self, kind: str, **facts: Any) -> None:
        assert self._journal is not None
        appended = await self._journal.append(kind, **facts)
        self.tally.fold(self._journal.entries)
        if appended and self.tally.decided and self._journal.entries[-1]["by"] == self.me.who.ticket:
            with contextlib.suppress(BoardError):
                await self._journal.retire()

    def _absent(self, rank: int) -> str:
        return f"rank {rank}" + " (which died)" * any(member.rank == rank for member in self.tally.died)

    def _failure(self, code: FailureCode, cause: str) -> HostWeightFailure:
        return HostWeightFailure(ResolutionStage.PRODUCTION, code, True, f"The cohort {self._cohort} {cause}.")


def _listed(names: list[Any]) -> str:
    return ", ".join(map(str, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
