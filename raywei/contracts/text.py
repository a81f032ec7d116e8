"""Text that people wrote or will read: safe to print, and forgiving to spell."""

from __future__ import annotations

import difflib
import logging
import re
import reprlib
from collections.abc import Iterable
from typing import Any


def plain(value: object) -> str:
    """Names come from files, and must reach a terminal or a log as text, never as escapes."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(value: object) -> str:
    """A bad value, for a message. A whole `repr` of one that is huge or deeply nested would hang or raise."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring, shortener.maxother, shortener.maxlong = 3, 200, 200, 80
    try:
        return shortener.repr(value)[:80]
    except ValueError:  # an integer of thousands of digits
        return f"a huge {type(value).__name__}"


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def without_logins(text: str) -> str:
    """A bucket's URI may be given in any argument's place, and as a path it has lost one slash."""
    return re.sub(r"(?i)\b((?:s3|gc?s):/+)[^\s/:@]*:\S*@", r"\1", text)


def plain_record(record: logging.LogRecord) -> bool:
    """A logger's filter, so that no caller has to remember `plain`."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = plain(message), ()
    if record.exc_info:
        record.exc_text = plain_lines(logging.Formatter().formatException(record.exc_info))
    return True


def folded(choice: Any) -> Any:
    """One of a fixed set of words, as the set spells it: `Full-Checksum` is `full_checksum`."""
    return choice.strip().lower().replace("-", "_") if isinstance(choice, str) else choice


def nearest_name(name: str, known: Iterable[str], *, likeness: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(folded(name), list(known), 1, likeness)), None)


def unknown_key(name: str, known: Iterable[str]) -> str:
    """What to say after the name of a key that is not among `known`."""
    names, words = list(known), re.split(r"[\W_]+", folded(name))
    nearest = nearest_name(name, names) or next((one for one in names if one in words), None)
    return f"unknown key, and the nearest is `{nearest}`" if nearest else f"unknown key, not one of {', '.join(names)}"
