"""Sleep and wake: on the CPU itself, and with the CPU standing in for a device."""

import contextlib
import copy
import gc
import pickle
import shutil
import threading
import weakref

import pytest
import torch
from torch import nn

import raywei
from testkit.helpers import MIB, published, runtime
from tests.consensus.test_cohort import together
from tests.device.fake_stream import failing, linked
from tests.models import adapters, zoo
from tests.models.test_pipelines import SD, folder, picture  # noqa: F401
from tests.models.test_restorer import MODEL, Odd, resolve, restored

ASLEEP = "is asleep. Call raywei.wake"


@pytest.fixture(params=["cpu", "device"])
def fake(request):
    with linked() if request.param == "device" else contextlib.nullcontext() as fake:
        yield fake


def load(saved, name="llama", **options):
    return raywei.from_pretrained(zoo.ZOO[name].cls, saved(name), **{"device_map": "cpu", **options})


def wide():
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))


def own(root, build=wide, **options):
    with resolve(root, build).lease as lease:
        return restored(lease, build, **{"device": "cpu", **options})


def leases(root):
    return len([*root.glob("raywei/leases/*")])


def resident(root):
    """By the kernel's account of this process."""
    with open("/proc/self/smaps") as smaps:
        path, total = "", 0
        for fields in map(str.split, smaps):
            path = fields[-1] if not fields[0].endswith(":") else path
            total += int(fields[1]) << 10 if fields[0] == "Rss:" and path.startswith(str(root)) else 0
    return total


def succeeded(acknowledgement):
    assert (acknowledgement.status, acknowledgement.error_msg) == ("SUCCESS", None)
    return acknowledgement


def forget(root, key="*"):
    for artifact in root.glob(f"artifacts/{key}"):
        artifact.chmod(0o700)
        shutil.rmtree(artifact)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, None) for name in ("llama", "resnet", "wav2vec2")),
        ("llama", "int8"),
        ("flux", "fp8"),
    ],
)
def test_a_model_wakes_bit_for_bit(root, saved, fake, name, kind):
    model = load(saved, name, **(zoo.quantized(name, kind) if kind else {}))
    before, portrait, objects = zoo.output(name, model), zoo.portrait(model), [*map(id, model.parameters())]
    for levels in ([1], [2], [1, 2, 1]):
        for level in levels:
            assert succeeded(raywei.sleep(model, level)).kept_bytes == 0
        assert leases(root) == (max(levels) == 1)
        with pytest.raises(raywei.HostWeightError, match=ASLEEP):
            zoo.output(name, model)
        succeeded(raywei.wake(model))
        assert (zoo.portrait(model), [*map(id, model.parameters())]) == (portrait, objects)
        assert torch.equal(zoo.output(name, model), before)
        assert leases(root) == (not fake)
    assert fake or zoo.backing(model) == {str(path) for path in root.glob("artifacts/*/*.safetensors")}
    del model
    gc.collect()
    assert leases(root) == 0


@pytest.mark.parametrize("level", [1, 2])
def test_ties_strides_and_alignment_come_back(root, fake, level):
    model = own(root, Odd)
    portrait, table, alignment = zoo.portrait(model), model.table.float(), model.k.data_ptr() % 64
    assert succeeded(raywei.sleep(model, level)).kept_bytes == 0
    succeeded(raywei.wake(model))
    assert (zoo.portrait(model), model.k.data_ptr() % 64) == (portrait, alignment)
    assert model.k.untyped_storage().data_ptr() == model.q.untyped_storage().data_ptr()
    assert (model.tables["b"][0] is model.table, torch.equal(model.table.float(), table)) == (True, True)


@pytest.mark.parametrize("level", [1, 2])
def test_on_a_cpu_the_pages_leave_the_process(root, level):
    model = own(root)
    model(torch.ones(512))
    before = resident(root)
    freed = succeeded(raywei.sleep(model, level)).freed_bytes
    assert before > 8 * MIB
    assert resident(root) < MIB // 4
    assert freed == pytest.approx(before - resident(root), rel=0.02)
    assert (runtime(root).store.cleanup(MODEL) is None) == (level == 2)


