"""Metrics, through `ray.util.metrics`. Labels come from fixed sets, but for the name that versions are published under.

With no Ray connection of this process's own, or if Ray's metrics fail, every call does nothing.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from typing import Any, Literal

log = logging.getLogger("raywei")

Tier = Literal["file", "plasma"]
Direction = Literal["sent", "received"]
Channel = Literal["peer", "numa", "remote"]

_SECONDS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800]
_VERBS = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}
_PF_FORKNOEXEC = 0x40


def count_resolution(outcome: str, carrier: str, seconds: float, by: str) -> None:
    _add("resolutions", "Artifacts asked for.", 1, outcome=outcome, carrier=carrier, by=by)
    _record("Histogram", "resolution_seconds", "Time to a lease, or to none.", seconds, {"outcome": outcome, "by": by})


def count_leased_bytes(origin: str, nbytes: int, by: str) -> None:
    _add("leased_bytes", "Bytes that resolutions got, by where they came from.", nbytes, origin=origin, by=by)


def show_loaded_version(name: str, number: int) -> None:
    """The number is the value and no label, so that a trainer's thousands of versions make one series."""
    _set("loaded_version", "The version that this process has just loaded.", number, model=name)


def count_failure(code: str) -> None:
    _add("failures", "Why resolutions gave no lease.", 1, code=code)


def count_eviction(tier: Tier, nbytes: int) -> None:
    _add("evictions", "Artifacts evicted.", 1, tier=tier)
    _add("evicted_bytes", "Bytes evicted.", nbytes, tier=tier)


def count_transfer(direction: Direction, channel: Channel, nbytes: int) -> None:
    _add("transferred_bytes", "Bytes moved between stores.", nbytes, direction=direction, channel=channel)


def count_corruption(tier: Tier) -> None:
    _add("corruptions", "Copies that failed their checksums in a scrub.", 1, tier=tier)


def count_persistence_failure(code: str) -> None:
    _add("persistence_failures", "Artifacts that were sealed in plasma and never reached the disk.", 1, code=code)


def show_domain(domain_id: str, *, file_bytes: int, plasma_bytes: int, artifacts: int, leases: int) -> None:
    """Set a domain's gauges. Its coordinator calls this every few seconds."""
    for tier, nbytes in (("file", file_bytes), ("plasma", plasma_bytes)):
        _set("bytes", "Bytes held.", nbytes, domain=domain_id, tier=tier)
    _set("artifacts", "Artifacts stored.", artifacts, domain=domain_id)
    _set("leases", "Live leases.", leases, domain=domain_id)


def is_reporting() -> bool:
    return not _inherited and _connected()


def is_fork() -> bool:
    """Whether this process was forked and ran no new program, so that it lacks its parent's threads."""
    return _is_fork(os.getpid())


@functools.cache  # so that asking again needs no descriptor
def _is_fork(_pid: int) -> bool:
    with open("/proc/self/stat", "rb", buffering=0) as stat:
        return bool(int(stat.read(4096).rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


def _add(name: str, description: str, amount: float, **labels: str) -> None:
    if amount > 0:
        _record("Counter", name, description, amount, labels)


def _set(name: str, description: str, value: float, **labels: str) -> None:
    _record("Gauge", name, description, value, labels)


def _record(kind: str, name: str, description: str, value: float, labels: dict[str, str]) -> None:
    try:
        if is_reporting():
            # Ray's bindings refuse an enum's member where they want a string.
            _recorder(kind, name, description, tuple(labels))(value, {n: str(v) for n, v in labels.items()})
    except Exception:
        log.debug("Cannot record the metric %s", name, exc_info=True)


@functools.cache  # Ray's metrics outlive ray.shutdown(), and report to the next cluster
def _recorder(kind: str, name: str, description: str, labels: tuple[str, ...]) -> Any:
    from ray.util import metrics

    options = {"boundaries": _SECONDS} if kind == "Histogram" else {}
    return getattr(getattr(metrics, kind)(f"raywei_{name}", description, tag_keys=labels, **options), _VERBS[kind])


def _connected() -> bool:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)  # another thread may be importing it
    return bool(is_initialized and is_initialized())


def _record_fork() -> None:
    """Disable metrics in a fork of a connected process, which could wait for ever on the exporter's lock."""
    global _inherited
    _inherited = _inherited or _connected()


_inherited = _connected() and is_fork()
os.register_at_fork(after_in_child=_record_fork)

if _connected():  # now, since it would add a millisecond to the first attach
    with contextlib.suppress(ImportError):
        import ray.util.metrics  # noqa: F401
