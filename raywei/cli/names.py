"""Which artifacts' names a `--model` option stands for."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Collection

from raywei.contracts.failures import bad_argument
from raywei.sources.uris import as_source

# Nobody writes a set of one plain character as a pattern, but folders are often named like `run[1]`.
_ONE_CHARACTER_SET = re.compile(r"\[(\w)\]")


def names_matching(model: str, known: Collection[str]) -> frozenset[str]:
    """Return the `known` names that match. `model` is a pattern only if it is no known name and no existing path."""
    if not model.strip():  # an unset shell variable, and every folder's name begins with it
        raise bad_argument("--model is empty.")
    is_relative = model.startswith((".", "~"))
    name = (os.path.realpath(os.path.expanduser(model)) if is_relative else str(as_source(model))).rstrip("/")
    # A pipeline's components are named by their subfolders.
    literal = frozenset(one for one in known if f"{one}/".startswith(f"{name}/"))
    if literal or os.path.lexists(name):
        return literal
    pattern = _ONE_CHARACTER_SET.sub(r"[[]\1]", model if is_relative else name)
    return frozenset(fnmatch.filter(known, _absolute_pattern(pattern) if is_relative else pattern))


def _absolute_pattern(pattern: str) -> str:
    """Make a pattern absolute, escaping any glob characters in the names of the working and home folders."""
    parts = pattern.rstrip("/").split("/")
    plain = next((number for number, part in enumerate(parts) if glob.escape(part) != part), len(parts))
    return os.path.join(glob.escape(os.path.realpath(os.path.expanduser("/".join(parts[:plain])))), *parts[plain:])
