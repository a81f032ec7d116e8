"""`raywei inspect`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.artifacts import ago, model_of, plasma_of, print_leases, rank_of, state_of
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, Root, readable_root, reporting
from raywei.cli.output import age, count, say, store_name, table
from raywei.cli.slow_loads import print_starts
from raywei.common.progress import readable_size

_FIRST_TENSORS = 10
_MOST_NESTED = 4
_COMMIT_DIGITS = 40


def inspect(
    key: Annotated[str, typer.Argument(help="A key, or 4 or more of its first digits.", show_default=False)],
    all_tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, not only the first.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
    whole_identity: Annotated[bool, typer.Option("--identity", help="Show every field of the identity.")] = False,
) -> None:
    """Show an artifact's model and revision, who holds it, its tensors and its identity."""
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
            _print_artifact(result, all_tensors, whole_identity)
    if result["problems"]:
        raise typer.Exit(1)


def _print_artifact(artifact: dict[str, Any], all_tensors: bool, whole_identity: bool) -> None:
    holders, identity = artifact["holders"], artifact["identity"]
    named = next((holder for holder in holders if holder["name"]), None)
    say(f"{artifact['key']}  {model_of(named) if named else artifact['name'] or ''}".rstrip(), style="bold")
    _print_fields({name: value for name, value in _summary(named, holders, identity) if value})
    say()
    _print_holders(holders)
    if identity:
        say()
        _print_tensors(artifact["tensors"], all_tensors)
        say()
        say("Identity", style="bold")
        fields, shown = dict(_fields(identity)), dict(_fields(identity, _MOST_NESTED))
        _print_fields(fields if whole_identity else shown)
        if shown != fields and not whole_identity:
            say("--identity shows every field.")
    print_starts(artifact["slow_starts"])
    for problem in artifact["problems"]:
        output.error(problem)


def _summary(
    named: dict[str, Any] | None, holders: list[dict[str, Any]], identity: dict[str, Any] | None
) -> Iterator[tuple[str, str | None]]:
    from raywei.runtime.miss_diff import PURPOSES

    if named:
        what = "Commit" if len(named["revision"] or "") == _COMMIT_DIGITS else "Version"
        yield what, named["revision"]
        yield "Same weights", ", ".join(one[:7] for one in named["revisions"] if one != named["revision"])
        yield "Current", {True: "yes", False: "no", None: None}[named["current"]]
        yield from (("Dtype", named["dtype"]), ("Rank", rank_of(named)))
    if identity and (purpose := PURPOSES.get(identity["producer"]["producer_id"])):
        yield "Loaded by", purpose[1]
    yield "Made", ago(min((holder["made"] for holder in holders if holder["made"]), default=None))
    used = max((holder["last_used"] or 0 for holder in holders), default=None)
    yield "Last used", "now" if any(holder["leases"] for holder in holders) else ago(used)


def _print_fields(fields: dict[str, str]) -> None:
    for name, value in fields.items():
        say(f"  {name:{min(48, max(map(len, fields)))}}  {value}")


def _fields(values: dict[str, Any], most: int | None = None, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flatten an identity. With `most`, leave out placeholders, and only count metadata of more fields than that."""
    for name, value in values.items():
        if not isinstance(value, dict):
            if most is None or value not in (None, "content"):
                yield prefix + name, value if isinstance(value, str) else json.dumps(value)
        elif most is not None and name == "metadata" and (nested := len([*_fields(value)])) > most:
            yield prefix + name, f"{nested} fields"
        else:
            yield from _fields(value, most, f"{prefix}{name}.")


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
    if leases := [(store_name(holder), lease) for holder in holders for lease in holder["leases"]]:
        say()
        say("Leases", style="bold")
        print_leases("STORE", leases)


def _origin(holder: dict[str, Any]) -> str | None:
    if not (origin := holder["origin"]):
        return None
    provider = {"ray": "a peer"}.get(origin["provider"], origin["provider"])
    return f"{f'imported from {provider}' if provider else 'produced here'}, {age(origin['published'])} ago"
