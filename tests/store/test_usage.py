"""A store limit: it holds, refuses only what does not fit, and costs the same at any size of store."""

import os
import shutil
import threading
import types
from collections import Counter

import pytest
import torch

import raywei
from raywei import TensorWriteSpec
from raywei.store import capacity, eviction, files, identities, locks, usage
from raywei.store.domain import change_policy, read_domain
from testkit.helpers import MIB, ending, published, runtime, scripted
from testkit.peer import DictProducer, identity_of, vllm_omni
from tests.consensus.test_cohort import together
from tests.store.test_capacity import ROOM_FOR_THREE, get, numbered, stored, tensors

NO_EVICTION = raywei.CapacityPolicy(ROOM_FOR_THREE.max_artifact_bytes, ROOM_FOR_THREE.max_store_bytes)


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", os.isatty)


def file_calls(monkeypatch, work):
    """How many files `work` opens, looks at or lists."""
    calls = Counter()

    def counted(name, real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            calls[name] += len(result) if name == "listdir" else 1
            return result

        return call

    with monkeypatch.context() as patch:
        for name in ("lstat", "stat", "open", "listdir", "pread"):
            patch.setattr(os, name, counted(name, getattr(os, name)))
        work()
    return calls.total()


def filled(root, count):
    """A runtime on a store of one real artifact and `count` copies of it under other keys."""
    own = runtime(root)
    get(own, 0, 64).lease.close()
    for number in range(count):
        key = numbered(1000 + number).key
        shutil.copytree(root / "artifacts" / numbered(0).key, root / "artifacts" / key)
        (root / f"raywei/labels/{key}").parent.mkdir(exist_ok=True)
        (root / f"raywei/labels/{key}").touch()
    return own


@pytest.mark.parametrize("room", [1 << 40, 0])
def test_a_cold_load_costs_the_same_in_a_larger_store(tmp_path, monkeypatch, room):
    monkeypatch.setattr(identities, "_MOST_KEYS", 10)

    def cost(count):
        own = filled(root := tmp_path / str(count), count)
        limits = {"eviction": "lru", "max_store_bytes": files.tree_size(str(root)) + room + 40 * count}
        capacity.keep_within_limits(change_policy(own.store.domain, limits))
        before = set(published(root))
        calls = file_calls(monkeypatch, lambda: [get(own, number, 4096).lease.close() for number in (1, 2, 3)])
        assert (stored(root)[-3:], before <= set(published(root))) == ([1, 2, 3], bool(room))
        return calls

    small, large = cost(30), cost(300)
    assert large < small + 135  # half a call for each further artifact


@pytest.mark.parametrize("size", [4096, 10 * MIB])
def test_neither_pins_nor_an_artifact_past_the_limit_make_a_load_walk_the_store(tmp_path, monkeypatch, size):
    monkeypatch.setattr(identities, "_MOST_KEYS", 10)

    def cost(count):
        own = filled(root := tmp_path / str(count), count)
        (root / "raywei/pins").mkdir()
        for number in range(count - 15):
            (root / "raywei/pins" / numbered(1000 + number).key).touch()
        limits = {"eviction": "lru", "max_store_bytes": files.tree_size(str(root)) + 1000}
        capacity.keep_within_limits(change_policy(own.store.domain, limits))
        return file_calls(monkeypatch, lambda: endings.append(ending(get(own, 1, size))[1]))

    endings = []
    small, large = cost(30), cost(300)
    assert (large < small + 135, endings) == (True, [None if size < MIB else "store_limit_exceeded"] * 2)


def assert_room_is_made_again(own, root, monkeypatch):
    free_up = eviction.free_up
    for number in range(3):
        get(own, number).lease.close()

    def overtaken(*arguments):
        evicted = free_up(*arguments)
        (root / "stranger").write_bytes(bytes(MIB))
        return evicted

    monkeypatch.setattr(eviction, "free_up", overtaken)
    assert ending(get(own, 3)) == ("local_production", None)
    assert stored(root) == [2, 3]


def test_room_that_others_use_up_is_made_again(root, monkeypatch):
    assert_room_is_made_again(runtime(root, capacity=ROOM_FOR_THREE), root, monkeypatch)


def test_free_space_that_others_use_up_is_freed_again(root, monkeypatch):
    def statvfs(path):
        free = 4 * MIB + MIB // 2 - files.tree_size(str(root))
        return types.SimpleNamespace(f_bavail=free, f_frsize=1, f_blocks=1 << 30)

    monkeypatch.setattr(os, "statvfs", statvfs)
    assert_room_is_made_again(runtime(root, capacity=raywei.CapacityPolicy(None, None, MIB, "lru")), root, monkeypatch)


def test_of_two_builds_that_each_hold_half_of_the_room_one_gets_it(root):
    own, turns = runtime(root, capacity=NO_EVICTION), threading.Barrier(2)

    def build(number):
        def write(writer):
            for name in "abc":
                try:
                    with writer.open_tensor_file(
                        f"{name}.safetensors", [TensorWriteSpec(name, (MIB,), torch.uint8)]
                    ) as file:
                        file.write_tensor(name, tensors(number)["w"])
                except raywei.HostWeightError:
                    turns.wait(60)  # so that it has not cleaned up when the other asks for its last file
                    raise
                if name == "a":
                    turns.wait(60)
            turns.wait(60)

        return ending(own.resolve(numbered(number), producer=scripted(write, numbered(number))))

    assert sorted(together(2, build)) == [("canonical_fallback", "store_limit_exceeded"), ("local_production", None)]


def test_loaders_that_churn_through_a_small_store_are_never_refused(root):
    own, endings = runtime(root, capacity=raywei.CapacityPolicy(None, MIB // 2, 0, "lru")), []

    def churn(first):
        for number in range(first, first + 15):
            endings.append(ending(get(own, number, 40_000)))

    loaders = [threading.Thread(target=churn, args=(first,)) for first in range(0, 60, 15)]
    for act in ("start", "join"):
        for loader in loaders:
            getattr(loader, act)()
    assert endings == [("local_production", None)] * 60
    assert files.tree_size(str(root)) <= MIB // 2 + 8192  # the last notes come after the last reservation


def test_what_vllm_omni_publishes_counts_at_once(root):
    own, omni = runtime(root, capacity=NO_EVICTION), vllm_omni()
    get(own, 0).lease.close()
    theirs = runtime(root, api=omni, capacity=omni.CapacityPolicy(max_store_bytes=NO_EVICTION.max_store_bytes))
    for number in (1, 2):
        identity = identity_of(omni, f"model{number}")
        theirs.resolve(identity, producer=DictProducer(omni, identity, tensors(number))).lease.close()
    assert ending(get(own, 3)) == ("canonical_fallback", "store_limit_exceeded")


@pytest.mark.parametrize("doomed", ["", "model.safetensors"])
def test_what_rm_frees_is_used_at_once(root, doomed):
    own = runtime(root, capacity=NO_EVICTION)
    for number in range(3):
        get(own, number).lease.close()
    (root / "artifacts" / numbered(0).key).chmod(0o700)
    files.remove_tree(str(root / "artifacts" / numbered(0).key / doomed))
    assert ending(get(own, 3)) == ("local_production", None)


def test_a_publication_that_is_cut_short_before_it_is_noted_still_counts(root, monkeypatch):
    own, write_sidecar = runtime(root, capacity=NO_EVICTION), files.write_sidecar
    get(own, 0).lease.close()
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_sidecar", lambda path, *rest: "usage" in path or write_sidecar(path, *rest))
        get(own, 1).lease.close()
    get(own, 2).lease.close()
    assert ending(get(own, 3)) == ("canonical_fallback", "store_limit_exceeded")


def test_the_estimate_is_never_too_low_and_never_far_too_high(root):
    own = runtime(root, capacity=ROOM_FOR_THREE)
    paths, estimated = own.store.domain.paths, 0
    for number in range(20):
        get(own, number).lease.close()
        if (estimate := usage.estimate(paths)) is not None:
            assert 0 <= estimate - files.tree_size(str(root)) < 100_000
            estimated += 1
    assert estimated >= 15


def test_the_order_of_eviction_is_exact_between_counts(root):
    own = runtime(root, capacity=raywei.CapacityPolicy(None, 5 * MIB + MIB // 2, 0, "lru"))
    for number in (0, 1, 2, 3, 4, 5, 1, 3, 6, 7):  # 5 puts 1 to 4 in order, and then two of them are used
        get(own, number).lease.close()
    assert stored(root) == [1, 3, 5, 6, 7]


@pytest.mark.parametrize("exclusively", [False, True])
def test_probes_do_not_take_each_other_for_holders(root, exclusively):
    get(runtime(root), 0, 64).lease.close()
    path, done = read_domain(str(root)).paths.artifact_lock(numbered(0).key), threading.Event()

    def probe():
        while not done.is_set():
            locks.is_locked(path)

    (other := threading.Thread(target=probe)).start()
    try:
        assert not any(locks.is_locked(path, exclusively=exclusively) for _ in range(2000))
    finally:
        done.set()
        other.join()
