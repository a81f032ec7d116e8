"""A rollout's protocol. tests/system/with_vllm/test_rollout.py runs it on vLLM and Serve."""

import contextlib
import itertools
import threading

import pytest

import raywei
from raywei import HostWeightError
from tests.rollouts.fleet import Fleet, Killed


@contextlib.contextmanager
def three_replicas():
    with contextlib.closing(Fleet()) as fleet:
        for name in "abc":
            fleet.start(name)
        yield fleet


@pytest.fixture
def fleet():
    with three_replicas() as fleet:
        yield fleet


def versions(fleet):
    """Those of the running replicas, and of one that starts now."""
    fleet.start("late")
    found = set(fleet.serving().values())
    del fleet.members["late"]
    return found


def killed_at(fleet, step, work):
    """Whether the driver had that many steps."""
    steps = itertools.count()

    def count():
        if next(steps) == step:
            raise Killed

    fleet.before_step = count
    try:
        work(fleet.driver())
    except Killed:
        return True
    finally:
        fleet.before_step = lambda: None
    return False


def test_only_the_first_replica_reads_the_checkpoint_and_the_bytes_go_ahead_of_the_others_turns(fleet):
    report = fleet.driver().roll_out("v2")
    assert fleet.events == ["a fetches", "a loads v2", "V2 goes to b, c", "b loads v2", "c loads v2"]
    assert (report.source, report.previous, [one.replica for one in report.replicas]) == ("v2", "v1", [*"abc"])
    assert (versions(fleet), fleet.held) == ({"v2"}, ["v1", "v2"])

    fleet.events.clear()
    assert fleet.driver().undo().source == "v1"
    assert fleet.events == ["V1 goes to a, b, c", "a loads v1", "b loads v1", "c loads v1"]
    assert (versions(fleet), fleet.held) == ({"v1"}, ["v1"])
    with pytest.raises(ValueError, match=r"has no rollout to undo. It serves v1"):
        fleet.driver().undo()


def test_a_name_is_resolved_once_and_an_undo_goes_to_what_it_stood_for(fleet):
    fleet.names["latest"] = "v2"
    fleet.driver(observer=lambda _: fleet.names.update(latest="v3")).roll_out("latest")
    assert versions(fleet) == {"v2"}
    fleet.driver().undo()
    assert versions(fleet) == {"v1"}


def test_repeating_a_finished_rollout_pauses_nothing_and_keeps_the_way_back(fleet):
    fleet.driver().roll_out("v2")
    report = fleet.driver().roll_out("v2")
    assert ([one.pause_seconds for one in report.replicas], report.previous) == ([None] * 3, "v1")


@pytest.mark.parametrize(("source", "cause"), [("nowhere", "nowhere does not exist"), ("wide", "has other shapes")])
def test_a_bad_source_changes_nothing(fleet, source, cause):
    with pytest.raises(ValueError, match=f"Replica a: .*{cause}"):
        fleet.driver().roll_out(source)
    assert (fleet.events, fleet.register.read().target, fleet.register.read().pending) == ([], None, None)


@pytest.mark.parametrize("fault", ["refused", "ruined", "hangs"])
def test_a_failure_stops_the_rollout_and_moves_the_others_back(fleet, fault):
    fleet.driver().roll_out("v2")
    fleet.members["b"].engine.faults["v3"] = fault
    cause = "did not answer reload_weights" if fault == "hangs" else "Out of memory"
    with pytest.raises(HostWeightError, match=f"Replica b: .*{cause}.* every replica serves v2"):
        fleet.driver(timeout_seconds=1).roll_out("v3")
    assert "c loads v3" not in fleet.events
    assert (versions(fleet), fleet.held, len(fleet.members)) == ({"v2"}, ["v1", "v2"], 3)
    assert fleet.driver().undo().source == "v1"


