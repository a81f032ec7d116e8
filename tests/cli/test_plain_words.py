"""Commands say what they reached, and what to do instead."""

import pytest

import raywei
from raywei.cli import output
from raywei.cluster.nodes import Node
from raywei.prewarming.tasks import Selector
from testkit.helpers import llama, save, weights
from tests.cli.test_cli import ray_folder  # noqa: F401
from tests.commands import command
from tests.terminal import answer, invoke


def test_a_silent_head_is_named_in_the_result(root, tmp_path, ray_folder, monkeypatch):  # noqa: F811
    (ray_folder / "ray").mkdir()
    (ray_folder / "ray/ray_current_cluster").write_text("127.0.0.1:1")
    monkeypatch.setattr("raywei.cluster.connection.embedded_ray", None)  # whose start would take seconds
    model = save(tmp_path / "model", weights())
    for arguments in (["prewarm", model], ["push", "--all", "--to", tmp_path / "to"], ["policy"], ["evict", "--all"]):
        result = invoke(*arguments)
        last = result.stdout.splitlines()[-1]
        assert (result.exit_code, "Reached only this node" in last, "127.0.0.1:1 does not answer" in last) == (0, 1, 1)
    found = answer("evict", "--all")
    assert (found["silent_head"], [store["root"] for store in found["reached"]]) == ("127.0.0.1:1", [str(root)])


def test_a_misspelt_name_keeps_its_exit_code_and_gets_the_nearest(tmp_path):
    for name in ("Llama-3-8B", "qwen"):
        raywei.load(save(tmp_path / name, weights(len(name)))).close()
    for words, code in ((["evict"], 0), (["pin"], 2), (["verify"], 2), (["push", "--to", tmp_path / "to"], 2)):
        text = command(*words, "--model", "lama-3-8b", "--text", code=code)
        assert f"No artifact is named lama-3-8b. The nearest name is {tmp_path}/Llama-3-8B." in text
    assert "nearest" not in command("evict", "--model", tmp_path / "whisper")["mismatch"]
    assert "hunter2" not in command("evict", "--model", "s3://key:hunter2@bucket/model", "--text")


def test_an_at_sign_in_a_folders_name_is_no_revision(tmp_path):
    raywei.load(folder := save(tmp_path / "run@7", weights())).close()
    (folder / "model.safetensors").unlink()
    folder.rmdir()
    assert [len(command("evict", "--model", one, "--dry-run")["artifacts"]) for one in (folder, "*@7")] == [1, 1]


def test_an_empty_ls_points_to_status():
    assert "only this node's store. `raywei status` shows every node's" in command("ls", "--text")


@pytest.mark.parametrize(("key", "meant"), [("model", "source"), ("tensor_parallel_size", "tp"), ("labels", "nodes")])
def test_a_plan_in_other_words(tmp_path, key, meant):
    (plan := tmp_path / "plan.yaml").write_text(f"models:\n- {{{key}: x}}")
    assert f"{key}: unknown key, and the nearest is `{meant}`" in command("prewarm", "-f", plan, "--text", code=2)
    assert "is a YAML file, not a model. Give a plan with -f" in command("prewarm", plan, "--text", code=2)


@pytest.mark.parametrize(
    ("labels", "resources", "said"),
    [
        ({"pool": "a"}, {"GPU": 2}, None),
        ({"pool": "c"}, {}, "No node has the label pool=c. The nodes have pool=a, pool=b."),
        ({"pol": "a"}, {}, "No node has the label pol=a. The nodes have pool=a, pool=b, zone=1."),
        ({}, {"gpu": 1}, "No node has the resource gpu. The nodes have CPU, GPU."),
        ({}, {"GPU": 8}, "No node has 8 GPU. The most that one has is 2."),
    ],
)
def test_an_unknown_label_lists_those_that_exist(labels, resources, said):
    nodes = [
        Node("1", "one", {"pool": "a", "ray.io/node-id": "1"}, {"CPU": 1, "GPU": 2, "node:10.0.0.1": 1}),
        Node("2", "two", {"pool": "b", "zone": "1"}, {"CPU": 1, "CPU_group_ab": 1}),
    ]
    assert [*Selector.of(labels, resources).misses(nodes)] == [said] * bool(said)


def test_inspect_shows_the_rules_only_when_asked(tmp_path):
    tensors, config = llama()
    key = raywei.load(save(tmp_path / "model", tensors, config=config), tp_size=2).identity.key
    brief, whole = (command("inspect", key, *more, "--text").partition("Identity")[2] for more in ([], ["--identity"]))
    assert [words in brief for words in ("model_id", "q_proj", "--identity")] == [False, False, True]
    assert [words in whole for words in ("model_id", "q_proj", "--identity")] == [True, True, False]


def test_a_narrow_terminal_cuts_no_cell_short(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(output, "console", output.console.__wrapped__)
    cells = ["a" * 12, "org/model@3f9c2a1 (main)", "b" * 20, "c" * 20]
    output.table(["KEY", "MODEL", "DTYPE", "USED"], [cells])
    assert "  ".join(cells) in capsys.readouterr().out
