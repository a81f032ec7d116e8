"""Damage that comes between an artifact's validation and its mapping, as while a load waits for plasma."""

import torch

import raywei
from raywei.store import files
from raywei.store.artifact import Artifact
from testkit.helpers import IDENTITY, assert_same, producer, publish, runtime, scripted, weights


def test_a_file_that_is_cut_short_after_its_scan_is_rebuilt(root, monkeypatch):
    path, map_files = publish(root) / "model.safetensors", Artifact.map_files

    def cut_and_map(artifact, *arguments):
        monkeypatch.setattr(Artifact, "map_files", map_files)
        (short := root / "short").write_bytes(path.read_bytes()[:100])
        path.parent.chmod(0o755)
        short.chmod(0o444)
        short.rename(path)
        return artifact.map_files(*arguments)

    monkeypatch.setattr(Artifact, "map_files", cut_and_map)
    resolution = runtime(root).resolve(IDENTITY, producer=producer())
    assert resolution.report.outcome == "local_production"
    assert_same(resolution.lease.tensors, weights())


def test_a_load_never_maps_a_new_copy_by_the_index_of_a_deleted_one(root, monkeypatch):
    tensors = {"a": torch.zeros(64), "b": torch.ones(64)}
    folder, map_files = publish(root, tensors), Artifact.map_files

    def in_another_order(writer):
        specs = [raywei.TensorWriteSpec(name, (64,), torch.float32) for name in "ba"]
        with writer.open_tensor_file("model.safetensors", specs) as file:
            for name in "ba":
                file.write_tensor(name, tensors[name])

    def replace_and_map(artifact, *arguments):
        monkeypatch.setattr(Artifact, "map_files", map_files)
        files.remove_tree(str(folder))
        assert runtime(root).resolve(IDENTITY, producer=scripted(in_another_order)).lease
        return artifact.map_files(*arguments)

    monkeypatch.setattr(Artifact, "map_files", replace_and_map)
    assert_same(runtime(root).resolve(IDENTITY, producer=producer(tensors)).lease.tensors, tensors)
    assert list(root.glob("deny/*")) == list(root.glob("quarantine/*")) == []
