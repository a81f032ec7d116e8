"""Two ranks on two nodes update together."""

import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import raywei
from raywei.cluster.kv import KVError
from raywei.consensus.journal import Journal
from raywei.consensus.kv_stores import GroupKVStore
from raywei.integrations.updating import swap
from raywei.integrations.updating.gate import CallGate
from raywei.store.liveness import live_records
from testkit.helpers import eventually
from testkit.tensors import plain_parts
from tests.device.fake_stream import linked
from tests.models import adapters, zoo
from tests.models.on_cluster.ranks import parallelism, together
from tests.models.test_pretrained import LM


def split(name, kind):
    _clear_sharding_prop_cache()  # which holds the meshes of this actor's earlier groups
    return {"distributed_config": {"fsdp_size": 2}} if kind == "fsdp" else parallelism(name, kind)


def own_leases():
    return sum(one.facts["pid"] == os.getpid() for one in live_records(f"{os.environ['RAYWEI_ROOT']}/raywei/leases"))


def addresses(weights):
    return [part.data_ptr() for weight in weights for part in plain_parts(weight)]


def update_and_compare(name, folder, kind, new, on_device=False, **options):
    cls = zoo.ZOO[name].cls
    model = raywei.from_pretrained(cls, folder, **split(name, kind), **options)
    weights = [*model.parameters()]
    zoo.output(name, model)  # after which FSDP has its own views of the shards
    before, groups = addresses(weights), dist.get_pg_count()
    gc.collect(), gc.disable()  # the old lease must end at once
    try:
        with linked() if on_device else contextlib.nullcontext():
            raywei.update(model, new), raywei.update(model, folder)
            report = raywei.update(model, new)
        leases, backing = own_leases(), zoo.backing(model)
    finally:
        gc.enable()
    assert dist.get_pg_count() == groups
    assert not raywei.prepare_update(model, new).is_needed
    fresh = raywei.from_pretrained(cls, new, **split(name, kind), **options)
    assert torch.equal(zoo.output(name, model), zoo.output(name, fresh))
    for module in (*model.modules(), *fresh.modules()):
        getattr(module, "reshard", lambda: None)()
    assert zoo.portrait(model) == zoo.portrait(fresh)
    if on_device:
        return addresses(weights) == before
    return report.identity == raywei.report(fresh).identity, leases, all("plasma" in path for path in backing)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "tp"),
        ("llama", "fsdp"),
        *(pytest.param(*case, marks=slow) for case in [("mixtral", "tp"), ("flux", "tp"), ("wan", "sp")]),
    ],
)
def test_split_ranks_get_what_a_fresh_start_does(ranks, saved, name, kind):
    seen = together(ranks[:2], name, saved(name, 10), kind, job=update_and_compare, new=saved(name, 11))
    assert seen == [(True, 1, True)] * 2


@slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama", "tp"), ("llama", "fsdp"), ("mixtral", "tp"), ("flux", "tp")],
)
def test_on_a_device_each_rank_cuts_its_part_from_the_whole(ranks, saved, name, kind):
    options = {"job": update_and_compare, "new": saved(name, 12), "on_device": True}
    assert together(ranks[:2], name, saved(name, 10), kind, **options) == [True] * 2


@slow
def test_uneven_fsdp_shards_and_a_lora_under_tp(ranks, saved, tmp_path):
    for seed in (0, 1):
        (model := zoo.build("llama", seed)).resize_token_embeddings(95)
        model.save_pretrained(tmp_path / str(seed))
    seen = together(ranks[:2], "llama", tmp_path / "0", "fsdp", job=update_and_compare, new=tmp_path / "1")
    assert [one[:2] for one in seen] == [(True, 1)] * 2
    options = {"job": update_and_compare, "new": saved("llama", 11), "lora": adapters.save_peft(tmp_path / "lora")}
    assert together(ranks[:2], "llama", saved("llama", 10), "tp", **options) == [(True, 1, True)] * 2


def error_of(function, *arguments):
    with pytest.raises(raywei.HostWeightError) as caught:
        function(*arguments)
    return str(caught.value)


def fail_on_one_rank(name, folder, kind, new, other):
    model, is_faulty = raywei.from_pretrained(LM, folder, **split(name, kind)), dist.get_rank() == 1
    before, errors, apply = zoo.output(name, model), [], swap.WeightSwap.apply

    def apply_and_fail(self):
        apply(self)
        raise RuntimeError("the link is down")

    for source in ("/no/such/folder", other, None):
        errors.append(error_of(raywei.update, model, source if is_faulty else new))
    with mock.patch.object(swap.WeightSwap, "apply", apply_and_fail if is_faulty else apply):
        errors.append(error_of(raywei.update, model, new))
    assert torch.equal(zoo.output(name, model), before)
    assert raywei.report(model).source == str(folder)

    def apply_and_lose_the_store(self):
        apply(self)
        for owner, method in ((Journal, "sync"), (Journal, "append"), (GroupKVStore, "delete")):
            stack.enter_context(mock.patch.object(owner, method, side_effect=KVError("it is gone")))

    with contextlib.ExitStack() as stack, contextlib.suppress(raywei.HostWeightError):
        stack.enter_context(mock.patch("raywei.runtime.cohort_member._LINGER_SECONDS", 0.1))
        if is_faulty:
            stack.enter_context(mock.patch.object(swap.WeightSwap, "apply", apply_and_lose_the_store))
        raywei.update(model, new)
    if is_faulty:
        assert "could not learn whether the others made it" in error_of(model, zoo.IDS)
    else:
        assert raywei.report(model).source == str(new)
    raywei.update(model, new)
    assert torch.equal(zoo.output(name, model), zoo.output(name, LM.from_pretrained(new, **split(name, kind))))
    gc.collect()
    return errors


def test_all_ranks_move_or_none_does(ranks, saved):
    options = {"job": fail_on_one_rank, "new": saved("llama", 11), "other": saved("llama", 12)}
    first, second = together(ranks[:2], "llama", saved("llama", 10), "tp", **options)
    causes = ["/no/such/folder does not exist", "disagree", "source must be", "the link is down"]
    assert first == second
    assert [cause in error for cause, error in zip(causes, first, strict=True)] == [True] * 4


def commit_between_the_ranks_starts(name, folder, kind, new):
    """Rank 0 has begun a call when the gates close, and it cannot end unless rank 1 lets its own in."""
    model = raywei.from_pretrained(LM, folder, **split(name, kind))
    before, prepared = zoo.output(name, model), raywei.prepare_update(model, new)
    began, closed, wait = threading.Event(), threading.Event(), CallGate.wait_until_idle
    model.model.embed_tokens.register_forward_pre_hook(lambda *_: began.set())

    def serve():
        assert dist.get_rank() == 0 or closed.wait(60)
        return zoo.output(name, model)

    noting = mock.patch.object(CallGate, "wait_until_idle", lambda *arguments: closed.set() or wait(*arguments))
    with ThreadPoolExecutor(1) as pool, noting:
        call = pool.submit(serve)
        eventually(lambda: dist.get_rank() == 1 or began.is_set())
        prepared.commit()
    return torch.equal(call.result(), before), torch.equal(zoo.output(name, model), before)


def test_tp_ranks_swap_after_the_same_call(ranks, saved):
    options = {"job": commit_between_the_ranks_starts, "new": saved("llama", 11)}
    assert together(ranks[:2], "llama", saved("llama", 10), "tp", **options) == [(True, False)] * 2
