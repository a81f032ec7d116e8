"""Sleep and wake over plasma: TP ranks on two nodes, and a wake that imports from a peer."""

import contextlib
import gc

import pytest
import torch

import raywei
from testkit.cluster import call, results
from tests.device.fake_stream import linked
from tests.models import zoo
from tests.models.on_cluster.ranks import in_group, parallelism
from tests.models.test_sleep import forget


def sleep_as_tp_rank(meeting, rank, folder, root, on_device, options):
    """The second rank's artifact goes while the ranks sleep at level 2, so both must run their loaders."""
    with in_group(meeting, rank), linked() if on_device else contextlib.nullcontext():
        model = raywei.from_pretrained(zoo.ZOO["llama"].cls, folder, **parallelism("llama", "tp"), **options)
        before, portrait, seen = zoo.output("llama", model), zoo.portrait(model), []
        for level, is_lost in ((1, False), (2, False), (2, rank == 1)):
            seen.append(raywei.sleep(model, level))
            with pytest.raises(raywei.HostWeightError, match="is asleep"):
                zoo.output("llama", model)
            if is_lost:
                forget(root, raywei.report(model).identity.key)
            seen.append(raywei.wake(model))
            assert (torch.equal(zoo.output("llama", model), before), zoo.portrait(model)) == (True, portrait)
        del model
        gc.collect()
        return seen


@pytest.mark.parametrize(("on_device", "kind"), [(False, None), (True, "int8")])
def test_tp_ranks_sleep_and_wake_as_one(cluster, ranks, saved, tmp_path, on_device, kind):
    options = zoo.quantized("llama", kind) if kind else {}
    first, second = results(
        [
            call(
                ranks[n],
                sleep_as_tp_rank,
                tmp_path / "meet",
                n,
                saved("llama", 7),
                cluster.nodes[n].root,
                on_device,
                options,
            )
            for n in (0, 1)
        ]
    )
    assert [one.task_id for one in first] == [one.task_id for one in second]
    for rank, seen in enumerate((first, second)):
        assert {(one.status, one.error_msg, one.rank, one.kept_bytes) for one in seen} == {("SUCCESS", None, rank, 0)}


def wake_after_eviction(folder, root):
    model = raywei.from_pretrained(zoo.ZOO["gpt2"].cls, folder)
    before, key = zoo.output("gpt2", model), raywei.report(model).identity.key
    slept = raywei.sleep(model, 2)
    assert not [*root.glob(f"raywei/leases/{key}*")]
    forget(root, key)
    folder.rename(folder.with_name("gone"))  # so that only a peer can help
    woken = raywei.wake(model)
    return slept, woken, torch.equal(zoo.output("gpt2", model), before), zoo.backing(model)


def load(folder):
    raywei.from_pretrained(zoo.ZOO["gpt2"].cls, folder)


def test_a_model_wakes_from_a_peer_onto_plasma(cluster, ranks, tmp_path):
    zoo.build("gpt2", 7).save_pretrained(folder := tmp_path / "model")
    results(call(ranks[0], load, folder))
    slept, woken, same, backing = results(call(ranks[1], wake_after_eviction, folder, cluster.nodes[1].root))
    assert (slept.freed_bytes > 0, slept.kept_bytes, woken.error_msg, same) == (True, 0, None, True)
    assert ["plasma" in path for path in backing] == [True]
