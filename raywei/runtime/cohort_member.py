"""Resolving as a member of a cohort: the real work behind the state machine in `consensus.cohort`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, KVStore, ray_kv
from raywei.common.deadline import Deadline
from raywei.consensus.cohort import Vote, take_part
from raywei.consensus.election import Election
from raywei.consensus.environment import drive
from raywei.consensus.kv_stores import FileKVStore, GroupKVStore
from raywei.consensus.round import Round
from raywei.consensus.round_state import Member
from raywei.consensus.session import Session, join_election
from raywei.contracts.cohort import Cohort
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    error_for,
    fail,
    resource_limits,
    unavailable,
)
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import CoordinationScope, HostWeightStore
from raywei.contracts.reports import ResolutionAction, StoreResult, StoreStatus
from raywei.runtime.attempt_log import AttemptLog, is_retryable
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.request import ResolveRequest, is_remote
from raywei.settings import Settings
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.install import Installation
from raywei.store.production import Production, unsupported
from raywei.store.results import ABSENT
from raywei.transfer.jobs import InstallJob, PeerLookup

# Is given the cohort's revisions. It returns a ResolveRequest if there is an artifact to get.
Prepare = Callable[[dict[str, str]], ResolveRequest | Vote | None]

_LINGER_SECONDS = 5.0

_missed: dict[tuple[str, int], list[str]] = {}  # see `Member`; by cohort and rank


class CohortMember:
    """One rank's part in one round. `policy` must be equal on all members. `store` is None if it did not open."""

    def __init__(
        self,
        cohort: Cohort,
        policy: dict[str, Any],
        store: HostWeightStore | None,
        timeout: float,
        attempts: AttemptLog,
    ) -> None:
        self._cohort, self._attempts, self._timeout = cohort, attempts, timeout
        self._policy = policy | (dataclasses.asdict(cohort.parallel) if cohort.parallel else {})
        self._store = store if isinstance(store, ClusterStore) else None
        self._domain = self._store.domain if self._store else None
        self._idle_seconds = (self._store.settings if self._store else Settings()).idle_seconds
        self._facts = {"cohort": cohort.id, "rank": cohort.rank, "work": "producing"}
        self._stack = contextlib.ExitStack()
        self._result = StoreResult(StoreStatus.MISS)
        self._job: InstallJob | None = None
        self._asked_outside = False
        self.revisions: dict[str, str] = {}  # as the cohort agreed them

    def resolve(self, subject: object, prepare: Prepare) -> StoreResult:
        """All members must call this. Each gets its lease if all have theirs, and otherwise all get the same failure.

        `subject` tells this call from the cohort's other calls, and should hold nothing that depends on the rank.
        """
        cohort, self._prepare = self._cohort, prepare
        group = cohort.process_group
        try:
            with resource_limits():
                kv = _shared_kv(self._domain) if group is None else GroupKVStore(group, self._timeout)
                session = Session(kv, self._domain, self._facts, self._timeout, self._idle_seconds, quiet=group is None)
                self._kv, self._session = kv, self._stack.enter_context(session)
        except HostWeightError as error:
            return self._attempts.fail(error.failure)
        with self._stack:
            digest = hashlib.sha256(ascii(subject).encode()).hexdigest()[:12]
            missed = _missed.pop((cohort.id, cohort.rank), [])
            round = Round(
                self._session,
                cohort.id,
                Member(self._session.me, cohort.rank, cohort.size, digest, missed),
                self._timeout,
            )
            try:
                failure = drive(self.take_part(round))
            finally:
                drive(self.discard())
            self.revisions = round.state.revisions
            if not (round.is_member and round.state.met):
                _missed[cohort.id, cohort.rank] = [*missed[-15:], digest]
            elif isinstance(kv, GroupKVStore) and not round.state.missing:
                with contextlib.suppress(KVError):
                    kv.delete_earlier_journals()
            if group is not None and cohort.rank == 0:
                _linger(kv, round)
        if failure is None:
            return self._result
        if self._result.lease is not None:
            self._result.lease.close()
        return self._attempts.fail(failure)

    async def take_part(self, round: Round) -> HostWeightFailure | None:
        return await take_part(round, self._policy, self)

    async def prepare(self, revisions: dict[str, str]) -> Vote:
        with resource_limits():
            return self._vote(revisions)

    def _vote(self, revisions: dict[str, str]) -> Vote:
        self._result, request = StoreResult(StoreStatus.MISS), self._prepare(revisions)
        if not isinstance(request, ResolveRequest):
            return request or Vote("", ready=True, together=False, shared_config={}, revisions={})
        self._attempts.set_subject(request.store, request.identity, request.source)
        self._request, self._result = request, request.look_up()
        if self._result.status not in ABSENT:
            self._keep(self._attempts.add(ResolutionStage.LOOKUP, self._result))
        scope = None if request.obstacle or request.producer is None else request.producer.spec.coordination_scope
        if together := scope is CoordinationScope.GROUP_COHORT:
            assert request.producer is not None
            if self._store is None:
                raise unsupported(request.producer, "is a GROUP_COHORT producer, which needs raywei's own store")
            domain, key, timeout = self._store.domain, request.identity.key, self._timeout
            self._production = Production(domain, request.identity, request.producer, timeout)
            carrier = self._store.draft_carrier(request.config.integrity.local_lookup, timeout)
            installation = Installation(domain, key, timeout, (), self._session.me.session_id, carrier)
            lookup = PeerLookup(domain, key, timeout, self._idle_seconds, carrier)
            self._job = InstallJob(lookup, installation, self._production.write)
            if self._result.lease is None:
                action = ResolutionAction.TRY_REMOTE if request.looks_outside else ResolutionAction.TRY_PRODUCER
                self._attempts.add(ResolutionStage.LOOKUP, self._result, action)
        shared_config = request.shared_config | {"having a GROUP_COHORT producer": together}
        return Vote(request.identity.key, self._result.lease is not None, together, shared_config, request.revisions)

    async def obtain(self) -> None:
        if self._result.lease is None:
            with resource_limits():
                self._keep(self._request.resolve(self._attempts))

    def election(self, keys: Sequence[str]) -> Election | None:
        """Cohorts meet each other in Ray's key-value store, wherever their own members vote."""
        if self._cohort.rank:
            return Election(self._session, keys, self._timeout) if self._kv is ray_kv else None
        limits, kv = (self._timeout, self._idle_seconds), _shared_kv(self._domain)
        return self._stack.enter_context(join_election(self._domain, keys, "produce", self._facts, *limits, kv))[1]

    async def find(self) -> bool:
        with self._working() as job:
            if self._result.lease is None and await job.find():
                self._lease(StoreStatus.JOINED)
            if self._result.lease is None and not self._asked_outside:
                self._asked_outside = True
                self._fetch_outside()
            if self._result.lease is None:
                # Before a vote. In `produce`, a refusal would leave the other ranks alone in their collectives.
                self._production.raise_if_refused()
                getattr(self._request.producer, "raise_if_refused", lambda: None)()
        return self._result.lease is not None

    async def rescan(self) -> None:
        with self._working() as job:
            await job.rescan()

    async def produce(self) -> None:
        with self._working() as job:
            self._production.write_in_cohort(job.installation, self._result.lease)
            job.installation.persist_the_rest()

    async def publish(self) -> None:
        with self._working() as job:
            await job.publish()
            if self._result.lease is None:
                self._lease(StoreStatus.BUILT if job.is_new else StoreStatus.JOINED)

    async def discard(self) -> None:
        if self._job is not None:
            await self._job.discard()

    @contextlib.contextmanager
    def _working(self) -> Iterator[InstallJob]:
        assert self._job is not None
        assert self._store is not None
        with files.disk_errors(self._store.domain.paths.root):
            self._store.start_coordinator()
            yield self._job

    def _fetch_outside(self) -> None:
        if (found := self._request.fetch_outside()) is not None:
            if is_remote(found) or found.status in ABSENT:
                self._attempts.add(ResolutionStage.REMOTE, found, ResolutionAction.TRY_PRODUCER)
            else:
                self._keep(self._attempts.add(ResolutionStage.REMOTE, found))

    def _lease(self, status: StoreStatus) -> None:
        assert self._store is not None
        request = self._request
        found = self._store.find(request.identity, request.config.integrity.local_lookup, self._timeout, status)
        self._keep(self._attempts.add(ResolutionStage.PRODUCTION, found))

    def _keep(self, result: StoreResult) -> None:
        if result.failure is not None:
            raise error_for(dataclasses.replace(result.failure, retryable=is_retryable(result)))
        if result.lease is None:
            message = f"{self._request.identity.key[:12]} was removed as soon as it was published."
            raise fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, message, retryable=True)
        self._result = result
        self._request.accept(result.lease)


def subject_of(identity: WeightArtifactIdentity | None) -> object:
    return identity and (identity.source, identity.component, identity.representation, identity.adaptation)


def _shared_kv(domain: Domain | None) -> KVStore:
    if ray_private.connected_node() is not None:
        return ray_kv
    if domain is None:
        message = "A cohort needs Ray, a process group or a usable store through which its members can agree."
        raise unavailable(message)
    folder = FileKVStore(domain.paths)
    with contextlib.suppress(KVError):
        folder.sweep()  # there is no coordinator to do it
    return folder


def _linger(kv: KVStore, round: Round) -> None:
    """Keep rank 0 until the others have read the verdict, since it may host the process group's store."""
    heartbeats = [member.process.heartbeat_key for member in round.state.roster if member.process != round.me.process]
    deadline = Deadline(_LINGER_SECONDS)
    with contextlib.suppress(KVError):
        while any(kv.read(heartbeats)) and not deadline.expired:
            deadline.pause(lambda: "the other ranks to read the verdict")