def test_a_replica_that_loses_its_weights_serves_nothing_and_ends(fleet):
    member = fleet.members["b"]
    member.engine.faults = {"v1": "ruined", "v2": "ruined"}
    with pytest.raises(HostWeightError, match=r"so Serve replaces it.* every replica serves v1"):
        fleet.driver().roll_out("v2")
    assert fleet.serving() == {"a": "v1", "c": "v1"}
    with pytest.raises(HostWeightError, match="lost its weights"):
        fleet.run(member.replica.gate.request().__aenter__())


def test_a_failed_undo_can_be_tried_again(fleet):
    fleet.driver().roll_out("v2")
    fleet.members["c"].engine.faults["v1"] = "refused"
    with pytest.raises(HostWeightError, match="every replica serves v2"):
        fleet.driver().undo()
    assert versions(fleet) == {"v2"}
    fleet.members["c"].engine.faults.clear()
    fleet.driver().undo()
    assert versions(fleet) == {"v1"}


def test_a_failure_to_go_back_is_said_and_an_undo_finishes_it(fleet):
    fleet.members["a"].engine.faults["v1"] = fleet.members["c"].engine.faults["v2"] = "refused"
    with pytest.raises(HostWeightError, match=r"Going back to v1 failed too. Replica a"):
        fleet.driver().roll_out("v2")
    assert fleet.serving() == {"a": "v2", "b": "v1", "c": "v1"}
    fleet.members["a"].engine.faults.clear()
    fleet.driver().undo()
    assert versions(fleet) == {"v1"}


def test_no_weights_change_unless_vllm_has_cleared_its_prefix_cache(fleet):
    fleet.members["a"].engine.can_reset = False
    with pytest.raises(HostWeightError, match="did not clear its prefix cache"):
        fleet.driver(drain_seconds=0.1).roll_out("v2")
    assert fleet.events == ["a fetches"]


def test_a_request_that_never_ends_fails_the_rollout_and_is_left_running(fleet):
    fleet.run((request := fleet.members["b"].replica.gate.request()).__aenter__())
    with pytest.raises(HostWeightError, match=r"Replica b: 1 of its requests did not finish within 0.1 s"):
        fleet.driver(drain_seconds=0.1).roll_out("v2")
    assert versions(fleet) == {"v1"}
    fleet.run(request.__aexit__(None, None, None))


def test_a_folder_that_is_overwritten_is_neither_mixed_in_nor_taken_for_the_old_weights(fleet):
    with pytest.raises(ValueError, match=r"v2 has changed since the rollout began.* every replica serves v1"):
        fleet.driver(observer=lambda _: fleet.contents.update(v2="NEWER")).roll_out("v2")
    fleet.driver().roll_out("v2")
    fleet.contents["v2"] = "NEWEST"
    fleet.driver().roll_out("v2")
    assert {member.engine.key for member in fleet.members.values()} == {"NEWEST"}
    with pytest.raises(ValueError, match="v2 no longer gives the weights that were served"):
        fleet.driver().undo()


def test_a_replica_that_leaves_before_its_turn_is_skipped(fleet):
    report = fleet.driver(observer=lambda _: fleet.members.pop("b", None)).roll_out("v2")
    assert [one.replica for one in report.replicas] == ["a", "c"]


def test_replicas_that_were_starting_meanwhile_end_on_the_target(fleet):
    still_building = fleet.begin_start("building")

    def start_just_before_the_target_is_set(result):
        if result.replica == "a":
            unlisted = fleet.begin_start("unlisted")(is_listed=False)
            threading.Timer(0.3, setattr, (unlisted, "is_starting", False)).start()

    fleet.driver(observer=start_just_before_the_target_is_set).roll_out("v2")
    assert fleet.serving()["building"] == "v1"
    still_building()
    assert versions(fleet) == {"v2"}


def test_another_configured_model_voids_the_target_for_good(fleet):
    fleet.driver().roll_out("v2")
    assert fleet.start("new", configured="v3").engine.source == "v3"
    with pytest.raises(HostWeightError, match="is being redeployed"):
        fleet.driver().roll_out("v2")
    assert fleet.start("back").engine.source == "v1"