@pytest.mark.parametrize("level", [1, 2])
def test_a_devices_memory_is_freed_and_no_host_copy_is_made(root, level):
    with linked() as fake:
        model = own(root)
        size = fake.on_device
        acknowledgement = succeeded(raywei.sleep(model, level))
        assert (size > 8 * MIB, acknowledgement.freed_bytes, acknowledgement.kept_bytes) == (True, size, 0)
        assert (fake.on_device, resident(root) < MIB // 4) == (0, True)
        direct = fake.direct_bytes
        succeeded(raywei.wake(model))
        assert (fake.on_device, fake.direct_bytes - direct) == (size, size)


def swap_two(layer):
    layer.weight.data[0, :2] = layer.weight.data[0, :2].flip(0)


def train(layer):
    layer(torch.ones(layer.in_features)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "through .data": swap_two,
    "one bit, through NumPy": lambda layer: layer.weight.data.view(torch.int32).numpy()[17].__ixor__(1),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    "training": train,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_kept(root, fake, change):
    model = own(root)
    CHANGES[change](model[3])
    portrait = zoo.portrait(model)
    for level in (1, 2):
        assert MIB <= succeeded(raywei.sleep(model, level)).kept_bytes < (1.1 if level == 2 else 3.1) * MIB
        assert leases(root) == (level == 1)
        succeeded(raywei.wake(model))
        assert zoo.portrait(model) == portrait


def test_a_wrapped_model_and_a_merged_adapter_come_back(saved, fake):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(load(saved), config).eval()
    added = sum(weight.nbytes for name, weight in model.named_parameters() if "lora_" in name)
    for merged in (0, 2 * 32 * 32 * 4):
        before = zoo.output("llama", model)
        assert succeeded(raywei.sleep(model, 2)).kept_bytes == added + merged
        succeeded(raywei.wake(model))
        assert torch.equal(zoo.output("llama", model), before)
        model.merge_adapter() if not merged else None


def test_equal_weights_do_not_become_one(root, fake):
    model = own(root)
    model[1].weight.data = model[0].weight.data.clone()
    succeeded(raywei.sleep(model, 2))
    succeeded(raywei.wake(model))
    assert torch.equal(model[0].weight, model[1].weight)
    model[0].weight.data.zero_()
    assert model[1].weight.any()


def test_a_weight_that_is_viewed_from_outside_stays_the_same_memory(root, fake):
    model = own(root)
    view = model.state_dict()["2.weight"]
    assert succeeded(raywei.sleep(model, 2)).kept_bytes == MIB
    view[0, 0] = 5
    succeeded(raywei.wake(model))
    view[0, 1] = 6
    assert model[2].weight[0, :2].tolist() == [5, 6]


def test_weights_that_share_memory_still_do_after_they_slept_apart(root, fake):
    model = own(root)
    model[1].weight.data = model[0].weight.data
    for tags in ("0", None):
        assert succeeded(raywei.sleep(model, 2, tags=tags)).kept_bytes >= MIB
    succeeded(raywei.wake(model))
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()


def test_an_optimiser_goes_on_after_a_sleep(root, fake):
    def losses(model, pause):
        optimiser, seen = torch.optim.Adam(model.parameters()), []
        for _ in range(2):
            (loss := model(torch.ones(512)).square().sum()).backward()
            pause(model)
            optimiser.step()
            seen.append(loss.item())
        return seen

    assert losses(own(root), lambda m: [raywei.sleep(m, 2), raywei.wake(m)]) == losses(own(root), id)


@pytest.mark.parametrize("how", [{"mode": "disabled"}, {"root": "/proc/none"}])
def test_a_model_that_fell_back_sleeps_in_host_memory(saved, fake, how):
    model = load(saved, dtype=torch.float64, **how)
    before, size = zoo.output("llama", model), sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    acknowledgement = succeeded(raywei.sleep(model, 2))
    assert (acknowledgement.kept_bytes, acknowledgement.freed_bytes) == (size, size if fake else 0)
    succeeded(raywei.wake(model))
    assert torch.equal(zoo.output("llama", model), before)


def test_a_model_whose_artifact_has_gone_loses_nothing_by_sleeping(root, fake, caplog):
    model = own(root)
    portrait = zoo.portrait(model)
    forget(root)
    assert succeeded(raywei.sleep(model, 2)).kept_bytes > 8 * MIB
    assert "cannot lease their artifact" in caplog.text
    succeeded(raywei.wake(model))
    assert zoo.portrait(model) == portrait


@pytest.mark.parametrize("lora", [False, True])
def test_an_artifact_that_went_during_sleep_is_made_again(root, saved, tmp_path, lora):
    options = {"lora": adapters.save_peft(tmp_path / "lora")} if lora else {}
    model = load(saved, **options)
    before, keys, state = zoo.output("llama", model), published(root), torch.get_rng_state()
    succeeded(raywei.sleep(model, 2))
    forget(root)
    succeeded(raywei.wake(model))
    assert (torch.equal(zoo.output("llama", model), before), published(root)) == (True, keys)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_wake_with_no_artifact_or_a_different_one_fails_and_can_be_repeated(tmp_path):
    root, original = tmp_path / "elsewhere", wide()
    with resolve(root, original).lease as lease:
        model = restored(lease, wide)
    assert succeeded(raywei.sleep(model, 2, runtime=runtime(root))).kept_bytes == 0
    for publish, cause in ((lambda: None, "Its artifact is gone"), (lambda: resolve(root, wide()), "other bytes")):
        forget(root)
        publish()
        acknowledgement = raywei.wake(model)
        assert (acknowledgement.status, cause in acknowledgement.error_msg) == ("ERROR", True)
        with pytest.raises(raywei.HostWeightError, match=ASLEEP):
            model(torch.ones(512))
    forget(root)
    resolve(root, original)
    succeeded(raywei.wake(model))
    assert zoo.portrait(model) == zoo.portrait(original)


def test_a_device_that_is_full_or_whose_link_fails_still_sleeps_and_wakes(root, monkeypatch):
    from raywei.device.copier import DeviceCopier

    with linked() as fake:
        model = own(root)
        portrait = zoo.portrait(model)
        with monkeypatch.context() as full:
            full.setattr(DeviceCopier, "send", lambda *_: failing(fault=torch.OutOfMemoryError)())
            assert succeeded(raywei.sleep(model)).kept_bytes == 0
            assert "OutOfMemoryError" in raywei.wake(model).error_msg
        fake.before["copy"] = failing(3)
        succeeded(raywei.wake(model))
        assert zoo.portrait(model) == portrait


def test_a_pipelines_components_sleep_and_wake_by_name(root, folder):  # noqa: F811
    pipeline = raywei.from_pretrained(SD, folder)
    before = picture(pipeline)
    succeeded(raywei.sleep(pipeline, 2, tags="unet"))
    assert leases(root) == 2
    succeeded(raywei.sleep(pipeline, level=2))
    assert leases(root) == 0
    succeeded(raywei.wake(pipeline, tags=["text_encoder", "unet", "vae.encoder"]))
    with pytest.raises(raywei.HostWeightError, match=rf"vae\.post_quant_conv\.weight {ASLEEP}"):
        picture(pipeline)
    succeeded(raywei.wake(pipeline.vae))
    assert torch.equal(picture(pipeline), before)


@pytest.mark.parametrize("kind", [None, "int8"])
def test_every_use_of_a_sleeping_model_says_so_but_it_can_be_described(saved, tmp_path, kind):
    model = load(saved, **(zoo.quantized("llama", kind) if kind else {}))
    weight = model.model.layers[0].mlp.up_proj.weight

    def facts():
        return str(model), model.num_parameters(), model.dtype, model.device, weight.shape, weight.requires_grad

    described = facts()
    raywei.sleep(model)
    assert (facts(), "dormant" in repr(weight)) == (described, True)
    for use in (
        lambda: model.generate(zoo.IDS, max_new_tokens=1),
        lambda: model.save_pretrained(tmp_path / "saved"),
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(weight),
        lambda: torch.cat(tensors=[torch.ones(1), weight]),
        lambda: weight.data.zero_(),
        model.state_dict,
        model.double,
        weight.data_ptr,
    ):
        with pytest.raises(raywei.HostWeightError, match=ASLEEP):
            use()


def test_a_compiled_model_does_not_run_asleep(root):
    model, x = own(root), torch.ones(512)
    compiled = torch.compile(model, backend="eager")
    before = compiled(x).tolist()
    assert succeeded(raywei.sleep(compiled, 2)).kept_bytes == 0
    with pytest.raises(RuntimeError, match=ASLEEP):
        compiled(x)
    succeeded(raywei.wake(compiled))
    assert compiled(x).tolist() == before


def test_a_model_that_was_loaded_for_inference_sleeps_too(root, fake):
    with torch.inference_mode():
        model, x = own(root), torch.ones(512)
        before = model(x)
    succeeded(raywei.sleep(model, 2))
    with torch.inference_mode():
        succeeded(raywei.wake(model))
        assert torch.equal(model(x), before)


def test_a_sleeping_model_that_is_deleted_lets_go_at_once(root, fake):
    model = own(root)
    raywei.sleep(model)
    gone = weakref.ref(model)
    del model
    assert (gone(), leases(root)) == (None, 0)


def test_a_second_thread_is_turned_away(root):
    with linked() as fake:
        model, answers = own(root), []
        other = threading.Thread(target=lambda: answers.append(raywei.wake(model)))
        fake.before["fence"] = lambda: answers or (other.start(), other.join())
        succeeded(raywei.sleep(model))
    assert "Another thread" in answers[0].error_msg


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"level": 3}, "level must be 1"),
        ({"level": True}, "level must be 1"),
        ({"tags": "weights"}, "no component 'weights'. It has 0, 1, 2"),
        ({"tags": []}, "tags must name"),
        ({"task_id": 3}, "task_id"),
        ({"cohort": "a"}, "cohort must be"),
        ({"runtime": "a"}, "runtime must be"),
        ({"model": "a"}, "model must be"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(options, cause):
    model = wide()
    with pytest.raises(ValueError, match=cause):
        raywei.sleep(**{"model": model, **options})
    assert model(torch.ones(512)).isfinite().all()


def test_a_cohort_gets_one_verdict(tmp_path):
    roots, originals = [tmp_path / "a", tmp_path / "b"], [wide(), wide()]
    models = []
    for root, original in zip(roots, originals, strict=True):
        with resolve(root, original).lease as lease:
            models.append(restored(lease, wide))

    def both(call, **own):
        def member(rank):
            options = {name: values[rank] for name, values in own.items()}
            return call(models[rank], cohort=raywei.Cohort("pair", rank, 2), **options)

        return together(2, member)

    for levels, cause in (((1, 2), "sleep of all at level 2"), ((1, 5), "at level 5 on rank 1")):
        assert [str(error) for error in both(raywei.sleep, level=levels) if cause not in str(error)] == []
    assert [zoo.portrait(model) for model in models] == [zoo.portrait(model) for model in originals]
    slept = both(raywei.sleep, level=(2, 2), runtime=[*map(runtime, roots)])
    assert [(one.status, one.rank, one.task_id) for one in slept] == [("SUCCESS", n, slept[0].task_id) for n in (0, 1)]
    forget(roots[1])
    first, second = both(raywei.wake, task_id=("mine", "mine"))
    assert (first.status, first.task_id, "Rank 1" in first.error_msg) == ("ERROR", "mine", True)
    assert (second.status, second.error_msg, leases(roots[0])) == ("ERROR", first.error_msg, 0)
    with pytest.raises(raywei.HostWeightError, match=ASLEEP):
        models[0](torch.ones(512))
    resolve(roots[1], originals[1])
    assert [one.status for one in both(raywei.wake)] == ["SUCCESS"] * 2
    assert [zoo.portrait(model) for model in models] == [zoo.portrait(model) for model in originals]


def test_a_rank_that_never_comes_leaves_the_model_awake(root, monkeypatch):
    model = own(root)
    monkeypatch.setenv("RAYWEI_TIMEOUT_SECONDS", "0.3")
    acknowledgement = raywei.sleep(model, cohort=raywei.Cohort("pair", 0, 2))
    assert (acknowledgement.status, "rank 1" in acknowledgement.error_msg.lower()) == ("ERROR", True)
    assert model(torch.ones(512)).isfinite().all()
