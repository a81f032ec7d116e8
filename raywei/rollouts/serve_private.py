"""Serve's deployments and replicas, through its private API. A handle cannot call one chosen replica."""

from __future__ import annotations

import pickle
from concurrent.futures import Future
from typing import Any, NamedTuple

from raywei.cluster.calls import GCS_SECONDS, ask_gcs
from raywei.cluster.nodes import last_line
from raywei.common.deadline import result_of
from raywei.contracts.failures import unavailable
from raywei.store.files import new_id

_NAMESPACE, _CONTROLLER = "serve", "SERVE_CONTROLLER_ACTOR"
_METHOD = "raywei_rollout"


class ReplicaGoneError(Exception):
    pass


class MissingServerClassError(Exception):
    pass


class ListedReplica(NamedTuple):
    id: str
    is_starting: bool
    actor_name: str


def applications() -> dict[str, dict[str, list[ListedReplica]]]:
    """Each application's deployments, with their replicas that are not stopping."""
    try:
        if (controller := _actor(_CONTROLLER)) is None:
            return {}
        details = result_of(controller.get_serve_instance_details.remote().future(), GCS_SECONDS)
    except Exception as fault:
        raise unavailable(f"Serve's controller did not answer: {last_line(fault)}") from fault
    return {
        app: {name: _listed(one["replicas"]) for name, one in found["deployments"].items()}
        for app, found in details["applications"].items()
    }


def _listed(replicas: list[dict[str, Any]]) -> list[ListedReplica]:
    return sorted(
        ListedReplica(one["replica_id"], one["state"] == "STARTING", one["actor_name"])
        for one in replicas
        if one["state"] not in ("STOPPING", "STOPPED")
    )


def _actor(name: str) -> Any:
    import ray

    try:
        return ask_gcs(lambda: ray.get_actor(name, _NAMESPACE))
    except ValueError:
        return None


class ServeDeployment:
    def __init__(self, app: str, name: str) -> None:
        self.app, self.name = app, name
        self._actors: dict[str, Any] = {}

    def replicas(self) -> list[ListedReplica]:
        return applications().get(self.app, {}).get(self.name, [])

    def call(self, replica: ListedReplica, operation: str, *arguments: Any) -> Future[Any]:
        """Call the replica's `ServeReplica`. Give the finished future to `result`."""
        from ray.serve._private.common import RequestMetadata

        if replica.id not in self._actors:
            try:
                self._actors[replica.id] = _actor(replica.actor_name)
            except Exception as fault:
                raise unavailable(f"Ray's head did not answer: {last_line(fault)}") from fault
        if (actor := self._actors[replica.id]) is None:
            (gone := Future[Any]()).set_exception(ReplicaGoneError())
            return gone
        request = RequestMetadata(new_id(), new_id(), _METHOD, app_name=self.app)
        future: Future[Any] = actor.handle_request.remote(pickle.dumps(request), operation, *arguments).future()
        return future

    def result(self, call: Future[Any]) -> Any:
        from ray.exceptions import ActorDiedError

        if isinstance(fault := call.exception(), ActorDiedError):
            raise ReplicaGoneError
        if fault and f"'{_METHOD}' that does not exist" in str(fault):
            raise MissingServerClassError
        return call.result()
