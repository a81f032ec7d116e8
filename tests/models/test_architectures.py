"""Each model is published here, restored in a fresh process, and compared with its library's own load."""

import json

import pytest
import torch

import raywei
from testkit.helpers import python, run
from tests.models import adapters, zoo

CASES = [
    *(f"{name}/as saved" for name in zoo.ZOO),
    *(f"{name}/bf16" for name in ("llama", "mixtral", "t5", "resnet", "unet", "wan")),
    *(f"{name}/{kind}" for name in ("llama", "bert", "flux") for kind in zoo.QUANTIZATIONS),
    *(f"llama/{kind}" for kind in ("lora", "int8+lora")),
    "flux/lora",
]


def options(case):
    name, form = case.split("/")
    kind = form.split("+")[0]
    return (
        zoo.quantized(name, kind) if kind in zoo.QUANTIZATIONS else {"dtype": torch.bfloat16} if kind == "bf16" else {}
    )


def observe(case, model):
    return {"output": zoo.digest(zoo.output(case.split("/")[0], model)), **zoo.portrait(model)}


def load(case, folder, lora, root):
    adapter = {"lora": lora, "lora_scale": 0.5} if lora else {}
    cls = zoo.ZOO[case.split("/")[0]].cls
    model = raywei.from_pretrained(cls, folder, root=root, mode="required", **adapter, **options(case))
    shared = all(path.startswith(f"{root}/artifacts/") for path in zoo.backing(model))
    return [raywei.report(model).outcome, shared, observe(case, model)]


@pytest.fixture(scope="module")
def loads(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    lora = {"llama": adapters.save_peft(folder / "llama")}
    lora["flux"] = adapters.save_diffusers(folder / "flux.safetensors", transformer=zoo.build("flux"))
    jobs = {}
    for case in CASES:
        name = case.split("/")[0]
        jobs[case] = [str(saved(name)), str(lora[name]) if "lora" in case else None, str(folder / "store")]
    first = {case: load(case, *job) for case, job in jobs.items()}
    code = """
        import json, sys
        from tests.models.test_architectures import load
        print(json.dumps({case: load(case, *job) for case, job in json.loads(sys.argv[1]).items()}))
    """
    return jobs, first, json.loads(run(python(code, json.dumps(jobs))).splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_a_restored_model_is_bit_for_bit_the_ordinary_one(case, loads):
    (folder, lora, _), first, fresh = (part[case] for part in loads)
    model = zoo.ZOO[case.split("/")[0]].cls.from_pretrained(folder, **options(case))
    if lora:
        plain = observe(case, model)["output"]
        if case.startswith("flux"):
            model.load_lora_adapter(lora)
            model.fuse_lora(0.5)
            model.unload_lora()
        else:
            model = adapters.merge_peft(model, lora, 0.5)
        assert observe(case, model)["output"] != plain
    expected = observe(case, model)
    assert first == ["local_production", True, expected]
    assert fresh == ["local_hit", True, expected]
