"""What the cluster records of one Serve deployment's rollouts. Its replicas and a rollout's driver share it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import pydantic
from typing_extensions import Self

from raywei.cluster.kv import KVStore
from raywei.consensus.register import Register
from raywei.contracts.failures import unavailable
from raywei.sources.uris import as_source, is_readable


def without_credentials(source: str) -> str:
    return str(as_source(source)) if is_readable(source) else source


class Weights(pydantic.BaseModel, frozen=True):
    """A pinned source, and its ranks' artifacts. The keys show when a folder or a bucket has been overwritten."""

    source: str
    keys: tuple[str, ...] = ()  # none if the engine cannot be cached

    def __str__(self) -> str:
        return without_credentials(self.source)

    def equals(self, other: Weights) -> bool:
        """One shared key is enough, since replicas on different kinds of GPU have different ones."""
        shares_keys = not set(self.keys).isdisjoint(other.keys)
        return str(self) == str(other) and (shares_keys or not (self.keys and other.keys))


class RolloutState(pydantic.BaseModel, frozen=True):
    model: str = ""  # its id
    configured: str = ""  # the source in the deployment's config, for which alone the rest holds
    configured_weights: str = ""  # its `raywei_weights`, likewise
    epoch: int = 0  # each driver raises it, which fences the earlier ones
    target: str | None = None  # what a replica starts on, instead of the configured weights
    current: Weights | None = None  # where the last finished rollout ended
    previous: Weights | None = None  # where it began
    pending: Weights | None = None  # where an unfinished one is going
    is_undo: bool = False  # of `pending`
    is_begun: bool = False  # a rollout has begun, and may have been killed before it set `pending`
    started: dict[str, float] = {}  # when recent replicas last read the target. Serve lists them as running later

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def for_config(self, model: str, configured: str, weights: str) -> RolloutState:
        """Forget the rollouts of a deployment that now has another model."""
        if (model, configured, weights) == (self.model, self.configured, self.configured_weights):
            return self
        return RolloutState(model=model, configured=configured, configured_weights=weights, epoch=self.epoch + 1)

    def fenced(self, epoch: int) -> Self:
        if epoch != self.epoch:
            raise unavailable("A later rollout, or a redeployment with another model, has taken this rollout's place.")
        return self


class RolloutRegister:
    def __init__(self, kv: KVStore, app: str, deployment: str) -> None:
        self.key = f"rollout/{quote(app, safe='')}/{quote(deployment, safe='')}"
        self._register = Register(kv, self.key)

    def read(self) -> RolloutState:
        return RolloutState.model_validate(self._register.read() or {})

    def update(self, change: Callable[[RolloutState], RolloutState]) -> RolloutState:
        def change_json(value: Any) -> Any:
            return change(RolloutState.model_validate(value or {})).model_dump(mode="json")

        return RolloutState.model_validate(self._register.update(change_json))
