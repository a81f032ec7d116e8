"""Telling a Hub model's commits apart: in `ls`, `inspect`, `--model`, a miss and a prewarm's pins."""

import logging
import os
import time

import pytest
import torch

import raywei
from raywei.store import files
from testkit.helpers import published, runtime, save, weights
from tests.commands import command
from tests.sources.test_hub import REPO, hub  # noqa: F401


@pytest.fixture
def push(hub, tmp_path):  # noqa: F811
    def push(seed, branch="main", readme="", size=0):
        folder = save(tmp_path / "pushed", weights(seed) | {"big": torch.zeros(size)})
        (folder / "README.md").write_text(readme)
        return hub.push(REPO, folder, branch)

    return push


def loaded(**options):
    with raywei.load(REPO, **options) as lease:
        return lease.identity.key


def listed(*fields):
    return {a["key"]: tuple(a[field] for field in fields) for a in command("ls")["artifacts"]}


def chosen(model):
    return {row["key"] for row in command("evict", "--model", model, "--dry-run")["artifacts"]}


def pinned(root):
    return {path.name for path in root.glob("raywei/pins/*")}


def test_commits_are_shown_and_the_current_one_is_known_with_the_hub_down(hub, push):  # noqa: F811
    began, (old, first) = time.time() - 1, (push(1), loaded())
    between, (new, second) = time.time(), (push(2), loaded())
    dev, third = push(3, "dev"), loaded(revision="dev")
    loaded(revision=old)
    hub.fault = pytest.fail
    assert listed("revision", "current", "branches") == {
        first: (old, False, []),
        second: (new, True, ["main"]),
        third: (dev, True, ["dev"]),
    }
    made, used = listed("made", "last_used")[first]
    assert began < made < between < used
    for name in ("ls", "status"):
        text = command(name, "--text")
        assert all(f"{REPO}@{words} " in text for words in (f"{old[:7]} ", f"{new[:7]} (main)", f"{dev[:7]} (dev)"))
        assert ("MADE" in text, "USED" in text) == (True, True)
    opening = " ".join(command("inspect", first, "--text").split())
    assert opening.startswith(f"{first} {REPO}@{old[:7]} Commit {old} Current no Dtype as saved Rank 0 of 1 Loaded by")


def test_a_revision_selects_artifacts_in_every_command(push, root, tmp_path):
    old, first = push(1), loaded()
    new, second = push(2), loaded()
    assert [chosen(f"{REPO}{at}") for at in ("", "@main", f"@{old}", f"@{old[:4].upper()}", f"@{old[:3]}")] == [
        {first, second},
        {second},
        {first},
        {first},
        set(),
    ]
    assert chosen("org/*@main") == {second}
    assert [row["key"] for row in command("verify", "--model", f"{REPO}@main")["artifacts"]] == [second]
    sent = command("push", "--model", f"{REPO}@{old[:7]}", "--to", tmp_path / "remote")["pushed"]
    assert [row["key"] for row in sent] == [first]
    command("pin", "--model", f"{REPO}@{new[:7]}")
    assert pinned(root) == {second}

    said = command("evict", "--model", f"{REPO}@dev")["mismatch"]
    assert all(words in said for words in (f"No artifact of {REPO} is at dev", old[:7], new[:7], "main"))
    assert "lacks a commit" in command("evict", "--model", f"{REPO}@", "--text", code=2)
    command("evict", "--model", f"{REPO}@{old[:7]}")
    assert published(root) == [second]


def test_a_commit_that_changes_no_weights_shares_the_artifact(push, root):
    old, key = push(1), loaded()
    new = push(1, readme="Typos.")
    assert (loaded(), listed("revision", "revisions", "current")) == (key, {key: (new, [old, new], True)})
    (row,) = command("evict", "--model", f"{REPO}@{old[:7]}")["artifacts"]
    assert (row["kept_because"], published(root)) == ("the current revision has the same weights", [key])
    assert command("evict", "--model", f"{REPO}@{new[:7]}")["artifacts"][0]["evicted"]


