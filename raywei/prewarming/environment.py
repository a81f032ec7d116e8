"""What a loader's keys depend on beside its source and arguments. Finding out imports no library and uses no GPU."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from raywei.cluster import ray_private
from raywei.cluster.nodes import alive_among
from raywei.compiled.generations import cpu_facts
from raywei.store.metadata_cache import name_of

ACCELERATOR = "accelerator"

_EVERY_LOADER = "torch transformers torchao bitsandbytes compressed-tensors gguf".split()
_PACKAGES = {
    "transformers": ["accelerate", "peft"],
    "diffusers": ["accelerate", "peft", "diffusers"],
    "vllm": ["vllm", "triton", "flashinfer-python", "flashinfer-cubin", "deep_gemm"],
}
_PLUGINS = ("vllm.general_plugins", "vllm.platform_plugins")
# Variables that hold a secret, or say where a process is and how it logs.
_IDLE_VARIABLE = re.compile(
    r"(^|_)(TOKEN(?!_THRESHOLD)|KEY|SECRET|PASSWORD|CREDENTIALS|DIR|PATH|ROOT|HOME|HOST|IP|PORT|ENDPOINT|SERVICE"
    r"|DP|BUNDLE|LOG|LOGGING|USAGE|MULTIPROC|MULTIPROCESSING|RAYWEI|HF|AWS)(_|$)"
)


def describe_environment(library: str, variables: Mapping[str, str], *, uses_gpus: bool) -> dict[str, str]:
    """Describe this process and its node. A variable is given by a digest, since any may hold a secret."""
    packages = {*_EVERY_LOADER, *_PACKAGES[library]}
    for group in _PLUGINS if library == "vllm" else ():
        packages |= {entry.dist.name for entry in importlib.metadata.entry_points(group=group) if entry.dist}
    found = {"python": sys.implementation.cache_tag}
    for package in sorted(packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    found["raywei"] = _own_code()
    # Only an engine chooses its kernels by the CPU's features.
    cpu = " ".join(["cpu", *cpu_facts().values()]) if library == "vllm" else "cpu"
    found[ACCELERATOR] = (uses_gpus and _gpus()) or cpu
    return found | {name: name_of((value,))[:8] for name, value in without_idle(variables).items()}


def without_idle(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _IDLE_VARIABLE.search(name.upper())}


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block. `mock.patch.dict` would empty the environment under other threads."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _gpus() -> str:
    cards = [path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information")]
    if models := {model.strip() for card in cards for model in re.findall(r"^Model:(.+)", card, re.MULTILINE)}:
        return ", ".join(sorted(models))
    own = ray_private.connected_node()
    resources = next((node.resources for node in alive_among([own] if own else []).values()), {})
    if not resources.get("GPU"):
        return ""
    kinds = [name.partition(":")[2] for name in resources if re.fullmatch(r"accelerator_type:(?!.*_group_).+", name)]
    return ", ".join(sorted(kinds)) or f"the unnamed GPU of node {own}"


@functools.cache
def _own_code() -> str:
    """A digest of the code that makes keys, since a checkout keeps its version number."""
    package = Path(__file__).parents[1]
    paths = sorted(path for part in ("integrations", "snapshot") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
