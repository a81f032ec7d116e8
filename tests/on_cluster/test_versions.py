"""Published names, across nodes and heads."""

import gc
import os
import re
import signal
from collections import Counter

import psutil
import pytest
import ray
import torch

import raywei
from raywei.cluster.kv import ray_kv
from raywei.consensus.register import Register
from raywei.publishing.api import version_keys
from raywei.settings import read_settings
from raywei.store import pins
from raywei.store.liveness import live_records
from raywei.store.paths import StorePaths
from testkit.cluster import call, results
from testkit.helpers import eventually, published, python, run
from tests.on_cluster.test_prewarm import start_prewarm


@pytest.fixture
def name(request):
    return re.sub(r"\W", "-", request.node.name)


def publish(name, step, size=1024, **options):
    return raywei.publish(name, {"w": torch.full((size,), float(step))}, labels={"step": step}, **options).number


def load(uri, **options):
    with raywei.load(uri, mode="required", **options) as lease:
        return int(lease.tensors["w"][0]), lease.report.outcome


def test_a_version_outlives_its_trainer_and_is_converted_once(cluster, ranks, start_rank, name):
    results(call(trainer := start_rank(cluster.nodes[0]), publish, name, 1))
    ray.kill(trainer)
    assert results(call(ranks[1], load, f"raywei://{name}", dtype="bf16")) == (1, "local_production")
    assert results(call(ranks[2], load, f"raywei://{name}", dtype="bf16")) == (1, "remote_import")
    files, shards = version_keys(f"raywei://{name}", read_settings())
    assert {files, shards} & {*published(cluster.nodes[2].root)} == {files}


def test_publishers_at_once_get_a_version_each(ranks, name):
    numbers = results([call(rank, publish, name, step) for step, rank in enumerate(ranks)])
    assert sorted(numbers) == [1, 2, 3, 4]
    assert [results(call(ranks[0], load, f"raywei://{name}@{number}"))[0] for number in numbers] == [0, 1, 2, 3]
    assert results(call(ranks[3], load, f"raywei://{name}"))[0] == numbers.index(4)


def test_promoting_keeps_the_version_on_the_node_that_has_it(cluster, ranks, name):
    for step in range(1, 7):
        results(call(ranks[0], publish, name, step))
    keys = version_keys(f"raywei://{name}@1", read_settings())
    paths = StorePaths(cluster.nodes[0].root)
    assert not any(pins.is_kept(paths, key) for key in keys)
    results(call(ranks[1], raywei.promote, name, 1))
    assert all(pins.is_kept(paths, key) for key in keys)


def test_a_node_that_comes_late_does_not_take_the_name_back(ranks, name, tmp_path):
    """Its disk has the name from an earlier cluster, which had published more often."""
    run(python(ALONE, name, tmp_path / "earlier"))
    results(call(ranks[0], publish, name, 9))
    assert results(call(ranks[1], load, f"raywei://{name}", root=tmp_path / "earlier"))[0] == 9
    assert results(call(ranks[0], publish, name, 10)) == 4


ALONE = """
import sys, torch, raywei
for step in range(3):
    raywei.publish(sys.argv[1], {"w": torch.zeros(1)}, root=sys.argv[2])
"""


def add_one(key, times):
    for _ in range(times):
        Register(ray_kv, key).update(lambda old: (old or 0) + 1)


def test_a_register_loses_no_change_and_does_not_grow(ranks, name):
    results([call(rank, add_one, name, 15) for rank in ranks])
    assert Register(ray_kv, name).read() == 60
    assert len(ray_kv.keys(f"register/{name}/")) == 3


def test_a_slow_writer_does_not_take_a_deleted_slot_for_its_turn(cluster, name):
    def slowly(old):
        if old is None:
            add_one(name, 6)
        return (old or 0) + 100

    assert Register(ray_kv, name).update(slowly) == Register(ray_kv, name).read() == 106


def test_watch_follows_the_name(cluster, ranks, name):
    results(call(ranks[0], publish, name, 1))
    watching = start_prewarm(cluster, f"raywei://{name}", "--watch", "--dtype", "bf16", "--resource", "slot=4")
    try:
        for step in (1, 2):
            eventually(lambda: "is warm after" in watching.stderr.readline() or watching.poll() is not None)
            assert results(call(ranks[3], load, f"raywei://{name}", dtype="bf16")) == (step, "local_hit")
            if step == 1:
                results(call(ranks[0], publish, name, 2))
    finally:
        watching.send_signal(signal.SIGTERM)
        watching.communicate(timeout=60)


NEW_HEAD = """
import sys, raywei
from testkit.cluster import call, results, started
from tests.on_cluster.test_versions import load, publish

with started(sys.argv[1]) as cluster:
    stale, trainer = (cluster.add(name).start_rank() for name in ("stale", "trainer"))
    results(call(trainer, publish, "policy", 1))
    results(call(stale, load, "raywei://policy"))
    for step in (2, 3):
        results(call(trainer, publish, "policy", step))
    raywei.promote("policy", 2, root=sys.argv[1] + "/lost with the head")
with started(sys.argv[1]) as cluster:
    stale, _ = cluster.add("stale").start_rank(), cluster.add("trainer")
    print(results(call(stale, load, "raywei://policy"))[0], results(call(stale, publish, "policy", 4)))
"""


@pytest.mark.slow
def test_names_survive_a_new_head(tmp_path):
    assert run(python(NEW_HEAD, tmp_path)).split() == ["2", "4"]


def footprint():
    gc.collect()
    paths, own = StorePaths(os.environ["RAYWEI_ROOT"]), psutil.Process()
    processes = [own, *(psutil.Process(record.facts["pid"]) for record in live_records(paths.coordinators))]
    folders = [folder for folder, _, names in os.walk(paths.root) for _ in names if not folder.endswith("/starts")]
    counts = {"files": len(folders), "plasma copies": folders.count(paths.plasma)}
    return counts | {
        "descriptors": sum(one.num_fds() for one in processes),
        "MiB": sum(one.memory_full_info().uss - _plasma_pages(one) for one in processes) >> 20,
    }


def _plasma_pages(process):
    return sum(one.private_dirty + one.private_clean for one in process.memory_maps() if "plasma" in one.path)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_nothing_grows_with_the_number_of_versions(add_node, start_rank, name):
    """A trainer and two followers. `make soak` runs it with 300 versions."""
    ranks = [start_rank(add_node()) for _ in range(3)]

    def after(steps):
        for step in steps:
            results(call(ranks[0], publish, name, step, 1 << 18))
            assert {seen for seen, _ in results([call(rank, load, f"raywei://{name}") for rank in ranks[1:]])} == {step}

    def measure():
        return [
            *results([call(rank, footprint) for rank in ranks]),
            Counter(key.split("/")[0] for key in ray_kv.keys("")),
        ]

    after(range(12))
    before = measure()
    after(range(12, int(os.environ.get("VERSIONS", "30"))))
    now = measure()
    print("After 12 versions:", *before, "At the end:", *now, sep="\n")
    # Which follower makes an artifact, and so has the shards too, is left to chance. So is what is being cleaned up.
    spare = {"files": 100, "plasma copies": 1, "descriptors": 8, "MiB": 48, "holder": 12, "journal": 24, "head": 8}
    assert [
        (kind, old[kind], new[kind])
        for old, new in zip(before, now, strict=True)
        for kind in new
        if new[kind] > old[kind] + spare.get(kind, 8)
    ] == []
