"""What a rank does, in its own process."""

import gc
import time
from typing import NamedTuple

import torch

import raywei
from raywei.cluster import upkeep
from raywei.contracts.progress import listening
from raywei.runtime.pursuit import failure_of
from raywei.runtime.stores import domain_from, store_from
from raywei.settings import read_settings
from raywei.store import files
from tests.helpers import producer
from tests.peer import identity_of

SIZE = 3
SPLIT = {"tp_size": SIZE, "tp_plan": {"w*": 0}}

_kept = {}  # the lease that this rank still holds, with what it should contain


class Result(NamedTuple):
    outcome: str
    failure: raywei.HostWeightFailure | None = None
    key: str | None = None  # if there was a lease
    carrier: str | None = None
    right: bool = True


def checkpoint(model):
    return {f"w{n}": torch.arange(SIZE << 17, dtype=torch.int32).reshape(SIZE, -1) + 2 * model + n for n in range(2)}


def shard(model, rank):
    return {name: tensor[rank : rank + 1] for name, tensor in checkpoint(model).items()}


def load(folder, model, rank, carrier, keep, cohort=None):
    with _slowly():
        lease = raywei.load(folder / str(model), tp_rank=rank, carrier=carrier, cohort=cohort, **SPLIT)
    return _examine(lease, model, rank, keep)


def produce_together(model, carrier, keep, cohort):
    identities = tuple(identity_of(raywei, str(model), rank, SIZE) for rank in range(SIZE))
    made, scope = producer(shard(model, cohort.rank)), raywei.CoordinationScope.GROUP_COHORT
    made.spec = raywei.WeightProductionSpec("test.producer", identities, made.spec.source_mode, scope)
    runtime = raywei.HostWeightRuntime(*store_from(read_settings(carrier=carrier)))
    with _slowly():
        found = runtime.resolve(identities[cohort.rank], producer=made, cohort=cohort)
    if found.lease is None:
        return Result(found.report.outcome, failure_of(found.report).failure)
    return _examine(found.lease, model, cohort.rank, keep)


def prewarm(folder, model, labels):
    report = raywei.prewarm(folder / str(model), labels=labels, **SPLIT)
    failure = next((result.failure for result in report.results if result.failure), None)
    return Result("warmed" if report.ok else "not warmed", failure)


def evict(keys):
    with files.disk_errors("the root"):
        rows = upkeep.evict(upkeep.Choice(keys), False, domain_from(read_settings()))
    return Result("evicted" if any(row["evicted"] for row in rows) else "nothing to evict")


def verify():
    settings = read_settings()
    states = {row["state"] for row in upkeep.verify(upkeep.Choice(), True, settings, domain_from(settings))}
    return Result(next((state for state in ("corrupt", "repaired", "unchecked") if state in states), "sound"))


def release():
    """Look at the kept lease again, whose bytes must have outlasted all that happened meanwhile."""
    return _examine(*_kept.pop("lease"), keep=False)._replace(outcome="released")


def settle_in():
    gc.disable()  # a lease or a lock that waits for the collector has leaked


def _examine(lease, model, rank, keep):
    expected, report = shard(model, rank), lease.report
    right = lease.tensors.keys() == expected.keys() and all(lease.tensors[n].equal(t) for n, t in expected.items())
    if lease.carrier == "private":
        return Result(report.outcome, failure_of(report).failure, None, lease.carrier, right)
    if keep:
        _kept["lease"] = lease, model, rank
    return Result(report.outcome, None, lease.identity.key, lease.carrier, right)


def _slowly():
    """Small artifacts would be done before a fault could find them under way."""
    return listening(lambda task: time.sleep(0.04 * task.label.startswith(("Converting", "Producing", "Importing"))))
