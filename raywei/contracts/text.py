"""Helpers for text that people wrote or will read: safe printing, and lenient spelling."""

from __future__ import annotations

import difflib
import logging
import re
import reprlib
from collections.abc import Iterable
from typing import Any


def plain(value: object) -> str:
    """Escape control characters. Names come from files, and must not reach a terminal or a log as escapes."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(value: object) -> str:
    """Shorten a bad value for a message. The full `repr` of a huge or deeply nested one would hang or raise."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring, shortener.maxother, shortener.maxlong = 3, 200, 200, 80
    try:
        return shortener.repr(value)[:80]
    except ValueError:  # an integer of thousands of digits
        return f"a huge {type(value).__name__}"


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def without_logins(text: str) -> str:
    """Remove credentials from bucket URIs, also from one that was taken for a path and has lost a slash."""
    return re.sub(r"(?i)\b((?:s3|gc?s):/+)[^\s/:@]*:\S*@", r"\1", text)


def plain_record(record: logging.LogRecord) -> bool:
    """A logging filter that applies `plain` to every message."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = plain(message), ()
    if record.exc_info:
        record.exc_text = plain_lines(logging.Formatter().formatException(record.exc_info))
    return True


def folded(choice: Any) -> Any:
    """Normalise a word from a fixed set: `Full-Checksum` becomes `full_checksum`."""
    return choice.strip().lower().replace("-", "_") if isinstance(choice, str) else choice


def nearest_name(name: str, known: Iterable[str], *, likeness: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(folded(name), list(known), 1, likeness)), None)


def unknown_key(name: str, known: Iterable[str]) -> str:
    """Return the message for a key that is not among `known`, with the nearest one."""
    names, words = list(known), re.split(r"[\W_]+", folded(name))
    nearest = nearest_name(name, names) or next((one for one in names if one in words), None)
    return f"unknown key, and the nearest is `{nearest}`" if nearest else f"unknown key, not one of {', '.join(names)}"
