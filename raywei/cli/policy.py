"""`raywei policy`."""

from __future__ import annotations

import functools
from typing import Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.common import Address, Json, Local, Nodes, Root, exit_for, reporting
from raywei.common.progress import readable_size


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
        from raywei.admin import maintenance
        from raywei.cli.targets import open_targets
        from raywei.runtime.stores import domain_from, each_domain
        from raywei.settings import read_settings

        given = {"max_store": max_store, "max_artifact": max_artifact, "min_free": min_free, "scrub": scrub}
        changes = _changes(given, keep_free, eviction)
        settings = read_settings(root=root, address=address)
        for own in each_domain(settings) if changes and not node else ():  # so that limits can precede the first load
            domain_from(own)
        with open_targets(settings, named_root=root is not None, local=local, nodes=node) as targets:
            found = targets.call(functools.partial(maintenance.policy, changes, settings))
    domains = [ref.to_dict() | limits for ref, limits in found.items()]
    if as_json:
        output.print_json(targets.summary(domains=domains))
    elif domains:
        sizes = ("store_bytes", "max_store_bytes", "max_artifact_bytes", "min_free_bytes", "scrub_bytes_per_second")
        rows = [
            (
                output.store_name(x),
                x["eviction"],
                f"{x['keep_free_fraction']:.0%}",
                *(readable_size(x[n]) if x[n] else None for n in sizes),
            )
            for x in domains
        ]
        output.table(
            ("STORE", "EVICTION", "KEEP FREE", "HOLDS", "MAX STORE", "MAX ARTIFACT", "MIN FREE", "SCRUB/S"), rows
        )
    if not as_json:
        output.say(targets.reached)
    exit_for(targets.problems)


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
