"""Once, one verdict, and bounded: under crashes, pauses, outages, repeats and reordering."""

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from raywei.cluster.kv import KVError
from raywei.consensus.cohort import UNKNOWN_VERDICT, take_part
from raywei.consensus.election import Election, obtain
from raywei.consensus.journal import Journal
from raywei.consensus.round import Round
from raywei.consensus.round_state import Member
from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from testkit.simulation import PATIENCE, Fault, Simulation, Work, warm_cohort

LIMIT = 15 * PATIENCE
SEEDS = st.integers(0, 2**32)
PAUSES = st.builds(Fault, st.just("pause"), st.integers(0, 11), st.integers(1, 90), st.floats(0.1, 3 * PATIENCE))
FAULTS = st.builds(
    Fault,
    st.sampled_from(["crash", "node", "pause", "outage", "error"]),
    st.integers(-4, 11),
    st.integers(1, 40) | st.integers(1, 200),
    st.floats(0.01, 2 * PATIENCE),
)
COORDINATOR_FAULTS = st.builds(
    Fault,
    st.sampled_from(["crash", "pause", "outage"]),
    st.integers(-4, -1),
    st.integers(1, 80),
    st.floats(0.01, 3 * PATIENCE),
)
SCOPES = st.sampled_from(["single", "bundle", "group"])
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))  # cohorts, their size, nodes


def explore(examples):
    phases = [Phase.generate]  # shrinking a schedule seldom helps, and is slow
    return lambda test: seed(20261225)(
        settings(max_examples=examples, deadline=None, database=None, phases=phases)(test)
    )


def start_cohort(simulation, name, size, nodes, scope, *, start=0.0, seconds=1.0, attempt=""):
    """Returns each member's process. Its result is its lease, or the failure that it learnt."""
    keys = [f"key{rank if scope != 'single' else 0}" for rank in range(size)]

    def member(rank):
        async def machine(process):
            production = f"{name}{attempt}" if scope == "group" else process.me.session_id
            outputs = sorted(set(keys))
            work = Work(process, keys[rank], outputs, production, together=scope == "group", seconds=seconds)
            failure = await take_part(
                Round(process, name, Member(process.me, rank, size), PATIENCE), {"mode": "preferred"}, work
            )
            return failure or work.lease

        node = f"n{simulation.random.randrange(nodes)}"
        return simulation.spawn(node, machine, start + simulation.random.random() * PATIENCE / 4)

    return [member(rank) for rank in range(size)]


def simulate(number, scope, shape, faults=(), seconds=1.0):
    simulation, (count, size, nodes) = Simulation(number, faults), shape
    cohorts = [start_cohort(simulation, f"c{n}", size, nodes, scope, seconds=seconds) for n in range(count)]
    simulation.run(LIMIT + seconds)
    return simulation, cohorts


def has_lease(member):
    return isinstance(member.result, str)


@explore(150)
@given(SEEDS, SCOPES, SHAPES, st.sampled_from([0.0, 1.0, 3 * PATIENCE]))
def test_with_no_faults_one_producer_runs_however_slowly_and_all_get_its_bytes(number, scope, shape, seconds):
    assert_one_production_for_all(*simulate(number, scope, shape, seconds=seconds), scope)


@explore(1200)
@given(SEEDS, SCOPES, SHAPES, st.lists(FAULTS, min_size=1, max_size=4))
def test_a_cohorts_survivors_reach_one_verdict_in_bounded_time(number, scope, shape, faults):
    _, cohorts = simulate(number, scope, shape, faults)
    for cohort in cohorts:
        survivors = [member for member in cohort if member.state == "done"]
        refused = [member.result for member in survivors if not has_lease(member)]
        assert None not in refused
        if any(map(has_lease, survivors)):
            # The only other ending is an error that forbids a fallback, for one who could not read the verdict.
            assert all(failure.details == UNKNOWN_VERDICT for failure in refused)
        elif not any(fault.kind in ("outage", "pause") for fault in faults):  # which keep a member from the round
            assert len(set(refused)) <= 1


def assert_one_production_for_all(simulation, cohorts, scope):
    (production,) = {production for production, _ in simulation.productions}
    assert len(simulation.productions) == len(simulation.publications) == (len(cohorts[0]) if scope == "group" else 1)
    assert {member.result for cohort in cohorts for member in cohort} == {production}


