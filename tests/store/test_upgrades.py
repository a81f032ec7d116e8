import json
import os
import shutil

import pytest

import raywei
from testkit.helpers import IDENTITY, assert_same, ending, producer, publish, runtime, save, weights
from tests.commands import command


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*") if path.suffix != ".lock"}


def rewrite(path, **changes):
    content, mode = json.loads(path.read_text()) | changes, path.stat().st_mode
    path.chmod(0o600)
    path.write_text(json.dumps(content, sort_keys=True, separators=(",", ":")))
    path.chmod(mode)


@pytest.mark.parametrize("name", ["domain.json", "domain-policy.json", "raywei/policy.json"])
def test_a_root_of_a_later_format_is_refused_and_left_as_it_is(root, tmp_path, name):
    source = save(tmp_path / "model", weights())
    raywei.load(source).close()
    rewrite(root / name, schema_version=2, novelty=True)
    shutil.rmtree(root / "deny")  # as if that format had no such folder
    before = contents(root)

    with pytest.raises(raywei.HostWeightError, match=r"later format, version 2.*Upgrade raywei"):
        raywei.load(source, mode="required")
    lease = raywei.load(source)
    assert lease.carrier == "private"
    assert_same(lease.tensors, weights())
    assert ending(runtime(root).resolve(IDENTITY, producer=producer())) == ("failed", "domain_unavailable")
    for arguments in (("evict", "--all"), ("verify",), ("policy",)):
        assert "later format" in command(*arguments, code=1)["problems"][0]
    for arguments in (("policy", "--max-store", "1GB"), ("evict", "0000")):
        assert "later format" in command(*arguments, code=1)["error"]["message"]
    assert contents(root) == before


def test_an_artifact_of_a_later_format_is_neither_served_nor_quarantined(root):
    folder = publish(root)
    rewrite(folder / "READY.json", schema_version=2)
    before = contents(folder)
    assert ending(runtime(root).resolve(IDENTITY, producer=producer())) == (
        "canonical_fallback",
        "manifest_incompatible",
    )
    assert [row["state"] for row in command("verify", code=1)["artifacts"]] == ["unchecked"]
    assert (contents(folder), contents(root / "deny"), contents(root / "quarantine")) == (before, {}, {})


def test_a_version_that_is_only_a_flipped_bit_is_rebuilt(root):
    rewrite(publish(root) / "manifest.json", schema_version=3)
    assert ending(runtime(root).resolve(IDENTITY, producer=producer())) == ("local_production", None)


def test_a_root_from_before_raywei_had_a_policy_opens_and_does_not_evict(root, tmp_path):
    source = save(tmp_path / "model", weights())
    raywei.load(source).close()
    os.unlink(root / "raywei/policy.json")
    assert raywei.load(source).report.outcome == "local_hit"
    assert command("policy")["domains"][0]["eviction"] == "none"
