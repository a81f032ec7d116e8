"""One member's side of a cohort's round: joining, and passing steps together."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

from raywei.cluster.protocol.journal import Entry, Journal
from raywei.cluster.protocol.tally import Member, Tally, encode_failure
from raywei.cluster.protocol.watch import Watch
from raywei.cluster.protocol.world import BoardError, World
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage, error_for

COHORT = "cohort."

_STRAGGLER_SECONDS = 5.0  # how long a roster that is known to be wrong waits for others who should hear of it
_PACE_PER_MEMBER = 0.0005  # so that a cohort of any size puts the same load on the board


class Round:
    def __init__(self, world: World, cohort: str, rank: int, size: int, patience: float) -> None:
        self._world, self._cohort, self._patience = world, cohort, patience
        self.me = Member(world.me, rank, size)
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
        while self.me.who.ticket not in tally.members and self.me not in tally.died:
            if tally.admits:
                await journal.append("join", cohort=self._cohort, **self.me._asdict())
            else:
                journal, tally = await journal.successor(), Tally()
            tally.fold(journal.entries)
        self._journal, self.tally = journal, tally

    async def gather(self, **facts: Any) -> list[Entry]:
        """Pass the next step, and return what each rank brought. If all bring `ready`, the round is committed.

        It raises the round's failure, but only if that came before the step was complete. So either all
        members go on to the work that follows, which may hold a collective, or none does.
        """
        tally, ticket = self.tally, self.me.who.ticket
        watch = Watch(self._world, self._patience, _PACE_PER_MEMBER * max(self.me.size, 8))
        while len(tally.steps) <= self._step or not self.is_member:
            if not self.is_member:
                raise error_for(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"took {self.me} for dead"))
            if tally.failure:
                raise error_for(tally.failure)
            stragglers_had_time = tally.may_be_all and watch.quiet_seconds >= _STRAGGLER_SECONDS
            whole = not tally.missing or bool(tally.arrived) or stragglers_had_time
            if whole and ticket not in tally.arrived:
                self.voted_yes = bool(facts.get("ready"))
                await self._append("arrive", **facts)
            else:
                await self._wait(watch, whole)
        self.voted_yes = tally.committed
        self._step += 1
        return tally.steps[self._step - 1]

    async def abort(self, failure: HostWeightFailure) -> None:
        """Bring the round to a verdict. That is `failure`, unless it had another already."""
        while self.is_member and not self.tally.decided:
            await self._append("abort", failure=self.blame(failure))

    def blame(self, failure: HostWeightFailure) -> list[Any]:
        return encode_failure(failure, f"Rank {self.me.rank} of the cohort {self._cohort}: ")

    async def _wait(self, watch: Watch, whole: bool) -> None:
        assert self._journal is not None
        tally = self.tally
        # While ranks are missing, the pulses of those who wait for them are no progress.
        late = {m.who: m for ticket, m in tally.members.items() if whole and ticket not in tally.arrived}
        names = _listed([*late.values()] if whole else [self._absent(rank) for rank in tally.missing])
        gone = await watch.wait([*late], len(self._journal.entries), f"{names} of the cohort {self._cohort}")
        if gone and tally.admits:
            await self._append("gone", ticket=gone.ticket)
        elif gone:
            await self._give_up(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"lost {late[gone]}, which died"))
        elif watch.expired:
            code = FailureCode.PRODUCTION_TIMEOUT if whole else FailureCode.ACTIVE_BUILD_TIMEOUT
            cause = f"waited {self._patience:g} s for {'progress from ' if whole else ''}{names}"
            await self._give_up(tally.roster_fault() or self._failure(code, cause))
        else:
            await self._journal.sync()
            tally.fold(self._journal.entries)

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
