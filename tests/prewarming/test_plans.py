"""Prewarming with no Ray, and the YAML plan."""

from pathlib import Path

import pytest

import raywei
from raywei.cluster.nodes import Node
from raywei.prewarming.plans import read_plan
from raywei.prewarming.tasks import PrewarmTask, Selector
from testkit.helpers import assert_same, llama, published, save, weights


def test_a_plan_warms_this_node_and_one_bad_model_stops_no_other(root, tmp_path, caplog):
    tensors, config = llama()
    save(tmp_path / "llama", tensors, config=config)
    save(tmp_path / "plain", weights())
    (tmp_path / "plan.yaml").write_text(
        "models:\n- {source: llama, dtype: bf16, tp: 2, pin: true}\n- /absent\n- plain\n"
    )
    report = raywei.prewarm(plan=tmp_path / "plan.yaml")
    assert [[artifact.pinned for artifact in result.artifacts] for result in report.results] == [
        [True] * 2,
        [],
        [False],
    ]
    assert (report.ok, report.results[1].failure.code) == (False, "canonical_source_failed")
    assert ["/absent does not exist" in record.getMessage() for record in caplog.records] == [True]
    assert published(root) == sorted(identity.key for identity in report.identities)
    assert_same(raywei.load(report.identities[2]).tensors, weights())

    again = raywei.prewarm(keys=[report.identities[0].key[:12]], pin=False)
    assert [(a.identity, a.outcome) for a in again.results[0].artifacts] == [(report.identities[0], "local_hit")]
    assert [path.name for path in root.glob("raywei/pins/*")] == [report.identities[1].key]


def test_an_identity_that_nobody_has_cannot_fall_back(tmp_path):
    identity = raywei.load(save(tmp_path / "model", weights()), root=tmp_path / "other").identity
    with pytest.raises(raywei.HostWeightError, match="is not stored"):
        raywei.load(identity)
    with pytest.raises(ValueError, match="takes no dtype"):
        raywei.load(identity, dtype="bf16")
    assert raywei.prewarm(keys=[identity.key]).results[0].failure.code == "remote_miss"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold just `models:`"),
        ("models: []", "one or more"),
        ("models: [{source: a, dtyp: bf16}]", "Model 1 .* dtyp"),
        ("models: [a, {source: b, tp: two}]", "Model 2 .* tp"),
        ("models: [{source: a, dtype: int3}]", "Model 1 .* dtype must be"),
        ("models: [{tp: 2}]", "either a source or a key"),
        ("models: [{key: abcdef012345, tp: 2}]", "takes no tp"),
        ("models: [{key: ../../etc}]", "not a key"),
        ("models: [{source: a, for: jax}]", "vllm, not 'jax'"),
        ("models: [{source: a, nodes: {label: {pool: llm}}}]", "nodes.label"),
        ("models: [{source: a, nodes: {labels: {pool: llm}}}]", "need a Ray cluster"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_done(root, tmp_path, text, cause):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        raywei.prewarm(plan=tmp_path / "plan.yaml")
    assert not root.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "one of these"), ({"keys": ["a" * 8], "tp_size": 2}, "tp_size goes with"), ({"source": "/no"}, "not exist")],
)
def test_bad_arguments_raise(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.prewarm(**arguments)


def test_which_nodes_an_order_is_for():
    head = Node("h", "h", {}, {"memory": 1})
    cpu = Node("c", "c", {"pool": "llm"}, {"CPU": 4})
    gpu = Node("g", "g", {"pool": "llm", "zone": "1"}, {"CPU": 4, "GPU": 2})

    def chosen(nodes, *selectors, watching=False):
        return [node.id for node in PrewarmTask(None, selectors=selectors).choose(nodes, wait_for_workers=watching)]

    assert chosen([head, cpu, gpu], Selector()) == ["c", "g"]
    assert (chosen([head]), chosen([head], watching=True)) == (["h"], [])
    assert chosen([head, cpu, gpu], Selector.of({"pool": "llm"}, None), Selector.of({"zone": 1}, None)) == ["g"]
    assert [chosen([cpu, gpu], Selector.of(None, {"GPU": amount})) for amount in (2, 3)] == [["g"], []]


def test_the_example_plan_is_valid():
    orders = read_plan(str(Path(__file__).parents[2] / "examples/plan.yaml"), None, None, Selector())
    assert (orders[0].request.tp_size, orders[0].selectors[0].labels) == (3, {"pool": "llm"})
