"""`raywei inspect`, and what `status` and `ls` show, with no cluster."""

import itertools
import os

import pytest
import torch

import raywei
from raywei.runtime import attempt_log
from testkit.helpers import FULL, IDENTITY, exit_code, fork, overwrite, producer, publish, runtime, save, weights
from testkit.peer import identity_of
from tests.terminal import NASTY, SHOWN, answer, invoke, snapshot


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


def test_inspect_shows_identity_tensors_holders_and_origin(root, tmp_path):
    tensors = {f"t{number:02}": torch.ones(2, 3) for number in range(11)} | {NASTY: torch.arange(4)}
    lease = raywei.load(save(tmp_path / "model", tensors), dtype="bf16")
    key = lease.identity.key
    found = answer("inspect", key[:4].upper())
    assert (found["key"], found["name"], found["identity"]) == (key, str(tmp_path / "model"), lease.identity.to_dict())
    assert found["tensors"] == [tensor.semantic_dict() for tensor in lease.manifest.tensors]
    (holder,) = found["holders"]
    assert (holder["root"], holder["state"], [one["pid"] for one in holder["leases"]]) == (
        str(root),
        "ready",
        [os.getpid()],
    )
    assert (holder["origin"]["provider"], holder["origin"]["publication_id"]) == (None, lease.provenance.publication_id)

    text = " ".join(invoke("inspect", key).stdout.split())
    said = ("representation.dtype torch.bfloat16", "12 tensors: 132 B of bfloat16, 32 B of int64", "produced here")
    assert all(words in text for words in (*said, f"{SHOWN} int64 [4]", f"{root} {os.getpid()}", "the other 2"))
    assert ("t10" in text, "t10" in invoke("inspect", key, "--tensors").stdout) == (False, True)


def test_a_key_that_is_absent_or_ambiguous_is_bad_input(root):
    seen = {}
    for identity in (identity_of(raywei, f"model {number}") for number in itertools.count()):
        if (twin := seen.setdefault(identity.key[:4], identity)) is not identity:
            break
    for one in (identity, twin):
        publish(root, identity=one)
    for text, cause in ((identity.key[:4], "begins 2 keys"), ("0" * 20, "No artifact's key"), ("abc", "not a key")):
        result = invoke("inspect", text)
        assert (result.exit_code, cause in result.stderr) == (2, True)
    assert answer("inspect", twin.key[:10])["key"] == twin.key


def test_inspect_shows_what_it_can_of_a_damaged_artifact(root):
    folder = publish(root)
    overwrite(next(folder.glob("*.safetensors")), -1, b"\xff")
    runtime(root, integrity=raywei.IntegrityPolicy(FULL)).resolve(IDENTITY)
    assert "denied (checksum_mismatch)" in invoke("inspect", folder.name).stdout
    overwrite(folder / "manifest.json", 0, b"?")
    result = invoke("inspect", folder.name)
    assert (result.exit_code, "manifest.json cannot be read" in result.stderr, "Holders" in result.stdout) == (
        1,
        True,
        True,
    )


def test_status_says_why_a_start_was_slow(root, tmp_path, monkeypatch):
    model = save(tmp_path / "model", weights())
    for dtype in ("fp16", "bf16", "bf16"):
        key = raywei.load(model, dtype=dtype).identity.key
    starts = answer("status")["domains"][0]["slow_starts"]
    assert [start["outcome"] for start in starts] == ["local_production"] * 2
    assert (starts[0]["key"], starts[0]["name"], starts[0]["pid"]) == (key, str(model), os.getpid())
    assert [step["stage"] for step in starts[0]["steps"]] == ["lookup", "production"]
    assert all("dtype: float16 → bfloat16" in invoke(*command).stdout for command in (["status"], ["inspect", key]))

    monkeypatch.setattr(attempt_log, "_SLOW_HIT_SECONDS", 0)
    raywei.load(model, dtype="bf16")
    assert all(words in invoke("status").stdout for words in ("found it stored", "not connected to Ray"))


def test_a_start_that_left_no_artifact_can_be_inspected_and_only_the_latest_are_kept(root):
    limited = runtime(root, capacity=raywei.CapacityPolicy(max_artifact_bytes=10, min_free_bytes=1024))
    for _ in range(100):
        limited.resolve(identity_of(raywei, "another"))
    limited.resolve(IDENTITY, producer=producer())
    text = invoke("inspect", IDENTITY.key[:8]).stdout
    assert all(words in text for words in ("No store holds it", "gave up on the cache", "max_artifact_bytes"))
    assert len(answer("status")["domains"][0]["slow_starts"]) == 100
    assert "Limits: 10 B an artifact, 1.0 KiB kept free. Eviction: none." in invoke("status").stdout


def test_numa_domains_are_shown(root, tmp_path, monkeypatch):
    publish(root)
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")
    monkeypatch.setenv("RAYWEI_NUMA_NODE", "numa0")
    lease = raywei.load(save(tmp_path / "model", {"w": torch.ones(1 << 16)}))
    listed = {artifact["key"]: artifact["domain_id"] for artifact in answer("ls")["artifacts"]}
    assert listed == {IDENTITY.key: "node", lease.identity.key: "numa0"}
    assert invoke("ls").stdout.splitlines()[-1].split()[-1] == "numa0"
    domains = answer("status")["domains"]
    assert [(d["root"], d["artifacts"][0]["numa_residency"]) for d in domains] == [
        (str(root), None),
        (f"{root}/numa0", 1),
    ]
    assert all(
        words in invoke("status").stdout for words in ("NUMA domain numa0", "100%", "Eviction: lru, to keep 10%")
    )
    assert answer("inspect", lease.identity.key)["holders"][0]["domain_id"] == "numa0"


def test_looking_changes_nothing(root):
    publish(root)
    held = []
    assert exit_code(fork(lambda: held.append(runtime(root).resolve(IDENTITY)))) == 0  # it leaves a dead lease
    for path in (*root.glob("raywei/indexes/*"), *root.glob("locks/*")):
        path.unlink()
    (root / "tmp").rmdir()
    before = snapshot(root)
    assert any(path.parent.name == "leases" for path in before)
    for command in (["ls"], ["status"], ["inspect", IDENTITY.key], ["doctor"]):
        assert (invoke(*command).exit_code, snapshot(root)) == (0, before), command
    assert answer("status")["domains"][0]["leases"] == []
