"""Nodes pass pieces on while they receive them, and lease them before any node has them on disk."""

import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import numpy
import pytest
import ray
import torch

import raywei
from raywei.checkpoint.producer import CheckpointProducer
from raywei.cluster.coordinator_client import NAMESPACE
from raywei.common.progress import ProgressTask
from raywei.store import pieces
from raywei.store.paths import StorePaths
from testkit.cluster import call, key_of, resolve, results
from testkit.coordinator_hooks import flip_pieces, hold_persistence
from testkit.fake_hub import FakeHub
from testkit.helpers import (
    FULL,
    MIB,
    eventually,
    leftovers,
    persisted,
    published,
    runtime,
    save,
    save_sharded,
    stopped,
)
from tests.on_cluster.test_peers import resolve_pausing_midway


def tensors_of(name):
    return {f"w{n}": torch.arange(9 * MIB // 4, dtype=torch.int32) + sum(name.encode()) + n for n in range(2)}


def load(source, name, pause=None):
    """With `pause`, its producer stops there after its last byte, before the seal."""
    real = CheckpointProducer.produce

    def produce(self, writer):
        metadata = real(self, writer)
        if pause:
            Path(pause).touch()
            while os.path.exists(pause):
                ProgressTask("Pausing").advance()
                time.sleep(0.05)
        return metadata

    with mock.patch.object(CheckpointProducer, "produce", produce), raywei.load(source, mode="required") as lease:
        right = all(torch.equal(lease.tensors[key], tensor) for key, tensor in tensors_of(name).items())
        return lease.report.outcome, lease.carrier, right, lease.identity


def coordinator_of(node):
    """Its process and its actor."""
    facts = json.loads(eventually(lambda: [*node.root.glob(f"raywei/coordinators/{node.id}*")])[0].read_text())
    return facts["pid"], ray.get_actor(facts["name"], NAMESPACE)


def pieces_drafted(node):
    return sum(log.read_text().count('["piece"') for log in node.root.glob("raywei/drafts/*"))


@pytest.fixture
def hub(tmp_path, name):
    with FakeHub() as hub:
        hub.push(f"org/{sum(name.encode())}", save_sharded(tmp_path / "model", tensors_of(name)))
        yield hub
        hub.shutdown()


def load_from(url, name, pause=None):
    with FakeHub.reached_at(url):
        return load(f"org/{sum(name.encode())}", name, pause)


def test_all_nodes_have_the_pieces_while_the_producer_still_runs_and_no_lease_before_its_seal(
    cluster, ranks, hub, tmp_path, name
):
    loading = [call(ranks[0], load_from, hub.url, name, tmp_path / "gate")]
    eventually((tmp_path / "gate").exists)
    loading += [call(rank, load_from, hub.url, name) for rank in ranks[1:]]
    eventually(lambda: [pieces_drafted(node) for node in cluster.nodes[:4]] == [3] * 4)
    assert ray.wait(loading, timeout=0.3)[0] == []
    (tmp_path / "gate").unlink()
    seen = results(loading)
    assert [one[:3] for one in seen] == [("local_production", "plasma", True)] + [("remote_import", "plasma", True)] * 3
    key = seen[0][3].key
    assert round(sum(node.ask_coordinator("sent").get(key, 0) for node in cluster.nodes[:4]) / (18 * MIB)) <= 4
    manifests = {(persisted(node.root) / f"artifacts/{key}/manifest.json").read_bytes() for node in cluster.nodes[:4]}
    assert len(manifests) == 1
    assert runtime(cluster.nodes[3].root).store.inspect_artifact(seen[0][3], validation=FULL).status == "hit"


def test_a_last_shard_that_fails_its_digest_gives_no_node_anything(cluster, ranks, hub, name):
    def attempt(url):
        with pytest.raises(raywei.HostWeightError, match="does not match the Hub's checksum"):
            load_from(url, name)

    (files,) = hub.commits.values()
    last, before = files["model-00002-of-00002.safetensors"], [published(node.root) for node in cluster.nodes]
    hub.corrupt = lambda data: data[:-1] + b"\x7f" if data is last else data
    results([call(rank, attempt, hub.url) for rank in ranks[:2]])
    assert [published(persisted(node.root)) for node in cluster.nodes] == before
    eventually(lambda: not any(leftovers(node.root) or pieces_drafted(node) for node in cluster.nodes))


def fill_plasma():
    return len([ray.get(ray.put(numpy.full(8 * MIB, 0xAB, numpy.uint8))) for _ in range(14)])


def test_a_node_persists_alone_what_it_was_sent_after_all_upstream_has_died(cluster, ranks, start_rank, tmp_path, name):
    (first, second), producer = cluster.nodes[:2], start_rank(cluster.nodes[0])
    (held := tmp_path / "held").touch()
    for node, rank in zip((first, second), ranks, strict=False):
        results(call(rank, resolve, f"{name} {node.id}"))  # which starts its coordinator
        ray.get(coordinator_of(node)[1].__ray_call__.remote(hold_persistence, held))
    identity = results(call(producer, load, save(tmp_path / "model", tensors_of(name)), name))[3]
    assert results(call(ranks[1], load, identity, name))[:3] == ("remote_import", "plasma", True)
    ray.kill(producer)
    os.kill(coordinator_of(first)[0], signal.SIGKILL)
    assert identity.key not in published(persisted(first.root))
    results(call(ranks[1], fill_plasma))
    assert identity.key not in published(second.root)
    held.unlink()
    assert runtime(second.root).store.inspect_artifact(identity, validation=FULL).status == "hit"
    assert results(call(ranks[0], load, identity, name))[::2] == ("remote_import", True)


def test_the_checksums_are_worked_out_once_in_the_cluster(cluster, ranks, tmp_path, name):
    def note_hashing(_, path):
        from raywei.store import persistence

        real = persistence.with_checksums
        persistence.with_checksums = lambda *arguments: Path(path).touch() or real(*arguments)

    (held := tmp_path / "held").touch()
    for node, rank in zip(cluster.nodes[:3], ranks, strict=False):
        results(call(rank, resolve, f"{name} {node.id}"))
        ray.get(coordinator_of(node)[1].__ray_call__.remote(note_hashing, tmp_path / f"hashed.{node.id}"))
    ray.get(coordinator_of(cluster.nodes[0])[1].__ray_call__.remote(hold_persistence, held))
    identity = results(call(ranks[0], load, save(tmp_path / "model", tensors_of(name)), name))[3]
    assert all(one[2] for one in results([call(rank, load, identity, name) for rank in ranks[1:3]]))
    held.unlink()
    assert all(identity.key in published(persisted(node.root)) for node in cluster.nodes[:3])
    assert [path.name for path in tmp_path.glob("hashed.*")] == [f"hashed.{cluster.nodes[0].id}"]


def test_an_artifact_with_no_digests_gets_them_when_it_is_first_sent(cluster, ranks, name):
    results(call(ranks[0], resolve, name, mebibytes=9))
    (sidecar := Path(StorePaths(cluster.nodes[0].root).pieces, key_of(name))).unlink()
    assert results(call(ranks[1], resolve, name, scope=None, mebibytes=9))[:2] == ("remote_import", True)
    assert sidecar.exists()


def test_a_piece_that_is_damaged_on_its_way_comes_from_another_holder(cluster, ranks, name):
    for rank in ranks[:2]:
        results(call(rank, resolve, name, mebibytes=20))
    actors = [coordinator_of(node)[1] for node in cluster.nodes[:2]]

    def resolve_past_a_flip():
        real, flipped = pieces.digest_of, []

        def digest_of(data):
            if flipped:
                return real(data)
            flipped.append(bytes([data[0] ^ 1]) + bytes(data[1:]))
            return real(flipped[0])

        with mock.patch.object(pieces, "digest_of", digest_of):
            return resolve(name, scope=None, mebibytes=20)

    assert results(call(ranks[2], resolve_past_a_flip))[:2] == ("remote_import", True)
    assert all(ray.get(actor.sent.remote()).get(key_of(name)) for actor in actors)


def test_nothing_is_leased_from_an_only_holder_whose_piece_is_damaged_on_its_way(cluster, ranks, tmp_path, name):
    results(call(ranks[0], resolve, name))
    (flipping := tmp_path / "flipping").touch()
    ray.get(coordinator_of(cluster.nodes[0])[1].__ray_call__.remote(flip_pieces, flipping))
    try:  # the holder is tried once more if its coordinator advertises the key meanwhile
        refused = results(call(ranks[1], resolve, name, scope=None))
    finally:
        flipping.unlink()
    assert (refused.right, "does not match its checksum" in refused.failure.message) == (None, True)
    assert results(call(ranks[2], resolve, name, scope=None))[:2] == ("remote_import", True)


@pytest.mark.parametrize("victim", ["importer", "coordinator"])
def test_a_paused_forwarder_is_passed_from_the_piece_that_was_reached(cluster, ranks, tmp_path, name, victim):
    results(call(ranks[0], resolve, name, mebibytes=60))
    forwarding = call(ranks[1], resolve_pausing_midway, name, tmp_path / "gate")
    eventually(lambda: (tmp_path / "gate").exists() and pieces_drafted(cluster.nodes[1]) == 3)
    pid = int((tmp_path / "gate").read_text()) if victim == "importer" else coordinator_of(cluster.nodes[1])[0]
    before = cluster.nodes[0].ask_coordinator("sent")[key_of(name)]
    with stopped(pid):
        assert results(call(ranks[2], resolve, name, scope=None, mebibytes=60))[:2] == ("remote_import", True)
    from_the_holder = (cluster.nodes[0].ask_coordinator("sent")[key_of(name)] - before) / MIB
    (tmp_path / "gate").unlink()
    assert results(forwarding)[:2] == ("remote_import", True)
    assert from_the_holder < (60 if victim == "importer" else 80)
