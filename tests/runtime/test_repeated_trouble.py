"""Trouble that one load has waited out, or work that it has done in vain, costs the next load nothing."""

import os
import signal
import socket
import stat
import subprocess
import sys
import threading

import pytest
import torch

import raywei
from raywei.cluster import connection
from raywei.common.deadline import Deadline
from raywei.consensus.kv_stores import GroupKVStore
from raywei.runtime import connection as runtime_connection
from raywei.settings import Settings
from raywei.store import files, locks, manifest_size, publication
from raywei.store.domain import change_policy
from testkit.helpers import (
    IDENTITY,
    assert_same,
    ending,
    eventually,
    exit_code,
    fork,
    producer,
    publish,
    python,
    runtime,
    save,
    scripted,
    weights,
)
from tests.consensus.test_cohort import cause, group_producer, resolve_as_group, together
from tests.store.test_production import IMPATIENT, kill, stuck_builder


@pytest.fixture
def pauses(monkeypatch):
    seen, pause = [], Deadline.pause
    monkeypatch.setattr(Deadline, "pause", lambda *arguments: seen.append(pause(*arguments)))
    return seen


def test_an_artifact_that_was_deleted_under_a_lease_is_cached_again(root):
    folder = publish(root)
    old = runtime(root).resolve(IDENTITY).lease
    files.remove_tree(str(folder))
    found = [runtime(root).resolve(IDENTITY, producer=producer()) for _ in range(2)]
    assert [one.report.outcome for one in found] == ["local_production", "local_hit"]
    for lease in (old, found[1].lease):
        assert_same(lease.tensors, weights())


def test_a_lookup_does_not_deny_what_is_still_moving_in(root, monkeypatch):
    folder, move, seen = publish(root), publication._move, []
    old = runtime(root).resolve(IDENTITY).lease
    files.remove_tree(str(folder))
    monkeypatch.setattr(publication, "_move", lambda *how: (move(*how), seen.append(runtime(root).resolve(IDENTITY))))
    assert runtime(root).resolve(IDENTITY, producer=producer()).report.outcome == "local_production"
    assert (seen[0].report.attempts[0].result, os.listdir(root / "deny"), old.closed) == ("miss", [], False)


def test_a_lease_on_an_invalid_artifact_is_waited_for_once(root, monkeypatch, pauses):
    monkeypatch.setattr(publication, "_LEASE_WAIT_SECONDS", 0.1)
    folder = publish(root)
    lease = runtime(root).resolve(IDENTITY).lease
    folder.chmod(0o555 | stat.S_ISVTX)

    def blocked():
        assert ending(runtime(root).resolve(IDENTITY, producer=producer())) == ("canonical_fallback", "active_lease")

    blocked()
    assert pauses
    pauses.clear()
    blocked()
    assert pauses == []
    lease.close()
    assert runtime(root).resolve(IDENTITY, producer=producer()).report.outcome == "local_production"


def test_a_stalled_builder_is_waited_for_by_one_process_and_again_once_it_moves(root, pauses):
    def give_up():
        waited = runtime(root, **IMPATIENT).resolve(IDENTITY, producer=producer())
        assert ending(waited) == ("canonical_fallback", "active_build_timeout")

    builder = stuck_builder(root)
    try:
        os.kill(builder, signal.SIGSTOP)
        assert exit_code(fork(give_up)) == 0
        give_up()
        assert pauses == []
        os.utime(root / f"locks/{IDENTITY.key}.build.lock")
        give_up()
        assert pauses
    finally:
        kill(builder)


def test_a_new_holder_of_a_lock_is_given_its_own_time(tmp_path, pauses):
    for _ in range(2):
        pauses.clear()
        with locks.acquire(f"{tmp_path}/lock", exclusive=True, timeout=0), pytest.raises(raywei.HostWeightError):
            locks.acquire(f"{tmp_path}/lock", exclusive=True, timeout=0.2)
        assert pauses