@pytest.mark.parametrize("scope", ["single", "bundle", "group"])
@pytest.mark.parametrize("node", [0, 1])
def test_a_coordinators_death_at_any_step_costs_nothing(scope, node):
    steps = simulate(7, scope, (3, 2, 2))[0].coordinator_steps[f"n{node}"]
    assert steps > 10
    for step in range(1, steps + 1):
        assert_one_production_for_all(*simulate(7, scope, (3, 2, 2), [Fault("crash", -1 - node, step)]), scope)


@explore(300)
@given(SEEDS, SCOPES, SHAPES, st.lists(COORDINATOR_FAULTS, min_size=1, max_size=4))
def test_coordinators_that_die_stop_or_lose_the_gcs_cost_nothing(number, scope, shape, faults):
    assert_one_production_for_all(*simulate(number, scope, shape, faults), scope)


def test_eight_waiters_on_a_node_cost_the_store_no_more_calls_than_one():
    simulation, marks = Simulation(0), []
    for number, node in enumerate(["n0", "n1", *["n2"] * 8]):
        simulation.spawn(node, lambda p: obtain(Election(p, ["k"], 60), Work(p, "k", ["k"], "x", seconds=40)), number)
    for seconds in (15, 35):
        simulation.later(seconds, lambda: marks.append(simulation.calls.copy()))
    simulation.run(LIMIT + 80)  # the production, and then the imports
    calls = marks[1] - marks[0]
    assert 0 < calls["n2"] <= calls["n1"] + 2  # a poll at the window's edge


@explore(100)
@given(SEEDS, st.integers(1, 4))
def test_a_producer_that_fails_everywhere_runs_twice_and_all_learn_why(number, nodes):
    class Failing(Work):
        async def produce(self):
            await super().produce()
            raise fail(ResolutionStage.CAPACITY, FailureCode.ENOSPC, "The disk is full.")

    simulation = Simulation(number)
    processes = [simulation.spawn(f"n{n % nodes}", lambda p: Failing(p, "k", ["k"], "x").obtain()) for n in range(8)]
    simulation.run(LIMIT)
    first, second = (process.node for _, process in simulation.productions)
    assert (first != second) == (nodes > 1)
    assert all("The disk is full." in process.result.failure.message for process in processes)


def check_that_a_deposed_producer_publishes_nothing(number, scope, shape, pauses):
    simulation, cohorts = simulate(number, scope, shape, pauses)
    terms = {}
    for key, entry in simulation.kv.items():
        if key.startswith("journal/election."):
            terms.setdefault(key.rpartition("/")[0], []).append(entry)
    # A second publication needs a pause between the first one's seal and its appearing.
    cut_short = sum(
        [e.get("why") or e["kind"] for e in term] == ["claim", "commit", "stalled"] for term in terms.values()
    )
    published = {production for production, _, _ in simulation.publications}
    sealed = {entry["by"] for term in terms.values() for entry in term if entry["kind"] == "commit"}
    if scope == "group":  # or a cohort that gave up on a member in that same moment
        cut_short += sum(cohort[0].me.session_id in sealed and not has_lease(cohort[0]) for cohort in cohorts)
    assert len(published) <= 1 + cut_short, "two productions were published"


fencing_holds = explore(600)(
    given(SEEDS, SCOPES, SHAPES, st.lists(PAUSES, min_size=1, max_size=3))(
        check_that_a_deposed_producer_publishes_nothing
    )
)


def test_a_paused_producer_that_was_passed_over_publishes_nothing():
    fencing_holds()


def test_the_simulation_fails_when_fencing_is_taken_out(monkeypatch):
    async def always(self):
        return True

    monkeypatch.setattr(Election, "commit", always)
    with pytest.raises(AssertionError, match="two productions were published"):
        fencing_holds()


