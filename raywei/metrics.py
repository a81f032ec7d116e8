"""Metrics, through `ray.util.metrics`. Labels come from fixed sets, never from a key or a model's name."""

from __future__ import annotations

import functools
import sys
from typing import Any, Literal

Tier = Literal["file", "plasma"]
Direction = Literal["sent", "received"]
Channel = Literal["peer", "numa", "remote"]


def count_eviction(tier: Tier, nbytes: int) -> None:
    _add("evictions", "Artifacts evicted.", 1, tier=tier)
    _add("evicted_bytes", "Bytes evicted.", nbytes, tier=tier)


def count_transfer(direction: Direction, channel: Channel, nbytes: int) -> None:
    _add("transferred_bytes", "Bytes moved between stores.", nbytes, direction=direction, channel=channel)


def count_corruption(tier: Tier) -> None:
    _add("corruptions", "Copies that failed their checksums in a scrub.", 1, tier=tier)


def show_domain(domain_id: str, *, file_bytes: int, plasma_bytes: int, artifacts: int, leases: int) -> None:
    """A coordinator calls it every few seconds."""
    for tier, nbytes in (("file", file_bytes), ("plasma", plasma_bytes)):
        _set("bytes", "Bytes held.", nbytes, domain=domain_id, tier=tier)
    _set("artifacts", "Artifacts stored.", artifacts, domain=domain_id)
    _set("leases", "Live leases.", leases, domain=domain_id)


def _add(name: str, description: str, amount: float, **labels: str) -> None:
    if amount > 0 and _connected():
        _metric("Counter", name, description, tuple(labels)).inc(amount, labels)


def _set(name: str, description: str, value: float, **labels: str) -> None:
    if _connected():
        _metric("Gauge", name, description, tuple(labels)).set(value, labels)


def _connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@functools.cache
def _metric(kind: str, name: str, description: str, labels: tuple[str, ...]) -> Any:
    from ray.util import metrics

    return getattr(metrics, kind)(f"raywei_{name}", description, tag_keys=labels)
