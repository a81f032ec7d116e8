"""Trainers of two ranks on two nodes publish their own shards."""

import contextlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode, _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard

import raywei
from raywei.contracts.failures import unavailable
from raywei.publishing.api import version_keys
from raywei.publishing.registry import Registry
from raywei.runtime.cluster_store import ClusterStore
from raywei.settings import read_settings
from raywei.store import pins
from raywei.transfer.old_versions import sync_names
from testkit.cluster import call, results
from testkit.helpers import assert_same, published
from tests.models.layouts import named
from tests.models.on_cluster.ranks import in_group

PATCHES = contextlib.ExitStack()  # which last for one publication


def as_trainer(meeting, rank, name, make, *arguments):
    _clear_sharding_prop_cache()  # which holds the meshes of this actor's earlier groups
    with in_group(meeting, rank), PATCHES:
        model, options = make(rank, *arguments)
        try:
            with CommDebugMode() as collectives:
                version = raywei.publish(name, model, **options)
        except raywei.HostWeightError as error:
            return str(error)
        assert collectives.get_total_counts() == 0
        keys = version_keys(version.uri, read_settings())
        return version, [key in published(read_settings().root) for key in keys]


def publish(ranks, tmp_path, make, *arguments):
    name = tmp_path.name
    return results(
        [call(ranks[rank], as_trainer, tmp_path / "meeting", rank, name, make, *arguments) for rank in (0, 1)]
    )


def load(uri):
    return {name: tensor.clone() for name, tensor in raywei.load(uri, mode="required").tensors.items()}


def library_model(rank, name, folder, kind):
    if kind in ("tp", "experts"):
        return named.sharded_by_its_library(name, folder, kind == "experts"), {}
    model = named.class_of(name).from_pretrained(folder)
    return (fully_shard(model) if kind == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)), {}


ALWAYS = [("qwen3_moe", "fsdp"), ("phi", "tp"), ("gemma", "ddp")]
SLOW = [("gemma", "fsdp"), ("gpt_oss", "fsdp"), ("flux", "fsdp"), ("gemma", "tp"), ("deepseek_v3", "experts")]


@pytest.mark.parametrize(("name", "kind"), [*ALWAYS, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)])
def test_the_ranks_publish_what_one_process_would_save(ranks, tmp_path, name, kind):
    named.build(name).save_pretrained(folder := tmp_path / "model")
    (version, first), (same, second) = publish(ranks, tmp_path, library_model, name, folder, kind)
    assert version == same
    assert (first, second) == (
        ([True, True], [False, False]) if kind == "ddp" else ([True, True, False], [False, False, True])
    )
    assert_same(results(call(ranks[1], load, version.uri)), load_file(next(folder.glob("*.safetensors"))))


def publish_in_mid_step(meeting, rank, folder):
    """Returns the URI, and whether the gradients are those of a step without it."""
    _clear_sharding_prop_cache()
    with in_group(meeting, rank):
        model, gradients = named.class_of("gemma").from_pretrained(folder), []
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        for publishes in (False, True):
            model.zero_grad()
            loss = model(tokens := torch.arange(8)[None], labels=tokens).loss
            version = raywei.publish(folder.parent.name, model) if publishes else None
            loss.backward()
            gradients.append([one.grad.to_local().clone() for one in model.parameters()])
        return version.uri, all(map(torch.equal, *gradients))


@pytest.mark.slow
def test_a_mixed_precision_step_gives_its_full_weights_and_goes_on(ranks, tmp_path):
    named.build("gemma").save_pretrained(folder := tmp_path / "model")
    seen = results([call(ranks[rank], publish_in_mid_step, tmp_path / "meeting", rank, folder) for rank in (0, 1)])
    assert seen == [(f"raywei://{tmp_path.name}@1", True)] * 2
    assert_same(results(call(ranks[1], load, seen[0][0])), load_file(folder / "model.safetensors"))


WHOLE = torch.arange(7 * 8 * 3, dtype=torch.bfloat16).view(7, 8, 3)


