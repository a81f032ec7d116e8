"""Each check of `tests.chaos.updates` can fail."""

import pytest

from tests.chaos.update_checks import Seen, findings


@pytest.mark.parametrize(
    ("other", "finding"),
    [
        (Seen(1, "one", frozenset({10, 20})), None),
        (Seen(2, "two", frozenset({20})), "on the versions [1, 2]"),
        (Seen(3, "three", frozenset({10})), "not on one of [1, 2]"),
        (Seen(1, "two", frozenset({10})), "has other weights"),
        (Seen(1, "one", frozenset({15})), "no version gives: [15]"),
    ],
)
def test_findings(other, finding):
    found = " ".join(findings([Seen(1, "one", frozenset({10})), other], {1: "one", 2: "two"}, {10, 20}, {1, 2}))
    assert finding in found if finding else not found
