"""Validation, denial, quarantine, permissions, capacity and inspection."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
import torch

import raywei
from raywei.store import files, mounts
from testkit.helpers import (
    FULL,
    IDENTITY,
    MANIFEST,
    MIB,
    assert_same,
    ending,
    exit_code,
    fork,
    leftovers,
    overwrite,
    producer,
    publish,
    published,
    python,
    run,
    runtime,
    weights,
)
from testkit.peer import identity_of

CHECKSUMS = {"integrity": raywei.IntegrityPolicy(FULL)}
OTHER = identity_of(raywei, "other")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_layout_is_the_contracts_whatever_the_umask(root):
    previous = os.umask(0o077)
    try:
        folder = publish(root)
    finally:
        os.umask(previous)
    assert {path.name: mode(path) for path in folder.iterdir()} == dict.fromkeys(
        ["READY.json", "manifest.json", "model.safetensors"], 0o444
    )
    assert (mode(folder), mode(root), mode(root / "artifacts"), leftovers(root)) == (0o555, 0o700, 0o700, [])


def resize(path, size):
    path.chmod(0o644)
    os.truncate(path, size)
    path.chmod(0o444)


def replace_text(path, old, new):
    overwrite(path, path.read_bytes().index(old), new)


def link_elsewhere(folder):
    (folder / "model.safetensors").rename(folder.parent.parent / "moved")
    (folder / "model.safetensors").symlink_to(folder.parent.parent / "moved")


def swap_for_another(folder):
    other = publish(folder.parent.parent, weights(1), OTHER)
    other.chmod(0o755)
    for path in other.iterdir():
        path.replace(folder / path.name)


DAMAGE = {
    "truncated": (lambda f: resize(f / "model.safetensors", 100), "checksum_mismatch"),
    "header": (lambda f: replace_text(f / "model.safetensors", b"[3,4]", b"[4,3]"), "manifest_corrupt"),
    "payload missing": (lambda f: (f / "model.safetensors").unlink(), "manifest_corrupt"),
    "marker missing": (lambda f: (f / "READY.json").unlink(), "manifest_corrupt"),
    "extra file": (lambda f: (f / "extra").touch(0o444), "manifest_corrupt"),
    "not json": (lambda f: overwrite(f / "manifest.json", 0, b"\xff"), "manifest_corrupt"),
    "manifest too large": (lambda f: resize(f / "manifest.json", 65 * MIB), "manifest_corrupt"),
    "manifest edited": (
        lambda f: replace_text(f / "manifest.json", b'data":{},"ide', b'data":[],"ide'),
        "checksum_mismatch",
    ),
    "unknown format": (lambda f: replace_text(f / "READY.json", b'version":1', b'version":0'), "manifest_incompatible"),
    "another artifact": (swap_for_another, "manifest_incompatible"),
    "writable": (lambda f: (f / "model.safetensors").chmod(0o664), "manifest_corrupt"),
    "hard link": (lambda f: os.link(f / "model.safetensors", f.parent.parent / "twin"), "manifest_corrupt"),
    "symbolic link": (link_elsewhere, "manifest_corrupt"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_artifact_is_denied_quarantined_and_rebuilt(root, damage):
    spoil, code = DAMAGE[damage]
    folder = publish(root)
    folder.chmod(0o755)
    spoil(folder)
    folder.chmod(0o555)

    refused = runtime(root).resolve(IDENTITY)
    assert (refused.report.outcome, refused.report.attempts[0].failure.code) == ("canonical_fallback", code)
    assert str(folder) in refused.report.attempts[0].failure.message
    denial = json.loads((root / "deny" / f"{IDENTITY.key}.json").read_text())
    assert (sorted(denial), denial["reason"]) == (["message", "reason", "schema_version", "stage"], code)

    rebuilt = runtime(root).resolve(IDENTITY, producer=producer())
    assert rebuilt.report.attempts[0].action == "quarantine_then_produce"
    assert_same(rebuilt.lease.tensors, weights())
    assert [path.name.split(".")[:2] for path in root.glob("quarantine/*")] == [[IDENTITY.key, code]]
    assert list(root.glob("deny/*")) == []


def test_a_flipped_byte_needs_the_full_checksum_and_is_then_never_served(root):
    overwrite(publish(root) / "model.safetensors", -1, b"\x7f")
    assert runtime(root).resolve(IDENTITY).report.outcome == "local_hit"
    assert runtime(root, **CHECKSUMS).resolve(IDENTITY).report.attempts[0].failure.code == "checksum_mismatch"
    assert runtime(root).resolve(IDENTITY).report.attempts[0].failure.code == "artifact_denied"


def test_a_denied_artifact_is_rebuilt_only_once_its_leases_are_gone(root):
    folder = publish(root)
    lease, made = runtime(root).resolve(IDENTITY).lease, producer()
    folder.chmod(0o555 | stat.S_ISVTX)
    blocked = runtime(root).resolve(IDENTITY, producer=made)
    assert (ending(blocked), made.runs) == (("canonical_fallback", "active_lease"), 0)
    assert str(os.getpid()) in blocked.report.attempts[-1].failure.message
    assert_same(lease.tensors, weights())
    lease.close()
    assert runtime(root).resolve(IDENTITY, producer=made).report.outcome == "local_production"


def test_a_failed_quarantine_is_reported(root):
    publish(root).chmod(0o555 | stat.S_ISVTX)
    opened = runtime(root)
    (root / "quarantine").rmdir()
    assert ending(opened.resolve(IDENTITY, producer=producer())) == ("failed", "quarantine_failed")


def test_a_failed_publication_is_reported(root):
    opened = runtime(root)
    (root / "artifacts").rmdir()
    assert ending(opened.resolve(IDENTITY, producer=producer())) == ("failed", "publication_failed")
    assert leftovers(root) == []


def test_a_damaged_index_is_worked_out_again(root):
    publish(root)
    (index,) = root.glob("raywei/indexes/*")
    replace_text(index, b"[3,4]", b"[4,3]")
    assert_same(runtime(root).resolve(IDENTITY).lease.tensors, weights())
    shutil.rmtree(root / "raywei")
    assert_same(runtime(root).resolve(IDENTITY).lease.tensors, weights())


def test_a_fault_of_the_machine_denies_nothing(root):
    publish(root)

    def starve():
        import resource

        opened, outcomes = runtime(root, **CHECKSUMS), set()
        lowest = os.open(os.devnull, os.O_RDONLY)
        os.close(lowest)
        for spare in range(8):
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + spare, 1024))
            outcomes.add(ending(opened.resolve(IDENTITY)))
        assert ("canonical_fallback", "domain_unavailable") in outcomes

    assert exit_code(fork(starve)) == 0
    assert runtime(root).resolve(IDENTITY).report.outcome == "local_hit"


@pytest.mark.parametrize("name", [".", "artifacts", "raywei", "domain.json"])
def test_a_store_that_others_can_write_is_untrusted(root, name):
    publish(root)
    (root / name).chmod(0o777)
    assert ending(runtime(root).resolve(IDENTITY)) == ("failed", "domain_unavailable")
    relaxed = raywei.IntegrityPolicy(require_trusted_permissions=False)
    assert runtime(root, integrity=relaxed).resolve(IDENTITY).report.outcome == "local_hit"


def test_a_user_who_is_not_root_can_publish_rebuild_and_remove():
    def lifecycle():
        if os.geteuid() == 0:
            os.setuid(54321)
        root = Path(tempfile.mkdtemp(dir=scratch)) / "store"
        overwrite(publish(root) / "manifest.json", 0, b"?")
        publish(root)
        assert len(list(root.glob("quarantine/*"))) == 1
        assert runtime(root).store.cleanup(IDENTITY) is None
        assert published(root) == leftovers(root) == []

    with tempfile.TemporaryDirectory() as scratch:
        publish(Path(scratch) / "ours")  # also imports what the other user could not read
        os.chmod(scratch, 0o777)
        assert exit_code(fork(lifecycle)) == 0
        if os.geteuid() == 0:
            theirs = runtime(next(Path(scratch).glob("tmp*/store"))).resolve(IDENTITY)
            assert "belongs to user 54321" in theirs.report.attempts[0].failure.message


def test_the_roots_settings_must_be_the_callers(root):
    publish(root)
    mismatched = runtime(root, capacity=raywei.CapacityPolicy(min_free_bytes=1)).resolve(IDENTITY)
    assert ending(mismatched) == ("failed", "domain_policy_mismatch")
    assert "min_free_bytes is 0, not 1" in mismatched.report.attempts[0].failure.message
    for options, code in (
        ({"domain_id": "other"}, "domain_policy_mismatch"),
        ({"storage_class": raywei.StorageClass.TMPFS}, "storage_class_mismatch"),
    ):
        config = raywei.HostWeightRuntimeConfig(
            raywei.RuntimeMode.PREFERRED, raywei.StorageDomainPolicy(root, **options)
        )
        assert ending(raywei.HostWeightRuntime.from_config(config).resolve(IDENTITY)) == ("failed", code)


def test_a_root_of_a_later_format_is_refused_and_left_alone(root):
    publish(root)
    replace_text(root / "domain.json", b'version":1', b'version":2')
    assert ending(runtime(root).resolve(IDENTITY, producer=producer())) == ("failed", "domain_unavailable")
    assert published(root) == [IDENTITY.key]


def test_an_unavailable_domain_is_tried_again(tmp_path):
    (tmp_path / "disk").touch()
    waiting = runtime(tmp_path / "disk/store")
    assert ending(waiting.resolve(IDENTITY)) == ("canonical_fallback", "domain_unavailable")
    (tmp_path / "disk").unlink()
    assert waiting.resolve(IDENTITY, producer=producer()).report.outcome == "local_production"


def test_the_deepest_and_latest_mount_decides(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "2 1 0:2 / /my\\040home rw shared:1 - autofs systemd rw\n"
        "3 2 0:3 / /my\\040home rw shared:2 master:1 - nfs4 server:/home rw\n"
    )
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    assert [mounts.filesystem_type(path) for path in ("/my home/a", "/my home", "/my homework")] == [
        "nfs4",
        "nfs4",
        "ext4",
    ]


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"max_artifact_bytes": MIB}, "artifact_too_large"),
        ({"max_store_bytes": MIB}, "store_limit_exceeded"),
        ({"min_free_bytes": 1 << 60}, "insufficient_capacity"),
    ],
)
def test_capacity_limits(root, limit, code):
    limited = runtime(root, capacity=raywei.CapacityPolicy(**limit))
    assert ending(limited.resolve(IDENTITY, producer=producer({"a": torch.ones(MIB)}))) == ("canonical_fallback", code)
    assert published(root) == leftovers(root) == []


def test_all_that_lies_in_the_root_counts_toward_its_limit(root):
    limited = runtime(root, capacity=raywei.CapacityPolicy(max_store_bytes=MIB, min_free_bytes=1))
    assert limited.resolve(IDENTITY, producer=producer()).lease
    (root / "stranger").write_bytes(bytes(MIB))
    assert ending(limited.resolve(OTHER, producer=producer(identity=OTHER)))[1] == "store_limit_exceeded"
    assert limited.resolve(IDENTITY).report.outcome == "local_hit"


def test_a_manifest_past_the_limit_is_not_published(root, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    resolution = runtime(root).resolve(IDENTITY, producer=producer())
    assert ending(resolution) == ("canonical_fallback", "artifact_too_large")
    assert "manifest.json" in resolution.report.attempts[-1].failure.message
    assert published(root) == leftovers(root) == []


def test_a_really_full_disk_leaves_the_store_clean_and_still_serves(tmp_path):
    code = """
        import contextlib, subprocess, sys, torch, raywei
        from pathlib import Path
        from testkit.helpers import *
        disk, large = Path(sys.argv[1]), identity_of(raywei, "large")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=200", "tmpfs", disk], check=True)
        domain = raywei.StorageDomainPolicy(disk / "store", storage_class=raywei.StorageClass.TMPFS)
        small = raywei.HostWeightRuntime(raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.PREFERRED, domain))
        small.resolve(IDENTITY, producer=producer())

        def fill():
            with contextlib.suppress(OSError):
                (disk / "filler").write_bytes(bytes(8 * MIB))

        def write(writer):
            with writer.open_tensor_file("m.safetensors", [raywei.TensorWriteSpec("a", (MIB,), torch.float32)]) as file:
                fill()
                file.write_tensor("a", torch.ones(MIB))

        print(*ending(small.resolve(large, producer=scripted(write, large))), leftovers(disk / "store"))
        (disk / "filler").unlink()

        def use_up_inodes(writer):  # which no reservation prevents
            producer().write(writer)
            with contextlib.suppress(OSError):
                for number in range(200):
                    (disk / str(number)).touch()

        print(*ending(small.resolve(large, producer=scripted(use_up_inodes, large))), leftovers(disk / "store"))
        fill()
        assert_same(small.resolve(IDENTITY).lease.tensors, weights())
    """
    printed = run(python(code, tmp_path, wrapper=["unshare", "-Urm"])).splitlines()
    assert printed == ["canonical_fallback insufficient_capacity []", "canonical_fallback enospc []"]


def test_inspection_sees_every_state_and_changes_nothing(root):
    overwrite(publish(root) / "manifest.json", 0, b"?")
    publish(root)
    overwrite(publish(root, identity=OTHER) / "model.safetensors", -1, b"\x7f")
    (root / "tmp" / f"{'0' * 64}.left").mkdir()
    store = runtime(root).store

    lease = store.lookup(IDENTITY, validation=MANIFEST).lease
    sound = store.inspect_artifact(IDENTITY, validation=FULL)
    assert (sound.status, sound.manifest, sound.artifact_lock_active, sound.build_lock_active) == (
        "hit",
        lease.manifest,
        True,
        False,
    )
    assert sound.size_bytes == sum(path.stat().st_size for path in (root / "artifacts" / IDENTITY.key).iterdir())
    assert store.inspect_artifact(OTHER, validation=FULL).failure.code == "checksum_mismatch"
    assert store.inspect_artifact(identity_of(raywei, "absent"), validation=FULL).status == "miss"
    assert list(root.glob("deny/*")) == []

    assert store.lookup(OTHER, validation=FULL).status == "invalid"
    domain = store.inspect_domain()
    assert {(entry.artifact_key, entry.state, entry.reason) for entry in domain.inventory} == {
        (IDENTITY.key, "ready", None),
        (IDENTITY.key, "quarantined", "manifest_corrupt"),
        (OTHER.key, "denied", "checksum_mismatch"),
        ("0" * 64, "temporary", None),
    }
    assert domain.store_bytes == sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
