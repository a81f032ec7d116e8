"""`from_pretrained` when the Hub fails."""

import pytest
import transformers as hf

import raywei
from tests.models import zoo

LM, REPO = hf.AutoModelForCausalLM, "org/llama"


@pytest.fixture
def ordinary(hub, saved):
    hub.push(REPO, saved("llama"))
    return zoo.portrait(LM.from_pretrained(saved("llama")))


def test_a_warm_node_keeps_its_cache_when_the_hub_refuses(hub, ordinary):
    raywei.from_pretrained(LM, REPO)
    for status in (401, 404, 408):
        hub.outage = status
        model = raywei.from_pretrained(LM, REPO)
        assert (raywei.report(model).outcome, zoo.portrait(model)) == ("local_hit", ordinary)


def test_a_cohort_falls_back_when_a_mirror_lists_no_files(hub, ordinary):
    hub.fault = lambda action: 404 if action == "tree" else None
    model = raywei.from_pretrained(LM, REPO, cohort=raywei.Cohort("alone", 0, 1))
    assert (raywei.report(model).outcome, zoo.portrait(model)) == ("canonical_fallback", ordinary)


def test_damaged_weights_are_never_loaded_and_are_replaced(hub, ordinary):
    hub.corrupt = lambda data: data if data.startswith(b"{") else data[:-2] + b"xx"
    with pytest.raises(raywei.HostWeightError, match="does not match the Hub's checksum"):
        raywei.from_pretrained(LM, REPO)
    hub.corrupt = lambda data: data
    model = raywei.from_pretrained(LM, REPO)
    assert (raywei.report(model).outcome, zoo.portrait(model)) == ("local_production", ordinary)
