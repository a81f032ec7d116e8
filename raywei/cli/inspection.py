"""`raywei inspect`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, Root, readable_root, reporting
from raywei.cli.output import age, count, say, store_name, table
from raywei.cli.slow_loads import print_starts
from raywei.cli.status import plasma_of, state_of
from raywei.common.progress import readable_size

_FIRST_TENSORS = 10


def inspect(
    key: Annotated[str, typer.Argument(help="A key, or 4 or more of its first digits.", show_default=False)],
    all_tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, not only the first.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show an artifact's identity, tensors, holders and origin."""
    from raywei.admin.artifact_info import describe_artifact
    from raywei.settings import read_settings
    from raywei.store.keys import key_prefix

    with reporting(as_json):
        settings, prefix = read_settings(root=root, address=address), key_prefix(key)
        folder = readable_root(settings)
        with joined(settings.address) as cluster:
            result = {"cluster": cluster, **describe_artifact(folder, prefix)}
        if as_json:
            output.print_json(result)
        else:
            _print_artifact(result, all_tensors)
    if result["problems"]:
        raise typer.Exit(1)


def _print_artifact(artifact: dict[str, Any], all_tensors: bool) -> None:
    say(artifact["key"] + (f"  {artifact['name']}" if artifact["name"] else ""), style="bold")
    if artifact["identity"]:
        say()
        say("Identity", style="bold")
        fields = dict(_fields(artifact["identity"]))
        for name, value in fields.items():
            say(f"  {name:{min(48, max(map(len, fields)))}}  {value}")
        say()
        _print_tensors(artifact["tensors"], all_tensors)
    say()
    _print_holders(artifact["holders"])
    print_starts(artifact["slow_starts"])
    for problem in artifact["problems"]:
        output.error(problem)


def _fields(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


def _print_tensors(tensors: list[dict[str, Any]], everything: bool) -> None:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor["dtype"].removeprefix("torch.")] += tensor["nbytes"]
    by_dtype = ", ".join(f"{readable_size(size)} of {dtype}" for dtype, size in sizes.most_common())
    say(f"{count(len(tensors), 'tensor')}: {by_dtype}", style="bold")
    shown = tensors if everything else tensors[:_FIRST_TENSORS]
    rows = [(t["name"], t["dtype"].removeprefix("torch."), t["shape"], readable_size(t["nbytes"])) for t in shown]
    table(("NAME", "DTYPE", "SHAPE", "SIZE"), rows)
    if len(shown) < len(tensors):
        say(f"--tensors lists the other {len(tensors) - len(shown)}.")


def _print_holders(holders: list[dict[str, Any]]) -> None:
    if not holders:
        say("No store holds it now.")
        return
    say("Holders", style="bold")
    rows = [(store_name(h), state_of(h), readable_size(h["size_bytes"]), plasma_of(h), _origin(h)) for h in holders]
    table(("STORE", "STATE", "SIZE", "PLASMA", "ORIGIN"), rows)
    if leases := [
        (store_name(h), x["pid"], x["program"], x["carrier"], age(x["since"])) for h in holders for x in h["leases"]
    ]:
        say()
        say("Leases", style="bold")
        table(("STORE", "PID", "PROGRAM", "CARRIER", "FOR"), leases)


def _origin(holder: dict[str, Any]) -> str | None:
    if not (origin := holder["origin"]):
        return None
    provider = {"ray": "a peer"}.get(origin["provider"], origin["provider"])
    return f"{f'imported from {provider}' if provider else 'produced here'}, {age(origin['published'])} ago"