@pytest.mark.parametrize("label", [{"name": REPO, "dtype": "as saved"}, {"name": REPO, "commits": 7, "made": "x"}])
def test_a_label_with_no_commit_opens_and_the_next_hit_adds_one(push, root, label):
    commit, key = push(1), loaded()
    files.write_sidecar(f"{root}/raywei/labels/{key}", label)
    stored = os.stat(root / "artifacts" / key / "READY.json").st_mtime
    assert listed("name", "revision", "current", "made") == {key: (REPO, None, None, stored)}
    loaded()
    assert listed("revision", "current", "made") == {key: (commit, True, stored)}


def test_a_miss_says_that_the_branch_moved(push, caplog):
    old, _ = push(1), loaded()
    assert caplog.records == []
    new, _ = push(2), loaded()
    (record,) = caplog.records
    assert (record.levelno, f"main moved from {old[:7]} to {new[:7]} in {REPO}." in record.message) == (30, True)
    assert f"revision={old}" in record.message
    other, _ = push(3, "dev"), loaded(revision="dev")
    assert f"and not at {other[:7]}. Prewarm it with `--revision {other}`" in caplog.records[-1].message


def test_a_miss_names_an_option_that_differs_too_and_says_of_no_commit_that_it_changed(hub, tmp_path, caplog):  # noqa: F811
    for seed, dtype in ((1, None), (2, "fp16")):
        save(tmp_path / "pushed", weights(seed + 10), "model.ema.safetensors")
        commit = hub.push(REPO, save(tmp_path / "pushed", weights(seed)))
        key = loaded(dtype=dtype)
    assert all(words in caplog.records[0].message for words in ("main moved", "needs `--dtype float16`"))
    loaded(dtype="fp16", variant="ema")
    assert f"{key[:12]} was made from other files of {REPO}@{commit[:7]}," in caplog.text


def test_a_prewarm_is_no_slow_start_warns_of_nothing_and_names_the_model_as_status_does(push, caplog):
    for seed in (1, 2):
        commit = push(seed)
        with caplog.at_level(logging.WARNING):
            (result,) = raywei.prewarm(REPO, dtype=("fp32", "fp64")[seed - 1]).results
            raywei.prewarm(REPO)
        assert (result.artifacts[0].name, caplog.records) == (f"{REPO}@{commit[:7]}", [])
    assert "Slow starts" not in command("status", "--text")
    assert [start["is_prewarm"] for start in command("status")["domains"][0]["slow_starts"]] == [True] * 4


def test_a_plans_pins_move_and_no_others_do(push, root, tmp_path):
    def run(folder, text=f"- {{source: {REPO}, pin: true}}\n- {{source: {REPO}, dtype: fp16, pin: true}}"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "nightly.yaml").write_text(f"models:\n{text}")
        report = raywei.prewarm(plan=tmp_path / folder / "nightly.yaml")
        assert report.ok
        return [identity.key for identity in report.identities]

    push(1)
    first = run("monday")
    command("pin", first[0])
    push(2)
    second = run("tuesday")
    assert pinned(root) == {first[0], *second}
    raywei.prewarm(REPO, pin=True)
    push(3)
    third = run("wednesday")
    assert pinned(root) == {first[0], second[0], *third}
    raywei.prewarm(REPO, pin=True)
    assert pinned(root) == {first[0], *third}
    push(4)
    run("thursday", f"- {{source: {REPO}, dtype: fp16, pin: false}}")
    assert pinned(root) == {first[0], third[0]}


def test_editing_a_plans_revision_moves_its_pin_and_two_entries_keep_two(push, root, tmp_path):
    commits = [push(seed) for seed in range(3)]
    for pair in (commits[:2], commits[1:]):
        entries = (f"- {{source: {REPO}, revision: {commit}, pin: true}}\n" for commit in pair)
        (tmp_path / "plan.yaml").write_text("models:\n" + "".join(entries))
        keys = {identity.key for identity in raywei.prewarm(plan=tmp_path / "plan.yaml").identities}
        assert (len(keys), pinned(root)) == (2, keys)


