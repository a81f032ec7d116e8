"""`raywei.rollout`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from raywei.cluster import ray_private
from raywei.cluster.calls import ask_gcs
from raywei.cluster.connection import RUN_ON_A_NODE
from raywei.cluster.coordinator_client import NAMESPACE
from raywei.cluster.kv import KVError, ray_kv
from raywei.common.deadline import Deadline
from raywei.contracts.failures import HostWeightError, bad_argument, unavailable
from raywei.contracts.text import brief
from raywei.integrations.vllm.replica import DRAIN_SECONDS, SwapLimits
from raywei.integrations.vllm.rollout_state import RolloutRegister
from raywei.prewarming.tasks import absolute
from raywei.publishing.api import hold
from raywei.rollouts import serve_private
from raywei.rollouts.driver import Observer, RolloutDriver
from raywei.rollouts.replicas import Replicas
from raywei.rollouts.results import ReplicaResult, RolloutReport
from raywei.rollouts.spreading import spread
from raywei.runtime.connection import joined
from raywei.settings import Settings, read_settings
from raywei.sources.uris import Uri

log = logging.getLogger("raywei")

_LOCK_SECONDS = 10.0  # in which Ray notices that a killed driver has gone


def rollout(
    app: str,
    source: str | os.PathLike[str] | None = None,
    *,
    model: str | None = None,
    undo: bool = False,
    drain_seconds: float = DRAIN_SECONDS,
    timeout_seconds: float | None = None,
    observer: Observer | None = None,
) -> RolloutReport:
    """Move a Serve LLM application to the weights of `source`, one replica at a time, with no request lost.

    `source` is a folder, a URI, "raywei://name@7", or a Hub id with an optional "@revision". `model` is the id of one
    of the application's models, if it has several. `undo=True` goes back to before the last rollout instead.

    Bad input raises before anything changes. Any later failure raises after the replicas have been moved back.
    If this process dies, run it again or undo it. `observer` hears of each replica as it is done.

    A replica's running requests get `drain_seconds` to finish, and its engine `timeout_seconds` to reload.
    """
    if not isinstance(undo, bool) or undo == (source is not None):
        raise bad_argument("Give a source to roll out, or undo, and not both.")
    if not (undo or (isinstance(source, str | os.PathLike) and os.fspath(source))):
        raise bad_argument(f"A source is a folder, a URI or a Hub id, not {brief(source)}.")
    if not isinstance(app, str) or not isinstance(model, str | None):
        raise bad_argument("The application and the model are given by their names.")
    if isinstance(drain_seconds, bool) or not (isinstance(drain_seconds, int | float) and 0 < drain_seconds < math.inf):
        raise bad_argument(f"The time to drain must be a positive number of seconds, not {brief(drain_seconds)}.")
    path = None if source is None else absolute(os.fsdecode(source))
    settings = read_settings(timeout_seconds=timeout_seconds)
    if ray_private.is_client():
        raise bad_argument(f"A rollout cannot run through Ray Client. {RUN_ON_A_NODE}")
    with joined(settings):
        if ray_private.connected_node() is None:
            raise unavailable("A rollout needs the application's Ray cluster. Call ray.init, or set RAYWEI_ADDRESS.")
        try:
            deployment = _find_deployment(app, model)
            register = RolloutRegister(ray_kv, app, deployment.name)
            replicas = Replicas(deployment, register, SwapLimits(drain_seconds, settings.timeout_seconds))
            keep = functools.partial(_hold, register.key, settings)
            driver = RolloutDriver(replicas, register, spread, keep, observer or _log_result)
            with _locked(register.key, app):
                if path is None:
                    return driver.undo()
                return driver.roll_out(path.whole if isinstance(path, Uri) else path)
        except KVError as fault:
            raise unavailable(f"{fault}. Run the rollout again, or undo it.") from fault


def _find_deployment(app: str, model: str | None) -> serve_private.ServeDeployment:
    """Serve LLM names a deployment `Class:model`. One that was named by hand is known by its replicas' register."""
    applications = serve_private.applications()
    if app not in applications:
        known = f"There {'is' if len(applications) == 1 else 'are'} {', '.join(sorted(applications)) or 'none'}."
        raise bad_argument(f"Serve has no application named {brief(app)}. {known}")
    if importlib.util.find_spec("fastapi") is None:
        raise bad_argument("A rollout needs Serve where it runs. Install ray[serve].")
    models = {}
    for name in sorted(applications[app]):
        if (recorded := RolloutRegister(ray_kv, app, name).read().model) or ":" in name:
            models[name] = recorded or name.partition(":")[2]
    if not models:
        raise bad_argument(f"{app} is not a Serve LLM application. Its deployments are {', '.join(applications[app])}.")
    spellings = () if model is None else (model, model.replace("/", "--").replace(".", "_"))
    chosen = [name for name in models if model is None or models[name] in spellings or name == model]
    if len(chosen) == 1 or len({models[name] for name in chosen}) == 1:
        return serve_private.ServeDeployment(app, chosen[0])
    problem = "has several models, so choose one" if chosen else f"has no model named {brief(model)}"
    raise bad_argument(f"The application {app} {problem}. It has {', '.join(sorted(set(models.values())))}.")


class RolloutLock:
    """An actor that only holds a name. It ends with its owner, so a killed driver leaves no lock."""


@contextlib.contextmanager
def _locked(name: str, app: str) -> Iterator[None]:
    import ray

    deadline = Deadline(_LOCK_SECONDS)
    lock: Any = None
    while lock is None:
        try:
            lock = ask_gcs(ray.remote(RolloutLock).options(name=name, namespace=NAMESPACE, num_cpus=0).remote)
        except ValueError:
            if deadline.expired:
                raise unavailable(f"Another rollout of {app} is running. Wait for it, or end its process.") from None
            deadline.pause(lambda: "another rollout to end")
        except Exception as fault:
            raise KVError(f"Ray's head did not answer: {fault}") from fault
    try:
        yield
    finally:
        with contextlib.suppress(Exception):
            ask_gcs(lambda: ray.kill(lock))


def _hold(holder: str, settings: Settings, sources: Sequence[str]) -> None:
    try:
        hold(holder, sources, settings)
    except HostWeightError as error:  # such as for a version that has gone already, which must not stop a way out of it
        log.warning("raywei cannot keep the rollout's versions from being removed: %s", error)


def _log_result(result: ReplicaResult) -> None:
    log.info("Replica %s serves %s.", result.replica, result.source)
