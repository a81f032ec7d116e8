"""Settings, and the only module that reads the environment.

A setting comes from its argument, else its RAYWEI_* variable, else the YAML file in RAYWEI_CONFIG.
"""

import getpass
import json
import logging
import os
import re
import tempfile
from collections.abc import Container, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from raywei.contracts.config import CarrierChoice, RuntimeMode, Seconds, StorageScope, ValidationLevel
from raywei.contracts.failures import bad_argument, resource_limit
from raywei.contracts.records import describe
from raywei.contracts.text import folded, nearest_name, plain_record

# Here, because whatever logs has read its settings.
logging.getLogger("raywei").addFilter(plain_record)

_MAX_SIZE_LENGTH = 256
_SIZE = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*(?:([kmgtp])i?)?(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """Parse a size into bytes. Every unit is a power of 1024, so 20GB, 20 GiB and 20Gi are equal."""
    if len(text) > _MAX_SIZE_LENGTH or not (match := _SIZE.fullmatch(text.strip().lower())):
        raise bad_argument(f"{text!r:.80} is not a size, such as 20GB, 1.5 GiB, 512Mi or a number of bytes.")
    return int(Decimal(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))


class DefaultSeconds(float):
    """A time that the user has not chosen, wherever it is passed on to."""


class Settings(pydantic.BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    root: Path | None = None
    mode: RuntimeMode = RuntimeMode.PREFERRED
    carrier: CarrierChoice = "auto"
    validation: ValidationLevel = ValidationLevel.MANIFEST_AND_METADATA
    timeout_seconds: Seconds = 600.0
    address: str | None = None
    plasma_share: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5
    wait_for_disk: bool = False
    idle_seconds: Seconds = DefaultSeconds(1800)
    scope: StorageScope = StorageScope.NODE
    numa_node: pydantic.NonNegativeInt | None = None
    numa_prefault: bool = True
    verify_numa_residency: bool = False
    remote: Annotated[str | None, pydantic.Field(repr=False)] = None
    remote_on_miss: Literal["try", "require"] = "try"
    background_scrub: bool = False
    scrub_bytes_per_second: pydantic.PositiveInt = 32 << 20

    @pydantic.field_validator("root", mode="before")
    @classmethod
    def _require_a_path(cls, root: object) -> object:
        if root == "":  # an unset shell variable, which would make a store of the working directory
            raise ValueError("it is empty")
        if b"\0" in os.fsencode(str(root)):  # which also refuses a name that the locale cannot spell
            raise ValueError("it holds a NUL character")
        return root

    @pydantic.field_validator("mode", "carrier", "validation", "scope", "remote_on_miss", mode="before")
    @classmethod
    def _fold(cls, choice: object) -> object:
        return folded(choice)

    @pydantic.field_validator("scrub_bytes_per_second", mode="before")
    @classmethod
    def _read_size(cls, size: object) -> object:
        if isinstance(size, bool):
            raise ValueError("it is a size, such as 32MiB, and background_scrub is the switch")
        return parse_size(size.strip().removesuffix("/s")) if isinstance(size, str) else size

    @pydantic.field_validator("numa_node", mode="before")
    @classmethod
    def _read_node(cls, node: object) -> object:
        if node is not None and not re.fullmatch(r"(numa)?[0-9]{1,4}", folded(str(node))):
            raise ValueError(f"it must be a node's number, as in 1 or numa1, not {node!r:.80}")
        return None if node is None else folded(str(node)).removeprefix("numa")

    @pydantic.field_validator("remote", mode="before")
    @classmethod
    def _require_text(cls, remote: object) -> object:
        if not isinstance(remote, str | os.PathLike | None):  # pydantic's own finding would show it
            raise ValueError("it must be one URI or folder")
        return os.fsdecode(remote) if isinstance(remote, os.PathLike) else remote


_VARIABLES = {name: f"RAYWEI_{name.upper()}" for name in Settings.model_fields}
_OTHER_VARIABLES = ("RAYWEI_CONFIG", "RAYWEI_ENGINE_ADDRESS", "RAYWEI_ENGINE_NODE")


def read_settings(**arguments: object) -> Settings:
    """The settings in force. An argument that is None, or an empty variable, counts as not given."""
    found: dict[str, tuple[object, str]] = {}
    if path := os.environ.get("RAYWEI_CONFIG"):
        written = read_yaml(path, "The RAYWEI_CONFIG file")
        found |= {name: (value, f" in {path}") for name, value in filled_in(written, _VARIABLES).items()}
    for name, variable in _VARIABLES.items():
        if text := os.environ.get(variable):
            found[name] = (text, f" in {variable}")
    found |= {name: (value, "") for name, value in arguments.items() if value is not None}
    try:
        return Settings.model_validate({name: value for name, (value, _) in found.items()})
    except pydantic.ValidationError as fault:
        cause = describe(fault, Settings)
        where = next((where for name, (_, where) in found.items() if cause.startswith(f"{name}:")), "")
        raise bad_argument(f"Bad setting{where}: {_without_uris(cause).rstrip('.')}.") from None


def misspelt_variables() -> dict[str, str]:
    """Map each unknown RAYWEI_* variable to the setting that it resembles. Others are ignored: Kubernetes sets some."""
    unknown = {name for name in os.environ if name.startswith("RAYWEI_")} - {*_VARIABLES.values(), *_OTHER_VARIABLES}
    alike = {
        name: nearest_name(name.removeprefix("RAYWEI_"), [*_VARIABLES, "config"], likeness=0.8) for name in unknown
    }
    return {name: f"RAYWEI_{meant.upper()}" for name, meant in sorted(alike.items()) if meant}


def filled_in(written: Mapping[Any, Any], known: Container[str]) -> dict[str, Any]:
    """Drop the known keys that have no value. Unknown keys stay, to be refused."""
    return {str(name): value for name, value in written.items() if value is not None or name not in known}


def _without_uris(message: str) -> str:
    """Hide URIs, since a typo can put `remote`, which may hold credentials, in any key or value."""
    return re.sub(r"://\S*", "://...", message)


def read_yaml(path: str, what: str, *, verbatim: Container[str] = ()) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. `what` begins the sentence that reports a fault.

    What lies under a key in `verbatim` stays text, where YAML would make numbers of `1.10` and `0123`.
    """
    import yaml

    from raywei.contracts.yaml_text import MAX_BYTES, RefusedError, parse_yaml

    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        try:
            content = parse_yaml(data, verbatim)
        except yaml.YAMLError as fault:
            if not path.lower().endswith(".json") or isinstance(fault, RefusedError):
                raise
            content = json.loads(data)  # YAML refuses JSON that is indented with tabs
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as fault:
        cause = " ".join(str(fault).split())
        if isinstance(fault, yaml.MarkedYAMLError) and (mark := fault.problem_mark):  # which would quote the line
            problem = ", ".join(filter(None, (fault.context, fault.problem)))
            cause = f"line {mark.line + 1}, column {mark.column + 1}: {problem}"
            if "\N{NO-BREAK SPACE}".encode() in data:  # which pasting from a web page leaves, and nobody can see
                cause += ". The file holds a no-break space, which YAML does not take for a space"
        elif isinstance(fault, yaml.reader.ReaderError):
            cause = f"it is not UTF-8 text, at byte {fault.position}"
        limit = resource_limit(fault)
        raise limit or bad_argument(f"{what} {path} cannot be read: {_without_uris(cause)}.") from None
    if not isinstance(content, dict | None):
        raise bad_argument(f"{what} {path} must hold `name: value` pairs.")
    return {str(name): value for name, value in (content or {}).items()}


def ray_address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or None


def export_engine_address(address: str, node: str) -> None:
    """Pass the cluster's address and this node's id to the vLLM workers that this process starts.

    Other children ignore them.
    """
    os.environ.update(RAYWEI_ENGINE_ADDRESS=address, RAYWEI_ENGINE_NODE=node)


def engine_node() -> str | None:
    return os.environ.get("RAYWEI_ENGINE_NODE") or None


def engine_address() -> str | None:
    return os.environ.get("RAYWEI_ENGINE_ADDRESS") or None


def visible_gpus() -> list[str] | None:
    """Return the indexes or UUIDs in CUDA_VISIBLE_DEVICES, or None if all GPUs are visible."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


def local_world_size() -> int:
    """How many ranks torchrun started on this node, or 1."""
    size = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(size)) if re.fullmatch(r"[0-9]{1,9}", size) else 1


def precision_overrides() -> dict[str, str]:
    """Variables that make oneDNN or cuBLAS multiply float32 in another precision, whatever torch is told."""
    names = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "NVIDIA_TF32_OVERRIDE")
    return {name: value for name in names if (value := os.environ.get(name))}


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def compiler_folders() -> dict[str, str]:
    """Where each compiler keeps its cache, by its own rules. Importing them to ask would take seconds."""

    def folder(variable: str, default: object) -> str:
        return os.path.expanduser(os.environ.get(variable) or str(default))

    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    vllm = folder("VLLM_CACHE_ROOT", user_cache_folder() / "vllm")
    flashinfer = folder("FLASHINFER_WORKSPACE_BASE", "~") + "/.cache/flashinfer"
    return {
        "inductor": folder("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{user}"),
        "triton": folder("TRITON_CACHE_DIR", folder("TRITON_HOME", "~") + "/.triton/cache"),
        "vllm": f"{vllm}/torch_compile_cache",
        "flashinfer-autotune": folder("VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", f"{vllm}/flashinfer_autotune_cache"),
        "flashinfer": flashinfer,
        "flashinfer-cubins": folder("FLASHINFER_CUBIN_DIR", f"{flashinfer}/cubins"),
    }


def deep_gemm_folder() -> str:
    """Where DeepGEMM keeps its kernels under vLLM."""
    beside = os.path.dirname(compiler_folders()["vllm"])
    return os.path.expanduser(os.environ.get("DG_JIT_CACHE_DIR") or f"{beside}/deep_gemm")


def vllm_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
