"""The loader's options, which arrive in `model_loader_extra_config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import bad_argument
from raywei.contracts.records import describe
from raywei.contracts.text import folded, nearest_name, unknown_key
from raywei.settings import Settings, engine_address, read_settings
from raywei.sources.uris import Uri, as_source

EXTRA, SOURCE = "model_loader_extra_config", "raywei_source"


def _as_source(given: object) -> object:
    return os.fspath(given) if isinstance(given, os.PathLike) else as_source(given)


class Options(pydantic.BaseModel, frozen=True, strict=True):
    settings: Settings
    stage: Annotated[Literal["auto", "raw"], pydantic.BeforeValidator(folded)] = "auto"
    compile_cache: bool = True
    raywei_heartbeat_key: str | None = None  # only a prewarm gives it
    # The URI of the weights, where the model is a folder without them.
    raywei_source: Annotated[pydantic.InstanceOf[Uri], pydantic.BeforeValidator(as_source)] | None = None
    # The source of the weights to start on, instead of the model's own.
    raywei_weights: Annotated[pydantic.InstanceOf[str], pydantic.BeforeValidator(_as_source)] | None = None

    def for_draft(self, shares_checkpoint: bool, target: str | None) -> Options:
        """A draft that cannot be cached falls back in `required` mode too, which is a promise about the target.

        `target` is the source as the target's ranks have pinned it.
        """
        mode = RuntimeMode.PREFERRED if self.settings.mode is RuntimeMode.REQUIRED else self.settings.mode
        source = self.raywei_source if shares_checkpoint else None
        settings = self.settings.model_copy(update={"mode": mode})
        weights = (target or self.raywei_weights) if shares_checkpoint and self.raywei_weights else None
        return self.model_copy(update={"settings": settings, "raywei_source": source, "raywei_weights": weights})

    @classmethod
    def split(cls, given: object) -> tuple[Options, dict[str, Any]]:
        """Split the extra config into raywei's options, and the rest, which the default loader checks."""
        if not isinstance(given, Mapping):
            raise bad_argument(f"model_loader_extra_config must be a mapping, not a {type(given).__name__}.")
        rest = dict(given)
        if isinstance(remote := rest.get("remote"), Uri):  # in which form vLLM's log does not show its keys
            rest["remote"] = remote.whole
        settings = read_settings(**{name: rest.pop(name) for name in Settings.model_fields if name in rest})
        settings = settings.model_copy(update={"address": settings.address or engine_address()})
        ours = {name: rest.pop(name) for name in cls.model_fields.keys() - {"settings"} if name in rest}
        known = [*Settings.model_fields, "stage", "compile_cache", "raywei_weights"]
        for name in rest:
            if nearest_name(str(name), known, likeness=0.7):  # vLLM would refuse it too, and name only its own
                raise bad_argument(f"Bad model_loader_extra_config: {name}: {unknown_key(str(name), known)}.")
        try:
            return cls(settings=settings, **ours), rest
        except pydantic.ValidationError as fault:
            raise bad_argument(f"Bad model_loader_extra_config: {describe(fault)}.") from None
