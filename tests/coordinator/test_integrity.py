import os
import time

import pytest
import torch

import raywei
from raywei.coordinator import scrubber
from raywei.store import files, scrub, verity
from raywei.store.domain import read_domain
from testkit.helpers import (
    IDENTITY,
    MIB,
    assert_same,
    ending,
    eventually,
    overwrite,
    producer,
    publish,
    runtime,
    weights,
)
from tests.commands import command


def states(*arguments, code=0):
    return [row["state"] for row in command("verify", *arguments, code=code)["artifacts"]]


def test_verify_denies_a_flipped_byte_and_names_who_uses_it(root):
    folder = publish(root)
    assert states() == ["sound"]
    lease = runtime(root).resolve(IDENTITY).lease
    overwrite(folder / "model.safetensors", -1, b"\xff")
    (row,) = command("verify", IDENTITY.key[:4], code=1)["artifacts"]
    assert row["state"] == "corrupt"
    assert f"model.safetensors does not match its checksum. Restart process {os.getpid()}" in row["problem"]
    assert runtime(root).resolve(IDENTITY).report.attempts[0].failure.code == "artifact_denied"
    lease.close()
    assert states(code=1) == ["corrupt"]
    assert_same(runtime(root).resolve(IDENTITY, producer=producer()).lease.tensors, weights())
    assert states() == ["sound"]


def test_the_background_scrub_finds_it_with_no_ray_and_stops_when_told(root):
    folder = publish(root)
    own = runtime(root, integrity=raywei.IntegrityPolicy(background_scrub=True))
    eventually(lambda: (root / "raywei/scrubbed" / IDENTITY.key).exists())
    overwrite(folder / "model.safetensors", -1, b"\xff")
    eventually(lambda: (root / f"deny/{IDENTITY.key}.json").exists())
    assert own.resolve(IDENTITY).lease is None
    command("policy", "--scrub", "none")
    eventually(lambda: not scrubber._threads[own.store.domain.instance_id].is_alive())


def test_the_scrub_keeps_to_its_rate(root, monkeypatch):
    publish(root, {"w": torch.zeros(24 * MIB, dtype=torch.uint8)})
    command("policy", "--scrub", "1MiB/s")
    now = [0.0]
    clock = type("Clock", (), {"monotonic": lambda: now[0], "sleep": lambda s: now.__setitem__(0, now[0] + s)})
    clock.time = time.time
    monkeypatch.setattr(scrubber, "time", clock)
    scrubber._Scrubber(read_domain(str(root)), raywei.settings.Settings(), in_coordinator=False)._go_round()
    assert 24 <= now[0] <= 26


def test_a_scrub_holds_no_lock_and_does_not_blame_a_successor(root):
    publish(root, {"w": torch.zeros(2 * scrub.PIECE_BYTES, dtype=torch.uint8)})
    overwrite(root / "artifacts" / IDENTITY.key / "model.safetensors", -1, b"\xff")
    replaced = []

    def replace(_):
        if not replaced:
            replaced.append(runtime(root).store.cleanup(IDENTITY))
            publish(root)

    scrub.check_files(read_domain(str(root)), IDENTITY.key, replace)
    assert replaced == [None]
    assert_same(runtime(root).resolve(IDENTITY).lease.tensors, weights())


def test_reading_lightly_gives_every_byte(tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(MIB + 5))
    assert b"".join(bytes(piece) for piece in files.read_uncached(str(tmp_path / "file"), 1 << 18)) == data


def test_fs_verity_is_unsupported_where_the_filesystem_lacks_it(root):
    publish(root)
    try:
        verity.require_support(read_domain(str(root)))
        pytest.skip("this filesystem has fs-verity")
    except raywei.HostWeightError:
        level = raywei.ValidationLevel.FS_VERITY
    assert ending(runtime(root, integrity=raywei.IntegrityPolicy(level)).resolve(IDENTITY)) == ("failed", "unsupported")
    assert runtime(root).store.lookup(IDENTITY, validation=level).failure.code == "unsupported"
