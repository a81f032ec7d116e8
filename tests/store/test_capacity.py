import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import raywei
from raywei.common.deadline import Deadline
from raywei.store import eviction, files, locks
from raywei.store.domain import read_domain
from testkit.helpers import MIB, ending, leftovers, producer, published, python, run, runtime, save, scripted
from testkit.peer import identity_of, vllm_omni
from tests.commands import command

ROOM_FOR_THREE = raywei.CapacityPolicy(max_store_bytes=3 * MIB + MIB // 2, eviction="lru")


def numbered(number):
    return identity_of(raywei, f"model{number}")


def tensors(number, size=MIB):
    return {"w": torch.full((size,), number, dtype=torch.uint8)}


def get(own, number, size=MIB):
    return own.resolve(numbered(number), producer=producer(tensors(number, size), numbered(number)))


def stored(root):
    return [number for number in range(20) if numbered(number).key in published(root)]


def test_ten_artifacts_cycle_through_room_for_three_while_some_are_leased(root):
    own = runtime(root, capacity=ROOM_FOR_THREE)
    kept = {0: get(own, 0).lease.tensors["w"], 1: get(own, 1).lease.tensors["w"]}
    for number in [*range(2, 10)] * 2:
        with get(own, number).lease as lease:
            assert lease.report.outcome == "local_production"
            assert torch.equal(lease.tensors["w"], tensors(number)["w"])
        assert stored(root) == [0, 1, number]
        assert files.tree_size(str(root)) <= ROOM_FOR_THREE.max_store_bytes
    assert all(torch.equal(tensor, tensors(number)["w"]) for number, tensor in kept.items())

    third = get(own, 9).lease
    refused = get(own, 10)
    assert ending(refused) == ("canonical_fallback", "store_limit_exceeded")
    assert "never evicted, take 3.0 MiB" in refused.report.attempts[-1].failure.message
    assert (stored(root), leftovers(root), third.closed) == ([0, 1, 9], [], False)


def test_the_least_recently_used_goes_and_a_pinned_one_stays(root):
    own = runtime(root, capacity=ROOM_FOR_THREE)
    for number in (0, 1, 2, 1):
        get(own, number).lease.close()
    command("pin", numbered(0).key[:6])
    get(own, 3).lease.close()
    assert stored(root) == [0, 1, 3]
    command("pin", "--remove", numbered(0).key)
    get(own, 4).lease.close()
    assert stored(root) == [1, 3, 4]


def test_stale_staging_goes_first_and_then_quarantine(root):
    own = runtime(root, capacity=ROOM_FOR_THREE)
    get(own, 0).lease.close()
    for folder in (f"quarantine/{'a' * 64}.checksum_mismatch.1", f"tmp/{'b' * 64}.1"):
        (root / folder).mkdir()
        (root / folder / "file").write_bytes(bytes(MIB))
    get(own, 1).lease.close()
    assert (stored(root), leftovers(root), len(os.listdir(root / "quarantine"))) == ([0, 1], [], 1)
    get(own, 2).lease.close()
    assert (stored(root), os.listdir(root / "quarantine")) == ([0, 1, 2], [])


def test_a_paused_holder_of_the_turn_is_waited_for_once(root, monkeypatch):
    own, waits = runtime(root), []
    monkeypatch.setattr(locks, "BEST_EFFORT_SECONDS", 0.05)
    monkeypatch.setattr(Deadline, "pause", lambda *_: waits.append(time.sleep(0.05)))
    with locks.acquire(f"{root}/locks/capacity.lock", exclusive=True, timeout=0):
        assert get(own, 0).lease
    assert len(waits) == 1


def test_a_paused_publisher_is_not_taken_for_a_lease_in_use(root):
    get(runtime(root), 0).lease.close()
    paths, key = read_domain(str(root)).paths, numbered(0).key
    with locks.acquire(paths.artifact_lock(key), exclusive=True, timeout=0):
        os.utime(paths.artifact_lock(key), (1, 1))
        eviction.record_leases(paths, {key})
    assert os.stat(paths.artifact_lock(key)).st_mtime == 1  # which its waiters would take for progress


def test_nothing_is_evicted_for_what_cannot_fit(root):
    own = runtime(root, capacity=ROOM_FOR_THREE)
    get(own, 0).lease.close()
    assert ending(get(own, 1, 4 * MIB)) == ("canonical_fallback", "store_limit_exceeded")
    assert stored(root) == [0]


@pytest.mark.parametrize("evicts", ["none", "lru"])
def test_concurrent_builds_share_out_the_room_and_never_overrun_it(root, evicts):
    limit = ROOM_FOR_THREE.max_store_bytes
    own, all_reserved = runtime(root, capacity=raywei.CapacityPolicy(None, limit, 0, evicts)), threading.Barrier(8)
    sizes = []

    def build(number):
        def write(writer):
            try:
                file = writer.open_tensor_file("w.safetensors", [raywei.TensorWriteSpec("w", (MIB,), torch.uint8)])
            finally:
                all_reserved.wait(60)
                sizes.append(files.tree_size(str(root)))
            with file:
                file.write_tensor("w", tensors(number)["w"])

        return own.resolve(numbered(number), producer=scripted(write, numbered(number)))

    with ThreadPoolExecutor(8) as pool:
        endings = [ending(resolution) for resolution in pool.map(build, range(8))]
    assert endings.count(("local_production", None)) == 3
    assert endings.count(("canonical_fallback", "store_limit_exceeded")) == 5
    assert max(sizes) <= limit
    assert leftovers(root) == []


def test_on_a_real_small_disk(tmp_path):
    code = """
        import os, subprocess, sys, pathlib, torch, raywei
        from testkit.helpers import *
        from tests.store.test_capacity import numbered, tensors, get, stored
        disk = pathlib.Path(sys.argv[1], "disk"); disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk], check=True)
        free = lambda: os.statvfs(disk).f_bavail * 4096

        # A root that `load` creates keeps a tenth of the disk free.
        root = disk / "store"
        sources = [save(disk.parent / f"m{n}", tensors(n, 3 * MIB + MIB // 8)) for n in range(10)]
        for number, source in enumerate(sources):
            with raywei.load(source, root=root, mode="required") as lease:
                assert lease.tensors["w"][-1] == number
            assert free() >= 2 * MIB
        assert len(published(root)) == 5

        # With all of them leased it takes the last tenth, and then falls back and leaves nothing behind.
        leases = [raywei.load(source, root=root, mode="required") for source in sources[4:]]
        assert len(published(root)) == 6 and free() < 2 * MIB
        assert raywei.load(sources[0], root=root).carrier == "private"
        assert len(published(root)) == 6 and leftovers(root) == []

        # Another program fills the disk while a build holds its reservation.
        del leases
        def write(writer):
            with writer.open_tensor_file("w.safetensors", [raywei.TensorWriteSpec("w", (MIB,), torch.uint8)]) as file:
                subprocess.run(["dd", "if=/dev/zero", f"of={disk}/junk", "bs=4k"], capture_output=True)
                assert free() == 0
                file.write_tensor("w", tensors(7)["w"])
        policy = raywei.StorageDomainPolicy(root, storage_class=raywei.StorageClass.TMPFS)
        own = raywei.HostWeightRuntime(raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.REQUIRED, policy))
        assert own.resolve(numbered(7), producer=scripted(write, numbered(7))).lease.tensors["w"][-1] == 7
        print("done")
    """
    assert run(python(code, tmp_path, wrapper=["unshare", "-Urm"])).strip() == "done"


def test_a_share_of_the_disk_that_cannot_be_freed_costs_only_what_is_old():
    old, new = (eviction.EvictionCandidate("ready", name, "", 10, used) for name, used in (("old", 1.0), ("new", 3.0)))
    assert eviction.choose([old, new], needed=-5, wanted=100, recent=2.0) == [old]
    assert eviction.choose([old, new], needed=15, wanted=100, recent=2.0) == [old, new]
    assert eviction.choose([old, new], needed=-5, wanted=15, recent=2.0) == [old, new]


def test_a_root_that_evicts_by_default_still_opens_for_vllm_omni_and_the_contract(root, tmp_path):
    raywei.load(save(tmp_path / "model", tensors(1))).close()
    assert json.loads((root / "domain-policy.json").read_text())["eviction"] == "none"
    assert read_domain(str(root)).limits.eviction == "lru"
    command("policy", "--max-store", "1GiB")
    for api, evicts in ((vllm_omni(), "none"), (raywei, "none"), (raywei, "lru")):
        own = runtime(root, api=api, capacity=api.CapacityPolicy(max_store_bytes=1 << 30, eviction=evicts))
        made = identity_of(api, f"{api.__name__}{evicts}")
        found = own.resolve(made, producer=type(producer())(api, made, tensors(1)))
        assert found.report.outcome.value == "local_production"


def test_an_eviction_policy_that_differs_is_a_mismatch(tmp_path):
    for first, second in (("lru", "none"), ("none", "lru")):
        runtime(tmp_path / first, capacity=raywei.CapacityPolicy(eviction=first))
        other = runtime(tmp_path / first, capacity=raywei.CapacityPolicy(eviction=second))
        assert ending(get(other, 0)) == ("failed", "domain_policy_mismatch")


@pytest.mark.parametrize("size", ["2.5MB", "2.5 MiB", "2560Ki"])
def test_policy_applies_at_once_and_to_runtimes_that_are_open(root, size):
    own = runtime(root)
    for number in range(4):
        get(own, number).lease.close()
    (shown,) = command("policy", "--max-store", size, "--eviction", "LRU", "--keep-free", "0%")["domains"]
    assert (shown["max_store_bytes"], shown["eviction"], shown["policy_version"]) == (5 * MIB // 2, "lru", 2)
    assert stored(root) == [2, 3]
    get(own, 4).lease.close()
    assert stored(root) == [3, 4]
    command("policy", "--eviction", "none")
    assert ending(get(own, 5)) == ("canonical_fallback", "store_limit_exceeded")
    assert "2.5 MiB" in command("policy", "--text")
    assert command("policy", "--max-store", "none")["domains"][0]["max_store_bytes"] is None


@pytest.mark.parametrize(
    "arguments",
    [
        ("policy", "--max-store", "lots"),
        ("policy", "--max-store", "0"),
        ("policy", "--keep-free", "0.1"),
        ("policy", "--keep-free", "100%"),
        ("policy", "--eviction", "fifo"),
        ("evict",),
        ("evict", "--all", "--model", "m"),
        ("evict", "--older-than", "7"),
        ("evict", "--older-than", "6M"),
        ("evict", "--older-than", "0s", "--model", ""),
        ("evict", "0000"),
        ("evict", "--all", "--node", "elsewhere"),
        ("pin", "--model", "absent"),
        ("verify", "--model", "absent"),
        ("verify", "not-a-key"),
    ],
)
def test_bad_input_changes_nothing(root, arguments):
    get(runtime(root), 0).lease.close()
    before = (root / "domain-policy.json").read_bytes()
    assert command(*arguments, code=2)["error"]["code"] == "invalid_config"
    assert (stored(root), (root / "domain-policy.json").read_bytes()) == ([0], before)


def test_evict_by_key_model_and_age(root, tmp_path, monkeypatch):
    leases = [raywei.load(save(tmp_path / name, tensors(n, 64))) for n, name in enumerate(("a1", "a2", "b", "c", "d"))]
    a1, a2, b, c, d = keys = [lease.identity.key for lease in leases]
    for lease in leases[:4]:
        lease.close()

    def evicted(*arguments, code=0):
        rows = command("evict", *arguments, code=code)["artifacts"]
        return {row["key"]: row["kept_because"] or row["evicted"] for row in rows}

    monkeypatch.chdir(tmp_path)
    command("pin", "--model", "./a2")
    assert evicted("--all", "--dry-run") == {a1: True, a2: "pinned", b: True, c: True, d: "leased"}
    assert published(root) == sorted(keys)
    assert evicted("--model", "*/a?") == {a1: True, a2: "pinned"}
    assert evicted(d[:8], code=1) == {d: "leased"}
    assert evicted("--older-than", "1d") == {}
    for path in (root / f"locks/{b}.artifact.lock", root / f"artifacts/{b}/READY.json"):
        os.utime(path, (time.time() - 90000,) * 2)
    assert evicted("--older-than", "1d") == {b: True}
    assert "1 artifact evicted" in command("evict", c[:5].upper(), "--text")
    assert published(root) == sorted([a2, d])
    assert not [path for key in (a1, b, c) for path in root.glob(f"raywei/*/{key}*")]
