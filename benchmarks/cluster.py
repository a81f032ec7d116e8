"""Four real Ray nodes on this machine, each with a root of its own."""

import math
import os
import signal
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy
import ray

import raywei
from benchmarks.common import GIB, MIB, remove, save_checkpoint, show, spread, verdict
from raywei.cluster.nodes import placed_on
from raywei.sources import local
from raywei.sources.readers import SafetensorsReader
from testkit.cluster import Cluster, call, gate, key_of, resolve, results, started
from testkit.fake_hub import FakeHub
from testkit.helpers import eventually, producer, runtime
from testkit.peer import identity_of
from testkit.simulation import fan_out

NODES = 4


def load_counting_reads(source: object, rank: int, hub: str) -> tuple[int, int]:
    """The bytes of the checkpoint that this rank read to convert them, and to fingerprint them."""
    converted, hashed, read, hash_file = [], [], SafetensorsReader.read, local.hash_file

    def counting_read(self, tensor, start, into):
        converted.append(len(into))
        read(self, tensor, start, into)

    def counting_hash(file, *arguments):
        hashed.append(os.fstat(file.fileno()).st_size)
        return hash_file(file, *arguments)

    with (
        mock.patch.object(SafetensorsReader, "read", counting_read),
        mock.patch.object(local, "hash_file", counting_hash),
        FakeHub.reached_at(hub),
    ):
        raywei.load(source, dtype="fp16", tp_size=2, tp_rank=rank, tp_plan={"weight": 0}, mode="required").close()
    return sum(converted), sum(hashed)


