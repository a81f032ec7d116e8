"""Pursuing a wish as a cohort's member: the real work behind the cohort's state machine."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, KVStore, ray_kv
from raywei.consensus.cohort import Vote, take_part
from raywei.consensus.election import Election
from raywei.consensus.environment import drive
from raywei.consensus.kv_stores import FileKVStore, GroupKVStore
from raywei.consensus.round import Round
from raywei.consensus.round_state import Member
from raywei.consensus.session import Session
from raywei.contracts.cohort import Cohort
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, error_for, fail, resource_limits
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import CoordinationScope, HostWeightStore
from raywei.contracts.reports import ResolutionAction, StoreResult, StoreStatus
from raywei.runtime.attempt_log import AttemptLog, is_retryable
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.request import ResolveRequest, is_remote
from raywei.settings import Settings
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.production import Production, unsupported
from raywei.store.results import ABSENT
from raywei.transfer.jobs import ProduceJob

Prepare = Callable[
    [dict[str, str]], ResolveRequest | Vote | None
]  # given the cohort's pins; a Wish if there is work to do

_LINGER_SECONDS = 5.0

_missed: dict[tuple[str, int], list[str]] = {}  # see `Member`; by cohort and rank


class CohortMember:
    """`policy` must be equal on all members. `store` is None where it could not be opened."""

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
        self._stack = contextlib.ExitStack()
        self._result = StoreResult(StoreStatus.MISS)
        self._making: ProduceJob | None = None
        self._asked_outside = False
        self.revisions: dict[str, str] = {}  # as the cohort agreed them

    def pursue(self, subject: object, prepare: Prepare) -> StoreResult:
        """This member's lease if all have theirs, else the failure that all learn.

        `subject` tells this call from the cohort's other calls, and should hold nothing that depends on the rank.
        """
        cohort, self._prepare = self._cohort, prepare
        group = cohort.process_group
        try:
            with resource_limits():
                kv = _shared_kv(self._domain) if group is None else GroupKVStore(group, self._timeout)
                self._session = self._take_session(kv, quiet=group is None)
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
                failure = drive(take_part(round, self._policy, self))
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

    async def prepare(self, revisions: dict[str, str]) -> Vote:
        with resource_limits():
            return self._vote(revisions)

    def _vote(self, revisions: dict[str, str]) -> Vote:
        self._result, request = StoreResult(StoreStatus.MISS), self._prepare(revisions)
        if not isinstance(request, ResolveRequest):
            return request or Vote("", ready=True, together=False, shared_config={}, revisions={})
        self._attempts.concern(request.store, request.identity)
        self._request, self._result = request, request.look_up()
        if self._result.status not in ABSENT:
            self._keep(self._attempts.add(ResolutionStage.LOOKUP, self._result))
        scope = None if request.obstacle or request.producer is None else request.producer.spec.coordination_scope
        if together := scope is CoordinationScope.GROUP_COHORT:
            assert request.producer is not None
            if self._store is None:
                raise unsupported(request.producer, "is a GROUP_COHORT producer, which needs raywei's own store")
            production = Production(
                self._store.domain, request.identity, request.producer, self._timeout, self._store.refusals
            )
            self._making = ProduceJob(self._session, self._store.domain, production, self._idle_seconds)
            if self._result.lease is None:
                action = ResolutionAction.TRY_REMOTE if request.looks_outside else ResolutionAction.TRY_PRODUCER
                self._attempts.add(ResolutionStage.LOOKUP, self._result, action)
        shared_config = request.shared_config | {"having a GROUP_COHORT producer": together}
        return Vote(request.identity.key, self._result.lease is not None, together, shared_config, request.revisions)

    async def obtain(self) -> None:
        if self._result.lease is None:
            with resource_limits():
                self._keep(self._request.pursue(self._attempts))

    def election(self, keys: Sequence[str]) -> Election:
        # Cohorts meet each other on the cluster's board, wherever their own members meet.
        return Election(self._take_session(_shared_kv(self._domain)), keys, self._timeout)

    async def find(self) -> bool:
        with self._working() as making:
            if self._result.lease is None and await making.find():
                self._lease(StoreStatus.JOINED)
            if self._result.lease is None and not self._asked_outside:
                self._asked_outside = True
                self._fetch_outside()
            if self._result.lease is None:
                # Before a vote. In `produce`, a refusal would leave the other ranks alone in their collectives.
                making.production.raise_if_refused()
                getattr(self._request.producer, "raise_if_refused", lambda: None)()
        return self._result.lease is not None

    async def survey(self) -> None:
        with self._working() as making:
            await making.survey()

    async def produce(self) -> None:
        with self._working() as making:
            making.production.stage_in_cohort(self._session.me.session_id, self._result.lease)

    async def publish(self) -> None:
        with self._working() as making:
            await making.publish()
            if self._result.lease is None:
                self._lease(StoreStatus.BUILT if making.built else StoreStatus.JOINED)

    async def discard(self) -> None:
        if self._making is not None:
            await self._making.discard()

    @contextlib.contextmanager
    def _working(self) -> Iterator[ProduceJob]:
        assert self._making is not None
        assert self._store is not None
        with files.disk_errors(self._store.domain.paths.root):
            self._store.start_coordinator()
            yield self._making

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

    def _take_session(self, kv: KVStore, *, quiet: bool = False) -> Session:
        facts = {"cohort": self._cohort.id, "rank": self._cohort.rank, "work": "producing"}
        session = Session(kv, self._domain, facts, self._timeout, self._idle_seconds, quiet=quiet)
        return self._stack.enter_context(session)


def subject_of(identity: WeightArtifactIdentity | None) -> object:
    return identity and (identity.source, identity.component, identity.representation, identity.adaptation)


def _shared_kv(domain: Domain | None) -> KVStore:
    if ray_private.connected_node() is not None:
        return ray_kv
    if domain is None:
        message = "A cohort needs Ray, a process group or a usable store through which its members can agree."
        raise fail(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, message, retryable=True)
    folder = FileKVStore(domain.paths)
    with contextlib.suppress(KVError):
        folder.sweep()  # there is no coordinator to do it
    return folder


def _linger(kv: KVStore, round: Round) -> None:
    """Rank 0 may host the group's store, which must last until the others have read the verdict."""
    heartbeats = [
        member.process_id.heartbeat
        for member in round.state.members.values()
        if member.process_id != round.me.process_id
    ]
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(KVError):
        while any(kv.read(heartbeats)) and time.monotonic() < deadline:
            time.sleep(0.002)