def test_the_old_pin_makes_way_on_disk_and_stays_if_the_new_commit_fails(hub, push, root):  # noqa: F811
    runtime(root, capacity=raywei.CapacityPolicy(max_store_bytes=6 << 20, min_free_bytes=0, eviction="lru"))
    for seed in (1, 2):
        push(seed, size=1 << 20)
        (identity,) = raywei.prewarm(REPO, pin=True).identities
        assert (pinned(root), published(root)) == ({identity.key}, [identity.key])
    push(3, size=2 << 20)
    assert raywei.prewarm(REPO, pin=True).results[0].failure.code == "store_limit_exceeded"
    assert (pinned(root), published(root)) == ({identity.key}, [identity.key])
    push(4, size=1 << 20)
    (identity,) = raywei.prewarm(REPO, pin=True).identities
    assert pinned(root) == {identity.key}


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Versions 1 to 6 of `policy`, of which 5 is current. Returns the keys of the loads of 1 and 5."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    keys = []
    for number in range(1, 7):
        raywei.publish("policy", weights(number), promote=number < 6)
        if number in (1, 5):
            with raywei.load("raywei://policy") as lease:
                keys.append(lease.identity.key)
    return keys


def test_each_version_is_one_row_and_its_first_load_is_no_cause_for_a_warning(versions, caplog):
    rows = [" ".join(line.split()) for line in command("ls", "--text").splitlines() if " published " in line]
    assert [row.split()[:3] for row in rows] == [["2", "parts", f"raywei://policy@{n}"] for n in range(1, 7)]
    assert [("(current)" in row, "kept" in row) for row in rows] == [(n == 5, n > 2) for n in range(1, 7)]
    raywei.promote("policy", 1)
    assert [listed("revision", "current")[key] for key in versions] == [("1", True), ("5", False)]
    assert "Version 5 Current no" in " ".join(command("inspect", versions[1], "--text").split())

    failure = raywei.load("raywei://policy@6").report.attempts[0].failure
    assert "of raywei://policy, and not yet 6" in failure.message
    assert [*caplog.get_records("setup"), *caplog.records] == []
    starts = command("status")["domains"][0]["slow_starts"]
    assert [start["name"] for start in starts] == [f"raywei://policy@{n}" for n in (6, 5, 1)]


def test_a_version_is_selected_by_its_number_and_evict_says_what_it_keeps(versions):
    raywei.publish("policy-2", weights())
    of_one = {key for key, (name,) in listed("name").items() if name == "raywei://policy@1"}
    assert (len(of_one), versions[0] in of_one) == (3, True)
    assert [chosen(name) for name in ("policy@1", "raywei://policy@1")] == [of_one] * 2
    assert [len(chosen(name)) for name in ("policy", "raywei://policy", "policy@10", "pol*")] == [14, 14, 0, 16]
    assert command("evict", "--model", "policy@9")["mismatch"].endswith("It is stored at 1, 2, 3, 4, 5, 6.")
    assert command("evict", "--model", "polcy@1")["mismatch"].endswith("The nearest name is raywei://policy.")
    text = " ".join(command("evict", "--model", "policy@5", "--text").split())
    assert ("kept: a current, recent or rolled-out version" in text, "1 artifact evicted" in text) == (True, True)


def test_a_pin_follows_a_name(versions, root):
    raywei.prewarm("raywei://policy", pin=True)
    assert pinned(root) == {versions[1]}
    raywei.promote("policy", 1)
    (result,) = raywei.prewarm("raywei://policy", pin=True).results
    assert (pinned(root), result.artifacts[0].name) == ({versions[0]}, "raywei://policy@1")
