"""The coordinator's decisions, without Ray."""

from raywei.cluster.protocol.expiry import expired
from raywei.cluster.residency import Resident, idle, make_room

RESIDENTS = [Resident("new", 30, 3, False), Resident("leased", 30, 1, True), Resident("old", 30, 2, False)]
HOUR = 3600


def test_room_is_made_by_least_recent_use_and_never_from_leased_copies():
    assert [make_room(RESIDENTS, size, budget=100) for size in (10, 11, 70, 71)] == [[], ["old"], ["old", "new"], None]


def test_only_unleased_copies_grow_idle():
    assert idle(RESIDENTS, seconds=8, now=10) == ["old"]


def test_finished_journals_expire_after_an_hour_and_open_ones_after_a_day():
    ages = {
        "journal/a/0/t.1": 2 * HOUR,
        "journal/a/0/0": 2 * HOUR,
        "journal/a/1/0": 9 * HOUR,  # it ended a moment ago
        "journal/a/1/t.1": 60,
        "journal/a/2/0": 9 * HOUR,
        "journal/b/0/0": 25 * HOUR,
        "head/a": 30 * HOUR,
        "head/c": 30 * HOUR,
        "tree/k/p/0.0": 2 * HOUR,
        "pulse/t": 2 * HOUR,
    }
    doomed = expired(ages, {"head/a": 2, "head/c": 7})
    assert doomed == ["tree/k/p/0.0", "journal/a/0/0", "journal/a/0/t.1", "journal/b/0/0", "head/c"]
