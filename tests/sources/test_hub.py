"""Hub models, through the real huggingface_hub client."""

import os
import shutil
import threading

import pytest
from huggingface_hub import constants

import raywei
from raywei.sources import hub_api
from testkit.fake_hub import FakeHub
from testkit.helpers import assert_same, leftovers, llama, published, python, run, save, save_sharded, weights

REPO = "org/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    # First, or undoing a test's own change of it would leave the later tests online.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with FakeHub() as server, FakeHub.reached_at(server.url):
        server.push(REPO, save_sharded(tmp_path / "model", weights()))
        yield server
        server.shutdown()


def weight_downloads(hub):
    return [path for path in hub.downloads if not path.endswith(".json")]


def test_a_fresh_process_that_has_not_used_the_hubs_client_loads_offline(hub, tmp_path):
    raywei.load(REPO, root=tmp_path / "other").close()
    env = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    assert run(python(f"import raywei; print(raywei.load({REPO!r}).report.outcome)"), env=env) == "local_production\n"


def test_the_key_comes_from_metadata_and_equals_a_local_copys(hub, tmp_path):
    local = raywei.load(tmp_path / "model", dtype="bf16")
    remote = raywei.load(REPO, dtype="bf16")
    assert (remote.report.outcome, remote.identity, weight_downloads(hub)) == ("local_hit", local.identity, [])


@pytest.mark.parametrize("lfs", [True, False])
def test_only_the_files_that_count_are_downloaded(hub, tmp_path, lfs):
    save(tmp_path / "pipe/unet", weights(), "diffusion_pytorch_model.safetensors")
    save(tmp_path / "pipe/unet", weights(1), "diffusion_pytorch_model.fp16.safetensors")
    save(tmp_path / "pipe/vae", weights(2), "diffusion_pytorch_model.fp16.safetensors")
    hub.push("org/pipe", tmp_path / "pipe")
    hub.lfs = lfs
    assert_same(raywei.load("org/pipe", subfolder="unet", variant="fp16").tensors, weights(1))
    assert hub.downloads == ["unet/diffusion_pytorch_model.fp16.safetensors"]
    with pytest.raises(ValueError, match="name one of: unet, vae"):
        raywei.load("org/pipe")


def test_a_branch_is_followed_and_a_commit_stays(hub, tmp_path):
    old = hub.refs[REPO, "main"]
    first = raywei.load(REPO)
    hub.push(REPO, save(tmp_path / "tuned", weights(1)))
    assert_same(raywei.load(REPO).tensors, weights(1))
    assert raywei.load(REPO, revision=old).identity == first.identity
    (tmp_path / "model/README.md").write_text("A commit that changes no weights.")
    hub.push(REPO, tmp_path / "model", branch="refs/pr/1")
    assert raywei.load(REPO, revision="refs/pr/1").report.outcome == "local_hit"


@pytest.mark.parametrize("lfs", [True, False])
@pytest.mark.parametrize("mode", ["preferred", "disabled"])
def test_bytes_that_differ_from_the_hubs_digest_are_refused(hub, tmp_path, root, lfs, mode):
    hub.push(REPO, save(tmp_path / "single", weights()))
    hub.lfs, hub.corrupt = lfs, lambda data: data[:-1] + b"\x01"
    with pytest.raises(
        ValueError, match=r"org/model/model\.safetensors does not match the Hub's checksum\. Delete .*blobs"
    ):
        raywei.load(REPO, mode=mode)
    assert published(root) == leftovers(root) == []


@pytest.mark.parametrize("outage", ["offline", "error", "hanging"])
def test_a_warm_start_needs_neither_the_hub_nor_its_cache(hub, tmp_path, monkeypatch, outage):
    tensors, config = llama()
    hub.push(REPO, save(save_sharded(tmp_path / "llama", tensors), weights(), "stray.safetensors", config))
    raywei.load(REPO, tp_size=2).close()
    shutil.rmtree(tmp_path / "hub-cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    monkeypatch.setattr(hub_api, "RESOLVE_SECONDS", 0.3)
    hub.outage = released = threading.Event() if outage == "hanging" else 503
    assert raywei.load(REPO, tp_size=2, tp_rank=1).report.outcome == "local_hit"
    if outage == "hanging":
        released.set()


@pytest.mark.parametrize("links", [True, False])
def test_a_cold_start_works_offline_from_the_hubs_cache_with_the_same_key(hub, tmp_path, monkeypatch, links):
    online = raywei.load(REPO, root=tmp_path / "other-store")
    if not links:
        monkeypatch.setattr(
            constants, "HF_HUB_CACHE", str(shutil.copytree(tmp_path / "hub-cache", tmp_path / "copied"))
        )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = raywei.load(REPO)
    assert (offline.report.outcome, offline.identity) == ("local_production", online.identity)


def test_a_size_that_cannot_work_costs_no_download(hub, tmp_path):
    tensors, config = llama()
    hub.push(REPO, save(tmp_path / "llama", tensors, config=config))
    with pytest.raises(ValueError, match="sizes that work: 1, 2, 4"):
        raywei.load(REPO, tp_size=3)
    assert weight_downloads(hub) == []


@pytest.mark.parametrize("lfs", [True, False])
def test_a_gated_model_needs_the_callers_token(hub, root, lfs):
    hub.lfs, hub.gated = lfs, {REPO}
    with pytest.raises(ValueError, match="org/model is gated"):
        raywei.load(REPO, token=False)
    assert published(root) == []
    assert_same(raywei.load(REPO, token="secret").tensors, weights())
    assert not any(b"secret" in path.read_bytes() for path in root.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("org/unknown", {}, "org/unknown is neither a local path nor a model on the Hub"),
        (REPO, {"revision": "v9"}, "no branch, tag or commit 'v9'"),
        (REPO, {"subfolder": "unet"}, "org/model/unet does not exist"),
        ("a/b/c", {}, "a/b/c does not exist"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, source, options, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.load(source, **options)


def test_an_uncached_model_offline_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"is not cached.*HF_HUB_OFFLINE"):
        raywei.load(REPO)
