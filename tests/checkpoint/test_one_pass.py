"""A folder is read once, for its digest and its bytes together."""

import json
import os
import shutil

import pytest
import torch

import raywei
from raywei.checkpoint import one_pass, streaming
from raywei.checkpoint.producer import CheckpointProducer
from raywei.common import progress
from raywei.common.deadline import Deadline
from raywei.contracts.failures import unavailable
from raywei.runtime.request import ResolveRequest
from raywei.sources import local
from raywei.sources.readers import SafetensorsReader
from testkit.helpers import (
    assert_same,
    eventually,
    exit_code,
    fork,
    leftovers,
    overwrite,
    published,
    save,
    save_sharded,
    weights,
)


@pytest.fixture
def passes(monkeypatch):
    """Returns how often a folder's weight files have been read since it was last asked."""
    sizes, read_at, hash_file = [], SafetensorsReader._read_at, local.hash_file

    def counted_read(self, position, into):
        sizes.append(len(into))
        read_at(self, position, into)

    def counted_hash(file, *arguments):
        sizes.append(os.fstat(file.fileno()).st_size)
        return hash_file(file, *arguments)

    def count(folder):
        total, sizes[:] = sum(sizes), []
        return total / sum(path.stat().st_size for path in folder.glob("*.safetensors"))

    monkeypatch.setattr(SafetensorsReader, "_read_at", counted_read)
    monkeypatch.setattr(local, "hash_file", counted_hash)
    return count


def test_one_pass_gives_the_artifacts_that_two_give(tmp_path, root, monkeypatch, passes):
    tensors = {f"{name}.weight": torch.randn(8, 12) for name in "abcdefg"}
    folder, options = save_sharded(tmp_path / "model", tensors), {"dtype": "fp16", "tp_size": 2, "mode": "required"}
    options["tp_plan"] = {"a": 0, "b": 1, "f": 1}
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    for left_out in ("c.weight", "g.weight"):  # which must still be hashed
        del index["weight_map"][left_out]
    path.write_text(json.dumps(index))
    monkeypatch.setattr(one_pass, "THREADS", 2)
    for name, value in {"CORES": 2, "_SMALL_BYTES": 0, "WINDOW_BYTES": 128, "FILE_BYTES": 300}.items():
        monkeypatch.setattr(streaming, name, value)
    once = [raywei.load(folder, tp_rank=rank, **options) for rank in (0, 1)]
    assert (passes(folder), once[0].report.outcome, leftovers(root)) == (1, "local_production", [])
    assert sorted(published(root)) == sorted(lease.identity.key for lease in once)
    monkeypatch.setenv("RAYWEI_REMOTE", (tmp_path / "remote").as_uri())  # which may have the artifacts
    twice = [raywei.load(folder, tp_rank=rank, root=tmp_path / "other", **options) for rank in (0, 1)]
    assert passes(folder) > 1
    assert [lease.manifest for lease in once] == [lease.manifest for lease in twice]
    assert len(once[0].manifest.files) > 2


def test_a_prewarm_and_a_cohort_read_once(tmp_path, passes):
    folder = save_sharded(tmp_path / "model", weights())
    assert (raywei.prewarm(folder).ok, passes(folder)) == (True, 1)
    listeners, copy = progress._listeners.get(), shutil.copytree(folder, tmp_path / "copy")
    raywei.load(copy, dtype="fp16", mode="required", cohort=raywei.Cohort("alone", 0, 1))
    assert (passes(copy), progress._listeners.get()) == (1, listeners)


def test_what_may_be_a_copy_is_only_hashed(tmp_path, monkeypatch):
    raywei.load(folder := save_sharded(tmp_path / "model", weights())).close()
    monkeypatch.setattr(streaming, "Converter", lambda: pytest.fail("it was converted"))
    assert raywei.load(shutil.copytree(folder, tmp_path / "copy")).report.outcome == "local_hit"


def test_drafts_of_an_artifact_that_exists_are_dropped(tmp_path, root):
    raywei.load(folder := save(tmp_path / "model", weights())).close()
    shutil.rmtree(next(root.rglob("sources")))
    assert (raywei.load(folder).report.outcome, len(published(root)), leftovers(root)) == ("local_hit", 1, [])


def test_a_shard_that_changes_after_its_turn_publishes_nothing(tmp_path, root, monkeypatch):
    folder, read = save_sharded(tmp_path / "model", weights()), SafetensorsReader.read

    def overwriting(self, *arguments):
        if "00002-of" in self._file.name:
            overwrite(folder / "model-00001-of-00002.safetensors", -1, b"\x01")
        read(self, *arguments)

    monkeypatch.setattr(SafetensorsReader, "read", overwriting)
    with pytest.raises(ValueError, match="changed while it was being read"):
        raywei.load(folder)
    assert published(root) == leftovers(root) == []


def test_a_failure_of_the_store_in_the_pass_leaves_the_ordinary_way(tmp_path, root, monkeypatch):
    def failing(*_):
        raise unavailable("There is no room.")

    monkeypatch.setattr(one_pass, "OutputFiles", type("Full", (one_pass.OutputFiles,), {"writing": failing}))
    assert_same(raywei.load(save_sharded(tmp_path / "model", weights()), mode="required").tensors, weights())
    assert (len(published(root)), leftovers(root)) == (1, [])


@pytest.mark.parametrize(("owner", "step"), [(CheckpointProducer, "note_layout"), (ResolveRequest, "look_up")])
def test_other_ranks_leave_the_election_to_the_one_that_has_the_drafts(tmp_path, monkeypatch, owner, step):
    """A rank arrives just after the last byte was hashed, or once the drafts are finished."""
    folder, (reading, writing) = save(tmp_path / "model", weights()), os.pipe()
    real, pause = getattr(owner, step), Deadline.pause

    def winner():
        def late(*arguments):
            (tmp_path / "hashed").touch()
            os.read(reading, 1)
            return real(*arguments)

        monkeypatch.setattr(owner, step, late)
        assert raywei.load(folder, mode="required").report.outcome == "local_production"

    process = fork(winner)
    eventually((tmp_path / "hashed").exists)
    monkeypatch.setattr("raywei.runtime.cluster_store._HEAD_START_SECONDS", 60)
    monkeypatch.setattr(Deadline, "pause", lambda *arguments: os.write(writing, b"x") and pause(*arguments))
    monkeypatch.setattr(streaming, "Converter", lambda: pytest.fail("it was converted again"))
    try:
        assert_same(raywei.load(folder, mode="required").tensors, weights())
    finally:
        os.write(writing, b"x")
        assert exit_code(process) == 0
        os.close(reading)
        os.close(writing)
