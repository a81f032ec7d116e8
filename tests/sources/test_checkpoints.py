"""Checkpoints as people really have them."""

import json
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file

import raywei
from testkit.helpers import assert_same, leftovers, overwrite, published, save, save_sharded, weights

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 269060552\n"


def handmade(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def edit_index(folder, **changes):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: file for name, file in weight_map.items() if file}}))


def test_the_index_alone_decides_which_files_and_tensors_count(tmp_path):
    folder = save_sharded(tmp_path / "model", weights())
    save(folder, {"b": weights()["b"], "a": torch.zeros(1), "unlisted": torch.ones(1)}, SHARD)
    for stray in ("consolidated.safetensors", "model.safetensors", "model-00001-of-00009.safetensors"):
        save(folder, weights(1), stray)
    assert_same(raywei.load(folder).tensors, weights())
    assert_same(raywei.load(folder / INDEX).tensors, weights())
    edit_index(folder, c=None)
    assert sorted(raywei.load(folder).tensors) == ["a", "b"]


def test_the_usual_name_wins_over_other_weight_files(tmp_path):
    torch.save(weights(1), save(tmp_path, weights()) / "pytorch_model.bin")
    for stray in ("adapter_model.safetensors", "model.fp16.safetensors", "._model.safetensors"):
        save(tmp_path, weights(2), stray)
    assert_same(raywei.load(tmp_path).tensors, weights())


def test_a_lone_file_or_a_whole_set_of_shards_needs_no_usual_name_or_index(tmp_path):
    (save(tmp_path / "lone", weights(), "flux1-dev.v2.safetensors") / "training_args.bin").touch()
    assert_same(raywei.load(tmp_path / "lone").tensors, weights())
    assert_same(raywei.load(save_sharded(tmp_path / "set", weights(1), index=None)).tensors, weights(1))


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize(
    ("shard", "index"),
    [
        (".fp16.safetensors", None),
        (".fp16-{:05}-of-00002.safetensors", ".safetensors.index.fp16.json"),
        ("-{:05}-of-00002.fp16.safetensors", ".safetensors.index.fp16.json"),
        ("-{:05}-of-00002.fp16.safetensors", ".safetensors.fp16.index.json"),
        ("-{:05}-of-00002.fp16.safetensors", ".fp16.safetensors.index.json"),
        (".fp16-{:05}-of-00002.safetensors", None),
        ("-{:05}-of-00002.fp16.safetensors", None),
    ],
)
def test_variants_in_every_spelling(tmp_path, stem, shard, index):
    folder = save_sharded(tmp_path / "unet", weights(), stem + "-{:05}-of-00002.safetensors", stem + INDEX[5:])
    save_sharded(folder, weights(1), stem + shard, index and stem + index)
    assert_same(raywei.load(tmp_path, subfolder="unet", variant="fp16").tensors, weights(1))
    assert_same(raywei.load(tmp_path, subfolder="./unet/").tensors, weights())


def test_links_as_in_the_hubs_cache(tmp_path):
    blobs, snapshot = save_sharded(tmp_path / "blobs", weights()), tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for number, blob in enumerate(list(blobs.iterdir())):
        blob.rename(blobs / str(number))
        (snapshot / blob.name).symlink_to(f"../../blobs/{number}")
    assert_same(raywei.load(snapshot).tensors, weights())
    assert list(raywei.load(snapshot / SHARD).tensors) == ["b"]


@pytest.mark.parametrize("name", ["my modèle [v2] 日本", os.fsdecode(b"caf\xe9")])
def test_paths_with_spaces_accents_and_a_tilde(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "plain", weights()).rename(tmp_path / name)
    assert_same(raywei.load(f"~/{name}", root=f"~/{name} store", mode="required").tensors, weights())
    assert len(published(tmp_path / f"{name} store")) == 1


def test_a_relative_path_wins_over_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "org/model", weights())
    assert_same(raywei.load("org/model").tensors, weights())


def test_an_unpadded_file_with_unaligned_scalar_and_empty_tensors(tmp_path):
    header = {"w": entry("F32", [2], 1, 9), "s": entry("U8", [], 0, 1), "e": entry("F32", [0, 3], 1, 1)}
    handmade(tmp_path / "model.safetensors", header, b"\x07" + torch.tensor([1.5, 2.5]).numpy().tobytes())
    expected = {"w": torch.tensor([1.5, 2.5]).half(), "s": torch.tensor(7).byte(), "e": torch.empty(0, 3).half()}
    assert_same(raywei.load(tmp_path, dtype="fp16").tensors, expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin(tmp_path, zipped):
    base = torch.arange(12.0).reshape(3, 4)
    state = {"a": base, "tied": base, "transposed": base.t(), "slice": base[1:], "p": torch.nn.Parameter(base + 1)}
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_same(raywei.load(tmp_path, dtype="bf16").tensors, {name: t.bfloat16() for name, t in state.items()})


def test_sharded_pytorch_model_bin(tmp_path):
    for name, tensor in weights().items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {n: f"{n}.bin" for n in "abc"}}))
    assert_same(raywei.load(tmp_path).tensors, weights())


def test_a_pickle_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin refers to posix\.mkdir"):
        raywei.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def only(folder, name=None, write=None):
    for path in folder.iterdir():
        path.unlink()
    if name:
        write(folder / name)


def truncated_bin(path):
    torch.save(weights(), path)
    os.truncate(path, 500)


