"""Publishing, with no Ray."""

import codecs
import gc
import json
import os
import shutil
import socket
from pathlib import Path

import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import raywei
from raywei.publishing import api, assembly
from raywei.settings import read_settings
from raywei.sources.checkpoint import open_uri
from raywei.sources.uris import Uri
from raywei.store.metadata_cache import MetadataCache
from raywei.store.paths import StorePaths
from raywei.transfer import names, old_versions
from testkit.helpers import assert_same, exit_code, fork, llama, published, save, save_sharded
from tests.commands import command


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/raywei-downloads"


def weights(step):
    return {"w": torch.arange(12.0).view(3, 4) + step, "b": torch.tensor(step)}


def loaded(source, **options):
    with raywei.load(source, mode="required", **options) as lease:
        return {name: tensor.clone() for name, tensor in lease.tensors.items()}


def numbers(name="policy"):
    return [(version.number, version.is_current) for version in raywei.versions(name)]


def test_a_name_follows_publishing_and_promoting():
    first = raywei.publish("policy", weights(1), labels={"step": numpy.int64(100), "note": "naïve 007"})
    raywei.publish("policy", weights(2))
    third = raywei.publish("policy", weights(3), promote=False)
    assert (first.uri, first.size, first.labels) == ("raywei://policy@1", 56, {"step": "100", "note": "naïve 007"})
    assert not third.is_current
    assert numbers() == [(1, False), (2, True), (3, False)]
    assert_same(loaded("raywei://policy"), weights(2))
    assert_same(loaded(third.uri), weights(3))
    assert_same(loaded("raywei://policy", revision="1"), weights(1))
    assert raywei.promote("policy", 1) == first
    assert_same(loaded(" RAYWEI://policy/ "), weights(1))


def test_the_trainer_may_change_its_weights_at_once():
    state = weights(1)
    raywei.publish("policy", state)
    state["w"].zero_()
    assert_same(loaded("raywei://policy"), weights(1))


def test_any_tensor_comes_back_as_it_was(monkeypatch):
    monkeypatch.setattr(assembly, "FILE_BYTES", 40)
    base = torch.arange(24.0).view(4, 6)
    state = {"base": base, "tied": base, "t": base.T, "row": base[1], "none": torch.empty(0, 3)}
    state |= {"flag": torch.tensor([True]), "fp8": base.to(torch.float8_e4m3fn), "名": torch.nn.Parameter(base + 1)}
    raywei.publish("model.pt", state)
    assert_same(loaded("raywei://model.pt"), {name: tensor.detach() for name, tensor in state.items()})


@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_a_version_loads_in_any_layout_as_its_source_does(tmp_path, mode):
    tensors, config = llama()
    save_sharded(folder := tmp_path / "model", tensors)
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(config).encode())
    raywei.publish("base", folder)
    expected = [loaded(folder, dtype="bf16", tp_size=2, tp_rank=rank) for rank in (0, 1)]
    shutil.rmtree(folder)
    for rank in (0, 1):
        lease = raywei.load("raywei://base", dtype="bf16", tp_size=2, tp_rank=rank, mode=mode)
        assert_same(lease.tensors, expected[rank])


def test_a_version_has_the_small_files_and_nothing_else_of_a_trainers_folder(tmp_path, downloads):
    save(folder := tmp_path / "model", weights(1), config={"a": 1})
    for name, content in {"merges.txt": "", "optimizer.pt": "x", "._config.json": "x", "tokenizer.json": "{}"}.items():
        (folder / name).write_text(content)
    raywei.publish("saved", folder)
    raywei.publish("bare", weights(2), config_from="raywei://saved")
    engine, reader = (open_uri(Uri("raywei://bare"), MetadataCache(None)) for _ in range(2))
    assert sorted(os.listdir(engine.fetch_small())) == ["config.json", "merges.txt", "tokenizer.json"]
    assert os.path.exists(f"{reader.fetch(['model.safetensors'])}/model.safetensors")
    reader.close()
    assert [*downloads.rglob("*.safetensors")] == []  # although the small files are still held


