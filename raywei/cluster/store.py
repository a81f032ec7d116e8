"""A store that uses this process's Ray connection when there is one: to elect, to import, and to carry by plasma."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Any, Self

from raywei.cluster import directory, plasma, ray_private
from raywei.cluster.integrity import withdraw
from raywei.cluster.jobs import Making, Search
from raywei.cluster.link import CoordinatorError, CoordinatorLink
from raywei.cluster.plasma import Copy, PlasmaError
from raywei.cluster.protocol.election import Campaign, await_others, obtain
from raywei.cluster.protocol.world import BoardError, drive
from raywei.cluster.scrubber import start_scrubbing
from raywei.cluster.seat import Seat
from raywei.contracts.config import RuntimeMode, StorageClass, ValidationLevel
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, error_for, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.progress import Task
from raywei.contracts.reports import StoreResult
from raywei.memory.mapping import Backing
from raywei.settings import Settings
from raywei.store import files, sockets
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain
from raywei.store.filesystem import FilesystemStore, timeout_of
from raywei.store.patience import Patience, result_of
from raywei.store.presence import present
from raywei.store.production import Production
from raywei.store.refusals import Refusals

log = logging.getLogger("raywei")


class _ClusterRefusals(Refusals):
    """Also on the board, for the waiters on other nodes."""

    def _put(self, name: str, refusal: dict[str, Any]) -> None:
        super()._put(name, refusal)
        with contextlib.suppress(BoardError):
            directory.board.put(f"fact/{name}", refusal)

    def _get(self, name: str) -> list[Any]:
        with contextlib.suppress(BoardError):
            return [*super()._get(name), *directory.board.read([f"fact/{name}"])]
        return super()._get(name)


class ClusterStore(FilesystemStore):
    """With no Ray, or no answer from it, this is a FilesystemStore, and just as safe."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        super().__init__(domain)
        self._carrier, self.settings = settings.carrier, settings
        self._plasma_required = settings.carrier == "plasma" and settings.mode is RuntimeMode.REQUIRED
        self._last_link: CoordinatorLink | None = None

    def start_scrub(self) -> Self:
        """If the root's policy has one. The coordinator runs it, or with no Ray this process."""
        if self.domain.upkeep.scrub_bytes_per_second and not present(self.domain.paths.coordinators):
            if self.has_peers:
                self.start_coordinator()
            else:
                start_scrubbing(self.domain, self.settings, in_coordinator=False)
        return self

    @property
    def has_peers(self) -> bool:
        return ray_private.connected_node() is not None

    @property
    def refusals(self) -> Refusals:
        return _ClusterRefusals(self.domain) if self.has_peers else Refusals(self.domain)

    def fetch(
        self, identity: WeightArtifactIdentity, *, validation: ValidationLevel, deadline: float, wait: bool
    ) -> StoreResult:
        """Lease an artifact that this domain lacks, from a peer. `wait` also waits for a production under way."""
        timeout = timeout_of(deadline)

        def bring() -> bool:
            self.import_key(identity.key, timeout, wait=wait)
            return False

        return self.supply(identity, validation, timeout, bring)

    def import_key(self, key: str, timeout: float, *, wait: bool) -> None:
        """Make sure that this domain has `key`, or raise why no peer gave it."""
        search = Search(self.domain, ray_private.connected_node(), key, timeout, self.settings.idle_seconds)
        try:
            if wait and self.has_peers:
                with self.seat({"key": key}, timeout) as seat:
                    found = drive(await_others(Campaign(seat, [key], timeout), search))
            else:
                found = drive(search.find())
        except BoardError as fault:
            message = f"Cannot ask other nodes for {key[:12]}: {fault}."
            raise fail(ResolutionStage.REMOTE, FailureCode.REMOTE_UNAVAILABLE, message, retryable=True) from fault
        if not found:
            raise error_for(search.failure)

    def seat(self, facts: dict[str, str], timeout: float) -> Seat:
        return Seat(directory.board, self.domain, facts, timeout, self.settings.idle_seconds)

    def start_coordinator(self) -> None:
        """Without waiting. It then advertises this domain, and is ready to tell others if this process dies."""
        if link := self._link():
            link.submit("is_present", "nobody")

    def await_coordinator(self) -> None:
        """For a process that is about to end, which would take its start with it."""
        if link := self._link():
            with contextlib.suppress(CoordinatorError):
                link.call("is_present", "nobody", timeout=self.settings.timeout_seconds)

    def _link(self) -> CoordinatorLink | None:
        node = ray_private.connected_node()
        if node is None:
            return None
        if self._last_link is None or self._last_link.node != node:
            domain = self.domain
            self._last_link = CoordinatorLink(node, domain.paths.root, domain.place, self.settings.idle_seconds)
        return self._last_link

    def _produce(self, production: Production) -> bool:
        if self.has_peers:
            self.start_coordinator()
            with self.seat({"key": production.wanted, "work": "producing"}, production.timeout) as seat:
                making = Making(seat, self.domain, production, self.settings.idle_seconds)
                try:
                    drive(obtain(Campaign(seat, production.keys, production.timeout), making))
                    return making.built
                except BoardError as fault:
                    if making.ran:  # it may have been passed over, so its work cannot be published
                        message = f"Cannot finish the election for {production.wanted[:12]}: {fault}."
                        code = FailureCode.DOMAIN_UNAVAILABLE
                        raise fail(ResolutionStage.PRODUCTION, code, message, retryable=True) from fault
                    log.info("Electing a producer by file lock, because %s.", fault)
                finally:
                    production.discard()
        return super()._produce(production)

    def _attach(self, artifact: Artifact, level: ValidationLevel, timeout: float, reason: str | None = None) -> Backing:
        link, unwanted = None, True
        if self._carrier == "file":
            reason = "the file carrier was asked for"
        elif level is ValidationLevel.FS_VERITY:
            reason, unwanted = "fs_verity protects only the files", self._carrier == "auto"
        elif self._carrier == "auto" and self.domain.descriptor.storage_class is StorageClass.TMPFS:
            reason = "the store is already in memory"
        elif (link := self._link()) is None:
            reason, unwanted = "this process is not connected to Ray", self._carrier == "auto"
        else:
            try:
                return self._attach_plasma(link, artifact, level is ValidationLevel.FULL_CHECKSUM, timeout)
            except Exception as fault:  # whatever went wrong in Ray, the files are still the truth
                reason, unwanted = str(fault) or repr(fault), False
        backing = super()._attach(artifact, level, timeout, reason)
        if self._plasma_required:
            message = f"Plasma cannot carry {artifact.key[:12]}: {reason}."
            raise fail(ResolutionStage.CAPACITY, FailureCode.INSUFFICIENT_CAPACITY, message, retryable=True)
        if not unwanted:
            log.warning("raywei maps %s from its files and not from plasma: %s.", artifact.key[:12], reason)
        return backing

    def _attach_plasma(self, link: CoordinatorLink, artifact: Artifact, checksums: bool, timeout: float) -> Backing:
        name = plasma.copy_name(link.node, artifact.key, artifact.scan.fingerprint)
        path, sizes = f"{self.domain.paths.plasma}/{name}", list(artifact.scan.payloads.values())
        note = files.read_note(path)
        copy = note and Copy.from_note(note)
        regions = copy and plasma.map_copy(copy, sizes)
        for _ in range(2):  # a fresh copy can be evicted, or die with its owner, before it is mapped
            regions = regions or plasma.map_copy(copy := self._stage(link, artifact, timeout), sizes)
        if not regions:
            raise PlasmaError("its copy left plasma before it could be mapped")
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses
        backing = Backing("plasma", regions, copy=name)
        if checksums:
            try:
                artifact.verify(backing)
            except HostWeightError:
                withdraw(link, path, copy, timeout)
                raise PlasmaError("its copy in plasma failed its checksums, and was dropped") from None
        if self.domain.verify_residency:
            try:
                sockets.require_local(self.domain, artifact.key, backing)
            except HostWeightError as error:
                if error.failure.code is FailureCode.NUMA_PLACEMENT_INVALID:
                    withdraw(link, path, copy, timeout)
                raise PlasmaError(f"its copy in plasma is not known to be local. {error}".rstrip(".")) from None
        return backing

    def _stage(self, link: CoordinatorLink, artifact: Artifact, timeout: float) -> Copy:
        task, patience = Task("Staging in plasma", artifact.size), Patience(timeout)
        request = (artifact.key, artifact.scan.fingerprint, self.settings.plasma_share, min(1.0, timeout / 4))
        while not patience.expired:
            task.advance()
            answer: Copy | str | None = link.call("stage", *request, timeout=timeout)
            if isinstance(answer, str):
                raise PlasmaError(answer)
            if answer is not None:
                task.advance(artifact.size)
                return answer
            if _staging_seconds(link, artifact) >= timeout:  # an earlier load has waited for it already
                break
            patience.pause(lambda: f"the coordinator {link.name} to stage {artifact.key[:12]}")
        raise PlasmaError(f"it was not staged within {timeout:.3g} s")


def _staging_seconds(link: CoordinatorLink, artifact: Artifact) -> float:
    name = plasma.copy_name(link.node, artifact.key, artifact.scan.fingerprint)
    with contextlib.suppress(Exception):  # the coordinator of raywei 0.1.0 has no such method
        return float(result_of(link.submit("staging_seconds", name), 1.0))
    return 0.0
