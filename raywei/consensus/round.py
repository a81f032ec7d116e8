"""One member's side of a cohort's round: joining it, and passing a series of barriers together.

At each step the members post ballots, and the leader, rank 0, writes them into one entry. The leader watches
the members and they watch the leader, so the work per poll does not grow with the square of the size.
"""

from __future__ import annotations

import contextlib
import hashlib
import random
from typing import Any

from raywei.cluster.kv import KVError
from raywei.consensus.environment import RankEnvironment
from raywei.consensus.journal import Journal, JournalEntry, encode_failure
from raywei.consensus.peer_wait import PeerWait
from raywei.consensus.round_state import Member, RoundState
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage, error_for

COHORT = "cohort."

_STRAGGLER_SECONDS = 5.0  # how long a roster that is known to be wrong waits for others who should hear of it
_RIVAL_SECONDS = 10.0  # how long a silent member keeps a rank that another also claims
_PACE_PER_MEMBER = 0.001  # so that a cohort of any size puts the same load on the key-value store
_JOIN_SECONDS = 0.001  # for each member: about what a read and a put take
_SMALL_SIZE = 8


class Round:
    def __init__(self, env: RankEnvironment, cohort: str, me: Member, timeout: float) -> None:
        self._env, self._cohort, self._timeout = env, cohort, timeout
        self.me = me
        self.state = RoundState()
        self.voted_yes = False  # while so, the others may have committed
        self._journal: Journal | None = None
        self._step = 0

    @property
    def is_member(self) -> bool:
        return self.me.process.session_id in self.state.members

    async def join(self) -> None:
        name = COHORT + hashlib.sha256(ascii(self._cohort).encode()).hexdigest()[:32]
        me = self.me._asdict() | {"process": self.me.process._asdict()}
        self._env.start_heartbeat()
        journal, state = await Journal.current(self._env, name), RoundState()
        state.fold(journal.entries)
        is_contended, jitter = False, random.Random(session_id := self.me.process.session_id)
        while not state.has_seen(session_id):
            if state.admits and is_contended and self.me.size > _SMALL_SIZE:
                # Only one of those who try together gets the slot, so they spread over a time that suits their number.
                seconds = jitter.uniform(0, min(_JOIN_SECONDS * self.me.size, self._timeout / 5))
                await self._env.pause(seconds, f"the other ranks to join the cohort {self._cohort}", None)
                await journal.sync()
                is_contended = False
            elif state.admits:
                is_contended = not await journal.append("join", session_id, cohort=self._cohort, member=me)
            else:
                await journal.retire()
                journal, state = await journal.successor(), RoundState()
            state.fold(journal.entries)
        self._journal, self.state = journal, state

    async def gather(self, **facts: Any) -> list[JournalEntry]:
        """A barrier, which every member must call. Returns each rank's `facts`. If all are `ready`, the round commits.

        It raises the round's failure, but only if that came before the step was complete. So either all
        members go on to the work that follows, which may hold a collective, or none does.
        """
        assert self._journal is not None
        state, journal, session_id = self.state, self._journal, self.me.process.session_id
        pace = _PACE_PER_MEMBER * max(self.me.size, _SMALL_SIZE)
        peer_wait = PeerWait(self._env, self._timeout, pace, shortest=pace / 2)
        ballots: dict[str, Any] = {}
        while len(state.steps) <= self._step or not self.is_member:
            if session_id in state.late:
                cause = f"had given up on this call, and gone on to its next, when rank {self.me.rank} came"
                raise error_for(self._failure(FailureCode.ACTIVE_BUILD_TIMEOUT, cause))
            if not self.is_member:
                raise error_for(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"took {self.me} for dead"))
            if state.failure:
                raise error_for(state.failure)
            version, (leader, *others) = len(journal.entries), state.roster
            is_leader = leader.process.session_id == session_id
            whole = not state.missing or (
                state.may_be_all and peer_wait.unchanged_seconds(version) >= _STRAGGLER_SECONDS
            )
            if whole and session_id not in ballots:
                ballots[session_id] = facts
                if not is_leader:
                    await self._post(facts)
            late = [
                member for member in (others if is_leader else [leader]) if member.process.session_id not in ballots
            ]
            if whole and not late:
                self.voted_yes = bool(facts.get("ready"))
                await self._append("pass", ballots=ballots)
            elif await self._wait(peer_wait, late if whole else []):
                ballots |= await journal.sync([member.process.session_id for member in late] if is_leader else [])
                state.fold(journal.entries)
            if len(journal.entries) != version:
                ballots = {}
        self.voted_yes = state.committed
        self._step += 1
        return state.steps[self._step - 1]

    async def abort(self, failure: HostWeightFailure) -> None:
        """End the round with `failure`, unless it has a verdict already."""
        while self.is_member and not self.state.decided:
            await self._append("abort", failure=self.blame(failure))

    def blame(self, failure: HostWeightFailure) -> dict[str, Any]:
        return encode_failure(failure, f"Rank {self.me.rank} of the cohort {self._cohort}: ")

    async def _post(self, facts: dict[str, Any]) -> None:
        assert self._journal is not None
        self.voted_yes = bool(facts.get("ready"))
        await self._journal.post(self.me.process.session_id, facts)

    async def _wait(self, peer_wait: PeerWait, late: list[Member]) -> bool:
        """Pause for the `late` members, or if none for the missing ranks. False on a death or a time-out."""
        assert self._journal is not None
        state, members = self.state, {member.process: member for member in late}
        names = _listed(late or [self._absent(rank) for rank in state.missing])
        gone = await peer_wait.wait([*members], len(self._journal.entries), f"{names} of the cohort {self._cohort}")
        if not gone and state.admits and peer_wait.silent_seconds >= _RIVAL_SECONDS:
            # What an earlier start left may be hung, or have had no liveness file to show that it died.
            gone = next((member.process for member in late if state.has_rival(member)), None)
        if gone and state.admits:
            await self._append("gone", session_id=gone.session_id)
        elif gone:
            await self._give_up(self._failure(FailureCode.PRODUCER_UNAVAILABLE, f"lost {members[gone]}, which died"))
        elif peer_wait.expired:
            code = FailureCode.PRODUCTION_TIMEOUT if late else FailureCode.ACTIVE_BUILD_TIMEOUT
            cause = f"waited {self._timeout:g} s for {'progress from ' if late else ''}{names}"
            await self._give_up(state.roster_fault() or self._failure(code, cause))
        return not (gone or peer_wait.expired)

    async def _give_up(self, failure: HostWeightFailure) -> None:
        """Try once to abort. If another entry came first, the cause may no longer hold."""
        await self._append("abort", failure=encode_failure(failure))

    async def _append(self, kind: str, **facts: Any) -> None:
        assert self._journal is not None
        appended = await self._journal.append(kind, self.me.process.session_id, **facts)
        self.state.fold(self._journal.entries)
        if appended and self.state.decided and self._journal.entries[-1]["by"] == self.me.process.session_id:
            with contextlib.suppress(KVError):
                await self._journal.retire()

    def _absent(self, rank: int) -> str:
        return f"rank {rank}" + " (which died)" * any(member.rank == rank for member in self.state.died)

    def _failure(self, code: FailureCode, cause: str) -> HostWeightFailure:
        return HostWeightFailure(ResolutionStage.PRODUCTION, code, True, f"The cohort {self._cohort} {cause}.")


def _listed(names: list[Any]) -> str:
    return ", ".join(map(str, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
