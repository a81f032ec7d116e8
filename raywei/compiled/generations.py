"""The numbered artifacts of one compile cache. Their keys hold its name and all that compiled code depends on."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import platform
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

from raywei.contracts.identity import (
    AdaptationIdentity,
    ComponentIdentity,
    ProducerIdentity,
    RuntimeWeightLayout,
    WeightArtifactIdentity,
    WeightRepresentation,
    WeightSourceIdentity,
)
from raywei.contracts.records import CanonicalJson

SCHEMA = "raywei.compiled/1"
MOST_GENERATIONS = 1000  # so that the latest can be found by its key alone, with no index to lose

_PRODUCER = ProducerIdentity("raywei.compiled", "1", "1", SCHEMA, SCHEMA)
_PACKAGES = ("torch", "triton", "vllm", "flashinfer-python", "flashinfer-cubin")
_ANY_NUMBER = "generation\0"


class Generations:
    def __init__(self, name: str, labels: Iterable[str], device: Any, *, for_any_index: bool = False) -> None:
        facts: dict[str, Any] = {"folders": sorted(labels), **_versions(), **cpu_facts(), **_accelerator(device)}
        self.is_for_cpu = facts["device"] == "cpu"
        if for_any_index:
            facts["device"] = facts["device"].partition(":")[0]
        self._pattern = WeightArtifactIdentity(
            1,
            WeightSourceIdentity(name, _ANY_NUMBER, "compiled"),
            ComponentIdentity("compile-cache", "node"),
            WeightRepresentation("files", "torch.uint8", CanonicalJson.from_value(facts)),
            RuntimeWeightLayout("dense"),
            AdaptationIdentity(),
            _PRODUCER,
        )
        self._numbers = _numbers_by_key(self._pattern.canonical_bytes, b"generation\\u0000")

    def identity(self, number: int) -> WeightArtifactIdentity:
        source = dataclasses.replace(self._pattern.source, revision=f"generation {number}")
        return dataclasses.replace(self._pattern, source=source)

    def keys_after(self, number: int) -> list[str]:
        """Return the keys of all later generations that there can be, the latest first."""
        return [*self._numbers][number:][::-1]

    def among(self, keys: Collection[str]) -> list[int]:
        """Return the numbers of the generations that are among `keys`, the latest first."""
        return sorted((self._numbers[key] for key in self._numbers.keys() & keys), reverse=True)


def successors(identity: bytes) -> list[str]:
    """Return the keys of a generation and of all that can replace it, the latest first, from its canonical bytes."""
    mark = re.findall(rb'"(generation [0-9]+)"', identity)[-1]
    return [*_numbers_by_key(identity, mark)][int(mark.split()[1]) - 1 :][::-1]


def _numbers_by_key(identity: bytes, mark: bytes) -> dict[str, int]:
    """As bytes, since a thousand validated identities would take longer than the adoption."""
    before, _, after = identity.rpartition(mark)
    numbers = range(1, MOST_GENERATIONS + 1)
    return {hashlib.sha256(b"%sgeneration %d%s" % (before, n, after)).hexdigest(): n for n in numbers}


def _versions() -> dict[str, str]:
    versions = {"python": sys.implementation.cache_tag, "libc": " ".join(platform.libc_ver())}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def cpu_facts() -> dict[str, str]:
    """Describe the CPU, since its kernels are compiled for exactly its instruction set."""
    with open("/proc/cpuinfo") as lines:
        flags = next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), [])
    return {
        "machine": platform.machine(),
        "cpu features": hashlib.sha256(ascii(sorted(flags)).encode()).hexdigest()[:16],
    }


def _accelerator(device: Any) -> dict[str, Any]:
    import torch

    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    if (device := torch.device(device)).type == "cpu":
        return {"device": "cpu"}
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index  # which generated code names
    kind = {"device": f"{device.type}:{index}", "kind": module.get_device_name(index)}
    if device.type != "cuda":
        return kind
    return kind | {
        "capability": list(module.get_device_capability(index)),
        "cuda": torch.version.cuda or torch.version.hip,
    }