def test_old_versions_go_with_all_that_was_made_from_them(root, downloads):
    def files():
        gc.collect()
        found = [*root.rglob("*"), *downloads.rglob("*")]
        return sum(path.parent.name != "starts" for path in found)  # which has a bound of its own

    counts = []
    for step in range(1, 9):
        raywei.publish("policy", weights(step), keep=numpy.int64(2) if step == 1 else None)
        assert_same(loaded("raywei://policy"), weights(step))
        counts.append(files())
    assert numbers() == [(7, False), (8, True)]
    assert len(published(root)) == 6
    assert counts[-1] == counts[3]
    with pytest.raises(ValueError, match=r"no longer keeps version 1. It has: 7, 8"):
        loaded("raywei://policy@1")


def test_what_is_current_held_or_leased_outlasts_newer_versions(root):
    raywei.publish("policy", weights(1), keep=1)
    api.hold("a rollout", ["raywei://policy@9", "raywei://policy@1", "org/model"], read_settings())
    raywei.publish("policy", weights(2))
    lease = raywei.load("raywei://policy@2")
    raywei.publish("policy", weights(3))
    for step in (4, 5):
        raywei.publish("policy", weights(step), promote=False)
    assert numbers() == [(1, False), (3, True), (5, False)]
    assert lease.identity.key in published(root)
    assert_same(loaded("raywei://policy@1"), weights(1))
    lease.close()
    api.hold("a rollout", [], read_settings())
    raywei.publish("policy", weights(6))
    assert (numbers(), len(published(root))) == ([(6, True)], 2)


def test_eviction_spares_the_current_and_the_newest_versions():
    for step in range(1, 8):
        raywei.publish("policy", weights(step), promote=step == 1)
    command("evict", "--all", "--local")
    for step in (1, 4, 7):
        assert_same(loaded(f"raywei://policy@{step}"), weights(step))
    with pytest.raises(ValueError, match="raywei://policy@3 cannot be read, since no node gives its files"):
        loaded("raywei://policy@3")
    with pytest.raises(ValueError, match="raywei://policy@3 is on no live node"):
        raywei.promote("policy", 3)


def test_publishers_at_once_get_a_version_each():
    children = [
        fork(lambda step=step: raywei.publish("policy", weights(step), labels={"step": step})) for step in range(4)
    ]
    assert [*map(exit_code, children)] == [0] * 4
    assert numbers() == [(1, False), (2, False), (3, False), (4, True)]
    for version in raywei.versions("policy"):
        assert_same(loaded(version.uri), weights(int(version.labels["step"])))


def test_a_killed_publisher_moves_no_name_and_its_parts_go(root, monkeypatch):
    def die_before_the_name_moves():
        api.Registry.change = lambda *_: os._exit(9)
        raywei.publish("policy", weights(2))

    raywei.publish("policy", weights(1))
    assert exit_code(fork(die_before_the_name_moves)) == 9
    assert (numbers(), len(published(root))) == ([(1, True)], 4)
    monkeypatch.setattr(old_versions, "_UNFINISHED_SECONDS", 0)
    assert raywei.publish("policy", weights(2)).number == 2
    assert len(published(root)) == 4


def test_the_remote_store_keeps_names_and_pushed_versions(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "remote"))
    raywei.publish("policy", weights(1), push=True)
    raywei.publish("policy", weights(2), push=True)
    raywei.promote("policy", 1)
    assert [one.uri for one in raywei.versions(root=tmp_path / "listing")] == ["raywei://policy@1", "raywei://policy@2"]
    assert_same(loaded("raywei://policy", root=tmp_path / "new"), weights(1))
    assert raywei.publish("policy", weights(3), root=tmp_path / "newer").number == 3


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("raywei://polcy", {}, "Nothing is published as raywei://polcy .* no Ray cluster. Did you mean policy"),
        ("raywei://policy@2", {}, "raywei://policy has no version 2. It has: 1"),
        ("raywei://policy@v1", {}, "A version is a number"),
        ("raywei://policy@1", {"revision": "2"}, "names no version of raywei://policy@1"),
        ("raywei://policy", {}, "has no current version"),
        ("raywei://policy@1", {"subfolder": "unet"}, "raywei://policy@1/unet does not exist"),
        ("raywei://../policy", {}, "A published name is"),
    ],
)
def test_a_bad_uri_is_refused_with_its_cause(source, options, message):
    raywei.publish("policy", weights(1), promote=False)
    with pytest.raises(ValueError, match=message):
        raywei.load(source, **options)


