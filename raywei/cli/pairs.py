"""Options that are written as NAME=VALUE."""

from __future__ import annotations

from typing import Any


def parse_pairs(option: str, texts: list[str] | None, default: str | None) -> dict[str, str]:
    from raywei.contracts.failures import bad_argument

    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or name in pairs or not (equals or default):
            raise bad_argument(f"{option} takes NAME=VALUE, with each name once, not {text!r}.")
        pairs[name] = value if equals or not default else default
    return pairs


def parse_kwargs(texts: list[str] | None) -> dict[str, Any]:
    return {name: _value(name, text) for name, text in parse_pairs("--kwarg", texts, None).items()}


def _value(name: str, text: str) -> object:
    import yaml

    from raywei.contracts.failures import bad_argument
    from raywei.contracts.yaml_text import RefusedError, parse_yaml
    from raywei.prewarming.plans import VERBATIM

    try:
        value = parse_yaml(text, VERBATIM)
        return text if name in VERBATIM and not isinstance(value, str | dict | list | None) else value
    except RefusedError as fault:
        raise bad_argument(f"--kwarg {name} cannot be read: {fault.problem}.") from None
    except (yaml.YAMLError, ValueError):
        raise bad_argument(f"--kwarg {name} must be written as in YAML, not {text!r:.200}.") from None
