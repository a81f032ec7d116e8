"""A program or a script that was written against a release keeps working."""

import pytest

from tests.compatibility import interface, json_output

FIRST, SECOND = (["first", "POSITIONAL_OR_KEYWORD", interface.REQUIRED], ["second", "POSITIONAL_OR_KEYWORD", "1"])


def test_names_arguments_flags_and_settings_remain(recorded, root):
    assert interface.breaks(recorded("interface"), interface.describe(root)) == []


def test_json_fields_and_exit_codes_remain(recorded, tmp_path):
    assert interface.breaks(recorded("json-output"), json_output.describe(tmp_path)) == []


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ([FIRST, SECOND, ["third", "KEYWORD_ONLY", "None"]], None),
        ([FIRST], "second is gone"),
        ([SECOND, FIRST], "no longer positional"),
        ([FIRST, ["second", "KEYWORD_ONLY", "1"]], "no longer positional"),
        ([FIRST, ["second", "POSITIONAL_OR_KEYWORD", "2"]], "default of second was 1"),
        ([FIRST, SECOND, ["third", "KEYWORD_ONLY", interface.REQUIRED]], "third is new"),
    ],
)
def test_the_comparison_allows_additions_and_finds_breaks(parameters, expected):
    found = interface.breaks({"f": {"parameters": [FIRST, SECOND]}}, {"f": {"parameters": parameters}, "g": {}})
    assert expected in found[0] if expected else found == []


def test_the_comparison_finds_a_lost_name_and_a_changed_fact():
    released = {"a": {}, "b": {"type": "number"}, "c": {"bases": ["ValueError"]}}
    assert len(interface.breaks(released, {"b": {"type": "string"}, "c": {"bases": ["Exception"]}})) == 3
