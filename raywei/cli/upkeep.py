"""The commands that change a store: pin, evict, policy and verify."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.common import Address, Json, Root, reporting
from raywei.contracts.progress import readable_size

Keys = Annotated[list[str] | None, typer.Argument(help="Keys, or their first digits.", show_default=False)]
Model = Annotated[str | None, typer.Option(help="A name as `raywei ls` shows it, or a pattern such as 'org/*'.")]
Age = Annotated[str | None, typer.Option(metavar="TIME", help="Only what has not been used for 12h, 7d or the like.")]
Local = Annotated[bool, typer.Option("--local", help="Only this node, and not the whole cluster.")]
Nodes = Annotated[list[str] | None, typer.Option("--node", help="Only this host name or Ray node id. Repeatable.")]

_SLOWEST_BYTES_PER_SECOND = 10 << 20  # at which a node is still waited for


def pin(
    keys: Keys = None,
    model: Model = None,
    older_than: Age = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pins off.")] = False,
    local: Local = False,
    node: Nodes = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Keep artifacts on disk and in memory. It acts on the nodes that have them."""
    with reporting(as_json):
        from raywei.cli.reach import reaching
        from raywei.cluster import upkeep
        from raywei.contracts.failures import bad_argument
        from raywei.settings import read_settings

        if not (keys or model or older_than):
            raise bad_argument("Say what to pin: keys, --model or --older-than.")
        settings = read_settings(root=root, address=address)
        with reaching(settings, named_root=root is not None, local=local, nodes=node) as reach:
            rows = reach.rows(
                functools.partial(upkeep.pin, reach.choose(keys, model, older_than), not remove, settings)
            )
        reach.require_match(rows)
    done = sum(row["pinned"] != remove for row in rows)
    line = f"{'Unpinned' if remove else 'Pinned'} {output.count(done, 'artifact')}."
    _finish(reach.summary(artifacts=rows), as_json, lambda row: "pinned" if row["pinned"] else "not pinned", line)
    if done < len(rows):
        raise typer.Exit(1)


def evict(
    keys: Keys = None,
    model: Model = None,
    older_than: Age = None,
    everything: Annotated[bool, typer.Option("--all", help="Every artifact, and all leftovers.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")] = False,
    local: Local = False,
    node: Nodes = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Remove artifacts. Those that are leased or pinned stay."""
    with reporting(as_json):
        from raywei.cli.reach import reaching
        from raywei.cluster import upkeep
        from raywei.contracts.failures import bad_argument
        from raywei.settings import read_settings

        if everything == bool(keys or model or older_than):
            raise bad_argument("Say what to evict: keys, --model or --older-than, or else --all.")
        settings = read_settings(root=root, address=address)
        with reaching(settings, named_root=root is not None, local=local, nodes=node) as reach:
            rows = reach.rows(functools.partial(upkeep.evict, reach.choose(keys, model, older_than), dry_run))
    gone = [row for row in rows if row["evicted"]]
    freed, verb = sum(row["size_bytes"] for row in gone), "would be evicted" if dry_run else "evicted"
    line = f"{output.count(len(gone), 'artifact')} {verb}: {readable_size(freed)}."
    result = reach.summary(dry_run=dry_run, freed_bytes=freed, artifacts=rows)
    _finish(result, as_json, lambda row: verb if row["evicted"] else f"kept: {row['kept_because']}", line)
    if keys and len(gone) < len(rows) and not dry_run:
        raise typer.Exit(1)


def verify(
    keys: Keys = None,
    model: Model = None,
    repair: Annotated[bool, typer.Option(help="Fetch what is corrupt from a node or the remote store.")] = True,
    local: Local = False,
    node: Nodes = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Hash the files and the copies in plasma now. What is corrupt is never served again, and is repaired."""
    with reporting(as_json):
        from raywei.cli.bars import progress_bars
        from raywei.cli.reach import reaching
        from raywei.cluster import upkeep
        from raywei.runtime.providers import import_from_remote
        from raywei.settings import read_settings

        settings = read_settings(root=root, address=address)
        with reaching(settings, named_root=root is not None, local=local, nodes=node) as reach:
            outside = import_from_remote if settings.remote else None
            work = functools.partial(upkeep.verify, reach.choose(keys, model, None), repair, settings, outside=outside)
            stored = sum(sum(sizes.values()) for sizes in reach.call(upkeep.sizes).values())
            with progress_bars():
                rows = reach.rows(work, stored / _SLOWEST_BYTES_PER_SECOND)
        if model:  # a misspelt name must not pass for a sound model
            reach.require_match(rows)
    states = [row["state"] for row in rows]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states), reverse=True))
    line = f"Verified {output.count(len(rows), 'artifact')}{': ' if rows else ''}{counts}."
    _finish(reach.summary(artifacts=rows), as_json, lambda row: row["state"], line)
    if {"corrupt", "unchecked"} & set(states):
        raise typer.Exit(1)


