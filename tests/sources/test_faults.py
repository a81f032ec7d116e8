"""Outages, damaged downloads, stale indexes and the process's limits."""

# ruff: noqa: F811

import errno
import json
import os
import resource
import shutil
import time
from unittest import mock

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import raywei
from raywei.sources import bucket, hub_api
from raywei.sources.bucket import Bucket
from testkit.helpers import assert_same, exit_code, fork, overwrite, published, save, save_sharded, weights
from tests.sources.test_hub import REPO, hub, weight_downloads  # noqa: F401

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _quick_retries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub_api, "RETRY_SECONDS", 0, raising=False)
    monkeypatch.setattr(hub_api, "WARM_RETRY_SECONDS", 0, raising=False)
    monkeypatch.setattr(hub_api, "_FIRST_PAUSE", 0.001, raising=False)
    monkeypatch.setattr(bucket, "_PAUSES", ())
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))


def failing(action, fault, times=100):
    left = [fault] * times
    return lambda asked: left.pop() if left and action in (asked, "all") else None


def assert_outage(load, code="remote_unavailable"):
    with pytest.raises(raywei.HostWeightError) as caught:
        load()
    assert (caught.value.failure.code, caught.value.failure.retryable) == (code, True)
    assert not isinstance(caught.value, ValueError)