def test_a_config_whose_engine_never_starts_voids_nothing(fleet):
    fleet.driver().roll_out("v2")
    fleet.begin_start("mistyped", configured="v3")
    del fleet.members["mistyped"]
    assert fleet.start("late").engine.source == "v2"


def test_new_configured_weights_void_the_target(fleet):
    fleet.driver().roll_out("v2")
    assert fleet.start("late", weights="v3").engine.source == "v3"


def test_a_folder_that_is_rolled_out_anew_reaches_a_replica_that_was_starting(fleet):
    fleet.driver().roll_out("v2")
    finish, fleet.contents["v2"] = fleet.begin_start("building"), "overwritten"
    fleet.driver().roll_out("v2")
    assert finish().engine.key == "overwritten"


def test_a_sleeping_engine_is_refused_and_leaves_the_way_back(fleet):
    fleet.driver().roll_out("v2")
    engine = next(iter(fleet.members.values())).engine
    engine.is_asleep = True
    with pytest.raises(HostWeightError, match="asleep"):
        fleet.driver().roll_out("v3")
    engine.is_asleep = False
    assert fleet.driver().undo().source == "v1"


def test_an_undo_needs_no_replica_and_a_rollout_does(fleet):
    fleet.driver().roll_out("v2")
    fleet.members.clear()
    with pytest.raises(HostWeightError, match="has no replica to check the weights"):
        fleet.driver().roll_out("v3")
    fleet.driver().undo()
    assert versions(fleet) == {"v1"}


def test_a_replicas_obstacle_is_the_refusal(fleet):
    fleet.start("d", obstacle="uses data parallelism")
    with pytest.raises(ValueError, match="LLMServer:model of the application app uses data parallelism"):
        fleet.driver().roll_out("v2")


def test_a_driver_that_was_given_up_for_dead_changes_nothing_when_it_goes_on():
    for step in itertools.count(1):  # its first step is what makes it the driver
        with three_replicas() as fleet:
            steps, overtaken = itertools.count(), []

            def overtake(fleet=fleet, steps=steps, step=step, overtaken=overtaken):
                if next(steps) == step:
                    overtaken.append(fleet.driver().roll_out("v3"))

            fleet.before_step = overtake
            with contextlib.suppress(HostWeightError):
                fleet.driver().roll_out("v2")
            if not overtaken:
                break
            assert versions(fleet) == {"v3"}
    assert step > 20


@pytest.mark.parametrize(("killed", "then"), [("rollout", "again"), ("rollout", "undo"), ("undo", "undo")])
def test_a_driver_can_be_killed_at_any_step(killed, then):
    first = (lambda driver: driver.roll_out("v3")) if killed == "rollout" else (lambda driver: driver.undo())
    for step in itertools.count():
        with three_replicas() as fleet:
            fleet.driver().roll_out("v2")
            if not killed_at(fleet, step, first):
                break
            has_begun = step > 0  # before its first write, nothing tells that it ever ran
            if killed == "rollout" and then == "again":
                first(fleet.driver())
                assert versions(fleet) == {"v3"}
                has_begun = True
            fleet.driver().undo()
            assert versions(fleet) == {"v2" if killed == "rollout" and has_begun else "v1"}
    assert step > 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "Give a source to roll out, or undo"),
        ({"source": "v2", "undo": True}, "and not both"),
        ({"source": ""}, "A source is a folder"),
        ({"source": 7}, "A source is a folder"),
        ({"source": "ftp://host/model"}, "cannot read a URI that begins ftp://"),
        ({"source": "v2", "model": 1}, "by their names"),
        ({"source": "v2", "drain_seconds": float("nan")}, "positive number of seconds"),
        ({"source": "v2", "timeout_seconds": -1}, "timeout_seconds"),
        ({"source": "v2"}, "needs the application's Ray cluster"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(HostWeightError, match=cause):
        raywei.rollout("app", **arguments)
