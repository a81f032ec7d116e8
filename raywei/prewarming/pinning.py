"""Telling when two prewarms are the same one, run again, so that the later one moves the earlier one's pins."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from raywei.prewarming.tasks import OwnedPin, PrewarmTask, absolute
from raywei.store.labels import SourceName

_SECRETS = frozenset({"token", "hf_token", "runtime_env"})  # which change, and decide nothing


def with_owners(tasks: list[PrewarmTask], file: str | os.PathLike[str] | None) -> list[PrewarmTask]:
    """Give each task's pin an owner, from its source and options. `file` is the plan or Serve config that lists them.

    An entry of a file stays the same one when its revision is edited. The file is known by its name alone, since a job
    unpacks it in a new folder each time.
    """
    owned, twins = [], Counter[str]()
    for task in tasks:
        if task.pin is not None and (wanted := task.request or task.loader) is not None:
            options: Any = wanted
            given = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
            given["source"] = str(absolute(given["source"]))
            if file is not None:
                given |= {name: SourceName(given[name]).model for name in ("source", "name") if name in given}
            ignored = _SECRETS if file is None else _SECRETS | {"revision"}
            text = json.dumps([file and os.path.basename(file), _plain(given, ignored)])
            twins[text] += 1
            owner = hashlib.sha256(f"{text} {twins[text]}".encode()).hexdigest()[:32]
            task = dataclasses.replace(task, pin=OwnedPin(bool(task.pin), owner))
        owned.append(task)
    return owned


def _plain(value: Any, ignored: frozenset[str]) -> Any:
    """Leave out what is not set, so that an option that a later release adds changes no owner."""
    if isinstance(value, Mapping):
        given = ((str(name), one) for name, one in value.items() if one is not None and name not in ignored)
        return {name: _plain(one, ignored) for name, one in sorted(given, key=lambda item: item[0])}
    return [_plain(one, ignored) for one in value] if isinstance(value, list | tuple) else str(value)