def test_no_hub_error_fails_a_warm_node(hub, caplog):
    raywei.load(REPO)
    for fault in (400, 401, 403, 404, 408, 429, 500, 503, "drop"):
        hub.fault = failing("all", fault)
        caplog.clear()
        assert raywei.load(REPO, mode="required").report.outcome == "local_hit"
        assert [hub.refs[REPO, "main"][:12] in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize("action", ["revision", "tree"])
def test_an_outage_on_a_cold_node_is_no_bad_input(hub, action):
    for fault in (408, 429, 503, "drop"):
        hub.fault = failing(action, fault)
        assert_outage(lambda: raywei.load(REPO))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_on_a_cold_node_is_bad_input(hub, status):
    hub.fault = failing("all", status)
    with pytest.raises(ValueError, match=REPO):
        raywei.load(REPO)
    with pytest.raises(ValueError, match="org/a--b is n"):
        raywei.load("org/a--b")


@pytest.mark.parametrize(("action", "fault"), [("revision", 429), ("revision", "drop"), ("tree", 503)])
def test_a_short_outage_is_retried(hub, monkeypatch, action, fault):
    monkeypatch.setattr(hub_api, "RETRY_SECONDS", 60, raising=False)
    hub.fault = failing(action, fault, 7)
    assert raywei.load(REPO, mode="required").report.outcome == "local_production"


def test_an_outage_that_outlasts_the_retries_falls_back(hub):
    hub.fault = failing("revision", 429, 1)
    lease = raywei.load(REPO)
    assert lease.report.outcome == "canonical_fallback"
    assert_same(lease.tensors, weights())


def test_a_download_that_is_cut_off_is_no_bad_input(hub, monkeypatch):
    raywei.load(REPO)
    shutil.rmtree(constants.HF_HUB_CACHE)

    def cut_off(*_, **__):
        raise ConnectionResetError("reset by peer")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", cut_off)
    assert_outage(lambda: raywei.load(REPO, dtype="bf16"))


@pytest.mark.parametrize("siblings", ["names", "digests"])
def test_a_mirror_without_the_tree_api_gives_the_same_key(hub, tmp_path, siblings):
    hub.fault = failing("tree", 404)
    assert_outage(lambda: raywei.load(REPO))
    hub.siblings = siblings
    lease = raywei.load(REPO)
    assert (lease.report.outcome, lease.identity) == ("local_production", raywei.load(tmp_path / "model").identity)


def test_a_new_commit_that_cannot_be_listed_neither_serves_nor_forgets_the_old_one(hub, tmp_path):
    raywei.load(REPO)
    hub.push(REPO, save(tmp_path / "tuned", weights(1)))
    hub.fault = failing("tree", 503)
    assert_outage(lambda: raywei.load(REPO))
    hub.fault = failing("all", 503)
    assert_same(raywei.load(REPO).tensors, weights())


def test_a_new_store_uses_a_whole_snapshot_in_an_outage_and_does_not_blame_a_partial_one(hub, tmp_path):
    raywei.load(REPO, root=tmp_path / "other")
    hub.fault = failing("all", 403)
    assert raywei.load(REPO).report.outcome == "local_production"
    next((tmp_path / "hub-cache").rglob("model-00002*")).unlink()
    hub.fault = failing("all", 503)
    assert_outage(lambda: raywei.load(REPO, root=tmp_path / "new"))


@pytest.mark.parametrize("mode", ["required", "disabled"])
@pytest.mark.parametrize("where", ["header", "data", "index"])
def test_a_damaged_hub_download_is_fetched_once_more(hub, tmp_path, mode, where):
    name = INDEX if where == "index" else "model-00001-of-00002.safetensors"
    sound = (tmp_path / "model" / name).read_bytes()
    damaged = sound[:-3] + b"xyz" if where == "data" else sound[:10] + b"x" + sound[11:]
    hub.corrupt = lambda data: damaged if data == sound and hub.downloads.count(name) == 1 else data
    assert_same(raywei.load(REPO, mode=mode).tensors, weights())
    assert len(hub.downloads) == 4


def test_a_blob_that_was_damaged_in_the_hubs_cache_is_replaced(hub, tmp_path):
    raywei.load(REPO, root=tmp_path / "other")
    overwrite(blob := next((tmp_path / "hub-cache").rglob("model-00001*")).resolve(), -2, b"xx")
    next((tmp_path / "hub-cache").rglob(INDEX)).write_text('{"weight_')
    old = {blob.read_bytes(), b'{"weight_'}
    assert_same(raywei.load(REPO, mode="required").tensors, weights())
    assert {kept.read_bytes() for kept in blob.parent.glob("*.mismatch-*")} == old


@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_own_file_in_a_snapshot_is_never_replaced(hub, tmp_path, is_link):
    raywei.load(REPO, root=tmp_path / "other")
    shard = next((tmp_path / "hub-cache").rglob("model-00001*"))
    own = save_sharded(tmp_path / "tuned", weights(1)) / shard.name
    shard.unlink()
    (os.symlink if is_link else shutil.copy)(own, shard)
    with pytest.raises(ValueError, match="may be your own file"):
        raywei.load(REPO)
    assert shard.read_bytes() == own.read_bytes() != (tmp_path / "model" / shard.name).read_bytes()


def test_a_node_that_has_only_the_config_retries_as_a_cold_one(hub, tmp_path, monkeypatch):
    hf_hub_download(REPO, INDEX)
    monkeypatch.setattr(hub_api, "RETRY_SECONDS", 60)
    hub.fault = failing("revision", 429, 3)
    assert raywei.load(REPO, mode="required").report.outcome == "local_production"


def test_a_full_disk_under_the_hubs_cache_is_no_outage(hub, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr("huggingface_hub.file_download.http_get", mock.Mock(side_effect=full))
    assert_outage(lambda: raywei.load(REPO), "enospc")


def test_a_file_that_is_always_damaged_is_downloaded_only_twice(hub, tmp_path):
    hub.push(REPO, save(tmp_path / "single", weights()))
    hub.corrupt = lambda data: data[:-1] + b"\x01"
    with pytest.raises(ValueError, match="does not match the Hub's checksum"):
        raywei.load(REPO)
    assert len(weight_downloads(hub)) == 2


@pytest.mark.parametrize("is_known", [True, False])
def test_a_damaged_copy_of_a_buckets_file_is_fetched_once_more(tmp_path, monkeypatch, is_known):
    uri, read = save(tmp_path / "model", weights()).as_uri(), Bucket.read
    if is_known:
        raywei.load(uri, dtype="fp16")

    def damaging(self, objects):
        monkeypatch.setattr(Bucket, "read", read)
        return (
            memoryview(bytes(piece[:-2]) + b"xx" if is_known else bytes(len(piece))) for piece in read(self, objects)
        )

    monkeypatch.setattr(Bucket, "read", damaging)
    lease = raywei.load(uri, mode="required")
    assert_same(lease.tensors, weights())
    assert lease.identity == raywei.load(tmp_path / "model").identity


@pytest.mark.parametrize("step", ["list", "read"])
def test_a_buckets_outage_is_no_bad_input(tmp_path, monkeypatch, step):
    def broken(*_, **__):
        raise ConnectionResetError("reset by peer")

    monkeypatch.setattr(*((Bucket, "_locate") if step == "list" else (bucket, "count_transfer")), broken)
    assert_outage(lambda: raywei.load(save(tmp_path / "model", weights()).as_uri()))


@pytest.mark.parametrize(
    ("number", "code"),
    [(errno.EMFILE, "domain_unavailable"), (errno.ENOMEM, "domain_unavailable"), (errno.ESTALE, "remote_unavailable")],
)
@pytest.mark.parametrize("source", ["folder", "uri", "hub"])
def test_a_limit_or_a_file_servers_outage_is_no_bad_input(hub, tmp_path, monkeypatch, source, number, code):
    def failing_open(path):
        raise OSError(number, os.strerror(number), path)

    monkeypatch.setattr("raywei.sources.folder.FileIO", failing_open)
    name = {"folder": tmp_path / "model", "uri": (tmp_path / "model").as_uri(), "hub": REPO}[source]
    assert_outage(lambda: raywei.load(name), code)


def test_a_pickle_that_does_not_fit_in_memory_is_no_bad_input(tmp_path, monkeypatch):
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    assert_outage(lambda: raywei.load(tmp_path), "domain_unavailable")


@pytest.mark.parametrize("source", ["folder", "pickles", "uri", "hub"])
def test_more_shards_than_descriptors(hub, tmp_path, source):
    tensors, folder = {f"t{n}": torch.full((2,), n) for n in range(70)}, tmp_path / "many"
    ending = "pytorch_model{}.bin" if source == "pickles" else "model{}.safetensors"
    shards = {name: ending.format(f"-{n:05}-of-00070") for n, name in enumerate(tensors, 1)}
    folder.mkdir()
    for name, shard in shards.items():
        if source == "pickles":
            torch.save({name: tensors[name]}, folder / shard)
        else:
            save(folder, {name: tensors[name]}, shard)
    (folder / f"{ending.format('')}.index.json").write_text(json.dumps({"weight_map": shards}))
    hub.push(REPO, folder)

    def load():
        limit = max(map(int, os.listdir("/proc/self/fd"))) + 1
        while len(os.listdir("/proc/self/fd")) <= limit:  # fill the gaps, so that exactly 50 are free
            os.open(os.devnull, os.O_RDONLY)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit + 50, limit + 50))
        for mode, outcome in (("preferred", "local_production"), ("disabled", "canonical_direct")):
            lease = raywei.load({"uri": folder.as_uri(), "hub": REPO}.get(source, folder), mode=mode)
            assert lease.report.outcome == outcome
            assert_same(lease.tensors, tensors)

    assert exit_code(fork(load)) == 0


