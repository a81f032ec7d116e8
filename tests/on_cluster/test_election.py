import functools
import json
import os
import signal
import time
from pathlib import Path

import pytest

from raywei.cluster.kv import ray_kv
from raywei.common.progress import ProgressTask, listening
from raywei.consensus.election import election_name
from raywei.transfer import directory
from testkit.cluster import call, gate, key_of, resolve, results
from testkit.helpers import cli, eventually, leftovers, published, stopped


def pid_in(path):
    eventually(path.exists)
    return int(path.read_text())


def await_waiter(node):
    eventually(lambda: list(node.root.glob("raywei/tickets/*")))


@pytest.mark.parametrize(("scope", "size"), [("single_process", 1), ("artifact_bundle", 8)])
def test_four_nodes_of_two_ranks_run_one_producer(cluster, ranks, name, scope, size):
    slow = functools.partial(time.sleep, 1)
    seen = results(
        [call(ranks[n // 2], resolve, name, n % size, size=size, scope=scope, during=slow) for n in range(8)]
    )
    assert [found.right for found in seen] == [True] * 8
    assert sum(found.produced for found in seen) == 1
    assert sorted(found.outcome for found in seen) == ["local_production"] * 2 + ["remote_import"] * 6
    assert [leftovers(node.root) for node in cluster.nodes] == [[]] * 4


@pytest.mark.parametrize("victim", ["producer", "producer and coordinator", "node"])
def test_another_node_takes_over(cluster, ranks, add_node, start_rank, tmp_path, name, victim):
    node = add_node() if victim == "node" else cluster.nodes[0]
    call(start_rank(node), resolve, name, during=gate(tmp_path / "gate"))
    pid = pid_in(tmp_path / "gate")
    waiting = [call(rank, resolve, name, timeout=600) for rank in ranks[1:3]]  # so that only the death can free them
    await_waiter(cluster.nodes[1])
    if victim == "node":
        cluster.kill(node)
    else:
        os.kill(pid, signal.SIGKILL)
    if victim == "producer and coordinator":
        node.ask_coordinator("sent")
        os.kill(json.loads(next(node.root.glob("raywei/coordinators/*")).read_text())["pid"], signal.SIGKILL)
    seen = results(waiting)
    assert sorted((found.right, found.produced) for found in seen) == [(True, False), (True, True)]


def test_a_paused_producer_is_fenced_and_gets_its_successors_bytes(cluster, ranks, start_rank, tmp_path, name):
    first = call(start_rank(cluster.nodes[0]), resolve, name, timeout=4, during=gate(tmp_path / "gate"))
    with stopped(pid_in(tmp_path / "gate")):
        (tmp_path / "gate").unlink()
        assert results(call(ranks[1], resolve, name, timeout=4))[:2] == ("local_production", True)
    assert results(first) == ("remote_import", True, None, True, "ray")
    assert leftovers(cluster.nodes[0].root) == []


def test_producers_that_make_no_progress_end_in_production_timeout(cluster, ranks, tmp_path, name):
    stalled = [call(ranks[0], resolve, name, timeout=1, during=gate(tmp_path / "0"))]
    pid_in(tmp_path / "0")
    helpless = results(call(ranks[3], resolve, name, scope=None, timeout=1))
    assert (helpless.outcome, helpless.failure.code) == ("canonical_fallback", "production_timeout")
    assert f"process {pid_in(tmp_path / '0')} on" in helpless.failure.message

    pid, third = results(call(ranks[2], os.getpid)), call(ranks[2], resolve, name, timeout=6)
    eventually(lambda: ray_kv.items("waiting/" + election_name([key_of(name)], "produce")))
    with stopped(pid):  # or it could win the second term
        stalled.append(call(ranks[1], resolve, name, timeout=1, during=gate(tmp_path / "1")))
        pid_in(tmp_path / "1")
    seen = [results(third)]
    for path in tmp_path.glob("[01]"):
        path.unlink()
    seen += results(stalled)
    assert [found.failure.code for found in seen] == ["production_timeout"] * 3
    assert not any(key_of(name) in published(node.root) for node in cluster.nodes)


def test_a_slow_producer_is_waited_for_and_its_progress_is_shown(cluster, ranks, tmp_path, name):
    def crawl():
        task = ProgressTask("Crawling", 10_000)
        while not Path(tmp_path, "enough").exists():
            task.advance(1)
            time.sleep(0.1)

    def wait(**options):
        shown = set()
        with listening(lambda task: shown.add((task.label, task.done, task.total, bool(task.where)))):
            return resolve(name, timeout=2, **options), {step for step in shown if step[0] == "Crawling"}

    first = call(ranks[0], resolve, name, during=crawl)
    eventually(lambda: any(beat["label"] == "Crawling" for beat in ray_kv.items("heartbeat/").values()))
    waiting = [call(ranks[1], wait), call(ranks[2], wait, scope=None)]
    (election,) = json.loads(cli("status", "--address", cluster.address, "--json").stdout)["elections"]
    assert (election["keys"], election["node"], election["doing"]) == ([key_of(name)], cluster.nodes[0].id, "Crawling")
    assert "Crawling: " in cli("status", "--address", cluster.address).stdout
    time.sleep(2)
    (tmp_path / "enough").touch()
    assert results(first).right
    for found, shown in results(waiting):
        assert (found[:2], found.produced) == (("remote_import", True), False)
        assert (len(shown) > 3, {step[2:] for step in shown}) == (True, {(10_000, True)})


def test_what_dead_nodes_advertised_is_forgotten(cluster, ranks, name):
    results(call(ranks[0], resolve, name))
    (holder,) = directory.holders(key_of(name))
    ray_kv.put(f"holder/{key_of(name)}/place.{'0' * 56}", holder._replace(node="0" * 56))
    directory.forget_dead_nodes()
    assert [*directory.holders(key_of(name))] == [holder]
