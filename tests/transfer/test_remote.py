"""The remote store, in a shared folder, and users' own providers. What only a real S3 shows is in `system`."""

import hashlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import raywei
from raywei.runtime import providers
from raywei.sources import bucket
from testkit.helpers import (
    IDENTITY,
    assert_same,
    ending,
    leftovers,
    overwrite,
    producer,
    publish,
    published,
    runtime,
    save,
    weights,
)
from testkit.peer import identity_of
from tests.cli.test_cli import (
    invoke,
    ray_folder,  # noqa: F401
)
from tests.compiled.test_compile_cache import node, warnings  # noqa: F401


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "shared 100%"))
    return tmp_path / "shared 100%"


@pytest.fixture(autouse=True)
def no_providers(monkeypatch):
    monkeypatch.setattr(providers, "_registered", {})


def push(*arguments, code=0):
    done = invoke("push", *arguments, "--json")
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)


def importer(root, how="try", mode="preferred", names=("object-store",), **policies):
    return runtime(root, mode, remote=raywei.RemoteImportPolicy(raywei.RemoteOnMiss(how), names), **policies)


def uploaded(remote, pattern="*.safetensors"):
    (path,) = remote.glob(f"uploads/*/{pattern}")
    return path


def test_a_new_root_imports_what_was_pushed_with_its_name(remote, tmp_path):
    made = raywei.load(model := save(tmp_path / "model", weights()), dtype="bf16")
    (first,), (again,) = (push("--model", model)["pushed"] for _ in range(2))
    assert (first["key"], first["name"], first["uploaded"], again["uploaded"]) == (made.identity.key, str(model), 1, 0)

    lease = raywei.load(made.identity, root=tmp_path / "new")
    assert (lease.report.outcome, lease.provenance.provider_id) == ("remote_import", "object-store")
    assert_same(lease.tensors, made.tensors)
    assert [a["name"] for a in json.loads(invoke("ls", "--root", tmp_path / "new", "--json").stdout)["artifacts"]] == [
        str(model)
    ]
    assert raywei.load(model, dtype="bf16", root=tmp_path / "new").report.outcome == "local_hit"


