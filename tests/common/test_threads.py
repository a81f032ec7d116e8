"""Loads under Ctrl-C, without threads, and after a fork."""

import os
import signal
import threading
import time

import pytest
import torch

import raywei
from raywei.common import threads
from raywei.common.worker import Worker
from raywei.memory.openmp import single_threaded_if_forked
from testkit.helpers import assert_same, eventually, exit_code, fork, leftovers, save, weights
from tests.sources.test_hub import (
    REPO,
    hub,  # noqa: F401
)

LARGE = {"w": torch.arange(float(1 << 20))}  # which torch would convert on several threads


@pytest.fixture(autouse=True)
def _own_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def no_threads():
    """For a forked child: no thread can have a stack of this size."""
    return lambda: threading.stack_size(1 << 50)


def in_child(work):
    """Unlike `helpers.fork`, it leaves OpenMP as a user's child finds it."""
    count = torch.get_num_threads()

    def run():
        torch.set_num_threads(max(2, count))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(40)
        work()

    assert exit_code(fork(run)) == 0


def test_work_keeps_its_order_its_width_and_its_errors():
    seen = set()

    def work(number):
        seen.add(threading.current_thread())
        return 12 // number

    started = threads.start_all("test", [lambda n=n: work(n) for n in (1, 0, 2, 3, 4)], 2)
    with pytest.raises(ZeroDivisionError):
        started.pop(1).result()
    assert [pending.result() for pending in started] == [12, 6, 4, 3]
    assert len(seen) <= 2
    assert all(thread.daemon for thread in seen)


def test_abandoned_work_does_not_begin_and_stuck_work_is_left_behind():
    began, release, ran = threading.Event(), threading.Event(), []
    started = threads.start_all("test", [lambda: began.set() or release.wait(60), lambda: ran.append(1)], 1)
    began.wait(60)
    threads.abandon(started, 0.01)
    assert not started[0].done
    release.set()
    assert (started[0].result(), ran) == (True, [])


@pytest.mark.parametrize("source", ["folder", "uri", "hub"])
def test_a_load_is_cached_where_no_thread_can_start(hub, tmp_path, monkeypatch, no_threads, source):  # noqa: F811
    monkeypatch.setenv("RAYWEI_VALIDATION", "full_checksum")
    monkeypatch.setenv("RAYWEI_BACKGROUND_SCRUB", "1")
    name = {"folder": tmp_path / "model", "uri": (tmp_path / "model").as_uri(), "hub": REPO}[source]

    def load():
        no_threads()
        assert threads.start_daemon("test", print) is None
        assert Worker("test").submit(pow, 2, 3).result(0) == 8
        for outcome in ("local_production", "local_hit"):
            lease = raywei.load(name)
            assert lease.report.outcome == outcome
            assert_same(lease.tensors, weights())

    in_child(load)


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_forked_childs_load_does_not_wait_for_its_parents_openmp_threads(tmp_path, mode, pickled):
    tensors = {"w": LARGE["w"].reshape(1024, 1024).T}
    expected = tensors["w"].bfloat16().contiguous().view(torch.int16).numpy()  # which starts those threads
    source = tmp_path / "weights.bin" if pickled else save(tmp_path / "model", tensors)
    if pickled:
        torch.save(tensors, source)

    def load():
        count = torch.get_num_threads()
        assert (raywei.load(source, dtype="bf16", mode=mode).tensors["w"].view(torch.int16).numpy() == expected).all()
        assert torch.get_num_threads() == count

    in_child(load)


def test_a_loader_has_one_thread_only_in_a_forked_child():
    matrix, count = torch.ones(512, 512), torch.get_num_threads()
    with single_threaded_if_forked():
        assert ((matrix @ matrix)[0, 0], torch.get_num_threads()) == (512, count)

    def multiply():
        with single_threaded_if_forked():
            assert (matrix @ matrix).half()[0, 0] == 512

    in_child(multiply)


def test_downloads_leave_no_thread_behind(hub):  # noqa: F811
    before = set(threading.enumerate())
    raywei.load(REPO)
    eventually(lambda: set(threading.enumerate()) <= before, 20)


@pytest.mark.parametrize("number", range(1, 6))
def test_ctrl_c_while_threads_start_leaves_none_behind(tmp_path, root, monkeypatch, number):
    source, start, started = save(tmp_path / "model", LARGE), threading.Thread.start, []
    monkeypatch.setenv("RAYWEI_VALIDATION", "full_checksum")

    def start_then_interrupt(thread):
        start(thread)
        started.append(thread)
        if len(started) == number:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            raywei.load(source)
    assert all(thread.daemon for thread in started)
    eventually(lambda: not any(thread.is_alive() for thread in started))
    assert_same(raywei.load(source).tensors, LARGE)
    assert leftovers(root) == []


@pytest.mark.parametrize("stalled", ["hub", "bucket", "hashing", "syncing"])
def test_ctrl_c_does_not_wait_for_stalled_work(hub, tmp_path, monkeypatch, stalled):  # noqa: F811
    release, timed_out, interrupts = threading.Event(), [], [signal.SIGINT]

    def stall(*_):
        if threading.current_thread() is not threading.main_thread():
            if interrupts:
                time.sleep(0.05)
                for interrupt in interrupts[:1]:
                    interrupts.clear()
                    os.kill(os.getpid(), interrupt)
            timed_out.append(not release.wait(20))
        return b""

    source = tmp_path / "model"
    if stalled == "hub":
        source, hub.corrupt = REPO, lambda data: data if data.startswith(b"{") else stall() + data
    elif stalled == "bucket":
        source = save(tmp_path / "single", weights()).as_uri()
        monkeypatch.setattr("raywei.sources.bucket.count_transfer", stall)
    else:
        monkeypatch.setattr(os, "fdatasync" if stalled == "hashing" else "fsync", stall)
    try:
        with pytest.raises(KeyboardInterrupt):
            raywei.load(source)
        assert timed_out == []
        assert all(thread.daemon for thread in threading.enumerate() if thread.name.startswith("raywei"))
    finally:
        release.set()
