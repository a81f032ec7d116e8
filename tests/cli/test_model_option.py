"""Which artifacts `--model` chooses."""

import shutil

import pytest
import torch

import raywei
from testkit.helpers import save
from tests.commands import command

NAMES = ("run[1]", "run1", "run2", "run[12]", "run*", "run?", "run1 copy", "run1/vae")


@pytest.fixture
def models(tmp_path, monkeypatch):
    """They lie in a folder whose own name looks like a pattern."""
    folder = tmp_path / "models[ab]"
    for number, name in enumerate(NAMES):
        raywei.load(save(folder / name, {"w": torch.full([4], number)})).close()
    monkeypatch.chdir(folder)
    return folder


def evicted(model, folder, *more):
    return sorted(
        row["name"].removeprefix(f"{folder}/") for row in command("evict", "--model", model, *more)["artifacts"]
    )


def test_a_name_is_never_read_as_a_pattern(models, monkeypatch):
    for name in ("run[1]", "run[12]", "run*", "run?"):
        assert evicted(f"./{name}", models, "--dry-run") == [name]
    monkeypatch.chdir(models.parent)
    shutil.rmtree(models)
    for name in ("run[1]", "run[12]", "run*", "run?"):
        assert evicted(models / name, models, "--dry-run") == [name]
    assert evicted(models / "run1", models, "--dry-run") == ["run1", "run1/vae"]


def test_repeating_an_eviction_takes_no_other_model(models):
    assert [evicted("./run[12]", models) for _ in range(2)] == [["run[12]"], []]
    shutil.rmtree(models / "run[1]")
    assert [evicted("./run[1]", models) for _ in range(2)] == [["run[1]"], []]


@pytest.mark.parametrize("pattern", ["./run[21]", "./run[0-9]", "*/run[0-9]", "../*/ru?[0-9]"])
def test_patterns_match(models, pattern):
    assert evicted(pattern, models) == ["run1", "run2"]


def test_a_name_in_one_store_is_no_pattern_in_another(models, root, monkeypatch):
    from raywei.admin.domains import find_domains
    from raywei.cli import targets

    raywei.load(models / "run2", root=root.with_name("other")).close()
    sites = [site for name in ("store", "other") for site in find_domains(str(root.with_name(name)))[0]]
    monkeypatch.setattr(targets, "find_domains", lambda *_, **__: (sites, []))
    shutil.rmtree(models / "run[12]")
    assert evicted("./run[12]", models) == ["run[12]"]
