"""`reload_weights` through the cache, and starting on `raywei_weights`."""

import gc
import json
import logging
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.lora.utils import from_layer
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.reload import direct
from vllm.v1.worker import gpu_worker

import raywei
from raywei.contracts.failures import BadInputError
from raywei.integrations.vllm import ranks, staging, swapping
from testkit.fake_hub import FakeHub
from tests.commands import command
from tests.system.with_vllm.checkpoints import save_embedder, save_llama, save_moe, save_mtp, save_tokenizer
from tests.system.with_vllm.without_engine.check_stages import on_cutlass, use_method  # noqa: F401
from tests.system.with_vllm.without_engine.loading import Serving, by_default

on_both_stages = pytest.mark.parametrize(("options", "stage"), [({}, "processed"), ({"stage": "raw"}, "raw")])


def digest_of(loaded, root):
    key = loaded.report.identity.key
    return key, json.loads((root / "artifacts" / key / "manifest.json").read_text())["artifact_content_sha256"]


def mapped(root):
    """The keys of the artifacts that this process maps."""
    gc.collect()
    paths = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return {Path(path).parent.name for path in paths if path.startswith(f"{root}/artifacts")}


def edited(checkpoint, folder, weights=lambda _: None, **config):
    shutil.copytree(checkpoint["model"], folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return checkpoint | {"model": folder}


def without(part):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if part in name]


def assert_reloads_as_it_starts(old, new, root, stage, options=None, **arguments):
    """A miss, a hit back and a hit forth. The fresh start has a store of its own."""
    fresh = Serving(new, (options or {}) | {"root": str(root.parent / "fresh")}, **arguments)
    served = Serving(old, options, **arguments)
    first, parameters = served.weights, [*map(id, served.model.parameters())]
    served.reload(new["model"])
    assert served.how == ("local_production", stage), served.report.reason
    assert served.weights == by_default(new, **arguments).weights != first
    assert digest_of(served, root) == digest_of(fresh, root.parent / "fresh")
    for checkpoint, weights in ((old, first), (new, fresh.weights)):
        served.reload(checkpoint["model"])
        assert (served.how, served.weights) == (("local_hit", stage), weights)
    assert [*map(id, served.model.parameters())] == parameters
    return served, fresh


@on_both_stages
def test_a_reload_publishes_what_a_fresh_start_does_and_the_lease_follows(base, tuned, root, options, stage):
    served, _ = assert_reloads_as_it_starts(base, tuned, root, stage, options)
    key = served.report.identity.key
    assert (mapped(root), [lease["key"] for lease in command("status")["domains"][0]["leases"]]) == ({key}, [key])
    assert str(tuned["model"]) in (root / "raywei/labels" / key).read_text()
    assert served.raywei_serving() == {
        "source": str(tuned["model"]),
        "key": key,
        "outcome": "local_hit",
        "carrier": "file",
        "node": None,
        "root": str(root),
    }


