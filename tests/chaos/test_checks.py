"""Each check of the fault campaign can fail, and excuses no more than it should."""

import os
import subprocess
import sys
import time

import pytest

from testkit.helpers import eventually
from tests.chaos import checks, report
from tests.chaos.history import Copy, Failure, Fault, Flip, History, Job, Lease, Production, Result, Span, WrongByte
from tests.chaos.starvation import RunQueueWatch

FULL, DEFAULT = "full_checksum", "manifest_and_metadata"
BYTE = WrongByte("a.safetensors", 100, 1)


@pytest.fixture
def history():
    """One load produced the model, on node0, long before anything else."""
    made = History(copies=[Copy(began=0.8, id=1, site="node0", key="k")])
    produce(made, add(made, leased(), began=0))
    return made


def leased(carrier="file", copy=1, hashed=10.2, wrong=()):
    plasma = "object" if carrier == "plasma" else None
    return Result("local_hit", lease=Lease("k", carrier, copy, plasma, hashed, 10.5), wrong=[*wrong])


def failed(code, message="why", round=None, outcome="canonical_fallback", unknown=False):
    return Result(outcome, Failure(code, message, unknown), round=round)


def add(history, result, began=10, **facts):
    facts = {"kind": "load", "site": "node0", "pid": 1, "model": "m", "ended": began + 1} | facts
    history.jobs.append(Job(began=began, id=len(history.jobs), result=result, **facts))
    return history.jobs[-1]


def produce(history, job, published=True):
    span = {"began": job.began + 0.2, "ended": job.ended - 0.3}
    history.productions.append(Production(**span, job=job.id, keys=["k"], wanted="k", published=published))


def strike(history, action, victim, began=10.1, **facts):
    facts = {"site": "node0", "ended": began + 0.1} | facts
    history.faults.append(Fault(began=began, action=action, victim=victim, **facts))


def flip(history, at, plasma=None, site="node0"):
    facts = {"model": "m", "copy": 1, "site": site, "ended": 99, "flip": Flip(*BYTE[:2], at, plasma)}
    strike(history, "damage", "artifact", at - 0.01, **facts)


def failing(history):
    return set(checks.judge(history))


def test_a_saved_history_is_judged_like_the_live_one(history, tmp_path):
    add(history, leased(wrong=[BYTE]), validation=FULL)
    flip(history, 5)
    history.save(tmp_path / "history.json")
    assert History.load(tmp_path / "history.json") == history
    assert failing(History.load(tmp_path / "history.json")) == {"bytes"}


@pytest.mark.parametrize(("kind", "expected"), [("load", {"waits"}), ("prewarm", set())])
def test_a_wait_has_a_deadline(history, kind, expected):
    add(history, None, kind=kind, seconds=checks.DEADLINE)
    assert failing(history) == expected


@pytest.mark.parametrize(
    ("validation", "result", "flipped", "is_excused"),
    [
        (FULL, leased(wrong=[BYTE]), {"at": 10.3}, True),
        (FULL, leased(wrong=[BYTE]), {"at": 10.1}, False),  # in the job, but before it hashed
        (FULL, leased(wrong=[BYTE], hashed=None), {"at": 10.3}, False),
        (FULL, leased(wrong=[BYTE]), {"at": 12}, False),
        (FULL, leased(wrong=[BYTE._replace(offset=101)]), {"at": 10.3}, False),
        (FULL, leased(wrong=[BYTE._replace(bits=3)]), {"at": 10.3}, False),
        (FULL, leased(wrong=[BYTE, BYTE._replace(file="b.safetensors")]), {"at": 10.3}, False),
        (FULL, leased(wrong=[BYTE]), {"at": 10.3, "plasma": "object"}, False),
        (FULL, leased("plasma", wrong=[BYTE]), {"at": 10.3, "plasma": "object"}, True),
        (FULL, leased("plasma", wrong=[BYTE]), {"at": 10.3}, False),
        (DEFAULT, leased(wrong=[BYTE]), {"at": 5}, True),
        (DEFAULT, leased(wrong=[BYTE], copy=2), {"at": 5}, False),  # it was rebuilt since
        (DEFAULT, leased(wrong=[BYTE]), {"at": 5, "site": "node1"}, False),  # an import hashes
        (DEFAULT, leased("plasma", wrong=[BYTE]), {"at": 5}, True),
        (DEFAULT, leased("plasma", wrong=[BYTE]), {"at": 10.7}, False),  # it had been staged
        (DEFAULT, leased("plasma", wrong=[BYTE]), {"at": 5, "plasma": "an earlier object"}, False),
        (DEFAULT, Result("canonical_fallback", wrong=[BYTE]), {"at": 5}, False),
    ],
)
def test_a_wrong_byte_is_the_flipped_one_in_that_copy_after_it_was_hashed(
    history, validation, result, flipped, is_excused
):
    add(history, result, validation=validation)
    flip(history, **flipped)
    assert ("bytes" not in failing(history)) == is_excused


