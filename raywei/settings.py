"""Settings, and the only module that reads the environment.

A setting comes from its argument, else its RAYWEI_* variable, else the YAML file in RAYWEI_CONFIG.
"""

import getpass
import json
import os
import re
import tempfile
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from raywei.contracts.config import CarrierChoice, RuntimeMode, Seconds, StorageScope, ValidationLevel
from raywei.contracts.failures import bad_argument
from raywei.contracts.records import describe

_SIZE = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*(?:([kmgtp])i?)?(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """Bytes. A unit is a power of 1024 however it is spelt, so 20GB, 20 GiB and 20Gi are one size."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise bad_argument(f"{text!r:.80} is not a size, such as 20GB, 1.5 GiB, 512Mi or a number of bytes.")
    return int(Decimal(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))


class Settings(pydantic.BaseModel, frozen=True, extra="forbid"):
    root: Path | None = None
    mode: RuntimeMode = RuntimeMode.PREFERRED
    carrier: CarrierChoice = "auto"
    validation: ValidationLevel = ValidationLevel.MANIFEST_AND_METADATA
    timeout_seconds: Seconds = 600.0
    address: str | None = None
    plasma_share: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5
    idle_seconds: Seconds = 1800.0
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
        if "\0" in str(root):
            raise ValueError("it holds a NUL character")
        return root


_VARIABLES = {name: f"RAYWEI_{name.upper()}" for name in Settings.model_fields}


def read_settings(**arguments: object) -> Settings:
    """The settings in force. An argument that is None, or an empty variable, counts as not given."""
    found: dict[str, tuple[object, str]] = {}
    if path := os.environ.get("RAYWEI_CONFIG"):
        written = read_yaml(path, "The RAYWEI_CONFIG file")
        found |= {name: (value, f" in {path}") for name, value in written.items() if value is not None}
    for name, variable in _VARIABLES.items():
        if text := os.environ.get(variable):
            found[name] = (text, f" in {variable}")
    found |= {name: (value, "") for name, value in arguments.items() if value is not None}
    try:
        return Settings.model_validate({name: value for name, (value, _) in found.items()})
    except pydantic.ValidationError as fault:
        _, where = found[str(fault.errors()[0]["loc"][0])]
        raise bad_argument(f"Bad setting{where}: {describe(fault)}.") from None


def read_yaml(path: str, what: str) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. `what` begins the sentence that reports a fault."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            keys = [key.value for key, _ in node.value]
            if repeated := [key for key in keys if keys.count(key) > 1]:  # YAML would keep the last in silence
                raise ValueError(f"{repeated[0]} appears twice")
            return super().construct_mapping(node, deep)

    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        try:
            content = yaml.load(data, Loader)
        except yaml.YAMLError:
            if not path.endswith(".json"):
                raise
            content = json.loads(data)  # YAML refuses JSON that is indented with tabs
    except (OSError, ValueError, yaml.YAMLError) as fault:
        raise bad_argument(f"{what} {path} cannot be read: {' '.join(str(fault).split())}") from None
    if not isinstance(content, dict | None):
        raise bad_argument(f"{what} {path} must hold `name: value` pairs.")
    return {str(name): value for name, value in (content or {}).items()}


def ray_address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or None


def bequeath_address(address: str) -> None:
    """To the vLLM workers that this process starts. Other children do not join the cluster by it."""
    os.environ["RAYWEI_ENGINE_ADDRESS"] = address


def bequeathed_address() -> str | None:
    return os.environ.get("RAYWEI_ENGINE_ADDRESS") or None


def visible_gpus() -> list[str] | None:
    """Indexes or UUIDs, as Ray sets them for an actor. None stands for all."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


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
