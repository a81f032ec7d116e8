"""The operator's tools: how soon `raywei --help` answers, and what looking costs in a store of 1,000 artifacts."""

import dataclasses
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import raywei
from benchmarks.common import MIB, remove, runtime_on, show, spread, verdict
from testkit.peer import DictProducer, identity_of

ARTIFACTS = 1000


class Verbose(DictProducer):
    """Its manifest has 2 MiB of metadata, all of which lies before the identity."""

    def produce(self, writer):
        metadata = raywei.CanonicalJson.from_value({"padding": "x" * 2 * MIB})
        return dataclasses.replace(super().produce(writer), format_metadata=metadata)


def timings(work: Callable[[], object], repeats: int) -> list[float]:
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return samples


def process(*command: object) -> Callable[[], object]:
    alone = os.environ | {"RAY_ADDRESS": "local"}
    return lambda: subprocess.run([*map(str, command)], check=True, capture_output=True, env=alone)


def run(scratch: Path, repeats: int) -> None:
    command, root = Path(sys.executable).with_name("raywei"), scratch / "store"
    bare, helped = (
        timings(process(*one), repeats + 1)[1:] for one in ((sys.executable, "-c", ""), (command, "--help"))
    )
    rows = {
        "an interpreter that does nothing": (spread(bare, digits=3), ""),
        "raywei --help": (spread(helped, digits=3), verdict("0.3 s", statistics.median(helped) < 0.3)),
    }

    runtime = runtime_on(raywei, root)
    wanted = identity_of(raywei, size=ARTIFACTS + 1)  # it differs from each stored one in one field

    def is_explained() -> bool:
        return "differs from" in runtime.resolve(wanted).report.attempts[0].failure.message

    rows["a miss in an empty store"] = spread(timings(is_explained, repeats), digits=3), ""
    for rank in range(ARTIFACTS):
        identity = identity_of(raywei, rank=rank, size=ARTIFACTS)
        runtime.resolve(identity, producer=Verbose(raywei, identity, {"w": torch.ones(4)})).lease.close()
    rows["the first miss among 1,000 manifests of 2 MiB"] = spread(timings(is_explained, 1), digits=3), ""
    assert all(is_explained() for _ in range(20))  # by which it has read all that it compares
    rows["later misses"] = spread(timings(is_explained, repeats), digits=3), ""
    for arguments in (["status"], ["inspect", identity.key], ["doctor"]):
        samples = timings(process(command, *arguments, "--root", root), repeats)
        rows[f"raywei {arguments[0]} on that store"] = spread(samples, digits=3), ""
    remove(root)
    show("The operator's tools", ("Seconds", "Target"), rows)
