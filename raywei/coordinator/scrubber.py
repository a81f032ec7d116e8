"""The background scrub: one thread that verifies a domain's artifacts in turn, at the rate in the root's policy."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time

from raywei.common import threads
from raywei.contracts.failures import HostWeightError
from raywei.coordinator.integrity import VerifyResult, examine
from raywei.settings import Settings
from raywei.store import files, locks
from raywei.store.domain import Domain
from raywei.store.liveness import live_records
from raywei.transfer import directory

log = logging.getLogger("raywei")

_REST_SECONDS = 2.0
_REPAIR_SECONDS = 30.0
_LEAST_BYTES = 1 << 20  # what opening an artifact is counted as

_threads: dict[str, threading.Thread] = {}  # by place


class _StoppedError(Exception):
    """The scrub was turned off, its root is gone, or a coordinator has taken over."""


def start_scrubbing(domain: Domain, settings: Settings, *, in_coordinator: bool) -> None:
    """Start the thread, unless it is running. One process scrubs at a time, and it is the coordinator if one runs."""
    if not domain.maintenance.scrub_bytes_per_second or (
        domain.instance_id in _threads and _threads[domain.instance_id].is_alive()
    ):
        return
    if thread := threads.start_daemon("raywei-scrub", _Scrubber(domain, settings, in_coordinator).run):
        _threads[domain.instance_id] = thread


class _Scrubber:
    def __init__(self, domain: Domain, settings: Settings, in_coordinator: bool) -> None:
        self._domain, self._settings, self._in_coordinator = domain, settings, in_coordinator
        self._due = self._looked = 0.0
        self._reported: dict[str, tuple[float, VerifyResult]] = {}

    def run(self) -> None:
        with contextlib.suppress(_StoppedError):
            while True:
                try:
                    self._pace(0)
                    self._go_round()
                except _StoppedError:
                    raise
                except Exception as fault:
                    log.warning("raywei cannot scrub %s, and will try again: %s", self._domain.paths.root, fault)
                    time.sleep(_REPAIR_SECONDS)
                time.sleep(_REST_SECONDS)

    def _go_round(self) -> None:
        """Scrub each artifact once, the longest unchecked first, so that restarts do not starve any."""
        paths = self._domain.paths
        with contextlib.ExitStack() as stack:
            if not self._in_coordinator:
                try:
                    stack.enter_context(locks.acquire(f"{paths.locks}/scrub.lock", exclusive=True, timeout=0))
                except HostWeightError:
                    return
            for key in sorted(
                directory.stored_keys(paths), key=lambda k: files.read_sidecar(f"{paths.scrubbed}/{k}") or 0
            ):
                self._scrub(key)
                for denied in [key for key, (tried, _) in self._reported.items() if time.monotonic() > tried]:
                    self._scrub(denied)  # its lease may have ended, and a round may take hours

    def _scrub(self, key: str) -> None:
        paths = self._domain.paths
        again, before = self._reported.pop(key, (0.0, None))
        if before and time.monotonic() < again and os.path.lexists(paths.denial(key)):
            self._reported[key] = again, before
            return
        self._pace(_LEAST_BYTES)
        finding = examine(self._domain, key, self._pace, self._settings)
        if finding is None:
            return
        files.write_sidecar(f"{paths.scrubbed}/{key}", time.time())
        if finding.state in ("corrupt", "unchecked"):
            self._reported[key] = time.monotonic() + _REPAIR_SECONDS, finding
        if finding.state != "sound" and finding != before:
            log.warning("raywei's scrub of %s: %s is %s. %s", paths.root, key[:12], finding.state, finding.problem)

    def _pace(self, nbytes: int) -> None:
        now = time.monotonic()
        if now - self._looked >= 1.0:
            self._looked, instance_id = now, self._domain.instance_id
            try:
                self._domain = self._domain.reread()
                relieved = not self._in_coordinator and live_records(self._domain.paths.coordinators)
            except (HostWeightError, OSError):
                raise _StoppedError from None
            if (
                relieved
                or self._domain.instance_id != instance_id
                or not self._domain.maintenance.scrub_bytes_per_second
            ):
                raise _StoppedError
        # The time that the piece took to hash counts, but a rest earns no burst.
        cost = nbytes / self._domain.maintenance.scrub_bytes_per_second
        self._due = max(self._due + cost, now)
        time.sleep(self._due - now)