def test_a_silent_head_is_waited_for_by_one_process(root, monkeypatch):
    publish(root)
    waits, connect = [], socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda to, seconds: waits.append(seconds) or connect(to, 0.05))
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"is_initialized": staticmethod(lambda: False)}))
    monkeypatch.setattr("raywei.cluster.ray_private.is_client", lambda: False)
    with socket.create_server(("127.0.0.1", 0)) as head:
        for _ in range(2):
            monkeypatch.setattr(runtime_connection, "_unreachable", set())  # as in a new process
            runtime_connection.join(Settings(root=root, address=f"127.0.0.1:{head.getsockname()[1]}"))
    assert waits == [connection.PROBE_SECONDS, 0.5]


def test_ctrl_c_ends_a_wait_for_a_stopped_process_group_store(root):
    import torch.distributed as dist

    server = """
        import torch.distributed as dist
        store = dist.TCPStore("127.0.0.1", 0, 1, True)
        print(store.port, flush=True)
        input()
    """
    with subprocess.Popen(python(server), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        try:
            store = dist.TCPStore("127.0.0.1", int(host.stdout.readline()))
            group = type("Group", (), {"get_group_store": lambda _: store})()
            host.send_signal(signal.SIGSTOP)
            (rescue := threading.Timer(20, host.send_signal, [signal.SIGCONT])).start()
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                runtime(root).resolve(IDENTITY, cohort=raywei.Cohort("c", 1, 2, group))
            assert rescue.is_alive()
            rescue.cancel()
            host.send_signal(signal.SIGCONT)
            eventually(lambda: together(1, lambda _: GroupKVStore(group, 60).read(["absent"])) == [[None]])
        finally:
            host.kill()


def test_the_estimate_of_a_manifest_is_exact(root):
    tensors = {'é"\n': torch.ones(2, 30, 4), "scalar": torch.tensor(1), "empty": torch.ones(3, 0).half()}
    lease = runtime(root).resolve(IDENTITY, producer=producer(tensors)).lease
    specs = [raywei.TensorWriteSpec(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
    listed = raywei.CanonicalJson.from_value([entry.to_dict() for entry in lease.manifest.tensors]).encoded
    assert manifest_size.entries_bytes("model.safetensors", specs) == len(listed) - 1


def test_too_many_tensors_are_refused_before_a_write_and_only_once(root, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 5000)
    opened = []

    def write(writer):
        specs = [raywei.TensorWriteSpec(f"w{number}", (1,), torch.uint8) for number in range(30)]
        opened.append(writer.open_tensor_file("m.safetensors", specs))

    made = scripted(write)
    found = together(3, lambda _: runtime(root).resolve(IDENTITY, producer=made))
    assert [ending(one) for one in found] == [("canonical_fallback", "artifact_too_large")] * 3
    assert (made.runs, opened) == (1, [])


def test_a_checkpoint_of_too_many_tensors_is_refused_before_its_first_file(tmp_path, monkeypatch):
    tensors, reserved = {f"w{number}": torch.ones(1) for number in range(30)}, []
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 5000)
    monkeypatch.setattr("raywei.checkpoint.streaming.FILE_BYTES", 8)
    monkeypatch.setattr("raywei.store.capacity.reserve", lambda *arguments: reserved.append(arguments))
    lease = raywei.load(save(tmp_path / "model", tensors))
    assert ("manifest.json for 30 tensors" in lease.carrier_reason, reserved) == (True, [])
    assert_same(lease.tensors, tensors)


def test_a_cohort_remembers_that_one_rank_was_refused_until_the_limit_changes(tmp_path):
    runtimes = [runtime(tmp_path / "store") for _ in range(2)]
    change_policy(runtimes[0].store.domain, {"max_artifact_bytes": 100_000})
    barrier = threading.Barrier(2)
    producers = [group_producer(0, barrier), group_producer(1, barrier, {"w": torch.ones(100_000)})]
    for _ in range(2):
        assert cause(resolve_as_group(runtimes, producers))[:2] == ("canonical_fallback", "artifact_too_large")
    assert [made.runs for made in producers] == [1, 1]
    change_policy(runtimes[0].store.domain, {"max_artifact_bytes": None})
    assert all(found.lease for found in resolve_as_group(runtimes, producers))
