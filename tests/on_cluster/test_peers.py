import contextlib
import json
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import raywei
from raywei.sources import local
from raywei.sources.readers import SafetensorsReader
from raywei.transfer import directory
from raywei.transfer.links import RayLinks
from raywei.transfer.receiver import PeerImport
from testkit.cluster import call, gate, key_of, resolve, results
from testkit.fake_hub import FakeHub
from testkit.helpers import MIB, assert_same, eventually, leftovers, llama, overwrite, published, runtime, save
from testkit.peer import identity_of, vllm_omni
from tests.checkpoint.test_tensor_parallel import llama_shard


def unique_llama(name):
    tensors, config = llama(heads=8, kv_heads=8, intermediate=16)
    return {key: tensor + sum(name.encode()) for key, tensor in tensors.items()}, config


def load(source, **options):
    with raywei.load(source, mode="required", **options) as lease:
        return lease.report.outcome, lease.carrier, {name: tensor.clone() for name, tensor in lease.tensors.items()}


def test_an_artifact_larger_than_the_object_store_fans_out_in_a_chain(cluster, ranks, name):
    results(call(ranks[0], resolve, name, mebibytes=130))
    seen = results([call(rank, resolve, name, scope=None, mebibytes=130) for rank in ranks[1:] * 2])
    assert {(found.right, found.provider) for found in seen} == {(True, "ray")}
    sent = [node.ask_coordinator("sent").get(key_of(name), 0) for node in cluster.nodes]
    assert 3 <= sum(sent) / (130 * MIB) < 3.5  # a sender that is tried, or replaced, sends a few pieces twice
    stores = Path(os.path.realpath(cluster.head.raylet.get_session_dir_path()))
    assert not list(stores.glob("ray_spilled_objects*/*"))

    omni = vllm_omni()
    with runtime(cluster.nodes[1].root, api=omni).resolve(identity_of(omni, name)).lease as lease:
        assert lease.tensors["w"].numel() == 130 * MIB // 4


@pytest.mark.parametrize("damaged", ["model.safetensors", "manifest.json"])
def test_a_corrupt_copy_is_skipped_and_denied_where_it_lies(cluster, ranks, name, damaged):
    key = key_of(name)
    results(call(ranks[0], resolve, name))
    results(call(ranks[1], resolve, name))

    def only_the_bad_one_at_first():
        real = PeerImport._holders
        with mock.patch.object(PeerImport, "_holders", lambda self: sorted(real(self), key=lambda p: p.node != bad)):
            return resolve(name, scope=None)

    bad = cluster.nodes[0].id
    overwrite(cluster.nodes[0].root / "artifacts" / key / damaged, -3, b"\x7f")
    assert results(call(ranks[2], only_the_bad_one_at_first))[:2] == ("remote_import", True)
    eventually((cluster.nodes[0].root / f"deny/{key}.json").exists)
    eventually(lambda: bad not in [holder.node for holder in directory.holders(key)])
    assert results(call(ranks[0], resolve, name))[:4] == ("remote_import", True, None, False)


def test_with_only_a_corrupt_peer_nothing_is_leased_and_the_producer_runs(cluster, ranks, name):
    results(call(ranks[0], resolve, name))
    overwrite(cluster.nodes[0].root / f"artifacts/{key_of(name)}/model.safetensors", -3, b"\x7f")
    refused = results(call(ranks[1], resolve, name, scope=None))
    assert (refused.outcome, key_of(name) in published(cluster.nodes[1].root)) == ("canonical_fallback", False)
    assert "does not match its checksum" in refused.failure.message
    assert results(call(ranks[1], resolve, name))[:4] == ("local_production", True, None, True)
    assert leftovers(cluster.nodes[1].root) == []


def resolve_pausing_midway(name, path, timeout=60):
    real, pause, lock = RayLinks._fetch_piece, [gate(path)], threading.Lock()

    def fetch_piece(self, sender, piece):
        with lock if piece > 2 else contextlib.nullcontext():
            if piece > 2 and pause:
                pause.pop()()
        return real(self, sender, piece)

    with mock.patch.object(RayLinks, "_fetch_piece", fetch_piece):
        return resolve(name, scope=None, mebibytes=60, timeout=timeout)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["sender's coordinator", "sender's node", "importer"])
def test_a_kill_during_a_transfer(cluster, ranks, add_node, start_rank, tmp_path, name, victim):
    sender = add_node() if victim == "sender's node" else cluster.nodes[0]
    results(call(start_rank(sender) if victim == "sender's node" else ranks[0], resolve, name, mebibytes=60))
    importer = start_rank(cluster.nodes[1]) if victim == "importer" else ranks[1]
    importing = call(importer, resolve_pausing_midway, name, tmp_path / "gate")
    eventually((tmp_path / "gate").exists)
    assert key_of(name) not in published(cluster.nodes[1].root)
    if victim == "importer":
        importing = call(ranks[1], resolve, name, scope=None, mebibytes=60, timeout=600)
        os.kill(int((tmp_path / "gate").read_text()), signal.SIGKILL)
    elif victim == "sender's node":
        results(call(ranks[2], resolve, name, scope=None, mebibytes=60))
        cluster.kill(sender)
    else:
        os.kill(json.loads(next(sender.root.glob("raywei/coordinators/*")).read_text())["pid"], signal.SIGKILL)
    (tmp_path / "gate").unlink()
    assert results(importing)[:2] == ("remote_import", True)
    eventually(lambda: not leftovers(cluster.nodes[1].root))


