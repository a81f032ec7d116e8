"""The store and the remote store that a release wrote open whole."""

import tarfile
from unittest import mock

import pytest
from huggingface_hub import constants

import raywei
from testkit.fake_hub import FakeHub
from testkit.helpers import published
from tests.commands import command
from tests.compatibility import stores

# A release's artifacts of these kinds may be wrong, so their keys have changed. docs/operations.md lists them.
REKEYED = {"0f66853": ("model with a LoRA", "pipeline with a LoRA")}


@pytest.fixture(autouse=True)
def unpacked(release, tmp_path):
    """The release's store becomes this test's root."""
    with tarfile.open(release / "stores.tar.xz") as archive:
        archive.extractall(
            tmp_path, filter=lambda member, _: member.replace(uid=None, gid=None, uname=None, gname=None)
        )


@pytest.fixture(params=["local_hit", "remote_import"])
def found_as(request, tmp_path, monkeypatch):
    """For an import, the root is new and the release's remote store stands behind it."""
    if request.param == "remote_import":
        monkeypatch.setenv("RAYWEI_ROOT", str(tmp_path / "new"))
        monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "remote"))
    return request.param


@pytest.mark.parametrize("kind", stores.LOADS)
def test_each_load_finds_its_artifacts_unless_they_may_be_wrong(release, recorded, tmp_path, found_as, kind):
    found = [stores.summary(one) for one in stores.LOADS[kind](tmp_path / "sources", mode="required")]
    artifacts = recorded("artifacts")
    if kind in REKEYED[release.name]:
        assert {(outcome, key in artifacts["listed"]) for outcome, key, _ in found} == {("local_production", False)}
    else:
        assert found == [(found_as, *artifact) for artifact in artifacts["loads"][kind]]


def test_a_hub_model_loads_offline_from_what_the_release_remembered(recorded, tmp_path):
    artifacts = recorded("artifacts")
    with (
        FakeHub.reached_at(artifacts["hub"]),
        mock.patch.multiple(constants, HF_HUB_OFFLINE=True, HF_HUB_CACHE=str(tmp_path / "empty")),
    ):
        found = stores.summary(stores.load_from_hub(mode="required"))
    assert found == ("local_hit", *artifacts["loads"]["from the Hub"][0])


def test_the_compile_cache_is_adopted(recorded, tmp_path, found_as):
    with stores.compile_cache(tmp_path / "compilers") as cache:
        assert (cache.identity.key, cache.adopted_files) == (recorded("artifacts")["compile cache"], 1)
        assert (tmp_path / "compilers/own/kernel.so").read_bytes() == stores.KERNEL


def test_every_artifact_is_sound_and_keeps_its_name_and_pin(recorded):
    listed = recorded("artifacts")["listed"]
    assert {row["key"]: row["state"] for row in command("verify")["artifacts"]} == dict.fromkeys(listed, "sound")
    assert {
        row["key"]: {name: row[name] for name in listed[row["key"]]} for row in command("ls")["artifacts"]
    } == listed


def test_every_artifact_imports_by_its_key(recorded, tmp_path, monkeypatch):
    keys = sorted(recorded("artifacts")["listed"])
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "remote"))
    assert raywei.prewarm(keys=keys, root=tmp_path / "new").ok
    assert published(tmp_path / "new") == keys


def test_the_policy_and_the_pins_hold(recorded, root):
    (policy,) = command("policy")["domains"]
    expected = stores.POLICY | {"eviction": "lru", "keep_free_fraction": 0.03}
    assert {name: policy[name] for name in expected} == expected
    command("evict", "--all")
    assert published(root) == sorted(key for key, _ in recorded("artifacts")["loads"]["tensors with TP"])
