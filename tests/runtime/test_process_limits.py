"""A limit of the process, or a sandbox, ends in a fallback. It is never bad input, and never blames an artifact."""

import errno
import os
import resource
import threading
from pathlib import Path

import pytest

import raywei
from raywei import metrics
from raywei.store import files, mounts
from testkit.helpers import (
    FULL,
    IDENTITY,
    assert_same,
    ending,
    exit_code,
    fork,
    producer,
    publish,
    runtime,
    save,
    scripted,
    weights,
)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_a_lease_takes_one_descriptor_however_many_files_it_maps(root, tmp_path, monkeypatch):
    monkeypatch.setattr("raywei.checkpoint.streaming.FILE_BYTES", 1)
    first = raywei.load(save(tmp_path / "model", weights()))
    before = open_descriptors()
    leases = [raywei.load(tmp_path / "model") for _ in range(10)]
    assert (len(first.mapped_regions), open_descriptors() - before <= 10) == (3, True)

    first.close()  # whose lock the others share
    assert runtime(root).store.cleanup(first.identity).code == "active_lease"
    del leases
    assert runtime(root).store.cleanup(first.identity) is None


def test_leases_fall_back_while_the_application_can_still_open_files(tmp_path):
    def exhaust():
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 60,) * 2)
        leases = [raywei.load(model) for _ in range(70)]
        assert [lease.carrier for lease in (leases[20], leases[-1])] == ["file", "private"]
        assert "ulimit -n" in leases[-1].carrier_reason
        assert_same(leases[-1].tensors, weights())
        assert [os.open(os.devnull, os.O_RDONLY) for _ in range(12)]

    model = save(tmp_path / "model", weights())
    assert exit_code(fork(exhaust)) == 0


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
def test_running_out_at_any_open_falls_back_and_denies_nothing(tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "fsync", os.isatty)
    real, left, step = os.open, 0, 0

    def failing_once(*arguments, **options):
        nonlocal left
        if (left := left - 1) == -1:
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    while left <= 0:
        own = runtime(root := tmp_path / str(step), integrity=raywei.IntegrityPolicy(FULL))
        left, step = step, step + 1
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", failing_once)
            found = own.resolve(IDENTITY, producer=producer())
        assert ending(found) in [("local_production", None), ("canonical_fallback", "domain_unavailable")], step
        assert files.list_folder(f"{root}/deny") == []
    assert step > 10


@pytest.mark.parametrize("fault", [OSError(errno.EMFILE, ""), MemoryError(), RuntimeError("can't start new thread")])
@pytest.mark.parametrize("cohort", [None, raywei.Cohort("one", 0, 1)])
def test_a_producer_that_meets_a_limit_is_not_blamed(root, fault, cohort):
    def write(writer):
        raise fault

    found = runtime(root).resolve(IDENTITY, producer=scripted(write), cohort=cohort)
    assert ending(found) == ("canonical_fallback", "domain_unavailable")


def test_a_process_with_no_descriptor_left_gets_a_report(root):
    def exhaust():
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for cohort in (None, raywei.Cohort("one", 0, 1)):
            assert ending(runtime(root).resolve(IDENTITY, cohort=cohort)) == (
                "canonical_fallback",
                "domain_unavailable",
            )
        with pytest.raises(raywei.HostWeightError, match="ulimit -n"):
            raywei.load(IDENTITY)

    publish(root)
    assert exit_code(fork(exhaust)) == 0


def test_a_process_group_agrees_where_no_thread_can_start(tmp_path, monkeypatch):
    import torch.distributed as dist

    store = dist.HashStore()

    class Group:
        def get_group_store(self):
            return store

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    lease = raywei.load(save(tmp_path / "model", weights()), cohort=raywei.Cohort("one", 0, 1, Group()))
    assert lease.carrier == "file"
    assert_same(lease.tensors, weights())


@pytest.mark.parametrize(("kind", "is_named"), [("9p", False), ("virtiofs", True), ("nfs4", False)])
def test_a_machine_with_no_local_disk_falls_back(tmp_path, monkeypatch, kind, is_named):
    model = save(tmp_path / "model", weights())
    (tmp_path / "mounts").write_text(f"1 0 0:9 / / rw - {kind} none rw\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    if not is_named:
        monkeypatch.delenv("RAYWEI_ROOT")
    lease = raywei.load(model)
    assert (lease.carrier, lease.report.attempts[0].failure.code) == ("private", "domain_unavailable")
    assert f"({kind})" in lease.carrier_reason
    assert "RAYWEI_ROOT" in lease.carrier_reason
    assert_same(lease.tensors, weights())


@pytest.mark.parametrize(("mode", "counted"), [("preferred", "canonical_fallback"), ("required", "failed")])
def test_metrics_say_how_a_load_ended(root, tmp_path, monkeypatch, mode, counted):
    publish(root)
    Path(root).chmod(0o777)  # which no retry would mend
    outcomes = []
    monkeypatch.setattr(metrics, "count_resolution", lambda outcome, *_: outcomes.append(outcome))
    try:
        ended = raywei.load(save(tmp_path / "model", weights()), mode=mode).report.outcome
    except raywei.HostWeightError:
        ended = "failed"
    assert (outcomes, ended) == ([counted], counted)
