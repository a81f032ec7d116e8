"""How the commands show artifacts and leases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from raywei.cli.output import age, count, say, table
from raywei.common.progress import readable_size

Row = dict[str, Any]


def model_of(artifact: Row) -> str | None:
    """Name an artifact's model as `--model` takes it, and say what it is current for."""
    from raywei.store.labels import SourceName

    if artifact["name"] is None:
        return None
    name = str(SourceName(artifact["name"], artifact["revision"]).at_commit)
    return f"{name} ({', '.join(artifact['branches']) or 'current'})" if artifact["current"] else name


def by_version(artifacts: Sequence[Row], apart: Callable[[Row], object]) -> list[list[Row]]:
    """Group each version's own artifacts, as far as they agree in `apart`. Every other artifact is its own group."""
    from raywei.store.labels import PUBLISHED

    groups: dict[object, list[Row]] = {}
    for number, artifact in enumerate(artifacts):
        group = (artifact["name"], apart(artifact)) if artifact["dtype"] == PUBLISHED else number
        groups.setdefault(group, []).append(artifact)
    return [*groups.values()]


def key_of(group: list[Row]) -> str:
    return str(group[0]["key"][:12]) if len(group) == 1 else count(len(group), "part")


def size_of(group: list[Row]) -> str:
    return readable_size(sum(artifact["size_bytes"] for artifact in group))


def print_artifacts(artifacts: list[Row], more_columns: dict[str, Callable[[Row], object]]) -> None:
    groups = by_version(sorted(artifacts, key=_order), lambda a: (a["domain_id"], state_of(a)))
    rows = []
    for group in groups:
        first, leases = group[0], sum(artifact["leases"] for artifact in group)
        largest = max(group, key=lambda artifact: artifact["size_bytes"])
        made, used = (max(artifact[name] or 0 for artifact in group) for name in ("made", "last_used"))
        what = key_of(group), model_of(first), first["dtype"], rank_of(first), size_of(group), state_of(first)
        use = plasma_of(largest), leases, ago(made), "now" if leases else ago(used)
        rows.append((*what, *use, *(column(largest) for column in more_columns.values())))
    table(("KEY", "MODEL", "DTYPE", "RANK", "SIZE", "STATE", "PLASMA", "LEASES", "MADE", "USED", *more_columns), rows)
    if any(artifact["kept"] for artifact in artifacts):
        say("Eviction passes over what is kept: a current, recent or rolled-out version.")


def _order(artifact: Row) -> tuple[object, ...]:
    """By model, then from the oldest commit or version to the newest."""
    from raywei.store.labels import SourceName

    source = SourceName(artifact["name"] or "")
    revision = int(source.version or 0), bool(artifact["current"]), artifact["revision"] or ""
    return source.model, *revision, artifact["dtype"] or "", artifact["tp_size"] or 0, artifact["tp_rank"] or 0


def rank_of(artifact: Row) -> str | None:
    from raywei.store.labels import PUBLISHED

    dtype = artifact["dtype"] or ""
    if not artifact["tp_size"] or dtype == PUBLISHED or dtype.startswith("compile cache"):
        return None
    return ", ".join(filter(None, [f"{artifact['tp_rank']} of {artifact['tp_size']}", artifact["part"]]))


def state_of(artifact: Row) -> str:
    if artifact["reason"]:
        return f"{artifact['state']} ({artifact['reason']})"
    return "ready, kept" if artifact["kept"] and artifact["state"] == "ready" else str(artifact["state"])


def plasma_of(artifact: Row) -> str:
    return ("yes" if artifact["in_plasma"] else "no") + (", pinned" if artifact["pinned"] else "")


def ago(moment: float | None) -> str | None:
    return f"{age(moment)} ago" if moment else None


def print_leases(first_header: str, leases: Sequence[tuple[str, Row]]) -> None:
    """Each lease comes with its first cell. Columns that only Ray or Serve can fill are shown if they have."""
    cells: dict[str, Callable[[Row], object]] = {
        "PID": lambda lease: lease["pid"],
        "PROGRAM": lambda lease: lease["program"],
        "JOB": lambda lease: lease["job"],
        "ACTOR": lambda lease: lease["actor"] and f"{lease['actor']} ({lease['actor_id'][:8]})",
        "DEPLOYMENT": lambda lease: "/".join(filter(None, [lease["application"], lease["deployment"]])) or None,
        "REPLICA": lambda lease: lease["replica"],
        "CARRIER": lambda lease: lease["carrier"],
        "FOR": lambda lease: age(lease["since"]),
    }
    cells = {header: cell for header, cell in cells.items() if any(cell(lease) for _, lease in leases)}
    table((first_header, *cells), [(first, *(cell(lease) for cell in cells.values())) for first, lease in leases])
