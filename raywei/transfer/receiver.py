"""Importing an artifact from other domains, which may still be writing it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
import time
from collections.abc import Sequence

from raywei import metrics
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import SILENCE_SECONDS
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_among
from raywei.common.deadline import Deadline
from raywei.common.progress import ProgressTask
from raywei.consensus.environment import ProcessId, drive
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    error_for,
    remote_error,
)
from raywei.contracts.manifest import WeightManifest
from raywei.store.domain import Domain
from raywei.store.install import Installation
from raywei.store.received import ForwardedArtifact
from raywei.transfer import directory
from raywei.transfer.forwarding import Pull
from raywei.transfer.links import RayLinks, Senders
from raywei.transfer.sender import Description

log = logging.getLogger("raywei")

PROVIDER = "ray"

_AVOID_SECONDS = 120.0
_SEARCH_SECONDS = 3.0  # between two looks for more holders


@dataclasses.dataclass
class Prefetch:
    """An import from the holder of a term, which a waiter for that term runs and ends."""

    holder: ProcessId
    is_producing: bool = True
    is_abandoned: bool = False


def remote_miss(key: str) -> HostWeightFailure:
    """Return a failure, not an error, since callers keep it and a traceback would keep their leases alive."""
    return remote_error(FailureCode.REMOTE_MISS, f"No other node has {key[:12]}.").failure


def usable_holders(domain: Domain, key: str) -> dict[ProcessId, float]:
    """Return some other domains that advertise `key`, but not the dead or those that have just failed this one."""
    # A holder with this very node and path is a store that was deleted, and not worth starting a coordinator for.
    here = (ray_private.connected_node(), domain.paths.root)
    for sample in directory.sample_holders(key, domain.instance_id):
        others = [one for one in sample if one.instance_id != domain.instance_id and (one.node, one.root) != here]
        if not others:
            continue
        alive = alive_among({holder.node for holder in others})
        failures = ray_kv.read([_failed_peer_key(domain, key, holder) for holder in others])
        if usable := {
            holder: sample[holder]
            for holder, failed in zip(others, failures, strict=True)
            if holder.node in alive
            # A new advertisement may be of a new copy.
            and not (failed and failed["advertised"] == sample[holder] and time.time() < failed["until"])
        }:
            return usable
    return {}


class PeerImport:
    """The elected importer's work. A holder describes the artifact and names the senders, and `Pull` does the rest."""

    def __init__(
        self, me: ProcessId, installation: Installation, idle_seconds: float, prefetch: Prefetch | None
    ) -> None:
        self._me, self._installation, self._prefetch = me, installation, prefetch
        self._domain, self._key, self._timeout = installation.domain, installation.wanted, installation.timeout
        self._idle_seconds, self._patience = idle_seconds, min(installation.timeout, SILENCE_SECONDS)
        self._failure = remote_miss(self._key)
        self._stamps: dict[ProcessId, float] = {}
        self._searched = Deadline(0)

    def write(self, _: Installation) -> None:
        tried: set[ProcessId] = set()
        while holders := [holder for holder in self._holders() if holder not in tried]:
            if self._receive(holders[0]):
                return
            tried.add(holders[0])
        raise error_for(self._failure)

    def _holders(self) -> list[ProcessId]:
        """They are shuffled, so that receivers spread over them."""
        if self._prefetch and self._prefetch.is_producing:
            return [_domain_of(self._prefetch.holder)]
        self._stamps, self._searched = usable_holders(self._domain, self._key), Deadline(_SEARCH_SECONDS)
        return sorted(self._stamps, key=lambda peer: hashlib.sha256(ascii((self._me, peer)).encode()).digest())

    def _more_holders(self) -> list[ProcessId]:
        with contextlib.suppress(KVError):
            return self._holders() if self._searched.expired else [*self._stamps]
        return []

    def _is_producing(self) -> bool:
        return self._prefetch is not None and self._prefetch.is_producing

    def _receive(self, holder: ProcessId) -> bool:
        senders = Senders(
            self._idle_seconds, self._patience, lambda: bool(self._prefetch and self._prefetch.is_abandoned)
        )
        try:
            self._pull(senders, holder)
        except HostWeightError as error:
            self._installation.discard()
            if error.failure.stage is not ResolutionStage.REMOTE:
                raise  # this domain's own fault, which no other peer would mend
            self._avoid(holder, error.failure)
            return False
        finally:
            senders.close()
        return True

    def _pull(self, senders: Senders, holder: ProcessId) -> None:
        installation, key, described = self._installation, self._key, self._first_description(senders, holder)
        draft = ForwardedArtifact(
            self._domain, key, installation.folder(key), described.production, installation.carrier
        )
        installation.staged.append(draft)
        task = ProgressTask(f"Importing from {holder.host}")
        links = RayLinks(senders, draft, task, self._more_holders, self._is_producing)
        links.learn(described)
        before = senders.ask(holder, "join", key, draft.production, links.piece_count, _domain_of(self._me))
        pull = Pull(links, [*before, holder], self._patience)
        is_complete, failures = drive(pull.run()), dict(links.failures)
        for sender, failure in failures.items():
            if (is_complete or sender != holder) and failure.code is not FailureCode.REMOTE_MISS:
                self._avoid(sender, failure)
        if not (is_complete and links.seal):
            silence = remote_error(FailureCode.REMOTE_TIMEOUT, f"no piece arrived for {self._patience:.3g} s.")
            raise error_for(failures[holder]) if holder in failures else silence
        draft.finish(links.seal, PROVIDER)
        draft.upstream, installation.label = [*dict.fromkeys([holder, pull.sender])], links.label
        draft.ask_upstream = functools.partial(
            ask_for_checksums, draft.upstream, key, draft.production, self._idle_seconds, self._timeout
        )
        metrics.count_transfer("received", "peer", task.total)

    def _first_description(self, senders: Senders, holder: ProcessId) -> Description:
        deadline = Deadline(self._patience)
        while not deadline.expired:
            writer = self._prefetch.holder.session_id if self._prefetch and self._is_producing() else ""
            described: Description = senders.ask(holder, "describe", self._key, "", 0, writer)
            if described.sizes:
                return described
            deadline.observe(time.monotonic() if self._is_producing() else described.activity)
        raise remote_error(FailureCode.REMOTE_TIMEOUT, f"it had nothing to send for {self._patience:.3g} s.")

    def _avoid(self, peer: ProcessId, failure: HostWeightFailure) -> None:
        message = f"Cannot import {self._key[:12]} from {peer.host}:{peer.root}: {failure.message}"
        self._failure = remote_error(failure.code, message).failure
        log.log(logging.INFO if failure.code is FailureCode.REMOTE_MISS else logging.WARNING, "%s", message)
        # Or each of this domain's ranks would wait for the same dead peer in turn.
        if peer in self._stamps:
            with contextlib.suppress(KVError):
                note = {"advertised": self._stamps.pop(peer), "until": time.time() + _AVOID_SECONDS}
                ray_kv.put(_failed_peer_key(self._domain, self._key, peer), note)


def ask_for_checksums(
    upstream: Sequence[Sequence[object]], key: str, production: str, idle_seconds: float, timeout: float
) -> WeightManifest | None:
    """Wait for a peer that is working out the manifest's SHA-256s, so that the cluster does that once."""
    patience = min(timeout, SILENCE_SECONDS)
    senders, task = Senders(idle_seconds, patience), ProgressTask("Waiting for a peer's checksums")
    for peer in (ProcessId(*one) for one in upstream):  # type: ignore[arg-type]
        deadline = Deadline(patience)
        with contextlib.suppress(HostWeightError):
            while not deadline.expired:
                seal, activity = senders.ask(peer, "checksums", key, production)
                if seal is not None:
                    return seal.parsed(key)[0]  # type: ignore[no-any-return]
                if deadline.observe(activity):
                    task.advance()
    return None


def _domain_of(process: ProcessId) -> ProcessId:
    """Return its address as the directory has it."""
    return process._replace(session_id="", pid=0)


def _failed_peer_key(domain: Domain, key: str, peer: ProcessId) -> str:
    return f"failed/{key}/{domain.instance_id}/{peer.instance_id}.{peer.node}"