def count_reads(scratch: Path, ranks: list) -> None:
    rows, size = {}, 64 * MIB
    with FakeHub() as hub:
        hub.push("org/model", save_checkpoint(scratch / "hub", 256, 1, size))
        for name, source in (
            ("A Hub model", "org/model"),
            ("A shared folder", save_checkpoint(scratch / "own", 256, 1, size)),
        ):
            hub.downloads.clear()
            counts = results([call(r, load_counting_reads, source, n // NODES, hub.url) for n, r in enumerate(ranks)])
            converted, hashed = (round(sum(column) / size, 2) for column in zip(*counts, strict=True))
            met = verdict("1", hub.downloads.count("model.safetensors") <= 1 and converted + hashed == 1)
            rows[name] = [str(hub.downloads.count("model.safetensors")), f"{converted:g}", f"{hashed:g}", met]
        hub.shutdown()
    columns = ["Downloads", "Passes to convert", "Passes to fingerprint", "Target"]
    show(f"Checkpoint reads, {NODES} nodes of 2 cold ranks", columns, rows)


@ray.remote
def random_gibibyte() -> numpy.ndarray:
    return numpy.frombuffer(os.urandom(MIB) * 1024, numpy.uint8)


def get_and_write(refs: list, path: Path) -> float:
    started = time.perf_counter()
    with open(path, "wb") as file:
        file.write(ray.get(refs[0]))
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


def timed_import(name: str) -> float:
    own, identity = runtime(os.environ["RAYWEI_ROOT"], carrier="file"), identity_of(raywei, name)
    started = time.perf_counter()
    with own.resolve(identity).lease as lease:
        seconds = time.perf_counter() - started
        assert lease.report.outcome == "remote_import"
    assert own.store.cleanup(identity) is None
    return seconds


def time_imports(scratch: Path, cluster: Cluster, ranks: list, repeats: int) -> None:
    results(call(ranks[0], resolve, "import", mebibytes=1024))
    ours, bare = [], []
    for _ in range(repeats + 1):
        ref = random_gibibyte.options(**placed_on(cluster.nodes[0].id)).remote()
        ray.wait([ref], fetch_local=False)
        os.sync()
        bare.append(results(call(ranks[1], get_and_write, [ref], scratch / "bytes")))
        del ref
        os.sync()
        time.sleep(2)
        ours.append(results(call(ranks[1], timed_import, "import")))
    del ours[0], bare[0]  # which touched the object stores' pages for the first time
    ratio = statistics.median(ours) / statistics.median(bare)
    rows = {
        "raywei, verified and durable": [spread(ours, digits=2)],
        "ray.get, write and fsync": [spread(bare, digits=2)],
    }
    show("Importing 1 GiB", ["s"], rows | {"Ratio": [verdict(f"{ratio:.2f}x, target 1.3x", ratio <= 1.3)]})


def count_copies(cluster: Cluster, ranks: list) -> None:
    results(call(ranks[0], resolve, "tree", mebibytes=256))
    assert all(seen.right for seen in results([call(r, resolve, "tree", scope=None, mebibytes=256) for r in ranks]))
    sent = {NODES: max(node.ask_coordinator("sent").get(key_of("tree"), 0) for node in cluster.nodes) / (256 * MIB)}
    sent[1024] = max(max(fan_out(1024, seed).sent.values()) for seed in range(5))
    rows = {
        f"{nodes:,} {'real' if nodes == NODES else 'simulated'} nodes": [
            f"{copies:.0f}",
            verdict(str(limit := math.ceil(math.log2(nodes))), round(copies) <= limit),
        ]
        for nodes, copies in sent.items()
    }
    show("The most copies that one node sends", ["Copies", "Target"], rows)


def join_at(moment: float, rank: int, size: int) -> tuple[float, float]:
    own, identity = runtime(os.environ["RAYWEI_ROOT"]), identity_of(raywei, "cohort", rank, size)
    own.resolve(identity, producer=producer(identity=identity)).lease.close()
    time.sleep(max(0.0, moment - time.monotonic()))
    joined = time.monotonic()
    resolution = own.resolve(identity, cohort=raywei.Cohort("bench", rank, size))
    decided = time.monotonic()
    assert resolution.report.outcome == "local_hit"
    time.sleep(0.2)  # so that returning this result takes no time from the other members
    return joined, decided


def time_cohorts(ranks: list, repeats: int) -> None:
    class Bare:
        def call(self) -> None:
            pass

    bare, size = ray.remote(num_cpus=0)(Bare).remote(), len(ranks)
    trips, samples = [], {"All join at once": [], "The last joins 1 s late": []}
    for repeat in range(3 * repeats + 1):
        for lateness, seconds in enumerate(samples.values()):
            start = time.monotonic() + 0.3
            calls = [call(r, join_at, start + lateness * (n == size - 1), n, size) for n, r in enumerate(ranks)]
            joined, decided = zip(*results(calls), strict=True)
            seconds += [max(decided) - max(joined)] if repeat else []
        for _ in range(50):
            started = time.perf_counter()
            ray.get(bare.call.remote())
            trips.append(time.perf_counter() - started)
    trip, rows = statistics.median(trips), {}
    for name, seconds in samples.items():
        ratio = statistics.median(seconds) / trip
        rows[name] = [spread(seconds, 1e3), verdict(f"{ratio:.0f}, target under 60", ratio < 60)]
    rows["A bare actor call"] = [f"{trip * 1e3:.2f}", "1"]
    show(f"A warm cohort of {size}, last join to last verdict", ["ms", "Round trips"], rows)


def resolve_noting_the_start(name: str) -> float:
    starts = []
    assert resolve(name, during=lambda: starts.append(time.monotonic())).produced
    return starts[0]


def time_takeovers(scratch: Path, cluster: Cluster, ranks: list, repeats: int) -> None:
    seconds = []
    for repeat in range(repeats):
        doomed, path = cluster.nodes[0].start_rank(), scratch / f"gate{repeat}"
        call(doomed, resolve, path.name, during=gate(path))
        eventually(path.exists)
        waiting = call(ranks[1], resolve_noting_the_start, path.name)
        time.sleep(1 + repeat / repeats)
        killed = time.monotonic()
        os.kill(int(path.read_text()), signal.SIGKILL)
        seconds.append(results(waiting) - killed)
    row = [spread(seconds, digits=2), verdict("under 5", max(seconds) < 5)]
    show("Takeover after the producer's SIGKILL", ["s", "Target"], {"Until another node's producer starts": row})


def run(scratch: Path, repeats: int) -> None:
    with started(scratch / "cluster", store_bytes=5 * GIB // 2) as cluster:
        nodes = [cluster.add() for _ in range(NODES)]
        ranks = [node.start_rank() for node in nodes * 2]
        results([call(rank, os.getpid) for rank in ranks])
        time_cohorts(ranks, repeats)
        time_takeovers(scratch, cluster, ranks, repeats)
        time_imports(scratch, cluster, ranks, repeats)
        count_copies(cluster, ranks)
        count_reads(scratch, ranks)
    remove(scratch / "cluster")