@pytest.mark.slow
def test_a_late_node_is_served_after_the_checkpoint_is_deleted(ranks, add_node, start_rank, tmp_path, name):
    tensors, config = unique_llama(name)
    model = save(tmp_path / "model", tensors, config=config)
    identities = raywei.prewarm(model, tp_size=2, labels={"pool": "a"}).identities
    shutil.rmtree(model)
    outcome, carrier, shard = results(call(start_rank(add_node()), load, identities[1]))
    assert (outcome, carrier) == ("remote_import", "plasma")
    assert_same(shard, llama_shard(tensors, 2, 1, kv_heads=8))


def test_a_shared_folder_is_read_once_for_its_digest_and_its_bytes(ranks, tmp_path, name):
    tensors, config = unique_llama(name)
    tensors[f"{name}.buffer"] = torch.ones(1)  # with the headers of a known artifact, it would be hashed first
    model = save(tmp_path / "model", tensors, config=config)

    def counting_load(rank):
        read = SafetensorsReader.read
        with (
            mock.patch.object(local, "hash_file", wraps=local.hash_file) as hashed,
            mock.patch.object(SafetensorsReader, "read", autospec=True, side_effect=read) as converted,
        ):
            return load(model, dtype="fp64", tp_size=4, tp_rank=rank), (hashed.call_count, converted.call_count)

    seen = results([call(actor, counting_load, rank) for rank, actor in enumerate(ranks)])
    assert sorted(counts for _, counts in seen) == [(0, 0)] * 3 + [(0, len(tensors))]
    assert sorted(outcome for (outcome, _, _), _ in seen) == ["local_production"] + ["remote_import"] * 3
    for rank, ((_, _, shard), _) in enumerate(seen):
        assert_same(shard, llama_shard({n: t.double() for n, t in tensors.items()}, 4, rank, kv_heads=8))


def test_a_hub_model_is_downloaded_by_one_node(ranks, tmp_path, name):
    tensors, config = unique_llama(name)

    def load_from(url, rank):
        with FakeHub.reached_at(url):
            return load("org/once", tp_size=4, tp_rank=rank)

    with FakeHub() as hub:
        hub.push("org/once", save(tmp_path / "model", tensors, config=config))
        seen = results([call(actor, load_from, hub.url, rank) for rank, actor in enumerate(ranks)])
        hub.shutdown()
    assert hub.downloads.count("model.safetensors") == 1
    for rank, (_, _, shard) in enumerate(seen):
        assert_same(shard, llama_shard(tensors, 4, rank, kv_heads=8))


def test_an_import_respects_its_own_domains_limits(cluster, ranks, tmp_path, name):
    results(call(ranks[0], resolve, name, mebibytes=1))
    found = runtime(tmp_path / "small", capacity=raywei.CapacityPolicy(10_000)).resolve(identity_of(raywei, name))
    assert [(a.stage, a.failure and a.failure.code) for a in found.report.attempts] == [
        ("lookup", None),
        ("remote", "artifact_too_large"),
    ]
    assert key_of(name) not in cluster.nodes[0].ask_coordinator("sent")


@pytest.mark.slow
def test_two_nodes_share_a_root_and_a_new_node_serves_the_root_that_they_left(
    cluster, ranks, add_node, start_rank, tmp_path, name
):
    pods = [add_node(root=tmp_path / "host-volume") for _ in range(2)]
    model, actors = save(tmp_path / "model", {"w": torch.rand(1000)}), [start_rank(pod) for pod in pods]
    seen = results([call(actor, resolve, name) for actor in actors])
    assert sorted((found.right, found.produced, found.provider) for found in seen) == [
        (True, False, None),
        (True, True, None),
    ]
    assert [carrier for _, carrier, _ in results([call(actor, load, model) for actor in actors])] == ["plasma"] * 2
    for pod in pods:
        cluster.kill(pod)

    add_node(root=tmp_path / "host-volume")  # on which nothing is run
    assert results(call(ranks[0], resolve, name))[:4] == ("remote_import", True, None, False)


def test_a_peer_that_failed_is_asked_again_once_it_has_a_new_copy(cluster, ranks, name):
    results(call(ranks[0], resolve, name))
    overwrite(cluster.nodes[0].root / f"artifacts/{key_of(name)}/model.safetensors", -3, b"\x7f")
    assert results(call(ranks[1], resolve, name, scope=None)).right is None
    eventually(lambda: not directory.holders(key_of(name)))
    assert results(call(ranks[0], resolve, name)).produced
    assert results(call(ranks[1], resolve, name))[:4] == ("remote_import", True, None, False)
