"""A seeded sample of the sweep. Set SWEEP_SEED for another."""

import functools
import os
import random

import pytest
from huggingface_hub import constants

import raywei
from tests.models.sweep import checks

SIZES = {"transformers": 30, "diffusers": 10, "pipelines": 6}
ALWAYS = [("pipelines", "WanPipeline")]  # whose transformers are optional components

check = functools.cache(checks.check)


def sample():
    draw = random.Random(os.environ.get("SWEEP_SEED", "1")).sample
    return [*ALWAYS, *((kind, name) for kind, size in SIZES.items() for name in draw(checks.names(kind), size))]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some default configs name a backbone on the Hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("kind", "name"), sample())
def test_cold_and_warm_loads_equal_the_librarys_own(kind, name):
    verdict, detail = check(kind, name)
    if verdict == checks.SKIPPED:
        pytest.skip(detail)
    assert verdict != checks.WRONG, detail


def test_most_of_the_sample_is_built_and_cached():
    """Or a sweep that skipped or refused everything would pass."""
    exact = [case for case in sample() if check(*case).verdict == checks.EXACT]
    assert set(ALWAYS) <= set(exact)
    assert len(exact) > len(sample()) / 2


def test_a_class_whose_modules_depend_on_its_weights_is_refused_for_that_reason():
    verdict, detail = checks.check("diffusers", "Cosmos3AVAEAudioTokenizer")
    assert (verdict, "depends on its weights" in detail) == (checks.REFUSED, True)


def change_a_weight(model):
    model.lm_head.weight.data[0, 0] += 1


def copy_a_weight(model):
    model.lm_head.weight.data = model.lm_head.weight.data.clone()


def change_an_attribute(model):
    model.model.norm.variance_epsilon *= 2


@pytest.mark.parametrize(
    ("harm", "cause"),
    [(change_a_weight, "lm_head.weight"), (copy_a_weight, "lies in"), (change_an_attribute, "variance_epsilon")],
)
def test_the_sweep_notices(monkeypatch, harm, cause):
    load = raywei.from_pretrained
    monkeypatch.setattr(raywei, "from_pretrained", lambda *a, **k: (model := load(*a, **k), harm(model))[0])
    verdict, detail = checks.check("transformers", "LlamaForCausalLM")
    assert (verdict, cause in detail) == (checks.WRONG, True)
