"""A rank's side of plasma: mapping an artifact's object, after asking the coordinator for one if need be."""

from __future__ import annotations

import contextlib
import os
import time

from raywei.carriers import plasma
from raywei.carriers.plasma import PlasmaError, PlasmaObject
from raywei.cluster.coordinator_client import CoordinatorClient, CoordinatorError
from raywei.common.deadline import Deadline, result_of
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError
from raywei.memory.mapping import Backing
from raywei.store import files, numa_domains
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain


def attach(
    client: CoordinatorClient, domain: Domain, artifact: Artifact, share: float, checksums: bool, timeout: float
) -> Backing:
    name = plasma.object_name(client.node, artifact.key, artifact.scan.fingerprint)
    path, sizes = f"{domain.paths.plasma}/{name}", list(artifact.scan.payloads.values())
    sidecar = files.read_sidecar(path)
    copy = sidecar and PlasmaObject.from_sidecar(sidecar)
    regions = copy and plasma.map_object(copy, sizes)
    for _ in range(2):  # a fresh copy can be evicted, or die with its owner, before it is mapped
        regions = regions or plasma.map_object(copy := _request_object(client, artifact, share, timeout), sizes)
    if not regions:
        raise PlasmaError("its copy left plasma before it could be mapped")
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses
    backing = Backing("plasma", regions, copy=name)
    if checksums:
        try:
            artifact.verify(backing)
        except HostWeightError:
            withdraw(client, path, copy, timeout)
            raise PlasmaError("its copy in plasma failed its checksums, and was dropped") from None
    if domain.verify_residency:
        try:
            numa_domains.require_local(domain, artifact.key, backing)
        except HostWeightError as error:
            if error.failure.code is FailureCode.NUMA_PLACEMENT_INVALID:
                withdraw(client, path, copy, timeout)
            raise PlasmaError(f"its copy in plasma is not known to be local. {error}".rstrip(".")) from None
    return backing


def _request_object(client: CoordinatorClient, artifact: Artifact, share: float, timeout: float) -> PlasmaObject:
    task, deadline = ProgressTask("Staging in plasma", artifact.size), Deadline(timeout)
    request = (artifact.key, artifact.scan.fingerprint, share, min(1.0, timeout / 4))
    while not deadline.expired:
        task.advance()
        answer: PlasmaObject | None = client.call("load_into_plasma", *request, timeout=timeout)
        if answer is not None:
            task.advance(artifact.size)
            return answer
        if _loading_seconds(client, artifact) >= timeout:  # an earlier load has waited for it already
            break
        deadline.pause(lambda: f"the coordinator {client.name} to stage {artifact.key[:12]}")
    raise PlasmaError(f"it was not staged within {timeout:.3g} s")


def withdraw(client: CoordinatorClient, sidecar: str, copy: plasma.PlasmaObject, timeout: float) -> None:
    """Stop a bad object from being mapped again, by removing its sidecar. The coordinator then frees the memory."""
    if plasma.is_listed(sidecar, copy):
        files.remove_file(sidecar)
    with contextlib.suppress(CoordinatorError):
        client.call("discard", os.path.basename(sidecar), copy.ref, timeout=timeout)


def _loading_seconds(client: CoordinatorClient, artifact: Artifact) -> float:
    name = plasma.object_name(client.node, artifact.key, artifact.scan.fingerprint)
    with contextlib.suppress(Exception):
        return float(result_of(client.submit("loading_seconds", name), 1.0))
    return 0.0
