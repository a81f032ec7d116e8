"""TP and SP ranks on two Ray nodes, against the same ranks without raywei."""

import shutil

import pytest
import torch
import transformers as hf

import raywei
from raywei.cluster.kv import ray_kv
from testkit.cluster import call, results
from testkit.helpers import published
from tests.models import zoo
from tests.models.on_cluster.ranks import load, loads_of_real_files, together


def outcomes(seen):
    return [one.report.outcome for one in seen]


def in_plasma(seen):
    return all(len(one.backing) == 1 and "plasma" in min(one.backing) for one in seen)


@pytest.mark.parametrize("name", ["llama", "mixtral", "flux"])
def test_tp_ranks_on_two_nodes_match_the_run_without_raywei(ranks, saved, name):
    for actors, outcome in ((ranks[:2], "local_production"), (ranks[:2], "local_hit"), (ranks[1:], "remote_import")):
        seen = together(actors, name, saved(name), "tp", ours={"mode": "required"})
        assert (outcomes(seen), [one.same for one in seen], in_plasma(seen)) == ([outcome] * 2, [True] * 2, True)
        assert [one.report.identity.layout.tensor_parallel_rank for one in seen] == [0, 1]


def test_quantised_tp_matches_too(ranks, saved):
    for outcome in ("local_production", "local_hit"):
        seen = together(ranks[:2], "llama", saved("llama"), "tp", **zoo.quantized("llama", "int8"))
        assert [(one.report.outcome, one.report.reason, one.same) for one in seen] == [(outcome, None, True)] * 2


def test_when_one_ranks_artifact_is_lost_both_ranks_load_again(cluster, ranks, saved):
    lost = together(ranks[:2], "llama", saved("llama", 1), "tp")[1].report.identity.key
    folder = cluster.nodes[1].root / "artifacts" / lost
    folder.chmod(0o700)
    shutil.rmtree(folder)
    for hint in ray_kv.items(""):
        if lost in hint:
            ray_kv.delete(hint)
    seen = together(ranks[:2], "llama", saved("llama", 1), "tp")
    assert (outcomes(seen), [one.same for one in seen]) == (["local_hit", "local_production"], [True] * 2)


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_sp_ranks_match_the_run_without_raywei_and_share_the_plain_models_artifact(ranks, saved, name):
    apart = together(ranks[:2], name, saved(name, 2), "sp")
    assert (sorted(outcomes(apart)), [one.same for one in apart]) == (["local_production", "remote_import"], [True] * 2)
    near = together(ranks[::2], name, saved(name, 2), "sp")
    assert (outcomes(near), [one.same for one in near], in_plasma(near)) == (["local_hit"] * 2, [True] * 2, True)
    assert near[0].pages == near[1].pages == results(call(ranks[0], load, name, saved(name, 2))).pages


@pytest.mark.parametrize(("name", "kind"), [("llama", "tp"), ("flux", "tp"), ("wan", "sp")])
def test_one_ranks_broken_store_makes_all_fall_back_or_all_raise(ranks, saved, name, kind):
    def run(mode):
        own = {"ours": {"mode": mode}}, {"ours": {"mode": mode, "root": "/proc/none"}}
        return together(ranks[:2], name, saved(name, 3), kind, own)

    seen = run("preferred")
    assert (outcomes(seen), [one.same for one in seen]) == (["canonical_fallback"] * 2, [True] * 2)
    assert seen[0].report.reason == seen[1].report.reason
    assert [error.failure.code for error in run("required")] == ["domain_unavailable"] * 2


def test_a_tp_model_that_cannot_be_cached_falls_back_on_all_ranks(cluster, ranks, tmp_path):
    config = zoo.build("llama").config
    config.tie_word_embeddings = False
    hf.LlamaModel(config).save_pretrained(tmp_path / "headless")
    before = [published(node.root) for node in cluster.nodes]
    for _ in range(2):
        assert [
            "lm_head.weight" in one.report.reason for one in together(ranks[:2], "llama", tmp_path / "headless", "tp")
        ] == [True] * 2
    assert [published(node.root) for node in cluster.nodes] == before


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"folder": "/absent"}, "/absent does not exist"),
        ({"dtype": torch.bfloat16}, "dtype"),
        ({"ours": {"mode": "required"}}, "mode"),
        ({"ours": {"lora_scale": 2}}, "lora_scale goes with lora"),
    ],
)
def test_one_ranks_bad_input_is_an_error_on_all(ranks, saved, second, cause):
    for error in together(ranks[:2], "llama", saved("llama"), "tp", ({}, second)):
        assert isinstance(error, ValueError)
        assert cause in str(error)


def test_replicas_that_start_at_once_on_two_nodes_produce_once(ranks, saved):
    seen = results([call(rank, load, "bert", saved("bert"), **zoo.quantized("bert", "fp8")) for rank in ranks])
    assert (all(one.same for one in seen), in_plasma(seen)) == (True, True)
    assert outcomes([seen[0], seen[1]]).count("remote_import") == 1


def test_a_cohorts_layout_that_the_arguments_do_not_give_is_refused(cluster, saved):
    cohort = raywei.Cohort("alone", 0, parallel=raywei.Parallel(use_hsdp=True, hsdp_shard_size=1))
    with pytest.raises(ValueError, match="cannot serve use_hsdp=True"):
        raywei.from_pretrained(hf.AutoModelForCausalLM, saved("llama"), cohort=cohort)


def test_a_refusal_that_one_rank_remembers_leaves_no_rank_alone_in_the_loader(ranks, tmp_path):
    config = zoo.build("llama", 4).config
    config.tie_word_embeddings = False
    hf.LlamaModel(config).save_pretrained(folder := tmp_path / "headless")
    first = together(ranks[:2], "llama", folder, "tp", job=loads_of_real_files)
    again = together(ranks[:2], "llama", folder, "tp", ({}, {"forgetful": True}), job=loads_of_real_files)
    assert (first, again) == ([2, 2], [1, 1])  # producing and falling back, and then only falling back