def policy(
    max_store: Annotated[str | None, typer.Option(metavar="SIZE", help="The most that a store holds, or none.")] = None,
    max_artifact: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest artifact, or none.")] = None,
    min_free: Annotated[str | None, typer.Option(metavar="SIZE", help="Free disk that no build may take.")] = None,
    keep_free: Annotated[str | None, typer.Option(metavar="PERCENT", help="Free disk that eviction aims for.")] = None,
    eviction: Annotated[str | None, typer.Option(help="lru or none.")] = None,
    scrub: Annotated[str | None, typer.Option(metavar="SIZE", help="What to hash again each second, or none.")] = None,
    local: Local = False,
    node: Nodes = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show the stores' limits, or change those that are given."""
    with reporting(as_json):
        from raywei.cli.reach import reaching, where
        from raywei.cluster import upkeep
        from raywei.runtime.stores import domain_from, each_domain
        from raywei.settings import read_settings

        given = {"max_store": max_store, "max_artifact": max_artifact, "min_free": min_free, "scrub": scrub}
        changes = _changes(given, keep_free, eviction)
        settings = read_settings(root=root, address=address)
        for own in each_domain(settings) if changes and not node else ():  # so that limits can precede the first load
            domain_from(own)
        with reaching(settings, named_root=root is not None, local=local, nodes=node) as reach:
            found = reach.call(functools.partial(upkeep.policy, changes, settings))
    domains = [where(site) | limits for site, limits in found.items()]
    if as_json:
        output.print_json(reach.summary(domains=domains))
    elif domains:
        sizes = ("store_bytes", "max_store_bytes", "max_artifact_bytes", "min_free_bytes", "scrub_bytes_per_second")
        rows = [
            (
                _store(x),
                x["eviction"],
                f"{x['keep_free_fraction']:.0%}",
                *(readable_size(x[n]) if x[n] else None for n in sizes),
            )
            for x in domains
        ]
        output.table(
            ("STORE", "EVICTION", "KEEP FREE", "HOLDS", "MAX STORE", "MAX ARTIFACT", "MIN FREE", "SCRUB/S"), rows
        )
    _report(reach.problems)


def _changes(sizes: dict[str, str | None], keep_free: str | None, eviction: str | None) -> dict[str, Any]:
    from raywei.contracts.failures import bad_argument
    from raywei.settings import parse_size

    changes: dict[str, Any] = {}
    for name, text in sizes.items():
        if text is not None:
            size = None if text.strip().lower() in ("none", "off") else parse_size(text.removesuffix("/s"))
            if size == 0 and name.startswith("max"):
                raise bad_argument(f"--{name.replace('_', '-')} must be more than 0, or none.")
            field = "scrub_bytes_per_second" if name == "scrub" else f"{name}_bytes"
            changes[field] = size if name.startswith("max") else size or 0
    if keep_free is not None:
        number = keep_free.strip().removesuffix("%").strip()
        # Without the sign, 0.1 could mean either.
        if not (
            number.replace(".", "", 1).isdecimal() and float(number) < 100 and ("%" in keep_free or "." not in number)
        ):
            raise bad_argument(f"--keep-free takes a percentage below 100, such as 10%, not {keep_free!r}.")
        changes["keep_free_fraction"] = float(number) / 100
    if eviction is not None:
        if eviction.lower() not in ("lru", "none"):
            raise bad_argument(f"--eviction is lru or none, not {eviction!r}.")
        changes["eviction"] = eviction.lower()
    return changes


def _store(row: dict[str, Any]) -> str:
    return f"{row['host']}:{row['root']}"


def _finish(result: dict[str, Any], as_json: bool, outcome: Callable[[dict[str, Any]], str], line: str) -> None:
    rows = result["artifacts"]
    if as_json:
        output.print_json(result)
    else:
        if cells := [(_store(x), x["key"][:12], x["name"], readable_size(x["size_bytes"]), outcome(x)) for x in rows]:
            output.table(("STORE", "KEY", "MODEL", "SIZE", "OUTCOME"), cells)
        for row in rows:
            if row.get("problem"):
                output.say(f"{row['key'][:12]} on {row['host']}: {row['problem']}")
        output.say(line)
    _report(result["problems"])


def _report(problems: list[str]) -> None:
    for problem in problems:
        output.error(problem)
    if problems:
        raise typer.Exit(1)


COMMANDS: tuple[Callable[..., None], ...] = (pin, evict, policy, verify)
