"""The driver's calls to a deployment's replicas, each with a deadline that counts from the replica's last progress."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from raywei.cluster.nodes import last_line, remote_failure
from raywei.common.deadline import TICK_SECONDS, Deadline
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import HostWeightError, bad_argument, fail, unavailable
from raywei.integrations.vllm.replica import ReplicaStatus, SwapLimits
from raywei.integrations.vllm.rollout_state import RolloutRegister
from raywei.rollouts.serve_private import ListedReplica, MissingServerClassError, ReplicaGoneError, ServeDeployment

SERVER_CLASS = "raywei.integrations.vllm.server.LLMServer"

_POLL_SECONDS = 1.0
_ENGINE_CALLS = 4  # that can time out with no heartbeat between them


def lacks_server_class(app: str, deployment: str) -> HostWeightError:
    message = f"{deployment} of the application {app} does not run raywei's server class"
    if deployment.startswith(("DPServer:", "Prefill:", "Decode:")):
        return bad_argument(f"{message}, which Serve's data-parallel and prefill-decode builders leave out.")
    cure = f"Wrap its LLMConfig in raywei.for_serve, or add `server_cls: {SERVER_CLASS}` to the model in the YAML"
    return bad_argument(f"{message}. {cure}, and deploy it again.")


class Replicas:
    def __init__(self, deployment: ServeDeployment, register: RolloutRegister, limits: SwapLimits) -> None:
        self.deployment, self._register, self.limits = deployment, register, limits
        self._task = ProgressTask("Starting", where=deployment.name.partition(":")[2] or deployment.name)

    def running(self, *, at_least_one: bool = False) -> list[ListedReplica]:
        """List them, after waiting for those that have read the target and that Serve has yet to list as running."""
        deadline = Deadline(self.limits.timeout_seconds)
        while True:
            started, listed = self._register.read().started, self.deployment.replicas()
            running = [replica for replica in listed if not replica.is_starting]
            needs_any = at_least_one and not running
            awaited = [replica for replica in listed if replica.is_starting and (needs_any or replica.id in started)]
            if not awaited:
                return running
            if deadline.expired:
                raise unavailable(f"Replica {awaited[0].id} did not start within {self.limits.timeout_seconds:g} s.")
            self._show(f"Waiting for replica {awaited[0].id} to start")
            time.sleep(TICK_SECONDS)

    def statuses(self, replicas: Sequence[ListedReplica]) -> dict[ListedReplica, ReplicaStatus]:
        return self.ask_all(replicas, "status")

    def ask_all(self, replicas: Sequence[ListedReplica], operation: str, *arguments: Any) -> dict[ListedReplica, Any]:
        """Ask them all at once. Those that have gone are left out."""
        calls = {replica: self.deployment.call(replica, operation, *arguments, self.limits) for replica in replicas}
        answers = {}
        for replica, call in calls.items():
            with contextlib.suppress(ReplicaGoneError):
                answers[replica] = self._await(replica, call)
        return answers

    def ask(self, replica: ListedReplica, operation: str, *arguments: Any) -> Any:
        return self._await(replica, self.deployment.call(replica, operation, *arguments, self.limits))

    def _await(self, replica: ListedReplica, call: concurrent.futures.Future[Any]) -> Any:
        # A heartbeat queues behind the held requests of a replica at its `max_ongoing_requests`.
        seconds = self.limits.drain_seconds + _ENGINE_CALLS * self.limits.timeout_seconds
        deadline, poll = Deadline(seconds), None
        while concurrent.futures.wait([call], min(_POLL_SECONDS, seconds)).not_done:
            if poll and poll.done() and not poll.exception():
                deadline.observe((latest := poll.result()).number)
                self._show(f"replica {replica.id}: {latest.label}", latest.done, latest.total)
            if deadline.expired:
                raise unavailable(f"Replica {replica.id} made no progress for {seconds:g} s.")
            if poll is None or poll.done():
                poll = self.deployment.call(replica, "heartbeat")
        try:
            return self.deployment.result(call)
        except ReplicaGoneError:
            raise
        except MissingServerClassError:
            raise lacks_server_class(self.deployment.app, self.deployment.name) from None
        except Exception as fault:
            failure = remote_failure(fault) or unavailable(last_line(fault)).failure
        raise fail(failure.stage, failure.code, f"Replica {replica.id}: {failure.message}", retryable=failure.retryable)

    def _show(self, label: str, done: int = 0, total: int = 0) -> None:
        self._task.label, self._task.done, self._task.total = label, done, total
        self._task.advance()
