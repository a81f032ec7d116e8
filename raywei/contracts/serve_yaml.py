"""Where a Serve YAML has its LLM configs."""

from collections.abc import Iterator
from typing import Any


def llm_configs_in(content: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any, Any]]:
    """Yield each config's application, and the container and key of the config or its file's name."""
    for application in content.get("applications") or ():
        arguments = application.get("args") or {}
        for number in range(len(arguments.get("llm_configs", ()))):
            yield application, arguments["llm_configs"], number
        for name in ("llm_config", "prefill_config", "decode_config"):
            if name in arguments:
                yield application, arguments, name
