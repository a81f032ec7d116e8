"""The steps of a rollout. Each leaves a state from which running it again, or an undo, goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from raywei.cluster.kv import KVError
from raywei.contracts.failures import HostWeightError, bad_argument, bad_source, fail, unavailable
from raywei.integrations.vllm.replica import CheckedSource, ReplicaStatus
from raywei.integrations.vllm.rollout_state import RolloutRegister, RolloutState, Weights
from raywei.rollouts.replicas import Replicas
from raywei.rollouts.results import ReplicaResult, RolloutReport
from raywei.rollouts.serve_private import ListedReplica, ReplicaGoneError

Observer = Callable[[ReplicaResult], None]
Spread = Callable[[Sequence[str], Sequence[ReplicaStatus], bool], bool]  # see `spreading.spread`
Hold = Callable[[Sequence[str]], None]  # keeps these versions, and no others


class RolloutDriver:
    """One run of a rollout or an undo. The caller must hold the deployment's lock."""

    def __init__(
        self, replicas: Replicas, register: RolloutRegister, spread: Spread, hold: Hold, observer: Observer
    ) -> None:
        self._replicas, self._register = replicas, register
        self._spread, self._hold, self._observer = spread, hold, observer
        self._name = f"{replicas.deployment.name} of the application {replicas.deployment.app}"
        self._state, self._was_begun = RolloutState(), False
        self._statuses: dict[ListedReplica, ReplicaStatus] = {}
        self._results: dict[str, ReplicaResult] = {}

    def roll_out(self, source: str) -> RolloutReport:
        try:
            return self._roll_out(source)
        except HostWeightError:
            with contextlib.suppress(HostWeightError, KVError):
                self._save(is_begun=self._was_begun)
            raise

    def _roll_out(self, source: str) -> RolloutReport:
        self._begin(needs_replica=True)
        if not self._statuses:
            raise unavailable(f"{self._name} has no replica to check the weights. Send it a request, or scale it up.")
        if (current := self._origin()) is None:
            raise bad_argument(f"{self._name} has weights of unknown origin, so a rollout could not be undone.")
        checks = self._check(source)
        wanted = _all_keys(checks)
        self._save(current=current, pending=wanted, is_undo=False, target=self._state.target or current.source)
        self._move_or_revert(wanted, checks, current)
        previous = self._state.previous if wanted.equals(current) else current
        return self._finish(wanted, previous)

    def undo(self) -> RolloutReport:
        """Go back to before the last rollout, finished or not. A second undo is refused, so it is safe to repeat."""
        self._begin(needs_replica=False)
        state = self._state
        wanted = (
            state.pending if state.is_undo else state.current if state.pending or state.is_begun else state.previous
        )
        if wanted is None or state.current is None:
            serving = f" It serves {state.current}." if state.current else ""
            raise bad_argument(f"{self._name} has no rollout to undo.{serving}")
        checks = self._check(wanted.source) if self._statuses else {}
        if checks and not _all_keys(checks).equals(wanted):
            cause = "It was overwritten, or the engine's settings have changed"
            raise bad_source(f"{wanted} no longer gives the weights that were served. {cause}. Roll it out by name.")
        self._save(pending=wanted, is_undo=True)
        self._move_or_revert(wanted, checks, state.current)
        return self._finish(wanted, None)

    def _begin(self, *, needs_replica: bool) -> None:
        """Fence earlier drivers. A replica gives its status only once it has ended the swap that one of them began."""

        def begin(state: RolloutState) -> RolloutState:
            self._was_begun = state.is_begun
            return state.changed(epoch=state.epoch + 1, is_begun=state.is_begun or needs_replica)

        self._state = self._register.update(begin)
        self._statuses = self._replicas.statuses(self._replicas.running(at_least_one=needs_replica))
        configs = [status.config for status in self._statuses.values()]
        if obstacle := next((config.obstacle for config in configs if config.obstacle), None):
            raise bad_argument(f"{self._name} {obstacle}.")
        if len(configured := {config.subject for config in configs}) > 1:
            raise unavailable(f"{self._name} is being redeployed with another model. Try again when that has ended.")
        if configured:  # a replica of a deployment that failed may have left its own
            self._state = self._register.update(
                lambda state: state.fenced(self._state.epoch).for_config(*min(configured))
            )

    def _origin(self) -> Weights | None:
        """Return what to go back to. Before a first rollout the configured name may have moved, so ask the replicas."""
        served = [status.weights for status in self._statuses.values() if status.weights]
        if (origin := self._state.current or next(iter(served), None)) is None:
            return None
        # A redeployment that changes the engine's settings changes the keys.
        keys = {key for weights in served if str(weights) == str(origin) for key in weights.keys}
        return origin if self._state.pending or not keys else Weights(source=origin.source, keys=tuple(sorted(keys)))

    def _check(self, source: str) -> dict[ListedReplica, CheckedSource]:
        """Have one replica resolve the source, and then all the others check what it found."""
        checks: dict[ListedReplica, CheckedSource] = {}
        others = [*self._statuses]
        while others and not checks:
            checks = self._replicas.ask_all([others.pop(0)], "check", source)
        if (first := next(iter(checks.values()), None)) is None:
            raise unavailable(f"The replicas of {self._name} have all gone.")
        checks |= self._replicas.ask_all(others, "check", first.weights.source)
        if len({check.fingerprint for check in checks.values()}) > 1:
            raise bad_source(f"The replicas' nodes do not all see the same weights in {first.weights}.")
        return checks

    def _move_or_revert(self, wanted: Weights, checks: dict[ListedReplica, CheckedSource], old: Weights) -> None:
        try:
            self._move(wanted, checks)
        except HostWeightError as error:
            failure, ending = error.failure, self._revert(old)
            message = f"{failure.message} {ending}"
            raise fail(failure.stage, failure.code, message, retryable=failure.retryable) from None

    def _move(self, wanted: Weights, checks: dict[ListedReplica, CheckedSource]) -> None:
        """Replicas start on the new weights once one has shown that they load, and has made their artifacts."""
        fingerprint = next((check.fingerprint for check in checks.values()), None)
        made = {check.weights.keys for check in checks.values() if check.is_cached}
        spread = {tuple[str, ...]()}  # an engine that is not cached has no keys
        while True:
            queue = [replica for replica in self._replicas.running() if replica.id not in self._results]
            if not queue and self._state.target == wanted.source:
                return
            if queue:
                self._statuses |= self._replicas.statuses([one for one in queue if one not in self._statuses])
                checks |= self._replicas.ask_all([one for one in queue if one not in checks], "check", wanted.source)
                keys_of = {one: checks[one].weights.keys for one in queue if one in checks and one in self._statuses}
                if (keys := keys_of.get(queue[0], ())) not in spread:
                    alike = [self._statuses[one] for one in keys_of if keys_of[one] == keys]
                    spread |= {keys} if self._spread(keys, alike, keys in made) else set()
                self._swap(queue[0], wanted, fingerprint)
                made.add(keys)
            self._save(target=wanted.source)

    def _swap(self, replica: ListedReplica, wanted: Weights, fingerprint: str | None) -> None:
        try:
            status = self._replicas.ask(replica, "swap", wanted.source, fingerprint, self._state.epoch)
        except ReplicaGoneError:
            raise unavailable(f"Replica {replica.id} died in its turn.") from None
        self._statuses[replica] = status
        result = ReplicaResult(replica.id, status.nodes, str(wanted), status.outcome, status.pause_seconds)
        self._results[replica.id] = result
        self._observer(result)

    def _revert(self, old: Weights) -> str:
        """Bring every replica that can be reached back to `old`, and say how that ended."""
        problems, seen = [], set[ListedReplica]()
        try:
            self._save(target=old.source)
            while queue := [replica for replica in self._replicas.running() if replica not in seen]:
                seen.update(queue)
                for replica in queue:
                    try:
                        with contextlib.suppress(ReplicaGoneError):
                            self._revert_one(replica, old)
                    except HostWeightError as error:
                        problems.append(str(error))
            if not problems:
                self._save(pending=None, is_undo=False)
                return f"The rollout was undone, and every replica serves {old}."
        except (HostWeightError, KVError) as error:
            problems.append(str(error))
        return f"Going back to {old} failed too. {problems[0]} Run the rollout again, or undo it."

    def _revert_one(self, replica: ListedReplica, old: Weights) -> None:
        if not ((weights := self._replicas.ask(replica, "status").weights) and weights.equals(old)):
            check = self._replicas.ask(replica, "check", old.source)
            if not check.weights.equals(old):
                raise bad_source(f"{old} has been overwritten.")
            self._swap(replica, old, check.fingerprint)

    def _finish(self, current: Weights, previous: Weights | None) -> RolloutReport:
        self._save(
            current=current, previous=previous, pending=None, is_undo=False, is_begun=False, target=current.source
        )
        app, results = self._replicas.deployment.app, tuple(self._results.values())
        return RolloutReport(app, self._state.model, str(current), str(previous) if previous else None, results)

    def _save(self, **changes: Any) -> None:
        before = self._state
        self._state = self._register.update(lambda state: state.fenced(before.epoch).changed(**changes))
        if changes.keys() - {"target", "is_begun"}:
            state = self._state  # every replica still reads its config and tokenizer from the configured model
            self._hold([state.configured, *(w.source for w in (state.current, state.previous, state.pending) if w)])


def _all_keys(checks: dict[ListedReplica, CheckedSource]) -> Weights:
    found = [check.weights for check in checks.values()]
    return Weights(source=found[0].source, keys=tuple(sorted({key for weights in found for key in weights.keys})))
