"""The producer of a compile cache's next generation."""

from __future__ import annotations

from collections.abc import Mapping

from raywei.compiled.folders import FileInfo, Folders
from raywei.compiled.generations import SCHEMA
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import (
    ArtifactWriter,
    ProductionMetadata,
    ProductionSourceMode,
    TensorWriteSpec,
    WeightProductionSpec,
)
from raywei.contracts.records import CanonicalJson
from raywei.store.lease import HostWeightLease, format_metadata_of


class GenerationProducer:
    """Writes the `new` files from the folders, and the rest from the `earlier` generation."""

    def __init__(
        self,
        identity: WeightArtifactIdentity,
        folders: Folders,
        new: Mapping[str, FileInfo],
        earlier: HostWeightLease | None,
    ) -> None:
        self._folders, self._new, self._earlier = folders, new, earlier
        self.spec = WeightProductionSpec(
            identity.producer.producer_id, (identity,), ProductionSourceMode.FINALIZED_MODEL
        )

    def produce(self, writer: ArtifactWriter) -> ProductionMetadata:
        import torch

        entries = entries_of(self._earlier) | dict(self._new)
        specs = [TensorWriteSpec(name, (entry.size,), torch.uint8) for name, entry in entries.items()]
        with writer.open_tensor_file("files.safetensors", specs) as file:
            for name, entry in entries.items():
                if self._earlier is not None and name not in self._new:
                    file.write_tensor(name, self._earlier.tensors[name])
                    continue
                offset = 0
                for data in self._folders.read(name, entry):
                    file.write_bytes(name, offset, memoryview(data))
                    offset += len(data)
        facts = {name: [entry.mtime_ns, entry.executable] for name, entry in entries.items()}
        return ProductionMetadata(SCHEMA, SCHEMA, CanonicalJson.from_value({"files": facts}))


def entries_of(lease: HostWeightLease | None) -> dict[str, FileInfo]:
    if lease is None:
        return {}
    facts = format_metadata_of(lease)["files"]
    return {name: FileInfo(tensor.nbytes, *facts[name]) for name, tensor in lease.tensors.items()}
