"""A checkpoint at a URI. `file://` takes the path of any bucket."""

import os
import pathlib
import pickle

import pytest

import raywei
from raywei.sources import download_cache
from raywei.sources.bucket import Bucket
from raywei.sources.mirror import BucketFolder
from raywei.sources.uris import Uri
from raywei.store import mounts
from raywei.store.metadata_cache import MetadataCache
from testkit.helpers import assert_same, exit_code, fork, llama, overwrite, published, save, save_sharded, weights
from tests.sources.test_hub import (
    REPO,
    hub,  # noqa: F401
)
from tests.terminal import invoke
from tests.transfer.test_remote import (
    push,
    ray_folder,  # noqa: F401
)


class Downloads(list):
    """The names of the weight files that were read from a source."""

    def kept(self, pattern="*.safetensors"):
        return list(self.folder.rglob(pattern))


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    seen, read = Downloads(), Bucket.read
    seen.folder = tmp_path / "cache/raywei-downloads"

    def counting(self, objects):
        seen.extend(one.name for one in objects if one.name.endswith(".safetensors") and "uploads/" not in one.name)
        return read(self, objects)

    monkeypatch.setattr(Bucket, "read", counting)
    return seen


def test_a_mirror_is_read_once_leaves_no_weights_behind_and_has_its_originals_key(hub, tmp_path, downloads):  # noqa: F811
    uri = (tmp_path / "model").as_uri()
    cold = raywei.load(uri, dtype="bf16")
    assert (cold.report.outcome, len(downloads), downloads.kept()) == ("local_production", 2, [])
    for source in (uri, f"{uri}/", f"{uri}/model.safetensors.index.json", REPO, tmp_path / "model"):
        lease = raywei.load(source, dtype="bf16")
        assert (lease.report.outcome, lease.identity, len(downloads)) == ("local_hit", cold.identity, 2)
    assert cold.identity.key[:12] in invoke("verify", "--model", f"{uri}?region=x").stdout


@pytest.mark.parametrize("learnt", ["with the remote set", "before there was a remote"])
def test_a_new_cluster_neither_produces_nor_reads_the_checkpoint(tmp_path, monkeypatch, downloads, learnt):
    uri = save_sharded(tmp_path / "model", weights()).as_uri()
    if learnt == "with the remote set":
        monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "shared"))
    raywei.load(uri), push("--all", "--to", tmp_path / "shared"), downloads.clear()
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "shared"))
    lease = raywei.load(uri, root=tmp_path / "new")
    assert (lease.report.outcome, downloads) == ("remote_import", [])
    assert_same(lease.tensors, weights())


def test_a_file_that_is_written_again_is_read_again(tmp_path):
    uri = save(tmp_path / "my modèle", weights()).as_uri()
    before = raywei.load(uri).identity
    assert_same(raywei.load(save(tmp_path / "my modèle", weights(1)).as_uri()).tensors, weights(1))
    assert raywei.load(f"file://{save(tmp_path / 'my modèle', weights())}").identity == before


def test_a_file_that_changes_while_it_is_read_gets_no_key(root, tmp_path, monkeypatch, downloads):
    model, read = save(tmp_path / "model", weights()), Bucket.read

    def interfering(self, objects):
        os.utime(model / "model.safetensors", (1, 1))
        return read(self, objects)

    monkeypatch.setattr(Bucket, "read", interfering)
    with pytest.raises(ValueError, match="changed while it was being read"):
        raywei.load(model.as_uri())
    assert (published(root), downloads.kept(), downloads.kept("*.partial")) == ([], [], [])


def test_bytes_that_are_not_those_of_the_remembered_digest_are_not_published(root, tmp_path, monkeypatch):
    uri = save(tmp_path / "model", weights()).as_uri()
    raywei.load(uri)
    monkeypatch.setattr(Bucket, "read", lambda _, objects: (memoryview(bytes(one.size)) for one in objects))
    with pytest.raises(ValueError, match="does not have the checksum"):
        raywei.load(uri, dtype="fp16")
    assert len(published(root)) == 1


@pytest.mark.parametrize("options", [{"mode": "disabled"}, {"root": "/proc/none"}])
def test_the_ordinary_load_reads_a_mirror_too(tmp_path, downloads, options):
    lease = raywei.load(save(tmp_path / "pipe/unet", weights()).parent.as_uri(), subfolder="unet", **options)
    assert_same(lease.tensors, weights())
    assert (lease.carrier, len(downloads), downloads.kept()) == ("private", 1, [])