def test_a_shard_that_is_replaced_between_its_header_and_its_data_is_refused(tmp_path, root, monkeypatch):
    folder, other = save_sharded(tmp_path / "model", weights()), save_sharded(tmp_path / "other", weights(1))
    raywei.load(folder, dtype="fp16")
    shard, preadv = "model-00001-of-00002.safetensors", os.preadv

    def replacing(*arguments):
        if (other / shard).exists():
            os.replace(other / shard, folder / shard)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", replacing)
    with pytest.raises(ValueError, match="changed while it was being read"):
        raywei.load(folder)
    assert len(published(root)) == 1


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "", "{}"])
@pytest.mark.parametrize(
    ("whole", "index_name", "variant"),
    [
        ("model.safetensors", INDEX, None),
        ("diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors.index.fp16.json", "fp16"),
    ],
)
def test_a_stale_index_beside_the_whole_file_changes_nothing(tmp_path, index, whole, index_name, variant):
    folder = save(tmp_path / "model", weights(), whole)
    clean = raywei.load(folder, variant=variant).identity
    (folder / index_name).write_text(index)
    for source in (folder, folder.as_uri()):
        assert raywei.load(source, variant=variant).identity == clean


def test_a_stale_index_beside_a_pickle_changes_nothing(tmp_path):
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "pytorch_model-00001-of-00002.bin"}}')
    assert_same(raywei.load(tmp_path).tensors, weights())


def test_an_index_that_may_not_be_stale_is_an_error_that_names_both_cures(tmp_path):
    folder = save(save_sharded(tmp_path / "model", weights()), weights(1))
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"download it again\. If the index is stale and model\.safetensors is the"):
        raywei.load(folder)
    (folder / INDEX).write_text('{"weight_map": {"z": "model.safetensors"}}')
    with pytest.raises(ValueError, match=r"lacks z, .* If that index is stale, delete it"):
        raywei.load(folder)
