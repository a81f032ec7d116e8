"""A rank's session in an election or a cohort round: its key-value store, liveness file and heartbeat."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from typing_extensions import Self

from raywei.cluster import calls, ray_private
from raywei.cluster.coordinator_client import CoordinatorClient
from raywei.cluster.kv import KVError, KVStore, ray_kv
from raywei.common import threads
from raywei.common.deadline import Deadline
from raywei.common.progress import Heartbeat, ProgressTask, ThrottledListener, listening, readable_progress
from raywei.consensus.election import Election, election_name
from raywei.consensus.environment import ProcessId
from raywei.consensus.failure_detector import FailureDetector
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.liveness import LivenessFile, live_records

_HEARTBEAT_SECONDS = 0.2
_WAITING_HOLDER_SECONDS = 2.0  # at most, since a holder's waiters may have shorter time-outs than it has
_SEND_SECONDS = 0.02  # in which a heartbeat usually leaves, before work that may hold the GIL
_LAST_SEND_SECONDS = 2.0  # one that lands after the session's end stays until it expires


class Session:
    """The `RankEnvironment` of a real process. Its methods block, so its state machines run under `drive`.

    Inside its block, calls to Ray's GCS outlast an outage of up to `timeout`, if `kv` is Ray's. `facts` go in the
    liveness file, for `raywei status`. A `quiet` session sends no heartbeat until it has lasted a moment, which
    spares a warm load two calls.
    """

    def __init__(
        self,
        kv: KVStore,
        domain: Domain | None,
        facts: dict[str, Any],
        timeout: float,
        idle_seconds: float,
        *,
        quiet: bool = False,
    ) -> None:
        self._kv, self._domain, self._facts, self._idle_seconds = kv, domain, facts, idle_seconds
        self._detector, self._outages = FailureDetector(domain, idle_seconds), calls.OutagePolicy(timeout)
        waiting_seconds = min(timeout / 5, _WAITING_HOLDER_SECONDS if "election" in facts else timeout)
        self._listener = ThrottledListener(self._send_heartbeat, _HEARTBEAT_SECONDS, waiting_seconds)
        self._is_quiet, self._is_awaited = quiet, False
        self._sending: threads.BackgroundCall[None] | None = None
        self._coordinator: CoordinatorClient | None = None
        self._stack = contextlib.ExitStack()
        self._awaited, self._wait, self._shown = "", Deadline(), ProgressTask("Waiting")

    def __enter__(self) -> Self:
        session_id, instance_id, root = files.new_id(), "", ""
        if self._domain is not None:
            with contextlib.suppress(OSError):  # with a full disk it can still vote, or take a hit
                file = LivenessFile(self._domain.paths.sessions, "session", self._facts, inheritable=False)
                session_id = self._stack.enter_context(file).name
                instance_id, root = self._domain.instance_id, self._domain.paths.root
        node = ray_private.connected_node() or ""
        self.me = ProcessId(session_id, instance_id, node, root, socket.gethostname(), os.getpid())
        self._stack.enter_context(listening(self._listener))
        if self._kv is ray_kv:
            self._stack.enter_context(calls.retrying(self._outages))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, contextlib.suppress(KVError), calls.retrying(None):
            self._listener.close()
            if self._sending:
                self._sending.wait(_LAST_SEND_SECONDS)
                self._kv.delete(self.me.heartbeat_key)

    def now(self) -> float:
        """Outages do not count, since nobody can send a heartbeat during one."""
        return time.monotonic() - self._outages.waited_seconds

    async def read(self, keys: Sequence[str]) -> list[Any]:
        return self._kv.read(keys)

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        self._kv.put(key, value, overwrite=overwrite)

    async def is_dead(self, process: ProcessId) -> bool:
        return process != self.me and self._detector.is_dead(process)

    async def pause(self, seconds: float, awaited: str, heartbeat: Any) -> None:
        _, label, done, total, where, _ = Heartbeat(**heartbeat) if heartbeat else Heartbeat(label="Waiting", where="")
        if awaited != self._awaited:
            self._awaited, self._wait = awaited, Deadline()
        if (label, where) != (self._shown.label, self._shown.where):
            self._shown = ProgressTask(label, where=where)
        self._shown.done, self._shown.total = done, total
        self._shown.advance()
        self._wait.log_wait(lambda: f"{awaited} ({readable_progress(label, done, total)})" if total else awaited)
        time.sleep(seconds)

    def start_heartbeat(self) -> None:
        self._is_awaited, self._listener.sent_at = True, time.monotonic()
        if not self._is_quiet:
            self._send_heartbeat(self._listener.latest)

    async def ask_coordinator(self, method: str, *args: Any, seconds: float) -> Any:
        if self._kv is not ray_kv or self._domain is None or not self.me.instance_id:
            return None
        if self._coordinator is None:
            self._coordinator = CoordinatorClient(self.me.node, self.me.root, self.me.instance_id, self._idle_seconds)
            self._shown, running = ProgressTask("Waiting", where=""), []
            with contextlib.suppress(OSError):
                running = live_records(self._domain.paths.coordinators)
            if all(record.facts["name"] != self._coordinator.name for record in running):
                self._coordinator.start()  # which takes a second or two, and is not waited for
        return self._coordinator.try_call(method, *args, seconds=seconds, tick=self._shown.advance)

    def _is_writing(self) -> bool:
        with contextlib.suppress(OSError):
            logs = files.list_folder(self._domain.paths.drafts) if self._domain else []
            return any(name.endswith(self.me.session_id) for name in logs)
        return False

    def _send_heartbeat(self, heartbeat: Heartbeat) -> None:
        """It is sent from a thread, one at a time, so that a slow store does not slow the work."""
        if self._is_awaited and (self._sending is None or self._sending.done):
            self._sending = threads.start("raywei-heartbeat", functools.partial(self._put_heartbeat, heartbeat))
            self._sending.wait(_SEND_SECONDS)

    def _put_heartbeat(self, heartbeat: Heartbeat) -> None:
        with contextlib.suppress(KVError), calls.retrying(None):
            shown = heartbeat._replace(where=heartbeat.where or self.me.host, is_writing=self._is_writing())
            self._kv.put(self.me.heartbeat_key, shown._asdict())


@contextlib.contextmanager
def join_election(
    domain: Domain | None,
    keys: Sequence[str],
    purpose: str,
    facts: dict[str, Any],
    timeout: float,
    idle_seconds: float,
    kv: KVStore = ray_kv,
) -> Iterator[tuple[Session, Election]]:
    """Open a session for one election. Its liveness file names the election, so that the coordinator knows of it."""
    with Session(kv, domain, facts | {"election": election_name(keys, purpose)}, timeout, idle_seconds) as session:
        yield session, Election(session, keys, timeout, purpose)
