"""Importing 1 GiB from an S3 server on loopback, against pyarrow's own copy of the same objects."""

import os
import statistics
import time
from pathlib import Path
from unittest import mock

import pyarrow.fs

import raywei
from benchmarks.common import TENSOR_COUNTS, random_weights, remove, runtime_on, show, spread, verdict
from raywei.transfer.remote_store import RemoteStore
from testkit.peer import DictProducer, identity_of
from testkit.s3 import BUCKET, Server, s3_server

RAYWEI, ARROW = "raywei, verified and published", "pyarrow.fs.copy_files and fsync"
TARGET = 1.5


def import_with_raywei(root: Path, identity: raywei.WeightArtifactIdentity) -> float:
    runtime = runtime_on(raywei, root, remote=raywei.RemoteImportPolicy(raywei.RemoteOnMiss.REQUIRE, ("object-store",)))
    started = time.perf_counter()
    resolution = runtime.resolve(identity)
    seconds = time.perf_counter() - started
    assert resolution.report.outcome == "remote_import", resolution.report
    resolution.lease.close()
    return seconds


def copy_with_arrow(folder: Path, server: Server, path: str) -> float:
    folder.mkdir()
    started = time.perf_counter()
    pyarrow.fs.copy_files(f"{BUCKET}/{path}", str(folder), source_filesystem=server.fs)
    for file in folder.iterdir():
        with open(file, "rb") as copied:
            os.fsync(copied.fileno())
    return time.perf_counter() - started


def measure(scratch: Path, server: Server, count: int, repeats: int) -> dict[str, list[float]]:
    identity, uri = identity_of(raywei, f"{count} tensors"), server.uri(str(count))
    origin = runtime_on(raywei, scratch / "origin")
    origin.resolve(identity, producer=DictProducer(raywei, identity, random_weights(count))).lease.close()
    RemoteStore(uri, 600).push(origin.store.domain, identity.key, force=False)
    remove(scratch / "origin")
    upload = os.path.dirname(server.paths(f"{count}/uploads")[0])
    samples = {RAYWEI: [], ARROW: []}
    with mock.patch.dict(os.environ, RAYWEI_REMOTE=uri):
        for _ in range(repeats):
            samples[RAYWEI].append(import_with_raywei(scratch / "copy", identity))
            remove(scratch / "copy")
            samples[ARROW].append(copy_with_arrow(scratch / "copy", server, upload))
            remove(scratch / "copy")
    return samples


def run(scratch: Path, repeats: int) -> None:
    with s3_server(scratch / "s3") as server:
        results = [measure(scratch, server, count, repeats) for count in TENSOR_COUNTS]
    rows = {name: [spread(result[name], digits=2) for result in results] for name in (RAYWEI, ARROW)}
    ratios = [statistics.median(result[RAYWEI]) / statistics.median(result[ARROW]) for result in results]
    rows["Ratio"] = [verdict(f"{ratio:.2f}x, target at most {TARGET:g}x", ratio <= TARGET) for ratio in ratios]
    show("Importing 1 GiB from S3, s", [f"{count:,} tensors" for count in TENSOR_COUNTS], rows)