@pytest.mark.parametrize(
    ("name", "model", "options", "message"),
    [
        ("org/policy", weights(1), {}, "A published name is"),
        ("policy", {}, {}, "nothing to publish"),
        ("policy", [1], {}, "not a list"),
        ("policy", {"model": weights(1)}, {}, "model is a dict"),
        ("policy", {"w": torch.empty(2, device="meta")}, {}, "w has no values"),
        ("policy", {"w": torch.eye(2).to_sparse()}, {}, "safetensors cannot hold"),
        ("policy", Path("/absent/model"), {}, "does not exist"),
        ("policy", weights(1), {"keep": 0}, "keep must be from 1 to 256"),
        ("policy", weights(1), {"labels": {"a": "x" * 3000}}, "past the limit"),
        ("policy", weights(1), {"push": True}, "no remote store"),
        ("policy", weights(1), {"tokenizer": "org/model"}, "must be a tokenizer"),
    ],
)
def test_bad_input_publishes_nothing(root, name, model, options, message):
    with pytest.raises(ValueError, match=message):
        raywei.publish(name, model, **options)
    assert raywei.versions() == []
    assert not published(root)


def test_the_commands(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"v{step}", weights(step))
    assert "Nothing is published" in command("versions", "--text")
    assert "Published raywei://policy@1" in command("publish", "policy", tmp_path / "v1", "--text")
    second = command("publish", "policy", tmp_path / "v2/model.safetensors", "--no-promote", "--label", "lr=a=1e-3")
    assert (second["version"]["labels"], second["version"]["is_current"]) == ({"lr": "a=1e-3"}, False)
    assert "has no version 3" in command("promote", "policy", 3, code=2)["error"]["message"]
    command("promote", "policy", 2)
    assert [one["is_current"] for one in command("versions", "policy")["versions"]] == [False, True]
    assert "lr=a=1e-3" in command("versions", "--text")
    assert_same(loaded("raywei://policy"), weights(2))


def test_a_files_metadata_is_kept(tmp_path):
    """diffusers keeps a LoRA's alpha there, and torchao how its tensors are put together."""
    metadata = {"format": "pt", "lora_adapter_metadata": '{"lora_alpha": 32}'}
    save_file(weights(1), tmp_path / "style.safetensors", metadata)
    raywei.publish("style", tmp_path / "style.safetensors")
    raywei.publish("copy", "raywei://style")
    folder = open_uri(Uri("raywei://copy"), MetadataCache(None))
    assert safe_open(f"{folder.fetch([''])}/model.safetensors", "pt").metadata() == metadata


@pytest.mark.parametrize(("marks", "trainer"), [({"ds_numel": 6}, "ZeRO-3"), ({"_fsdp_flattened": True}, "FSDP1")])
def test_a_model_whose_parameters_are_elsewhere_is_refused(marks, trainer):
    model = torch.nn.Linear(2, 3)
    model.weight.data = torch.empty(0)
    vars(model.weight).update(marks)
    with pytest.raises(ValueError, match=f"weight is sharded by .*{trainer}"):
        raywei.publish("policy", model)


def test_a_process_that_misses_its_cluster_moves_no_name(monkeypatch):
    raywei.publish("policy", weights(1))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAYWEI_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        for move in (lambda: raywei.publish("policy", weights(2)), lambda: raywei.promote("policy", 1)):
            with pytest.raises(raywei.HostWeightError, match="does not reach the Ray cluster at 127"):
                move()
        assert_same(loaded("raywei://policy"), weights(1))
    assert numbers() == [(1, True)]


def test_a_record_that_comes_late_takes_no_newer_version_away(root, tmp_path):
    for step in (1, 2, 3):
        raywei.publish("policy", weights(step), root=tmp_path / "late")
    raywei.publish("policy", weights(4))
    late, own = (names.on_disk(StorePaths(str(one)), "policy") for one in (tmp_path / "late", root))
    merged = names.merged(late, own)
    assert merged == names.merged(own, late) == names.merged(merged, own) == names.merged(late, merged)
    assert (merged.current, merged.last, merged.versions) == (1, 3, [*late.versions[1:], *own.versions])


def test_a_numa_domain_has_the_names_of_its_roots_other_stores(monkeypatch):
    raywei.publish("policy", weights(1))
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")
    assert_same(loaded("raywei://policy"), weights(1))
    assert [one.uri for one in raywei.versions()] == ["raywei://policy@1"]
    assert raywei.publish("policy", weights(2)).number == 2
