"""The coordinator's decisions, without Ray."""

from raywei.cluster.election import Candidate, Election
from raywei.cluster.residency import Resident, idle, make_room

WAITING, PRODUCING = Candidate(0, producing=False), Candidate(0, producing=True)


def test_the_first_to_ask_leads_until_it_dies():
    election, alive = Election(), dict.fromkeys("abc", WAITING)
    assert [election.ask(asker, alive, 10, now=0) for asker in "bacb"] == ["b"] * 4
    del alive["b"]
    assert [election.ask(asker, alive, 10, now=1) for asker in "ca"] == ["c", "c"]


def test_patience_counts_from_the_leaders_last_progress():
    election = Election()
    assert election.ask("a", {"a": WAITING}, 10, now=0) == "a"
    for now in (9, 18, 27):
        assert election.ask("b", {"a": Candidate(now, True), "b": WAITING}, 10, now) == "a"
    stalled = {"a": Candidate(27, True), "b": WAITING, "c": WAITING}
    assert [election.ask("b", stalled, 10, now) for now in (36, 37)] == ["a", "b"]
    assert election.ask("c", stalled, 10, now=38) == "b"

    del stalled["b"]
    assert election.ask("c", stalled, 10, now=39) == "c"  # not "a", though it is still at work


def test_a_new_coordinator_keeps_the_producer_that_is_at_work():
    assert Election().ask("a", {"a": WAITING, "b": PRODUCING}, 10, now=1000) == "b"


RESIDENTS = [Resident("new", 30, 3, False), Resident("leased", 30, 1, True), Resident("old", 30, 2, False)]


def test_room_is_made_by_least_recent_use_and_never_from_leased_copies():
    assert [make_room(RESIDENTS, size, budget=100) for size in (10, 11, 70, 71)] == [[], ["old"], ["old", "new"], None]


def test_only_unleased_copies_grow_idle():
    assert idle(RESIDENTS, seconds=8, now=10) == ["old"]
