"""Which entries of a key-value store are no longer needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from raywei.cluster.turns import TURNS
from raywei.consensus.journal import HEADS, JOURNALS

_HOUR, _DAY = 3600.0, 86400.0
_LIFETIMES = dict.fromkeys(("failed/", "sweep/", TURNS), _HOUR)
_LIFETIMES |= dict.fromkeys(("heartbeat/", "making/", "waiting/", "fact/"), _DAY)

EXPIRING = (JOURNALS, HEADS, *_LIFETIMES)


def expired(ages: Mapping[str, float], heads: Mapping[str, int]) -> list[str]:
    """Return the keys to delete, in order. `ages` has each key's seconds since its put, and `heads` their values."""
    doomed = [key for key, age in ages.items() if age > _LIFETIMES.get(key.partition("/")[0] + "/", age)]
    journals = defaultdict(list)
    for key in ages:
        if key.startswith(JOURNALS):
            _, name, generation, _ = key.split("/")
            journals[HEADS + name, int(generation)].append(key)
    for (head, number), keys in journals.items():
        if min(ages[key] for key in keys) > (_HOUR if number < heads.get(head, 0) else _DAY):
            doomed += sorted(keys, key=lambda key: not key.endswith("/0"))
    in_use = {head for head, _ in journals}
    return doomed + [head for head in heads if head not in in_use and ages[head] > _DAY]
