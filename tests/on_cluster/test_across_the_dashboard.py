"""Commands through the Jobs API of a real head with token authentication. Named to run before the shared cluster."""

import json

import pytest

from testkit.namespaces import run_isolated

pytestmark = pytest.mark.timeout(500)


def test_a_plan_travels_and_the_output_and_exit_code_come_back(tmp_path):
    seen = run_isolated("tests.on_cluster.laptop", tmp_path, "essentials", timeout=450)
    code, out, err = seen["cold"]
    assert (code, "Running as the job raywei-prewarm-" in err) == (1, True), err
    assert [node["action"] for node in json.loads(out)["models"][0]["nodes"]] == ["produce"]
    code, out, err = seen["prewarm"]
    assert (code, "Prewarmed 1 model on 1 node" in out, "is warm after" in err) == (0, True, True), err
    assert (seen["stored"][0][:12] in out, seen["laptop's store"]) == (True, False)
    code, _, err = seen["wrong token"]
    assert (code, "refuses this machine's token" in err) == (2, True), err


@pytest.mark.slow
def test_the_other_commands_run_there_too_and_a_watch_is_stopped_with_its_client(tmp_path):
    seen = run_isolated("tests.on_cluster.laptop", tmp_path, "the rest", timeout=450)
    codes = {name: seen[name][0] for name in ("serve", "publish", "promote", "versions", "status", "watch")}
    assert set(codes.values()) == {0}, seen
    assert "One vLLM engine would start" in seen["serve"][1]
    assert "`raywei promote policy 1` makes it current" in seen["publish"][1]
    (version,) = json.loads(seen["versions"][1])["versions"]
    assert (version["is_current"], version["labels"]) == (True, {"a": "b c", "d": "e"})
    assert (seen["rollout"][0], "Serve" in seen["rollout"][2]) == (2, True), seen["rollout"]
    assert json.loads(seen["status"][1])["domains"]
    assert ("Prewarmed 1 model on 1 node" in seen["watch"][1], "Stopping the job" in seen["watch"][2]) == (True, True)
