"""The commands that act on chosen artifacts: pin, evict and verify."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.artifacts import by_version, key_of, model_of, size_of
from raywei.cli.common import Address, Json, Local, Nodes, Root, exit_for, reporting
from raywei.common.progress import readable_size

Keys = Annotated[list[str] | None, typer.Argument(help="Keys, or their first digits.", show_default=False)]
Model = Annotated[
    str | None, typer.Option(help="A name as `raywei ls` shows it, or a pattern such as 'org/*'. @REVISION may follow.")
]
Age = Annotated[str | None, typer.Option(metavar="TIME", help="Only what has not been used for 12h, 7d or the like.")]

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
        from raywei.admin import maintenance
        from raywei.cli.targets import open_targets
        from raywei.contracts.failures import bad_argument
        from raywei.settings import read_settings

        if not (keys or model or older_than):
            raise bad_argument("Say what to pin: keys, --model or --older-than.")
        settings = read_settings(root=root, address=address)
        with open_targets(settings, named_root=root is not None, local=local, nodes=node) as targets:
            rows = targets.rows(
                functools.partial(maintenance.pin, targets.choose(keys, model, older_than), not remove, settings)
            )
        targets.require_match(rows)
    done = sum(row["pinned"] != remove for row in rows)
    line = f"{'Unpinned' if remove else 'Pinned'} {output.count(done, 'artifact')}. {targets.reached}"
    _finish(targets.summary(artifacts=rows), as_json, lambda row: "pinned" if row["pinned"] else "not pinned", line)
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
    """Remove artifacts. Those that are leased or pinned stay, and so do current and recent versions."""
    with reporting(as_json):
        from raywei.admin import maintenance
        from raywei.cli.targets import open_targets
        from raywei.contracts.failures import bad_argument
        from raywei.settings import read_settings

        if everything == bool(keys or model or older_than):
            raise bad_argument("Say what to evict: keys, --model or --older-than, or else --all.")
        settings = read_settings(root=root, address=address)
        with open_targets(settings, named_root=root is not None, local=local, nodes=node) as targets:
            rows = targets.rows(functools.partial(maintenance.evict, targets.choose(keys, model, older_than), dry_run))
    gone = [row for row in rows if row["evicted"]]
    freed, verb = sum(row["size_bytes"] for row in gone), "would be evicted" if dry_run else "evicted"
    line = f"{output.count(len(gone), 'artifact')} {verb}: {readable_size(freed)}. {targets.reached}"
    result = targets.summary(dry_run=dry_run, freed_bytes=freed, artifacts=rows)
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
        from raywei.admin import maintenance
        from raywei.cli.bars import progress_bars
        from raywei.cli.targets import open_targets
        from raywei.runtime.providers import import_from_remote
        from raywei.settings import read_settings

        settings = read_settings(root=root, address=address)
        with open_targets(settings, named_root=root is not None, local=local, nodes=node) as targets:
            outside = import_from_remote if settings.remote else None
            work = functools.partial(
                maintenance.verify, targets.choose(keys, model, None), repair, settings, outside=outside
            )
            stored = sum(sum(sizes.values()) for sizes in targets.call(maintenance.sizes).values())
            with progress_bars():
                rows = targets.rows(work, stored / _SLOWEST_BYTES_PER_SECOND)
        if model:  # a misspelt name must not pass for a sound model
            targets.require_match(rows)
    states = [row["state"] for row in rows]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states), reverse=True))
    line = f"Verified {output.count(len(rows), 'artifact')}{': ' if rows else ''}{counts}. {targets.reached}"
    _finish(targets.summary(artifacts=rows), as_json, lambda row: row["state"], line)
    if {"corrupt", "unchecked"} & set(states):
        raise typer.Exit(1)


def _finish(result: dict[str, Any], as_json: bool, outcome: Callable[[dict[str, Any]], str], line: str) -> None:
    rows = result["artifacts"]
    if as_json:
        output.print_json(result)
    else:
        if rows:
            cells = [
                (output.store_name(group[0]), key_of(group), model_of(group[0]), size_of(group), outcome(group[0]))
                for group in by_version(rows, lambda row: (output.store_name(row), outcome(row)))
            ]
            output.table(("STORE", "KEY", "MODEL", "SIZE", "OUTCOME"), cells)
        for row in rows:
            if row.get("problem"):
                output.say(f"{row['key'][:12]} on {row['host']}: {row['problem']}")
        if result["mismatch"]:
            output.say(result["mismatch"])
        output.say(line)
    exit_for(result["problems"])
