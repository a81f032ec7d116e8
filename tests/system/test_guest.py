"""NUMA placement and fs-verity, which this host may lack, judged by what guest/checks.py saw in a QEMU guest."""

import json
import re

import pytest

from tests.system.guest.machine import run_in_guest

pytestmark = [pytest.mark.timeout(700), pytest.mark.slow("guest")]


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    console = run_in_guest(tmp_path_factory.mktemp("guest"), "tests.system.guest.checks", 600)

    def of(check):
        found = re.search(rf"^FACTS {check} (.*)$", console, re.MULTILINE)
        assert found, console[-8000:]
        return json.loads(found[1])

    return of


def assert_local(seen, node, carrier="file"):
    assert (seen["right"], seen["carrier"]) == (True, carrier), seen
    assert seen["shares"][node] >= 0.99


@pytest.mark.parametrize("medium", ["ext4", "tmpfs", "uncached"])
def test_each_domains_files_are_local(facts, medium):
    far, near = facts("files")[medium]
    assert_local(far, 1)
    assert_local(near, 0)
    expected = ["local_hit"] * 2 if medium == "uncached" else ["local_production", "remote_import"]
    assert [far["outcome"], near["outcome"]] == expected


def test_each_domains_copy_in_plasma_is_local_though_its_pages_are_reused(facts):
    seen = facts("plasma")
    assert seen["before"] == [1.0]
    for node, outcome in ((1, "local_production"), (0, "remote_import")):
        assert_local(copy := seen[f"numa{node}"], node, "plasma")
        assert copy["outcome"] == outcome
        assert copy["status"] >= 0.99


def test_a_misplaced_copy_is_reported_and_is_moved_once_nobody_maps_it(facts):
    seen = facts("misplaced")
    assert seen["unplaced"] == seen["held"]
    assert seen["held"]["code"] == "numa_placement_invalid"
    assert "right" not in seen["held"]
    assert max(seen["status"].values()) < 0.01
    assert_local(seen["freed"], 1)
    assert min(seen["after"].values()) >= 0.99


def test_a_rank_finds_its_domain_by_affinity_binding_or_cpuset(facts):
    seen = facts("locating")
    assert seen["affinity"] == 1
    node, cpus, own, leased = seen["bound"]
    assert (node, cpus) == (1, [1])
    assert min(own, leased) >= 0.99
    node, obstacle, shares = seen["cpuset"]  # CPUs of node 1, and memory of node 0
    assert node == 0
    assert "cpuset" in obstacle
    assert shares[0] >= 0.99


def test_fs_verity_refuses_writes_and_never_serves_a_bad_block(facts):
    seen = facts("verity")
    for good in (seen["published"], seen["rebuilt"]):
        assert (good["outcome"], good["right"], good["level"]) == ("local_production", True, "fs_verity")
    assert (seen["write"], seen["read"], seen["verify"]) == ("EPERM", "SIGBUS", "corrupt")
    assert seen["swapped"] == "artifact_denied"


def test_fs_verity_is_enabled_late_and_without_root(facts):
    levels = [seen["level"] for seen in facts("verity")["late"] if seen["right"]]
    assert levels == ["full_checksum", "fs_verity", "fs_verity"]