def test_a_prewarm_pushes_every_rank_even_under_require_and_finds_a_key_there(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_REMOTE_ON_MISS", "require")
    model, split = save(tmp_path / "model", {"fc.weight": torch.randn(4, 4)}), {"tp_plan": {"fc": "colwise"}}
    report = raywei.prewarm(model, tp_size=2, push=True, **split)
    assert (report.ok, [one.key for one in report.pushed]) == (True, [identity.key for identity in report.identities])
    lease = raywei.load(model, tp_size=2, tp_rank=1, root=tmp_path / "new", mode="required", **split)
    assert lease.report.outcome == "remote_import"
    (result,) = raywei.prewarm(keys=[report.identities[0].key[:6]], root=tmp_path / "new").results
    assert [(a.identity, a.outcome) for a in result.artifacts] == [(report.identities[0], "remote_import")]


def test_a_prewarm_whose_push_fails_is_not_ok_and_keeps_what_it_made(remote, root, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "_PAUSES", ())
    remote.write_text("a file")
    report = raywei.prewarm(save(tmp_path / "model", weights()), push=True)
    assert (report.ok, report.pushed[0].failure.code, len(published(root))) == (False, "remote_unavailable", 1)


@pytest.mark.parametrize(
    ("how", "mode", "expected", "runs"),
    [
        ("try", "required", ("local_production", None), 1),
        ("require", "preferred", ("canonical_fallback", "remote_miss"), 0),
        ("require", "required", ("failed", "remote_miss"), 0),
    ],
)
def test_a_miss_ends_as_the_policy_says(remote, root, how, mode, expected, runs):
    resolution = importer(root, how, mode).resolve(IDENTITY, producer=(made := producer()))
    assert (ending(resolution), made.runs) == (expected, runs)


def test_a_runtime_whose_policy_is_disabled_asks_no_provider(remote, root, tmp_path):
    publish(root), push("--all")
    assert ending(runtime(tmp_path / "new").resolve(IDENTITY)) == ("canonical_fallback", "producer_unavailable")


def edit_marker(remote, **fields):
    (path,) = remote.glob("ready/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    "a flipped byte": lambda remote: overwrite(uploaded(remote), -1, b"\x55"),
    "a truncated file": lambda remote: uploaded(remote).write_bytes(uploaded(remote).read_bytes()[:-1]),
    "a lost file": lambda remote: uploaded(remote).unlink(),
    "a lost manifest": lambda remote: uploaded(remote, "manifest.json").unlink(),
    "an edited manifest": lambda remote: uploaded(remote, "manifest.json").write_text("{}"),
    "an empty marker": lambda remote: next(remote.glob("ready/*")).write_text(""),
    "a marker that leads outside": lambda remote: edit_marker(remote, upload="../../x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_copy_is_never_served_and_a_push_mends_it(remote, root, tmp_path, caplog, damage):
    publish(root), push("--all"), DAMAGE[damage](remote)
    assert ending(importer(tmp_path / "a", "require").resolve(IDENTITY))[1] == "remote_artifact_invalid"
    assert (published(tmp_path / "a"), leftovers(tmp_path / "a")) == ([], [])
    assert ending(importer(tmp_path / "b").resolve(IDENTITY, producer=producer())) == ("local_production", None)
    assert "--force" in warnings(caplog)[0]

    assert push(IDENTITY.key[:4], *["--force"] * (damage == "a flipped byte"))["pushed"][0]["uploaded"]
    assert_same(importer(tmp_path / "a", "require").resolve(IDENTITY).lease.tensors, weights())


def test_what_has_rotted_here_gets_no_marker_and_is_denied(remote, root):
    overwrite(next(publish(root).glob("*.safetensors")), -1, b"\x55")
    assert push("--all", code=1)["pushed"][0]["error"]["code"] == "checksum_mismatch"
    assert [path for path in remote.rglob("*") if path.is_file()] == []
    assert ending(runtime(root).resolve(IDENTITY))[1] == "producer_unavailable"


def later_manifest(remote):
    data = json.dumps(json.loads(uploaded(remote, "manifest.json").read_text()) | {"schema_version": 2})
    uploaded(remote, "manifest.json").write_text(data)
    marker = json.loads(json.loads(next(remote.glob("ready/*")).read_text())["marker"])
    edit_marker(remote, marker=json.dumps(marker | {"manifest_sha256": hashlib.sha256(data.encode()).hexdigest()}))


def later_layout(remote):
    assert json.loads((remote / "raywei-store.json").read_text()) == {"schema_version": 1}
    (remote / "raywei-store.json").write_text('{"schema_version": 2}')


@pytest.mark.parametrize("upgrade", [later_layout, later_manifest])
def test_a_later_format_is_refused_and_left_as_it_is(remote, root, tmp_path, caplog, upgrade):
    publish(root), push("--all"), upgrade(remote)
    before = sorted(remote.rglob("*"))
    assert ending(importer(tmp_path / "a", "require").resolve(IDENTITY))[1] == "manifest_incompatible"
    assert ending(importer(tmp_path / "a").resolve(IDENTITY, producer=producer())) == ("local_production", None)
    assert "Upgrade raywei" in push("--all", "--force", code=1)["pushed"][0]["error"]["message"]
    assert ("later format" in warnings(caplog)[0], sorted(remote.rglob("*"))) == (True, before)


def test_what_is_corrupt_comes_back_from_the_remote_store_by_verify_or_by_the_next_load(remote, root):
    def verify(*options):
        overwrite(next(folder.glob("*.safetensors")), -1, b"\x55")
        (row,) = json.loads(invoke("verify", *options, "--json").stdout)["artifacts"]
        return row["state"], row["problem"]

    folder = publish(root)
    push("--all")
    for options, state, outcome in (((), "repaired", "local_hit"), (("--no-repair",), "corrupt", "remote_import")):
        assert verify(*options)[0] == state
        with raywei.load(IDENTITY) as lease:
            assert lease.report.outcome == outcome
            assert_same(lease.tensors, weights())
    shutil.rmtree(remote)
    state, problem = verify()
    assert (state, f"has no {IDENTITY.key[:12]}" in problem) == ("corrupt", True)


def test_a_name_that_is_not_text_does_not_spoil_the_copy(remote, tmp_path):
    save(tmp_path / "model", weights()).rename(model := tmp_path / "mod\udce8le")
    identity = raywei.load(model).identity
    push("--all")
    assert raywei.load(identity, root=tmp_path / "new").report.outcome == "remote_import"


def test_an_import_obeys_the_roots_limits(remote, root, tmp_path):
    publish(root), push("--all")
    small = importer(tmp_path / "new", capacity=raywei.CapacityPolicy(max_artifact_bytes=100))
    assert ending(small.resolve(IDENTITY)) == ("canonical_fallback", "artifact_too_large")
    assert leftovers(tmp_path / "new") == []


def test_a_new_cluster_finds_the_latest_compile_cache_and_adds_to_it(remote, root, node, monkeypatch):  # noqa: F811
    monkeypatch.setenv("RAYWEI_REMOTE_ON_MISS", "require")
    for name in "ab":
        with node(name).cache():
            node(name).write(f"triton/{name}")
        push("--all")
    with node("c").cache(root=root.with_name("new")) as cache:
        assert (sorted(node("c").files()), cache.generation) == (["triton/a", "triton/b"], 2)
        node("c").write("triton/c")
    assert cache.generation == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--all"], "Set RAYWEI_REMOTE"),
        (["--to", "/x"], "Say what to push"),
        (["--all", "--to", ""], "is empty"),
        (["--all", "--to", "bucket/folder"], "must be a URI"),
        (["--all", "--to", "ftp://me:hunter22@host/x"], "begins ftp://. Use"),
        (["--all", "--to", "file://folder"], "file:///shared/folder"),
        (["s3://me:hunter/22@bucket/x", "--to", "/x"], "'s3://bucket/x' is not a key"),
        (["ffff", "--to", "/x"], "No artifact's key"),
        (["--model", "absent", "--to", "/x"], "No artifact is named absent"),
    ],
)
def test_a_bad_push_names_the_cause(root, arguments, cause):
    publish(root)
    assert cause in push(*arguments, code=2)["error"]["message"]


@pytest.mark.parametrize(("variable", "value"), [("RAYWEI_REMOTE", "bucket"), ("RAYWEI_REMOTE_ON_MISS", "require")])
def test_a_bad_remote_setting_is_an_error_and_no_fallback(tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match="remote store"):
        raywei.load(save(tmp_path / "model", weights()))


class Provider:
    provider_id = "mine"

    def __init__(self, folder, identity=IDENTITY, tensors=None, during=lambda: None):
        self._producer, self._during, self.fetches = producer(tensors, identity), during, 0
        manifest = (publish(folder, identity=identity) / "manifest.json").read_bytes()
        digests = hashlib.sha256(manifest).hexdigest(), json.loads(manifest)["artifact_content_sha256"]
        self._descriptor = raywei.RemoteArtifactDescriptor(identity, self.provider_id, *digests)

    def probe(self, identity):
        return self._descriptor if identity == self._descriptor.identity else None

    def fetch(self, descriptor, writer):
        self.fetches += 1
        self._during()
        return self._producer.produce(writer)


def test_a_provider_serves_all_who_ask_with_one_fetch_after_the_remote_store_missed(remote, tmp_path):
    raywei.register_provider(mine := Provider(tmp_path / "origin", during=lambda: time.sleep(0.2)))
    with ThreadPoolExecutor(4) as pool:
        leases = list(pool.map(lambda _: raywei.load(IDENTITY), range(4)))
    assert ({lease.provenance.provider_id for lease in leases}, mine.fetches) == ({"mine"}, 1)
    assert_same(leases[0].tensors, weights())
    with pytest.raises(raywei.HostWeightError, match="has no"):
        raywei.load(identity_of(raywei, "other"))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (PermissionError, ("failed", "remote_auth_failed")),
        (FileNotFoundError, ("canonical_fallback", "remote_miss")),
        (TimeoutError, ("canonical_fallback", "remote_timeout")),
        (RuntimeError, ("canonical_fallback", "remote_unavailable")),
    ],
)
def test_a_providers_error_has_its_code_and_no_credentials(root, tmp_path, fault, expected):
    def fail():
        raise fault("GET https://me:hunter22@host/file?signature=hunter22 failed")

    raywei.register_provider(Provider(tmp_path / "origin", during=fail))
    resolution = importer(root, "require", names=("mine",)).resolve(IDENTITY)
    assert (ending(resolution), leftovers(root)) == (expected, [])
    assert "GET https://host/file failed" in resolution.report.attempts[-1].failure.message