@pytest.mark.parametrize(
    ("code", "fault", "is_excused"),
    [
        ("enospc", None, False),
        ("enospc", {"action": "fill", "victim": "disk"}, True),
        ("enospc", {"action": "fill", "victim": "disk", "began": 5}, False),
        ("enospc", {"action": "fill", "victim": "disk", "site": "node1"}, False),
        ("enospc", {"action": "pause", "victim": "node"}, False),
        ("enospc", {"action": "starve", "victim": "rank", "job": 1}, False),
        ("producer_failed", {"action": "fill", "victim": "disk"}, False),
        ("active_lease", {"action": "damage", "victim": "artifact", "model": "m"}, True),
        ("active_lease", {"action": "damage", "victim": "artifact", "model": "another"}, False),
        ("production_timeout", {"action": "pause", "victim": "rank", "job": 2}, True),
        ("production_timeout", {"action": "starve", "victim": "rank", "job": 2}, True),
        ("production_timeout", {"action": "pause", "victim": "rank", "job": 3}, False),
        ("production_timeout", {"action": "kill", "victim": "rank", "job": 2}, False),  # another takes over
        ("domain_unavailable", {"action": "fail", "victim": "rank", "job": 1}, True),
        ("domain_unavailable", {"action": "fail", "victim": "rank", "job": 2}, False),
        ("local_miss", None, False),
    ],
)
def test_a_failure_needs_a_fault_that_can_cause_it_there_and_then(history, code, fault, is_excused):
    add(history, failed(code))
    add(history, None)
    add(history, None, model="another")
    if fault:
        strike(history, **fault)
    assert failing(history) == (set() if is_excused else {"failures"})


def test_an_eviction_explains_a_miss_only(history):
    history.copies[0].evicted = Span(began=10.5, ended=10.6)
    add(history, failed("local_miss"))
    assert failing(history) == set()
    add(history, failed("active_lease"))
    assert failing(history) == {"failures"}


@pytest.mark.parametrize(
    ("unknown", "lost_calls", "is_excused"), [(False, 2, False), (True, 1, False), (True, 2, True)]
)
def test_a_load_falls_back_unless_it_cannot_learn_its_verdict(history, unknown, lost_calls, is_excused):
    job = add(history, failed("domain_unavailable", outcome="raised", unknown=unknown))
    for _ in range(lost_calls):
        strike(history, "fail", "rank", job=job.id)
    assert failing(history) == (set() if is_excused else {"failures"})


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (failed("production_timeout", round=0), set()),
        (Result("killed"), set()),
        (leased(), {"verdicts"}),
        (failed("active_build_timeout", round=0), {"causes"}),
        (failed("production_timeout", "another reason", round=0), {"causes"}),
        (failed("active_build_timeout", round=1), set()),  # it came too late
        (failed("production_timeout", round=1), {"causes"}),
    ],
)
def test_a_cohort_has_one_verdict_and_one_cause(history, other, expected):
    add(history, leased(), began=5, cohort="undisturbed")
    add(history, failed("production_timeout", round=0), cohort="c")
    strike(history, "pause", "rank", job=add(history, other, cohort="c").id)
    assert failing(history) == expected


def test_a_killed_producer_explains_one_more_production(history):
    history.copies.clear()
    history.jobs[0].result = Result("killed")
    strike(history, "kill", "rank", 0.5, job=0)
    produce(history, add(history, None, began=0.4, ended=2), published=False)
    assert not [*checks.productions(history)]
    produce(history, add(history, None, began=3))
    assert len([*checks.productions(history)]) == 1


@pytest.mark.parametrize(
    ("fault", "is_excused"),
    [
        (None, False),
        ({"action": "kill", "victim": "coordinator"}, True),
        ({"action": "kill", "victim": "coordinator", "site": "node2"}, False),  # which had nothing to send
        ({"action": "kill", "victim": "coordinator", "began": 5}, False),
        ({"action": "kill", "victim": "coordinator", "began": 10.5}, False),
        ({"action": "starve", "victim": "rank"}, False),
    ],
)
def test_producing_what_a_peer_has_needs_a_fault(history, fault, is_excused):
    produce(history, add(history, None, site="node1"))
    if fault:
        strike(history, **fault)
    assert failing(history) == (set() if is_excused else {"productions"})


def test_an_eviction_explains_a_production_only_if_it_left_no_copy(history):
    history.copies[0].evicted, history.copies[0].ended = Span(began=5, ended=5.1), 5.1
    produce(history, add(history, None))
    assert failing(history) == set()
    assert "Productions: 2 (1 first, 1 after an eviction)." in report.summary(history)
    history.copies.append(Copy(began=2, id=1, site="node1", key="k"))
    assert failing(history) == {"productions"}


@pytest.mark.parametrize(("published", "expected"), [(False, set()), (True, {"fence"})])
def test_a_producer_that_was_passed_over_does_not_publish(history, published, expected):
    strike(history, "pause", "rank", 10.3, ended=19, job=1)
    produce(history, add(history, None, ended=20), published)
    produce(history, add(history, None, began=14))
    history.copies[0].evicted = Span(began=5, ended=5.1)
    assert failing(history) == expected


def test_enough_loads_of_each_kind_are_free_of_faults(history):
    strike(history, "pause", "GCS", site=None)
    for _ in range(9):
        add(history, leased())
    assert failing(history) == set()
    add(history, leased())
    assert checks.judge(history) == {"coverage": ["Only 1 of 11 loads were free of faults."]}
    history.jobs[1:] = []
    add(history, leased(), kind="from_pretrained")
    assert checks.judge(history) == {"coverage": ["None of these was free of faults: from_pretrained."]}


@pytest.mark.parametrize("missed", ["productions", "copies"])
def test_probes_that_see_nothing_fail_the_campaign(history, missed):
    getattr(history, missed).clear()
    assert failing(history) == {"coverage"}


def test_a_process_that_waits_for_a_cpu_is_starved_and_one_that_sleeps_is_not(monkeypatch):
    monkeypatch.setattr("tests.chaos.starvation.TIMEOUT", 0.2)
    programs = ["import time; time.sleep(60)", *["while True: pass"] * 3]
    sleeper, *spinners = processes = [subprocess.Popen([sys.executable, "-S", "-c", code]) for code in programs]
    try:
        for process in processes:
            os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
        watch, pids = RunQueueWatch(), [sleeper.pid, spinners[0].pid]
        eventually(lambda: [*watch.starved(pids, time.monotonic())] == [spinners[0].pid])
    finally:
        for process in processes:
            process.kill()
            process.wait()