def test_a_dead_processs_download_is_cleared_and_small_files_are_bounded(tmp_path, monkeypatch, downloads):
    uris = [save_sharded(tmp_path / f"model{seed}", weights(seed)).as_uri() for seed in range(4)]

    def die_in_production():
        monkeypatch.setattr("raywei.store.production.Production.__init__", lambda *_: os._exit(0))
        raywei.load(uris[0])

    assert (exit_code(fork(die_in_production)), len(downloads.kept())) == (0, 2)
    monkeypatch.setattr(download_cache, "_KEPT_BYTES", 2 << 20)
    for uri in uris[1:]:
        raywei.load(uri)
    assert (downloads.kept(), len(downloads.kept("*.index.json"))) == ([], 2)


def test_faults_name_the_uri_and_not_the_copy(tmp_path):
    model = save_sharded(tmp_path / "model", weights())
    overwrite(model / "model-00001-of-00002.safetensors", 0, b"\xff" * 8)
    for source, cause in (
        (f"file://{model}", "model-00001-of-00002.safetensors"),
        (f"file://{model}/absent", " does not exist"),
        (f"file://{model}/absent.safetensors", " does not exist"),
    ):
        with pytest.raises(ValueError, match=f"^{source}/?{cause}"):
            raywei.load(source)


@pytest.mark.parametrize("form", [str, lambda folder: folder.as_uri()])
def test_a_bom_and_crlf_change_nothing(tmp_path, form):
    tensors, config = llama()
    model = save_sharded(save(tmp_path / "model", {}, "empty.txt", config), tensors)
    plain = raywei.load(form(model), tp_size=2).identity
    for path in model.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b", ", b",\r\n") + b"\r\n")
    assert raywei.load(form(model), tp_size=2).identity == plain


@pytest.mark.parametrize(
    ("given", "shown", "whole"),
    [
        ("s3://KEY:se/cr+et@b/m/?region=r", "s3://b/m", "s3://KEY:se%2Fcr%2Bet@b/m?region=r"),
        ("pyarrow-s3://KEY:se%2Fcret@b/a b", "s3://b/a b", "s3://KEY:se%2Fcret@b/a%20b"),
        ("s3://KEY:se%40cret@b/m%40v1", "s3://b/m@v1", "s3://KEY:se%40cret@b/m%40v1"),
        ("GS://b/model@v1?token=secret", "gs://b/model@v1", "gs://b/model%40v1?token=secret"),
    ],
)
def test_a_uri_shows_no_credentials_and_keeps_them_for_its_client(given, shown, whole):
    uri = pickle.loads(pickle.dumps(Uri(given)))
    assert (f"{uri}", repr(uri), uri.whole) == (shown, repr(shown), whole)
    assert "cr" not in uri.scrub(f"Cannot parse '{given}' or {whole}")


@pytest.mark.parametrize("given", ["s3://KEY:se@cret@b/m", "s3://KEY:se@cr/et@b/m", "s3://KEY:secret/m", "z3://secret"])
def test_a_mistyped_uri_is_refused_and_not_shown(given):
    with pytest.raises(ValueError, match="URI") as caught:
        Uri(given)
    assert "cr" not in str(caught.value).replace("key:secret", "")


def test_a_uri_that_was_made_a_path_shows_no_credentials():
    with pytest.raises(ValueError, match=r"^s3:/b/m does not exist"):
        raywei.load(pathlib.Path("s3://KEY:secret@b/m"))


def test_no_name_leads_outside_a_mirror(tmp_path, downloads):
    save(tmp_path / "other", weights())
    folder = BucketFolder(Uri(save(tmp_path / "model", weights()).as_uri()), "", MetadataCache(None, 0))
    folder.fetch(names := ["../other", "../other/model.safetensors", f"{tmp_path}/other"])
    assert ([*map(folder.has, names)], downloads) == ([False] * 3, [])


def test_another_machines_file_at_the_same_path_is_not_known_by_its_stamps(tmp_path, monkeypatch, downloads):
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "shared"))
    raywei.load(uri := save(tmp_path / "model", weights()).as_uri()), push("--all")
    monkeypatch.setattr(mounts, "boot_id", lambda: "another")
    assert (raywei.load(uri, root=tmp_path / "new").report.outcome, len(downloads)) == ("remote_import", 2)


def test_every_rank_of_a_node_gives_way_to_the_node_that_downloaded(tmp_path, monkeypatch):
    uri, names = Uri(save(tmp_path / "model", weights()).as_uri()), ["model.safetensors"]
    facts, gave_way = {}, []

    class Cluster:
        def __init__(self, rank):
            self.yield_election = lambda: gave_way.append(rank)

        def compute_once(self, topic, compute):
            return facts.get(topic) or facts.setdefault(topic, compute())

        def recall(self, versions):
            return {}

        def remember(self, digests):
            pass

    folders = []
    for rank in ("a0", "a1", "b0", "b1"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / rank[0]))
        folders.append(BucketFolder(uri, "", MetadataCache(str(tmp_path / rank[0] / "memo"), 60, Cluster(rank))))
        folders[-1].digests(names)
    assert gave_way == ["b0", "b1"]
