"""vLLM-Omni's runtime, and a producer that runs on it or on raywei. The benchmarks use them too."""

import importlib
import importlib.util
import sys
import types


def vllm_omni():
    """The real wheel's subpackage, without the heavy __init__ above it."""
    if "vllm_omni" not in sys.modules:
        parent = types.ModuleType("vllm_omni")
        parent.__path__ = importlib.util.find_spec("vllm_omni").submodule_search_locations
        sys.modules["vllm_omni"] = parent
    return importlib.import_module("vllm_omni.host_weight_runtime")


def identity_of(api, name="model", rank=0, size=1):
    return api.WeightArtifactIdentity(
        1,
        api.WeightSourceIdentity(name, "main", "f" * 64),
        api.ComponentIdentity("transformer", "model"),
        api.WeightRepresentation("plain", "mixed"),
        api.RuntimeWeightLayout("dense", size, rank),
        api.AdaptationIdentity(),
        api.ProducerIdentity("test.producer", "1", "a" * 64, "manifest/1", "restorer/1"),
    )


class DictProducer:
    """Writes a dict of tensors in name order, against either library's names."""

    def __init__(self, api, identity, tensors, **spec):
        self.api, self.tensors, self.runs = api, tensors, 0
        self.spec = api.WeightProductionSpec(
            "test.producer", (identity,), api.ProductionSourceMode.FINALIZED_MODEL, **spec
        )

    def produce(self, writer):
        self.runs += 1
        self.write(writer)
        return self.api.ProductionMetadata("manifest/1", "restorer/1")

    def write(self, writer):
        specs = tuple(self.api.TensorWriteSpec(name, tuple(t.shape), t.dtype) for name, t in self.tensors.items())
        with writer.open_tensor_file("model.safetensors", specs, ordered=True) as file:
            for name in sorted(self.tensors):
                file.write_tensor(name, self.tensors[name])