def test_a_moe_model_reloads(root, tmp_path):
    old = save_moe(tmp_path / "old")
    new = edited(old, tmp_path / "new", lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    served, _ = assert_reloads_as_it_starts(old, new, root, "raw")
    with pytest.raises(raywei.HostWeightError, match=r"lacks all or part of the weight .*w13_weight"):
        served.reload(edited(old, tmp_path / "bad", without("layers.1.mlp.experts.2.up_proj"))["model"])


def test_a_quantised_checkpoint_reloads(root, tmp_path):
    old, new = (save_llama(tmp_path / str(seed), seed, fp8=True, vocab_size=60) for seed in (0, 1))
    assert_reloads_as_it_starts(old, new, root, "raw", dtype="bfloat16")


@on_both_stages
@pytest.mark.usefixtures("on_cutlass")
def test_online_quantisation_reloads(base, tuned, root, tmp_path, options, stage):
    arguments = {"quantization": "fp8_per_tensor", "dtype": "bfloat16"}
    served, fresh = assert_reloads_as_it_starts(base, tuned, root, stage, options, **arguments)
    with pytest.raises(raywei.HostWeightError, match=r"lacks all or part of the weight .*qkv_proj"):
        served.reload(edited(base, tmp_path / "bad", without("1.self_attn.k_proj.weight"))["model"])
    assert served.weights == fresh.weights


def test_post_processing_runs_once_on_reloaded_weights(base, tuned, root, monkeypatch):
    class Transposing(UnquantizedLinearMethod):
        def process_weights_after_loading(self, layer):
            layer.weight = torch.nn.Parameter(layer.weight.T.contiguous() * 2, False)

    use_method(monkeypatch, Transposing)
    assert_reloads_as_it_starts(base, tuned, root, "raw")


@on_both_stages
def test_on_a_device_weights_keep_their_addresses(base, tuned, options, stage):
    served = Serving(base, options)
    addresses = [parameter.data_ptr() for parameter in served.model.parameters()]
    with mock.patch.object(swapping, "is_host", return_value=False):
        served.reload(tuned["model"])
    assert (served.how[1], served.weights) == (stage, by_default(tuned).weights)
    assert [parameter.data_ptr() for parameter in served.model.parameters()] == addresses


@on_both_stages
def test_with_no_path_spoilt_weights_come_back_without_a_read(base, tuned, options, stage):
    served = Serving(base, options)
    served.reload(tuned["model"])
    weights = served.weights
    for parameter in served.model.parameters():  # as a sleep at level 2 leaves them
        parameter.data.fill_(float("nan"))
    with mock.patch.object(staging.StagedWeights, "read", side_effect=AssertionError):
        served.reload()
    assert (served.how, served.weights) == (("local_hit", stage), weights)


def wider(tensors):
    for name in [name for name in tensors if ".mlp." in name]:
        tensors[name] = torch.cat([tensors[name]] * 2, 1 if "down" in name else 0)


BAD_WEIGHTS = {
    "lacks all or part of the weight model.layers.1": without("layers.1."),
    "lacks all or part of the weight model.layers.0.mlp.down_proj.weight. ": without("0.mlp.down_proj"),
    "lacks all or part of the weight model.layers.0.self_attn.qkv_proj.weight. ": without("0.self_attn.v_proj.weight"),
    "lacks all or part of the weight lm_head.weight": without("lm_head"),
    "has other shapes": wider,
    "does not fit the model": lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
}


def test_bad_input_is_refused_with_its_cause_and_changes_nothing(base, tuned, root, tmp_path):
    save_tokenizer((own := edited(base, tmp_path / "own"))["model"], "ab")
    save_tokenizer(edited(tuned, tmp_path / "tokenizer")["model"], "ba")
    (tmp_path / "empty").mkdir()
    shutil.copy(base["model"] / "config.json", tmp_path / "empty")
    seen_at_once = {
        "does not exist": tmp_path / "absent",
        "Cannot find any model weights": tmp_path / "empty",
        "another tokenizer": tmp_path / "tokenizer",
        "another architecture": edited(tuned, tmp_path / "architecture", architectures=["LlamaForCausalLM"])["model"],
        "its rms_norm_eps is 0.5": edited(tuned, tmp_path / "config", rms_norm_eps=0.5)["model"],
        "nobody": "raywei://nobody",
        "A source is a folder": 7,
    }
    read = {
        cause: edited(tuned, tmp_path / str(n), edit)["model"] for n, (cause, edit) in enumerate(BAD_WEIGHTS.items())
    }
    served = Serving(own)
    shutil.rmtree(own["model"])  # as a trainer removes its old checkpoints
    before = served.weights, served.raywei_serving(), os.listdir(root / "artifacts")
    for cause, source in (seen_at_once | read).items():
        with pytest.raises(BadInputError, match=cause):
            served.reload_weights(weights_path=source)
        assert (served.weights, served.raywei_serving(), os.listdir(root / "artifacts")) == before
    for cause, source in seen_at_once.items():
        assert cause in served.raywei_check(source)["error"]


def test_a_check_gives_the_key_that_a_reload_gets(base, tuned):
    served = Serving(base)
    checked = served.raywei_check(os.path.relpath(tuned["model"]))
    assert (checked["source"], checked["cached"], served.weights) == (
        str(tuned["model"]),
        False,
        by_default(base).weights,
    )
    served.reload(checked["source"])
    assert served.raywei_check(checked["source"]) == checked | {"key": served.report.identity.key, "cached": True}


def failing_swaps(times):
    """Each fails after it has changed the model."""
    outcomes = [RuntimeError("the device is lost")] * times + [None] * 2
    return mock.patch.object(swapping, "finalize_model_weights", side_effect=outcomes)


@on_both_stages
def test_after_a_failed_swap_the_old_weights_are_back(base, tuned, root, options, stage):
    served = Serving(base, options)
    before = served.weights, served.raywei_serving()
    with failing_swaps(1), pytest.raises(raywei.HostWeightError, match=r"device is lost\. The old weights are back"):
        served.reload(tuned["model"])
    assert (served.weights, served.raywei_serving(), served.how[1]) == (*before, stage)
    served.model_runner.execute_model()


def test_an_engine_that_cannot_go_back_computes_nothing_until_a_reload_succeeds(base, tuned):
    served = Serving(base)
    with failing_swaps(2), pytest.raises(raywei.HostWeightError, match="The engine ends"):
        served.reload(tuned["model"])
    assert [served.raywei_serving()[name] for name in ("source", "key", "outcome")] == [None, None, "failed"]
    with pytest.raises(raywei.HostWeightError, match="device is lost"):
        served.model_runner.execute_model()
    served.reload()
    served.model_runner.execute_model()
    assert (served.weights, served.raywei_serving()["source"]) == (by_default(base).weights, str(base["model"]))


@pytest.mark.parametrize("options", [{"stage": "raw"}, {"mode": "disabled"}])
def test_an_engine_goes_on_if_vllm_refuses_before_it_writes(base, tuned, options):
    served = Serving(base, options)
    before = served.weights, served.raywei_serving()
    no_room = mock.patch.object(gpu_worker, "kv_cache_lent_for_weight_update", side_effect=RuntimeError("no room"))
    with no_room, pytest.raises(raywei.HostWeightError, match="no room"):
        served.reload(tuned["model"])
    assert (served.weights, served.raywei_serving()) == before
    served.model_runner.execute_model()


def test_a_miss_on_no_cluster_says_that_it_asked_no_peers(base, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with mock.patch.object(ranks.log, "log") as said:
        Serving(base), Serving(base)
    ((level, message, cure),) = [call.args for call in said.call_args_list]
    assert (level, "asked no other node" in message, "Set RAYWEI_ADDRESS" in cure) == (logging.WARNING, True, True)


def test_a_reload_that_cannot_publish_serves_a_private_copy_unless_the_cache_is_required(base, tuned, root):
    served, strict = Serving(base), Serving(base, {"mode": "required"})
    with mock.patch.object(staging.StagedWeights, "write", side_effect=OSError(28, "No space left on device")):
        with pytest.raises(raywei.HostWeightError, match="No space left"):
            strict.reload(tuned["model"])
        served.reload(tuned["model"])
    assert (served.how, served.weights) == (("canonical_fallback", None), by_default(tuned).weights)
    assert strict.weights == by_default(base).weights
    served.reload()
    assert served.how == ("local_production", "processed")


def test_a_loader_that_does_more_for_other_weights_reloads_through_vllm(base, tuned, root):
    served = Serving(base)
    inner, load = served.model.model, served.model.model.load_weights
    inner.load_weights = lambda weights: (setattr(inner, "is_tuned", True), load(weights))[1]
    served.reload(tuned["model"])
    assert (served.how, served.weights) == (("canonical_direct", None), by_default(tuned).weights)
    assert (served.raywei_serving()["source"], mapped(root)) == (str(tuned["model"]), set())
    assert Serving(tuned).how == ("local_production", "processed")


@on_both_stages
def test_weights_from_an_iterator_end_the_lease_and_a_later_reload_is_cached(base, tuned, root, options, stage):
    served = Serving(base, options)
    served.reload(tuned["model"])
    served.reload_weights(iter(load_file(base["model"] / "model.safetensors").items()))
    assert (served.how, served.weights) == (("canonical_direct", None), by_default(base).weights)
    assert (served.raywei_serving()["source"], mapped(root)) == (None, set())
    shutil.rmtree(root / "artifacts")
    (root / "artifacts").mkdir()
    served.reload()
    assert (served.how, served.weights) == (("local_production", stage), by_default(tuned).weights)


@pytest.mark.parametrize("options", [{"mode": "disabled"}, {"root": "/proc/none"}])
def test_an_engine_that_is_not_cached_starts_on_other_weights_and_reloads(base, tuned, options):
    served = Serving(base, options | {"raywei_weights": f"file://{tuned['model']}"})
    for path, checkpoint in ((None, tuned), (base["model"], base), (None, base)):
        assert served.raywei_serving()["key"] is None
        served.reload(path)
        assert served.weights == by_default(checkpoint).weights
    assert served.raywei_serving()["source"] == str(base["model"])
    assert served.raywei_check(tuned["model"]) == {"source": str(tuned["model"]), "key": None, "cached": False}


def test_a_start_on_other_weights_has_a_reloads_key_and_refusals(base, tuned, root, tmp_path):
    late, served = Serving(base, {"raywei_weights": tuned["model"]}), Serving(base)
    assert (late.config.model_config.model, late.weights) == (str(base["model"]), by_default(tuned).weights)
    served.reload(tuned["model"])
    assert served.raywei_serving() == late.raywei_serving() | {"outcome": "local_hit"}
    bad = {
        "its rms_norm_eps": edited(tuned, tmp_path / "config", rms_norm_eps=0.5)["model"],
        "lacks all or part": edited(tuned, tmp_path / "part", without("0.mlp.up_proj"))["model"],
        "does not exist": tmp_path / "absent",
    }
    for cause, source in bad.items():
        for mode in ("preferred", "disabled"):
            with pytest.raises(BadInputError, match=cause):
                Serving(base, {"raywei_weights": source, "mode": mode})
    assert len(os.listdir(root / "artifacts")) == 2


def test_a_hub_revision_is_pinned_and_a_hit_downloads_no_weights(base, tuned, tmp_path):
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        commit = hub.push("org/model", tuned["model"], "tuned")
        served = Serving(base, download_dir=str(tmp_path / "first"))
        served.reload("org/model@tuned")
        assert (served.raywei_serving()["source"], served.how[0]) == (f"org/model@{commit}", "local_production")
        hub.push("org/model", base["model"], "tuned")
        other = Serving(base, {"raywei_weights": f"org/model@{commit}"}, download_dir=str(tmp_path / "second"))
        other.reload()
        assert (other.how[0], other.weights) == ("local_hit", by_default(tuned).weights)
        assert not [*tmp_path.glob("second/**/*.safetensors")]
        assert "nowhere" in other.raywei_check("org/model@nowhere")["error"]
        hub.shutdown()


def test_an_engine_starts_from_a_name_and_reloads_its_versions(base, tuned, tmp_path):
    for checkpoint in (base, tuned):
        raywei.publish("policy", str(checkpoint["model"]), keep=2)
    served = Serving(base | {"model": "raywei://policy"})
    assert (served.raywei_serving()["source"], served.weights) == ("raywei://policy@2", by_default(tuned).weights)
    raywei.promote("policy", 1)
    for path, number, checkpoint in ((None, 2, tuned), ("raywei://policy", 1, base), ("raywei://policy@2", 2, tuned)):
        served.reload(path)
        assert served.raywei_serving()["source"] == f"raywei://policy@{number}"
        assert served.weights == by_default(checkpoint).weights
    assert Serving(base | {"model": "raywei://policy@1"}).how == ("local_hit", "processed")
    assert "9" in served.raywei_check("raywei://policy@9")["error"]
    for _ in range(3):
        served.reload(raywei.publish("policy", str(base["model"]), keep=2).uri)
    assert 2 not in [version.number for version in raywei.versions("policy")]
    assert Path(served.config.model_config.model, "config.json").exists()
    assert not [*tmp_path.glob("cache/**/*.safetensors")]


def test_a_draft_in_the_same_checkpoint_follows_its_target(root, tmp_path):
    old, new = save_mtp(tmp_path / "old", 0), save_mtp(tmp_path / "new", 1)
    served, fresh = assert_reloads_as_it_starts(old, new, root, "processed")
    assert (served.draft.how[0], served.draft.weights) == ("local_hit", by_default(new).draft.weights)
    assert digest_of(served.draft, root) == digest_of(fresh.draft, root.parent / "fresh")
    late = Serving(old, {"raywei_weights": new["model"]})
    assert (late.draft.how[0], late.draft.weights) == ("local_hit", served.draft.weights)


def test_a_tied_head_stays_tied_whichever_checkpoint_repeats_it(base, tuned, tmp_path):
    def repeat(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    repeated = edited(base, tmp_path / "repeated", repeat, tie_word_embeddings=True)
    plain = edited(tuned, tmp_path / "plain", without("lm_head"), tie_word_embeddings=True)
    distinct = edited(tuned, tmp_path / "distinct", tie_word_embeddings=True)
    for old, new in ((repeated, plain), (plain, repeated)):
        served = Serving(old)
        served.reload(new["model"])
        assert (served.how[0], served.weights) == ("local_production", by_default(new).weights)
        with pytest.raises(BadInputError, match="of its own, and the model's is tied"):
            served.reload(distinct["model"])
        assert served.weights == by_default(new).weights


def test_an_embedding_model_takes_new_weights_but_no_other_head(base, tuned, tmp_path):
    served = Serving(save_embedder(tmp_path / "old", base["model"], 0))
    served.reload((new := save_embedder(tmp_path / "new", tuned["model"], 0))["model"])
    assert (served.how[0], served.weights) == ("local_production", by_default(new).weights)
    assert (
        "another 2_Dense" in served.raywei_check(save_embedder(tmp_path / "head", tuned["model"], 1)["model"])["error"]
    )


def test_an_engine_that_reloads_directly_is_cached_and_still_takes_updates(base, tuned, monkeypatch):
    if vllm.__version__.startswith("0.34."):  # later ones choose it for a weight transfer config
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    for outcome in ("local_production", "local_hit"):
        served = Serving(base, weight_transfer_config={"backend": "nccl"})
        assert served.how == (outcome, "raw")
        served.reload(tuned["model"])
        assert (served.how, served.weights) == ((outcome, "raw"), by_default(tuned).weights)
        with mock.patch.object(direct.logger, "info") as said:
            served.reload_weights(iter(load_file(base["model"] / "model.safetensors").items()))
        assert (served.weights, "direct reload" in said.call_args.args[0]) == (by_default(base).weights, True)


@on_both_stages
def test_a_model_whose_layers_are_wrapped_for_lora_reloads(base, tuned, root, options, stage):
    def wrapped(checkpoint, **more):
        served = Serving(checkpoint, options | more, enable_lora=True)
        layer = served.model.model.layers[0].mlp
        with set_current_vllm_config(served.config):
            for name in ("gate_up_proj", "down_proj"):
                parts = ["gate_proj", "up_proj"] * (name == "gate_up_proj")
                setattr(layer, name, from_layer(getattr(layer, name), 1, served.config.lora_config, parts))
        assert hasattr(layer.down_proj, "base_layer")
        return served

    served, fresh = wrapped(base), wrapped(tuned, root=str(root.parent / "fresh"))
    served.reload(tuned["model"])
    assert (served.how, served.weights) == (("local_production", stage), fresh.weights)
    assert digest_of(served, root) == digest_of(fresh, root.parent / "fresh")