def placed(rank):
    mesh, flat = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    ways = {"uneven": Shard(0), "columns": Shard(1), "last": Shard(-1), "copies": Replicate()}
    ways["packed"] = _StridedShard(1, split_factor=2)
    state = {name: distribute_tensor(WHOLE, mesh, [way]) for name, way in ways.items()}
    state["one row"] = distribute_tensor(WHOLE[:1], mesh, [Shard(0)])
    state["both"] = distribute_tensor(WHOLE, flat, [Shard(0), Shard(1)])
    state["scalar"] = distribute_tensor(WHOLE[0, 0, 1], mesh, [Replicate()])
    return state | {"plain": WHOLE}, {}


def test_every_placement_is_put_together(ranks, tmp_path):
    (version, _), _ = publish(ranks, tmp_path, placed)
    expected = dict.fromkeys(["uneven", "columns", "last", "copies", "packed", "both", "plain"], WHOLE)
    assert_same(results(call(ranks[0], load, version.uri)), expected | {"one row": WHOLE[:1], "scalar": WHOLE[0, 0, 1]})


def unable_to_save_the_name(rank):
    if rank:
        PATCHES.enter_context(mock.patch.object(Registry, "adopt", side_effect=unavailable("The disk is full.")))
    return placed(rank)


def keys_of(uri):
    return version_keys(uri, read_settings())


def is_kept_after_a_sync(key):
    sync_names(domain := Registry(read_settings()).store.domain)
    return pins.is_kept(domain.paths, key)


def test_a_rank_that_cannot_save_the_name_agrees_and_its_shards_are_kept(ranks, tmp_path):
    """Its node is left as if the rank had been killed just after the name moved."""
    first, second = publish(ranks, tmp_path, unable_to_save_the_name)
    assert first[0] == second[0]
    keys = results(call(ranks[0], keys_of, first[0].uri))
    assert results(call(ranks[1], is_kept_after_a_sync, keys[-1]))


def stage(rank, drift):
    state = {f"layers.{rank}": WHOLE + rank, "embedding": WHOLE + drift * rank}
    return state, {"cohort": raywei.Cohort.from_process_group()}


def test_pipeline_stages_are_joined(ranks, tmp_path):
    (version, _), _ = publish(ranks, tmp_path, stage, 0)
    expected = {"layers.0": WHOLE, "layers.1": WHOLE + 1, "embedding": WHOLE}
    assert_same(results(call(ranks[0], load, version.uri)), expected)


def unmarked_shards(rank):
    return {"norm": WHOLE, "w": WHOLE.chunk(2, 1)[rank]}, {"cohort": raywei.Cohort.from_process_group()}


def own_experts(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("ep", "tp"))["tp"]
    return {"experts.0": DTensor.from_local(WHOLE + rank, mesh, [Shard(0)])}, {}


def alone(rank):
    return placed(rank)[0], {"cohort": raywei.Cohort(f"alone{rank}", 0, 1)}


def without_ray(rank):
    if rank:
        PATCHES.enter_context(mock.patch.object(ClusterStore, "has_peers", False))
    return placed(rank)


def one_bad_argument(rank):
    return placed(rank)[0], {"keep": 1 - rank}


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (unmarked_shards, (), "w differs between ranks 0 and 1"),
        (own_experts, (), "experts.0 differs between ranks 0 and 1"),
        (stage, (1,), "embedding differs between ranks 0 and 1"),
        (alone, (), "has a shard of uneven, and is not in the cohort"),
        (without_ray, (), "Rank 1 reaches no Ray cluster"),
        (one_bad_argument, (), "keep must be from 1"),
    ],
)
def test_ranks_that_do_not_make_up_one_model_publish_nothing(ranks, tmp_path, make, arguments, message):
    assert all(message in error for error in publish(ranks, tmp_path, make, *arguments))
    assert tmp_path.name not in {version.name for version in results(call(ranks[0], raywei.versions))}
