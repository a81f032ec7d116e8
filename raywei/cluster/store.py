"""A store that uses this process's Ray connection when there is one: to elect, and to carry by plasma."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time

from raywei.cluster import plasma, ray_private
from raywei.cluster.link import CoordinatorError, CoordinatorLink
from raywei.cluster.plasma import Copy, PlasmaError
from raywei.contracts.config import RuntimeMode, StorageClass
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.progress import Task, listening
from raywei.memory.mapping import Backing
from raywei.settings import Settings
from raywei.store import files, publication
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain
from raywei.store.filesystem import FilesystemStore
from raywei.store.patience import Patience
from raywei.store.presence import Presence, present
from raywei.store.production import Production

log = logging.getLogger("raywei")


class ClusterStore(FilesystemStore):
    """With no Ray, or no answer from the coordinator, it is a FilesystemStore, and just as safe."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        super().__init__(domain)
        self._carrier, self._settings = settings.carrier, settings
        self._plasma_required = settings.carrier == "plasma" and settings.mode is RuntimeMode.REQUIRED
        self._last_link: CoordinatorLink | None = None

    def _link(self) -> CoordinatorLink | None:
        node = ray_private.connected_node()
        if node is None:
            return None
        if self._last_link is None or self._last_link.node != node:
            self._last_link = CoordinatorLink(self.domain, node, self._settings.idle_seconds)
        return self._last_link

    def _produce(self, production: Production) -> bool:
        if link := self._link():
            try:
                return self._produce_if_elected(link, production)
            except CoordinatorError as fault:
                log.info("Electing a producer by file lock, because %s.", fault)
        return super()._produce(production)

    def _produce_if_elected(self, link: CoordinatorLink, production: Production) -> bool:
        paths, timeout = self.domain.paths, production.timeout
        election = hashlib.sha256("".join(production.keys).encode()).hexdigest()[:32]
        leader = ""

        def awaited() -> str:
            pids = [str(ticket.facts["pid"]) for ticket in present(paths.tickets, leader)]
            return f"process {''.join(pids)} to produce {production.wanted[:12]}"

        with Presence(paths.tickets, election, {"key": production.wanted}, inheritable=False) as ticket:
            patience = Patience(timeout)  # it only paces: the coordinator deposes a leader that stalls
            while not publication.is_published(self.domain, production.wanted, timeout):
                leader = link.call("elect", election, ticket.name, timeout, timeout=timeout)
                if leader == ticket.name:
                    with listening(ticket.beat):
                        return production.run_elected(ticket.name)
                patience.pause(awaited)
        return False

    def _attach(self, artifact: Artifact, checksums: bool, timeout: float, reason: str | None = None) -> Backing:
        link, unwanted = None, True
        if self._carrier == "file":
            reason = "the file carrier was asked for"
        elif self._carrier == "auto" and self.domain.descriptor.storage_class is StorageClass.TMPFS:
            reason = "the store is already in memory"
        elif (link := self._link()) is None:
            reason, unwanted = "this process is not connected to Ray", self._carrier == "auto"
        else:
            try:
                return self._attach_plasma(link, artifact, checksums, timeout)
            except Exception as fault:  # whatever went wrong in Ray, the files are still the truth
                reason, unwanted = str(fault) or repr(fault), False
        backing = super()._attach(artifact, checksums, timeout, reason)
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
        regions = note and plasma.map_copy(Copy.from_note(note), sizes)
        for _ in range(2):  # a fresh copy can be evicted, or die with its owner, before it is mapped
            regions = regions or plasma.map_copy(self._stage(link, artifact, timeout), sizes)
        if not regions:
            raise PlasmaError("its copy left plasma before it could be mapped")
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses
        backing = Backing("plasma", regions, copy=name)
        if checksums:
            try:
                artifact.verify(backing)
            except HostWeightError:
                link.call("discard", name, timeout=timeout)
                raise PlasmaError("its copy in plasma failed its checksums, and was dropped") from None
        return backing

    def _stage(self, link: CoordinatorLink, artifact: Artifact, timeout: float) -> Copy:
        task, patience = Task("Staging in plasma", artifact.size), Patience(timeout)
        request = (artifact.key, artifact.scan.fingerprint, self._settings.plasma_share, min(1.0, timeout / 4))
        while not patience.expired:
            task.advance()
            answer: Copy | str | None = link.call("stage", *request, timeout=timeout)
            if isinstance(answer, str):
                raise PlasmaError(answer)
            if answer is not None:
                task.advance(artifact.size)
                return answer
            patience.pause(lambda: f"the coordinator {link.name} to stage {artifact.key[:12]}")
        raise PlasmaError(f"it was not staged within {timeout:.3g} s")