@explore(300)
@given(SEEDS, SCOPES, st.integers(2, 4), st.integers(1, 120), st.floats(0, 1))
def test_a_cohort_that_was_killed_starts_again_under_its_id(number, scope, size, step, delay):
    simulation = Simulation(number, [Fault("node", 0, step)])
    first = start_cohort(simulation, "c", size, 1, scope)
    simulation.run(LIMIT)
    simulation.faults, simulation.stores["n0"] = [], {}
    simulation.dead_nodes.clear()
    again = start_cohort(simulation, "c", size, 3, scope, start=delay, attempt="again")
    simulation.run(2 * LIMIT)
    assert {member.state for member in first} <= {"crashed", "done"}
    assert all(map(has_lease, again)), [member.result for member in again]


def test_if_every_producer_stalls_the_waiters_end_in_production_timeout():
    simulation = Simulation(0)

    class Stalling(Work):
        async def produce(self):
            await self.process.step(10 * PATIENCE)

    processes = [
        simulation.spawn(f"n{n}", lambda p: Stalling(p, "k", ["k"], p.me.session_id).obtain()) for n in range(6)
    ]
    simulation.run(LIMIT)
    assert [process.result.failure.code for process in processes] == ["production_timeout"] * 6
    assert simulation.publications == []


def test_an_impatient_waiter_gives_up_and_deposes_nobody():
    simulation = Simulation(0)
    quiet = simulation.spawn("n0", lambda p: Work(p, "k", ["k"], "bytes", seconds=3 * PATIENCE).obtain())
    hasty = simulation.spawn("n1", lambda p: obtain(Election(p, ["k"], 1), Work(p, "k", ["k"], "other")), start=1)
    simulation.run(LIMIT)
    assert (quiet.result, hasty.result.failure.code, len(simulation.productions)) == (None, "production_timeout", 1)


def test_a_fenced_importer_does_not_wait_for_its_own_production():
    async def machine(process):
        assert await Election(process, ["k"], PATIENCE).acquire()
        return await Election(process, ["k"], PATIENCE, "import here").follow()

    process = (simulation := Simulation(0)).spawn("n0", machine)
    simulation.run(LIMIT)
    assert process.result is False


@pytest.mark.parametrize("hung", [0, 1])
def test_a_hung_member_of_an_earlier_start_loses_its_rank(hung):
    simulation = Simulation(0)

    def member(rank, hangs=False):
        async def machine(process):
            round = Round(process, "c", Member(process.me, rank, 2), 600)
            if hangs:
                await round.join()
                return await process.step(30)
            return await take_part(round, {}, Work(process, "k", ["k"], "bytes")) or "leased"

        return machine

    simulation.spawn("n0", member(hung, hangs=True))
    again = [simulation.spawn("n1", member(rank), start=1) for rank in range(2)]
    simulation.run(LIMIT)
    assert [process.result for process in again] == ["leased"] * 2


def test_a_process_that_slept_past_its_journals_expiry_cannot_write_history_again():
    simulation = Simulation(0)

    async def sleeper(process):
        journal = await Journal.current(process, "name")
        await journal.append("first", "me")
        await process.step(5)
        del simulation.kv["journal/name/0/0"]
        return await journal.append("second", "me")

    process = simulation.spawn("n0", sleeper)
    simulation.run(LIMIT)
    assert isinstance(process.result, KVError)


def test_a_damaged_file_on_two_nodes_does_not_fail_a_third():
    class Damaged(Work):
        async def produce(self):
            await super().produce()
            raise fail(ResolutionStage.CANONICAL_LOADING, FailureCode.CHECKSUM_MISMATCH, "It was edited.")

    simulation = Simulation(0)
    for node in ("n0", "n1"):
        simulation.spawn(node, lambda p: Damaged(p, "k", ["k"], "x", seconds=2).obtain())
    sound = simulation.spawn("n2", lambda p: Work(p, "k", ["k"], "bytes").obtain(), start=3.5)
    simulation.run(LIMIT)
    assert (sound.result, simulation.stores["n2"]) == (None, {"k": "bytes"})


def test_a_candidate_that_its_coordinator_takes_for_dead_still_gets_a_term():
    async def always(_):
        return True

    (simulation := Simulation(0)).coordinator("n0").is_dead = always
    process = simulation.spawn("n0", lambda p: Election(p, ["k"], PATIENCE).acquire())
    simulation.run(LIMIT)
    assert process.result is True


def test_a_members_calls_do_not_grow_with_its_cohort():
    few, many = (warm_cohort(size) for size in (32, 192))
    assert max(many.values()) < 2 * max(few.values())