def test_a_provider_that_writes_other_bytes_is_refused(root, tmp_path):
    raywei.register_provider(Provider(tmp_path / "origin", tensors=weights(1)))
    assert ending(importer(root, "require", names=("mine",)).resolve(IDENTITY))[1] == "remote_artifact_invalid"
    assert (published(root), leftovers(root)) == ([], [])


def test_a_provider_that_hangs_is_given_up_once_for_all_who_wait_and_leaves_nothing(root, tmp_path):
    raywei.register_provider(mine := Provider(tmp_path / "origin", during=(wake := threading.Event()).wait))
    impatient = importer(root, "require", names=("mine",), wait=raywei.WaitPolicy(1.0))
    with ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(lambda _: ending(impatient.resolve(IDENTITY))[1], range(3)))
    assert (ends, mine.fetches) == (["remote_timeout"] * 3, 1)
    wake.set()
    for thread in threading.enumerate():
        if thread.name == "raywei-outside":
            thread.join()
    assert (published(root), leftovers(root)) == ([], [])
    assert ending(impatient.resolve(IDENTITY)) == ("remote_import", None)


def test_a_cohort_imports_what_it_would_produce_together(remote, root, tmp_path):
    identities = [identity_of(raywei, "split", rank, 2) for rank in range(2)]
    for rank, identity in enumerate(identities):
        publish(tmp_path / "origin", weights(rank), identity)
    push("--all", "--root", tmp_path / "origin")

    def member(rank):
        made = producer(weights(rank), identities[rank], coordination_scope=raywei.CoordinationScope.GROUP_COHORT)
        resolution = importer(root).resolve(identities[rank], producer=made, cohort=raywei.Cohort("c", rank, 2))
        assert_same(resolution.lease.tensors, weights(rank))
        return resolution.report.outcome, made.runs

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [("remote_import", 0)] * 2
        shutil.rmtree(remote / "ready")
        root = tmp_path / "new"
        assert list(pool.map(member, range(2))) == [("local_production", 1)] * 2


def test_an_unknown_or_malformed_provider_is_an_error(root, tmp_path):
    assert ending(importer(root, names=("mine",)).resolve(IDENTITY, producer=producer())) == (
        "failed",
        "invalid_config",
    )
    mine = Provider(tmp_path / "origin")
    for name, given in (("ray", mine), ("a:b", mine), ("mine", Provider), ("mine", "s3://bucket")):
        mine.provider_id = name
        with pytest.raises(ValueError, match="provider"):
            raywei.register_provider(given)
