"""Keys may be shortened, like git's hashes."""

import re
from collections.abc import Iterable

from raywei.contracts.failures import bad_argument

_PREFIX = re.compile(r"[0-9a-f]{4,64}")


def is_key(name: str) -> bool:
    return len(name) == 64 and _PREFIX.fullmatch(name) is not None


def key_prefix(text: object) -> str:
    if not (isinstance(text, str) and _PREFIX.fullmatch(prefix := text.strip().lower())):
        raise bad_argument(f"{text!r} is not a key, or 4 or more of its first digits. `raywei ls` shows keys.")
    return prefix


def full_key(text: str, keys: Iterable[str]) -> str:
    """Return the one of `keys` that begins with `text`, or raise."""
    prefix = key_prefix(text)
    found = sorted({key for key in keys if key.startswith(prefix)})
    if not found:
        raise bad_argument(f"No artifact's key begins with {prefix}. `raywei status` shows keys.")
    if len(found) > 1:
        shown = ", ".join(key[: len(prefix) + 8] for key in found[:5])
        raise bad_argument(f"{prefix} begins {len(found)} keys: {shown}. Give more of its digits.")
    return found[0]