def relink(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


FAULTS = {
    f"{SHARD} is missing, and {INDEX} needs it": lambda f: (f / SHARD).unlink(),
    f"{SHARD} is missing: it is shard 2 of 2": lambda f: [(f / name).unlink() for name in (SHARD, INDEX)],
    f"{SHARD} is truncated: it has 100 of": lambda f: os.truncate(f / SHARD, 100),
    f"{SHARD} is truncated: it has 20 bytes, and its header": lambda f: os.truncate(f / SHARD, 20),
    f"{SHARD} is truncated: it has 0 bytes": lambda f: os.truncate(f / SHARD, 0),
    f"{SHARD} has 2 B after its last tensor": lambda f: overwrite(f / SHARD, -1, b"\0\0\0"),
    f"{SHARD} is a Git LFS pointer": lambda f: (f / SHARD).write_text(POINTER),
    f"{INDEX} is a Git LFS pointer": lambda f: (f / INDEX).write_text(POINTER),
    f"{SHARD} is a dangling link to ../blobs/gone": lambda f: relink(f / SHARD),
    f"{SHARD} is not a safetensors file": lambda f: (f / SHARD).write_text("<!DOCTYPE html><title>404</title>"),
    f"{SHARD} is not a plain file": lambda f: [(f / SHARD).unlink(), os.mkfifo(f / SHARD)],
    "past the limit of 100,000,000": lambda f: overwrite(f / SHARD, 0, (100_000_001).to_bytes(8, "little")),
    "past the limit of 64.0 MiB": lambda f: os.truncate(f / INDEX, 65 << 20),
    "b appears twice": lambda f: handmade(f / SHARD, b'{"b":{},"b":{}}'),
    "has a gap before b": lambda f: handmade(f / SHARD, {"b": entry("U8", [1], 1, 2)}, b"xx"),
    "b spans 1 bytes, but its shape needs 2": lambda f: handmade(f / SHARD, {"b": entry("U8", [2], 0, 1)}, b"x"),
    "dtype F6_E2M3": lambda f: handmade(f / SHARD, {"b": entry("F6_E2M3", [4], 0, 3)}, b"xxx"),
    f"{SHARD} lacks z, which {INDEX} says": lambda f: edit_index(f, z=SHARD),
    "'../secret', which is not a file inside": lambda f: edit_index(f, z="../secret"),
    f"{INDEX} cannot be read as JSON": lambda f: (f / INDEX).write_text("{"),
    f"{INDEX} lacks a weight_map": lambda f: (f / INDEX).write_text("[]"),
    f"{SHARD} repeats a": lambda f: [(f / INDEX).unlink(), save(f, weights(), SHARD)],
    "ambiguous: it holds x.safetensors, y.safetensors": lambda f: [
        only(f),
        *(save(f, weights(), f"{n}.safetensors") for n in "xy"),
    ],
    "ambiguous: it holds model-00002": lambda f: [(f / INDEX).unlink(), save(f, weights())],
    "Its variants are: fp16": lambda f: [only(f), save(f, weights(), "model.fp16.safetensors")],
    "name one of: unet, vae": lambda f: [only(f), (f / "unet").mkdir(), (f / "vae").mkdir()],
    "holds no tensors": lambda f: only(f, "model.safetensors", lambda path: handmade(path, {})),
    "pytorch_model.bin is truncated": lambda f: only(f, "pytorch_model.bin", truncated_bin),
    "'epoch' is not a tensor": lambda f: only(f, "pytorch_model.bin", lambda path: torch.save({"epoch": 3}, path)),
    "does not exist": lambda f: [only(f), f.rmdir()],
}


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_checkpoint_is_one_clear_error(tmp_path, root, caplog, cause, mode):
    folder = save_sharded(tmp_path / "model", weights())
    FAULTS[cause](folder)
    with pytest.raises(raywei.HostWeightError) as caught:
        raywei.load(folder, mode=mode)
    assert cause in str(caught.value)
    assert str(folder) in str(caught.value)
    assert caught.value.failure.code == "canonical_source_failed"
    assert published(root) == leftovers(root) == caplog.records == []


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(position=st.integers(0, 190), byte=st.sampled_from(b'0159-.,:"[]{}eFI \0\xff'))
def test_a_mangled_header_reads_as_safetensors_reads_it_or_is_refused(tmp_path, position, byte):
    path = save(tmp_path / "model", weights()) / "model.safetensors"
    overwrite(path, position, bytes([byte]))
    try:
        expected = load_file(path)
    except SafetensorError:
        with pytest.raises(raywei.HostWeightError, match=r"model\.safetensors"):
            raywei.load(path, mode="disabled")
    else:
        assert_same(raywei.load(path, mode="disabled").tensors, expected)


@pytest.mark.parametrize(("shard", "first"), [("{:05}-of-000002", 1), ("{}-of-2", 1), ("{:05}-of-00002", 0)])
def test_shards_with_no_index_are_counted_however_they_are_numbered(tmp_path, shard, first):
    names, tensors = [f"model-{shard.format(first + n)}.safetensors" for n in range(2)], weights()
    save(tmp_path, {"a": tensors["a"]}, names[0])
    with pytest.raises(ValueError, match=f"{names[1]} is missing"):
        raywei.load(tmp_path)
    assert sorted(raywei.load(save(tmp_path, {"b": tensors["b"]}, names[1])).tensors) == ["a", "b"]


def test_an_empty_tensor_with_an_impossible_shape_is_refused(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="damaged header"):
        raywei.load(tmp_path)
