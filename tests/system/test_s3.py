"""Pushing to, importing from and loading from a real S3 server."""

import json
import logging
import os
import shutil
from urllib.parse import quote

import pytest
import torch

import raywei
from raywei.cluster.kv import ray_kv
from raywei.sources import bucket
from testkit.cluster import call, results, started
from testkit.helpers import (
    MIB,
    assert_same,
    cli,
    ending,
    leftovers,
    producer,
    publish,
    published,
    save_sharded,
    variables_under,
)
from testkit.peer import identity_of
from testkit.s3 import KEY, SECRET, Relay, s3_server
from tests.cli.test_cli import (
    ray_folder,  # noqa: F401
)
from tests.transfer.test_remote import importer, push

IDENTITY = identity_of(raywei, "in a bucket")
SIZE = 40 * MIB
TENSORS = {
    name: torch.randn(4, SIZE // 32, generator=torch.Generator().manual_seed(len(name)))
    for name in ("up.weight", "down.weight")
}
WRONG = "wrong-secret"
SECRETS = (KEY, SECRET, quote(SECRET, safe=""), WRONG)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A root with one artifact, which is several ranges long."""
    publish(root := tmp_path_factory.mktemp("origin") / "store", TENSORS, IDENTITY)
    return root


@pytest.fixture(scope="module")
def pushed(s3, origin):
    push("--all", "--root", origin, "--to", s3.uri("pushed"))
    return "pushed"


@pytest.fixture(scope="module")
def mirror(s3, tmp_path_factory):
    s3.upload(save_sharded(tmp_path_factory.mktemp("model"), TENSORS), "mirror")
    return "mirror"


@pytest.fixture(autouse=True)
def no_secret_is_logged_or_stored(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(bucket, "_PAUSES", (0.01, 0.01))
    caplog.set_level(logging.DEBUG, "raywei")
    yield
    assert_discreet(*(logging.Formatter().format(record) for record in caplog.get_records("call")))
    assert_discreet(
        *(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size < MIB)
    )


def assert_discreet(*things):
    assert [(secret, thing) for thing in things for secret in SECRETS if secret in repr(thing)] == []


@pytest.fixture
def fetch(root, monkeypatch):
    def resolve(uri, how="require", seconds=600.0, **options):
        monkeypatch.setenv("RAYWEI_REMOTE", uri)
        resolution = importer(root, how, wait=raywei.WaitPolicy(seconds)).resolve(IDENTITY, **options)
        assert_discreet(resolution.report)
        assert leftovers(root) == []
        return resolution

    return resolve


def test_what_was_pushed_is_imported_and_what_was_not_is_a_miss(s3, pushed, fetch):
    assert ending(fetch(s3.uri("elsewhere"))) == ("canonical_fallback", "remote_miss")
    resolution = fetch(s3.uri(pushed))
    assert ending(resolution) == ("remote_import", None)
    assert_same(resolution.lease.tensors, TENSORS)
    assert_discreet(*(s3.read(path) for path in s3.paths(pushed) if path.endswith(".json")))


def test_wrong_keys_are_named_as_the_cause_everywhere(s3, origin, pushed, mirror, fetch):
    wrong = s3.uri(pushed, WRONG)
    result = push("--all", "--root", origin, "--to", wrong, code=1)
    assert result["pushed"][0]["error"]["code"] == "remote_auth_failed"
    with pytest.raises(ValueError, match="s3://models/mirror was refused") as caught:
        raywei.load(s3.uri(mirror, WRONG))
    assert_discreet(result, caught.getrepr(style="native"), str(caught.value))
    assert ending(fetch(wrong)) == ("failed", "remote_auth_failed")
    assert ending(fetch(wrong, "try", producer=producer(TENSORS, IDENTITY))) == ("local_production", None)


def test_a_truncated_object_is_refused_and_the_next_push_replaces_it(s3, origin, root, fetch):
    push("--all", "--root", origin, "--to", uri := s3.uri("truncated"))
    (path,) = (path for path in s3.paths("truncated") if path.endswith(".safetensors"))
    s3.write(path, s3.read(path)[: SIZE // 2])
    assert (ending(fetch(uri)), published(root)) == (("canonical_fallback", "remote_artifact_invalid"), [])
    assert push("--all", "--root", origin, "--to", uri)["pushed"][0]["uploaded"]
    assert (ending(fetch(uri)), path in s3.paths("truncated")) == (("remote_import", None), False)


@pytest.mark.parametrize(("then", "code"), [("hang", "remote_timeout"), ("refuse", "remote_unavailable")])
def test_a_server_that_stops_halfway_ends_the_import_and_then_the_producer_runs(s3, pushed, root, fetch, then, code):
    with Relay(s3, SIZE // 2, then) as relay:
        made = fetch(s3.uri(pushed, port=relay.port), "try", 2.0, producer=producer(TENSORS, IDENTITY))
    assert [attempt.failure.code for attempt in made.report.attempts if attempt.stage == "remote"] == [code]
    assert (made.report.outcome, relay.sent > SIZE // 2) == ("local_production", True)


def test_a_dropped_connection_costs_only_its_range(s3, pushed, fetch):
    with Relay(s3, SIZE // 2, "drop") as relay:
        assert_same(fetch(s3.uri(pushed, port=relay.port)).lease.tensors, TENSORS)
    assert (relay.faults >= 1, relay.sent < 1.5 * SIZE) == (True, True)


def test_a_push_that_is_cut_off_leaves_no_marker(s3, origin, fetch, monkeypatch):
    with Relay(s3) as relay:
        monkeypatch.setattr(bucket, "count_transfer", lambda *_: relay.close())
        result = push("--all", "--root", origin, "--to", s3.uri("cut", port=relay.port), code=1)
    assert result["pushed"][0]["error"]["code"] == "remote_unavailable"
    assert ending(fetch(s3.uri("cut"))) == ("canonical_fallback", "remote_miss")


def test_a_mirror_is_known_by_its_version_and_a_warm_start_survives_its_outage(s3, tmp_path, caplog):
    s3.upload(save_sharded(tmp_path / "model", before := {"a": torch.zeros(4), "b": torch.zeros(4)}), "changing")
    with Relay(s3) as relay:
        assert_same(raywei.load(uri := s3.uri("changing", port=relay.port)).tensors, before)
        s3.upload(save_sharded(tmp_path / "model", after := {"a": torch.ones(4), "b": torch.ones(4)}), "changing")
        assert_same(raywei.load(uri).tensors, after)
    lease = raywei.load(uri)
    assert (lease.report.outcome, "what it last saw" in caplog.text) == ("local_hit", True)
    assert_same(lease.tensors, after)
    with pytest.raises(raywei.HostWeightError, match="cannot be downloaded") as caught:
        raywei.load(uri, dtype="fp16")
    assert caught.value.failure.code == "remote_unavailable"


PLAN = {"up": "colwise", "down": "colwise"}


def start_rank(folder, uri, remote, rank):
    os.environ.update(variables_under(folder), RAYWEI_REMOTE=remote)
    split = {"tp_size": 2, "tp_rank": rank % 2, "tp_plan": PLAN, "cohort": raywei.Cohort("replica", rank, 4)}
    with raywei.compile_cache("kernels") as cache:
        if not cache.adopted_files and rank == 0:
            (folder / "triton").mkdir(parents=True)
            (folder / "triton/kernel").write_text("compiled")
    lease = raywei.load(uri, dtype="bf16", mode="required", **split)
    assert_same(lease.tensors, {name: tensor.chunk(2)[rank % 2].bfloat16() for name, tensor in TENSORS.items()})
    return lease.provenance.provider_id, cache.adopted_files


def run_cohort(cluster, monkeypatch, uri, remote):
    for name in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(cluster.folder / name / "cache"))
        cluster.add(name)
    ranks = [node.start_rank() for node in cluster.nodes for _ in range(2)]
    seen = results([call(one, start_rank, cluster.folder / f"rank{n}", uri, remote, n) for n, one in enumerate(ranks)])
    assert_discreet(ray_kv.items(""))
    return seen


def test_a_new_cluster_starts_from_the_bucket_and_each_byte_is_fetched_once(s3, mirror, tmp_path, monkeypatch):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    with Relay(s3) as source, started(tmp_path / "old") as cluster:
        uri = s3.uri(mirror, port=source.port)
        assert {provider for provider, _ in run_cohort(cluster, monkeypatch, uri, "")} == {None, "ray"}
        options = "--dtype", "bf16", "--tp", 2, "--tp-plan", tmp_path / "plan.json", "--address", cluster.address
        done = cli("prewarm", uri, *options, "--push", "--json", env=os.environ | {"RAYWEI_REMOTE": s3.uri("fleet")})
        assert [one["uploaded"] for one in json.loads(done.stdout)["pushed"]] == [True, True], done.stderr
        rest = cli("push", "--all", "--to", s3.uri("fleet"), "--address", cluster.address, "--json")
        assert sorted(one["uploaded"] for one in json.loads(rest.stdout)["pushed"]) == [False, False, True], rest.stderr
        assert_discreet(done.stdout, done.stderr, rest.stdout, rest.stderr)
    assert SIZE < source.sent < 1.05 * SIZE
    assert list(tmp_path.glob("old/*/cache/**/*.safetensors")) == []
    for folder, _, _ in os.walk(tmp_path / "old"):
        os.chmod(folder, 0o700)
    shutil.rmtree(tmp_path / "old")

    with Relay(s3) as source, Relay(s3) as remote, started(tmp_path / "new") as cluster:
        seen = run_cohort(cluster, monkeypatch, s3.uri(mirror, port=source.port), s3.uri("fleet", port=remote.port))
    assert ({provider for provider, _ in seen}, [files for _, files in seen]) == ({"object-store", "ray"}, [1] * 4)
    assert (source.sent < MIB, SIZE / 2 < remote.sent < 1.05 * SIZE / 2) == (True, True)
