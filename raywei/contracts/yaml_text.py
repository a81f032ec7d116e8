"""Parsing YAML that people wrote. A few lines of aliases can stand for gigabytes, so what it expands to is bounded."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import yaml

MAX_BYTES = 4 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 64
MAX_NUMBER_LENGTH = 256


class RefusedError(yaml.MarkedYAMLError):
    """The text is valid YAML, but is past a limit or ambiguous."""


class _Extent(NamedTuple):
    """The size of a node with its aliases expanded."""

    values: int
    characters: int
    depth: int


def parse_yaml(text: str | bytes, verbatim: Container[str] = ()) -> Any:
    """Parse one document, or raise YAMLError or ValueError.

    What lies under a key in `verbatim` stays text, where YAML would make numbers of `1.10` and `0123`.
    """
    if len(text) > MAX_BYTES:
        raise RefusedError(problem=f"it is past the limit of {MAX_BYTES >> 20} MiB")
    loader = _YamlLoader(text, verbatim)
    try:
        return loader.get_single_data()
    except (LookupError, AttributeError, TypeError):  # PyYAML's answer to the likes of `!!bool maybe`
        raise ValueError("a value does not fit its !!tag") from None
    finally:
        loader.dispose()


class _YamlLoader(yaml.SafeLoader):
    """Checks each node as it is composed, which is before merges and aliases are expanded."""

    def __init__(self, text: str | bytes, verbatim: Container[str]) -> None:
        super().__init__(text)
        self._verbatim = verbatim
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        mark = event.start_mark
        self._depth += 1
        self._require_room(0, mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise RefusedError(problem=f"*{event.anchor} lies inside its own anchor", problem_mark=mark)
            added = self._extents[node]
        else:
            added = self._take(node)
        self._values += added.values
        self._characters += added.characters
        self._require_room(added.depth, mark)
        return node

    def _take(self, node: yaml.Node) -> _Extent:
        """Record a new node's extent, and return its own part of that. Its children are counted already."""
        own, children = _Extent(1, 0, 1), node.value
        if isinstance(node, yaml.ScalarNode):
            own, children = _Extent(1, len(node.value), 1), []
        elif isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            children = [child for pair in node.value for child in pair]
        inner = [self._extents[child] for child in children]
        self._extents[node] = _Extent(
            1 + sum(extent.values for extent in inner),
            own.characters + sum(extent.characters for extent in inner),
            1 + max((extent.depth for extent in inner), default=0),
        )
        return own

    def _require_room(self, depth: int, mark: Any) -> None:
        for used, limit, what in (
            (self._values, MAX_VALUES, "values"),
            (self._characters, MAX_BYTES, "characters"),
            (self._depth + depth, MAX_DEPTH, "levels"),
        ):
            if used > limit:
                problem = f"with any aliases expanded, it is past the limit of {limit:,} {what}"
                raise RefusedError(problem=problem, problem_mark=mark)

    def _check_keys(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # YAML would keep the last in silence
                    raise RefusedError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in self._verbatim:
                    _keep_as_text(value)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float")) and len(node.value) > MAX_NUMBER_LENGTH:
            problem = f"a number is past the limit of {MAX_NUMBER_LENGTH} characters"
            raise RefusedError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep)


def _keep_as_text(node: yaml.Node) -> None:
    """Tag as strings a scalar, or the scalars directly in a list or a mapping."""
    if isinstance(node, yaml.ScalarNode):
        node.tag = node.tag if node.tag.endswith(":null") else "tag:yaml.org,2002:str"
        return
    for item in node.value:
        if isinstance(inner := item[1] if isinstance(item, tuple) else item, yaml.ScalarNode):
            _keep_as_text(inner)
