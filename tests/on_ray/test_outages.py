"""A stopped coordinator or GCS is waited for once, and used again as soon as it runs."""

import contextlib
import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import ray

import raywei
from raywei.cluster import calls, coordinator_client
from raywei.cluster.kv import KVError, ray_kv
from raywei.store import files
from raywei.transfer import directory
from testkit.helpers import (
    IDENTITY,
    assert_same,
    ending,
    eventually,
    producer,
    runtime,
    save,
    scripted,
    stopped,
    weights,
)
from tests.on_ray.cluster import coordinator_pid, coordinators


def own_gcs():
    (gcs,) = [child.pid for child in psutil.Process().children() if child.name() == "gcs_server"]
    return gcs


def gcs_answers():
    with contextlib.suppress(KVError):
        return ray_kv.read(["absent"]) == [None]


def test_a_stopped_coordinator(root, tmp_path, monkeypatch):
    def load(seed):
        lease = raywei.load(save(tmp_path / str(seed), weights(seed)))
        assert_same(lease.tensors, weights(seed))
        return lease.carrier_reason

    monkeypatch.setenv("RAYWEI_WAIT_FOR_DISK", "1")  # so that staging is the first to meet the silence
    assert load(0) is None
    monkeypatch.setattr(coordinator_client, "SILENCE_SECONDS", 1.5)
    with stopped(coordinator_pid(root)):
        assert "did not answer within 1.5 s" in load(1)
        assert "has still not answered" in load(1)
        monkeypatch.setattr(coordinator_client, "_pings", {})  # as in a new process
        assert "has still not answered" in load(2)
    eventually(lambda: load(2) is None)


def test_staging_that_never_ends(root, tmp_path, monkeypatch):
    def hang(_):
        from raywei.carriers import copy_builder

        copy_builder.put_files = lambda *_: threading.Event().wait()

    raywei.load(save(tmp_path / "first", weights()))
    ray.get(coordinators()[0].__ray_call__.remote(hang))
    monkeypatch.setenv("RAYWEI_TIMEOUT_SECONDS", "2")
    raywei.load(model := save(tmp_path / "second", weights(1)), carrier="file")
    assert "staging made no progress for 2 s" in raywei.load(model).carrier_reason
    with mock.patch.object(
        coordinator_client.CoordinatorClient,
        "call",
        autospec=True,
        side_effect=coordinator_client.CoordinatorClient.call,
    ) as call:
        assert "staging made no progress for 2 s" in raywei.load(model).carrier_reason
    assert call.call_count == 1


def test_a_stopped_gcs(root, monkeypatch):
    monkeypatch.setattr(calls, "GCS_SECONDS", 0.3)
    own = runtime(root, wait=raywei.WaitPolicy(coordination_timeout_seconds=2))
    with stopped(own_gcs()):
        with pytest.raises(KVError, match="did not answer within"):
            ray_kv.read(["absent"])
        with pytest.raises(KVError, match="still not answered"):
            ray_kv.put("key", 1)
        assert_same(own.resolve(IDENTITY, producer=producer()).lease.tensors, weights())
    monkeypatch.undo()
    eventually(gcs_answers)


def test_ctrl_c_ends_a_wait_for_the_gcs(root):
    own, gcs = runtime(root), own_gcs()
    with stopped(gcs):
        (rescue := threading.Timer(20, os.kill, [gcs, signal.SIGCONT])).start()
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            own.resolve(IDENTITY, producer=producer(), cohort=raywei.Cohort("c", 0, 2))
        assert rescue.is_alive()
        rescue.cancel()
    eventually(gcs_answers)


@pytest.mark.parametrize("cohort", [None, raywei.Cohort("one", 0, 1)])
def test_a_connected_process_with_no_descriptor_left_gets_a_report(root, cohort):
    own, full = runtime(root), OSError(errno.EMFILE, "Too many open files")
    with mock.patch("builtins.open", side_effect=full), mock.patch.object(os, "open", side_effect=full):
        found = own.resolve(IDENTITY, producer=producer(), cohort=cohort)
    assert ending(found) == ("canonical_fallback", "domain_unavailable")


def test_a_refusal_reaches_other_domains(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    made = producer()
    for name in ("one", "two"):
        assert ending(runtime(tmp_path / name).resolve(IDENTITY, producer=made))[1] == "artifact_too_large"
    assert made.runs == 1


def test_an_import_survives_a_failed_advertisement(root, tmp_path):
    runtime(tmp_path / "peer").resolve(IDENTITY, producer=producer())
    with mock.patch.object(directory, "advertise", side_effect=KVError("it is down")):
        found = runtime(root).resolve(IDENTITY)
    assert found.report.outcome == "remote_import"
    assert_same(found.lease.tensors, weights())


def test_an_import_needs_no_thread(root, tmp_path):
    runtime(tmp_path / "peer").resolve(IDENTITY, producer=producer())
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        found = runtime(root).resolve(IDENTITY)
    assert found.report.outcome == "remote_import"
    assert_same(found.lease.tensors, weights())


def test_an_outage_of_the_gcs_costs_no_production_and_no_artifact(tmp_path):
    """The producer finishes during the outage. Set OUTAGE_SECONDS for a long one, with the real time-outs."""
    seconds = float(os.environ.get("OUTAGE_SECONDS", 0))
    entered, finish = threading.Event(), threading.Event()

    def write(writer):
        entered.set()
        assert finish.wait(120)
        made.write(writer)

    made, holder, waiter = producer(), runtime(tmp_path / "holder"), runtime(tmp_path / "waiter")
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(holder.resolve, IDENTITY, producer=scripted(write))]
        assert entered.wait(60)
        running.append(pool.submit(waiter.resolve, IDENTITY, producer=scripted(write)))
        eventually(lambda: ray_kv.items("journal/") and list(tmp_path.glob("waiter/raywei/tickets/*")))
        with mock.patch.object(calls, "GCS_SECONDS", calls.GCS_SECONDS if seconds else 0.3), stopped(own_gcs()):
            finish.set()
            time.sleep(seconds or 6)
        found = [one.result() for one in running]
    assert [one.report.outcome for one in found] == ["local_production", "remote_import"]
    assert_same(found[1].lease.tensors, weights())
    eventually(gcs_answers)
