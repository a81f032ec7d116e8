"""What a cohort's journal means. All members fold the same entries, so all reach the same verdict.

    join    a member and its rank
    gone    a member died before the roster was sealed, so its rank is free again
    pass    all members have reached the next step; the leader has collected what each brought
    abort   a member failed or gave up

The roster is sealed by the first step, which all on it must reach. That proves that they live, so the
dead of an earlier start under the same id are never counted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from raywei.consensus.environment import ProcessId
from raywei.consensus.journal import JournalEntry, decode_failure
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage


class Member(NamedTuple):
    process: ProcessId
    rank: int
    size: int
    subject: str = ""  # what this call is for, in a form that is usually the same on all ranks
    missed: Sequence[str] = ()  # the subjects of its last calls, which ended before all ranks had come

    def is_behind(self, other: Member) -> bool:
        return self.subject != other.subject and self.subject in other.missed

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.process})"


class RoundState:
    def __init__(self) -> None:
        self.cohort = ""
        self.members: dict[str, Member] = {}  # by session id
        self.died: list[Member] = []
        self.late: set[str] = set()  # session ids
        self.steps: list[list[JournalEntry]] = []  # those that all have passed, each in rank order
        self.revisions: dict[str, str] = {}
        self.met = False  # whether all reached a step, be it only to fail there
        self.committed = False
        self.failure: HostWeightFailure | None = None
        self._folded = 0
        self._has_missed = False  # any member, an earlier call

    @property
    def decided(self) -> bool:
        return self.committed or self.failure is not None

    @property
    def admits(self) -> bool:
        return not (self.steps or self.decided)

    @property
    def roster(self) -> list[Member]:
        """The members in rank order. The first is the leader."""
        return sorted(self.members.values(), key=lambda member: member.rank)

    def has_seen(self, session_id: str) -> bool:
        return (
            session_id in self.members
            or session_id in self.late
            or any(m.process.session_id == session_id for m in self.died)
        )

    def has_rival(self, member: Member) -> bool:
        return any(other.rank == member.rank and other != member for other in self.members.values())

    @property
    def missing(self) -> list[int]:
        size = max((member.size for member in self.members.values()), default=0)
        return sorted(set(range(size)) - {member.rank for member in self.members.values()})

    @property
    def may_be_all(self) -> bool:
        """Whether all who will come may be here. With a wrong size or rank, the missing ranks never arrive."""
        return len(self.members) >= min(member.size for member in self.members.values())

    def fold(self, entries: list[JournalEntry]) -> None:
        for entry in entries[self._folded :]:
            if not self.decided:
                self._apply(entry)
        self._folded = len(entries)

    def roster_fault(self) -> HostWeightFailure | None:
        members = self.roster
        if difference := _difference((member.rank, {"size": member.size}) for member in members):
            return self._mismatch(difference)
        for rank, count in Counter(member.rank for member in members).items():
            if count > 1:
                holders = " and ".join(str(member.process) for member in members if member.rank == rank)
                return self._mismatch(f"rank {rank} is claimed by {holders}")
        return None

    def _apply(self, entry: JournalEntry) -> None:
        match entry["kind"]:
            case "join":
                self.cohort = entry["cohort"]
                self._admit(Member(**entry["member"] | {"process": ProcessId(**entry["member"]["process"])}))
            case "gone":
                self.died.append(self.members.pop(entry["session_id"]))
            case "pass":
                self._pass_step([entry["ballots"][member.process.session_id] for member in self.roster])
            case "abort":
                self.failure = decode_failure(entry["failure"])

    def _admit(self, new: Member) -> None:
        """Add a member, unless it is late: its call must not pair with the next call of those who gave up on it."""
        self._has_missed |= bool(new.missed)
        present = [*self.members.values()] if self._has_missed else []  # which spares a large cohort size² steps
        late = [new] if any(map(new.is_behind, present)) else [old for old in present if old.is_behind(new)]
        self.members[new.process.session_id] = new
        for member in late:
            self.late.add(member.process.session_id)
            del self.members[member.process.session_id]

    def _pass_step(self, step: list[JournalEntry]) -> None:
        self.met = True
        for entry in step:
            self.revisions = entry.get("revisions", {}) | self.revisions  # the lowest rank's stand

        def differing(field: str) -> HostWeightFailure | None:
            difference = _difference((rank, entry.get(field, {})) for rank, entry in enumerate(step))
            return self._mismatch(difference) if difference else None

        # Members that pinned different commits will look again, so their terms do not count yet.
        settled = differing("revisions") is None
        failures = (decode_failure(entry["failure"]) for entry in step if "failure" in entry)
        self.failure = (
            self.roster_fault()
            or differing("policy")
            or next(failures, differing("shared_config") if settled else None)
        )
        if self.failure is None:
            self.steps.append(step)
            self.committed = settled and all(entry.get("ready") for entry in step)

    def _mismatch(self, difference: str) -> HostWeightFailure:
        message = f"The members of the cohort {self.cohort} disagree: {difference}."
        return HostWeightFailure(ResolutionStage.CONFIGURATION, FailureCode.COHORT_POLICY_MISMATCH, False, message)


def _difference(by_rank: Iterable[tuple[int, dict[str, Any]]]) -> str | None:
    first: dict[str, tuple[int, Any]] = {}
    for rank, facts in by_rank:
        for name, value in facts.items():
            other, theirs = first.setdefault(name, (rank, value))
            if value != theirs:
                return f"{name} is {theirs} on rank {other} and {value} on rank {rank}"
    return None
