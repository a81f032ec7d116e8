import dataclasses
import enum
import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch

import raywei
from raywei import CanonicalJson, IdentityValidationError, ManifestValidationError
from testkit.helpers import IDENTITY, publish, python, run
from testkit.peer import vllm_omni

EXAMPLES = json.loads((Path(__file__).parents[1] / "data/omni-identity-keys.json").read_text())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["key"][:8])
def test_keys_are_those_of_vllm_omni(example):
    identity = raywei.WeightArtifactIdentity.from_dict(example["identity"])
    assert identity.canonical_bytes.decode() == example["canonical"]
    assert identity.key == example["key"]
    assert identity.to_dict() == example["identity"]
    assert pickle.loads(pickle.dumps(identity)) == identity


@pytest.mark.parametrize("name", vllm_omni().__all__)
def test_every_name_of_vllm_omni_has_its_shape(name):
    theirs, ours = getattr(vllm_omni(), name), getattr(raywei, name)
    assert name in raywei.__all__
    if issubclass(theirs, enum.Enum):
        assert {m.name: m.value for m in ours} == {m.name: m.value for m in theirs}
    elif dataclasses.is_dataclass(theirs):
        fields = [field.name for field in dataclasses.fields(theirs)]
        assert [field.name for field in dataclasses.fields(ours)][: len(fields)] == fields
    for member, value in vars(theirs).items():
        if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
            assert hasattr(ours, member)


def test_importing_raywei_loads_neither_torch_nor_ray():
    heavy = "torch", "ray", "pyarrow", "pydantic", "rich", "yaml"  # which `raywei --help` must not wait for
    code = f"import sys, raywei, raywei.cli.main; print([m for m in {heavy} if m in sys.modules])"
    assert run(python(code)).strip() == "[]"


def test_other_systems_are_told_at_once():
    code = """
        import sys
        sys.platform = "darwin"
        try:
            import raywei
        except ImportError as error:
            print(error)
    """
    assert "only on Linux" in run(python(code))


def test_canonical_json_has_one_encoding():
    value = {"b": [1.0, 1e-7, 2**70, None], "a": "é"}
    assert CanonicalJson.from_value(value).encoded == b'{"a":"\\u00e9","b":[1.0,1e-07,1180591620717411303424,null]}'
    component = raywei.ComponentIdentity("a", "b", CanonicalJson.from_value(value))
    assert raywei.ComponentIdentity.from_dict(component.to_dict()) == component


@pytest.mark.parametrize(
    "make",
    [
        lambda: CanonicalJson.from_value(float("nan")),
        lambda: CanonicalJson.from_value({"a": [{1: 2}]}),
        lambda: CanonicalJson.from_value({"a": {1, 2}}),
        lambda: CanonicalJson(b'{"a": 1}'),
        lambda: CanonicalJson("{}"),
        lambda: raywei.ComponentIdentity("", "model"),
        lambda: raywei.ComponentIdentity("a", "model", {}),
        lambda: raywei.RuntimeWeightLayout("dense", "3"),
        lambda: raywei.RuntimeWeightLayout("dense", True),
        lambda: raywei.RuntimeWeightLayout("dense", 2.0),
        lambda: raywei.RuntimeWeightLayout("dense", 2, 2),
        lambda: raywei.AdaptationIdentity("lora"),
        lambda: dataclasses.replace(IDENTITY, schema_version=2),
        lambda: dataclasses.replace(IDENTITY, schema_version=True),
        lambda: dataclasses.replace(IDENTITY, source=IDENTITY.component),
    ],
)
def test_bad_identities_are_refused(make):
    with pytest.raises(IdentityValidationError):
        make()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda d: d["layout"].pop("tensor_parallel_rank"), "layout.tensor_parallel_rank"),
        (lambda d: d["source"].pop("metadata"), "source.metadata"),
        (lambda d: d.pop("producer"), "producer"),
        (lambda d: d["layout"].update(extra=1), "layout.extra"),
        (lambda d: d["layout"].update(tensor_parallel_size="1"), "layout.tensor_parallel_size"),
        (lambda d: d["layout"].update(tensor_parallel_size=1.0), "layout.tensor_parallel_size"),
    ],
)
def test_from_dict_names_the_faulty_field(change, named):
    value = IDENTITY.to_dict()
    change(value)
    with pytest.raises(IdentityValidationError, match=named):
        raywei.WeightArtifactIdentity.from_dict(value)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["tensors"].reverse(),
        lambda m: m["tensors"].clear(),
        lambda m: m["tensors"].insert(0, m["tensors"][0]),
        lambda m: m["tensors"][0].update(sha256="0" * 64),
        lambda m: m["tensors"][0].update(file_name="other.safetensors"),
        lambda m: m["tensors"][0].update(storage_key="b"),
        lambda m: m["tensors"][0].update(stride=[1, 3]),
        lambda m: m["tensors"][0].update(nbytes=1),
        lambda m: m["files"][0].update(file_name="../model.safetensors"),
        lambda m: m["files"][0].update(sha256="F" * 64),
        lambda m: m["identity"]["layout"].update(name=""),
        lambda m: m.update(artifact_key="0" * 64),
        lambda m: m.update(restorer_schema="other"),
        lambda m: m.pop("format_metadata"),
    ],
)
def test_bad_manifests_are_refused(root, change):
    text = (publish(root) / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert raywei.WeightManifest.from_dict(manifest).canonical_bytes == text
    change(manifest)
    with pytest.raises(ManifestValidationError):
        raywei.WeightManifest.from_dict(manifest)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: raywei.HostWeightRuntimeConfig(raywei.RuntimeMode.PREFERRED), "domain"),
        (lambda: raywei.HostWeightRuntimeConfig(carrier="disk"), "carrier"),
        (lambda: raywei.CapacityPolicy(0), "max_artifact_bytes"),
        (lambda: raywei.WaitPolicy(float("inf")), "coordination_timeout_seconds"),
        (lambda: raywei.StorageDomainPolicy(Path("/x"), numa_prefault=True), "NUMA"),
        (lambda: raywei.RemoteImportPolicy(raywei.RemoteOnMiss.TRY), "provider"),
        (lambda: raywei.TensorWriteSpec("a", (1,), torch.complex128), "dtype"),
        (lambda: raywei.TensorWriteSpec("a", (-1,), torch.float32), "shape"),
        (
            lambda: raywei.WeightProductionSpec("x", (IDENTITY,), raywei.ProductionSourceMode.FINALIZED_MODEL),
            "producer",
        ),
    ],
)
def test_bad_configuration_raises_a_plain_value_error(make, named):
    with pytest.raises(ValueError, match=named) as caught:
        make()
    assert type(caught.value) is ValueError


def test_records_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        IDENTITY.layout.name = "other"


def test_errors_keep_their_failure_across_processes():
    failure = raywei.HostWeightFailure(raywei.ResolutionStage.LOOKUP, raywei.FailureCode.LOCAL_MISS, True, "gone")
    error = pickle.loads(pickle.dumps(raywei.HostWeightError(failure)))
    assert (error.failure, str(error)) == (failure, "gone")
