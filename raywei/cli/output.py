"""How the commands print: results to standard output; notes, bars and errors to standard error.

All text passes through `plain`, and no console reads markup.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from raywei.common.progress import readable_size
from raywei.contracts.text import plain

if TYPE_CHECKING:
    from rich.console import Console

    from raywei.contracts.failures import HostWeightFailure
    from raywei.prewarming.results import NodeResult

_RANKS = {"pipeline": "pp_rank", "experts": "ep_rank", "hsdp": "hsdp_rank"}
_OUTCOMES = {"local_hit": "already there", "local_production": "produced", "remote_import": "imported"}
_WRAPPED_COLUMNS = ("MODEL", "NAME", "STORE", "REASON")
_LEAST_WRAPPED = 24


@functools.cache
def console(*, stderr: bool) -> Console:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def say(message: str = "", *, style: str | None = None) -> None:
    console(stderr=False).print(plain(message), style=style)


def notice(message: str) -> None:
    console(stderr=True).print(plain(message), style="dim")


def error(message: str) -> None:
    console(stderr=True).print(f"Error: {plain(' '.join(message.splitlines()))}", style="red")


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.table import Table

    out, drawn = console(stderr=False), Table(box=None, pad_edge=False)
    for header in headers:
        drawn.add_column(plain(header), overflow="fold", no_wrap=header not in _WRAPPED_COLUMNS)
    for row in rows:
        drawn.add_row(*map(plain, row))
    if not out.is_terminal:
        out.width = 10_000  # one line a row, for grep
    # In a narrow terminal the lines run over, where rich would cut cells short.
    least = sum(
        2 + min(max(len(plain(cell)) for cell in cells), _LEAST_WRAPPED if cells[0] in _WRAPPED_COLUMNS else 10_000)
        for cells in zip(headers, *rows, strict=False)
    )
    drawn.width = least - 2 if least - 2 > out.width else None
    out.print(drawn, crop=False)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def print_error(failure: HostWeightFailure, *, as_json: bool) -> None:
    error(failure.message)
    if as_json:
        print_json({"error": describe_failure(failure)})


def describe_failure(failure: HostWeightFailure) -> dict[str, Any]:
    return {"code": failure.code, "message": failure.message, "retryable": failure.retryable}


def node_name(host: str | None, node: str | None) -> str:
    return f"{host} ({node[:8]})" if node else host or "-"


def store_name(row: dict[str, Any]) -> str:
    return f"{row['host']}:{row['root']}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def age(since: float) -> str:
    seconds = max(0, time.time() - since)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def describe_result(result: NodeResult) -> dict[str, Any]:
    artifacts = [
        {"key": artifact.identity.key, "tp_rank": artifact.identity.layout.tensor_parallel_rank}
        | _other_ranks(artifact.identity.layout.metadata.to_value())
        | {name: getattr(artifact, name) for name in ("outcome", "size_bytes", "carrier", "carrier_reason", "pinned")}
        | {"name": artifact.name, "is_compile_cache": artifact.is_compile_cache}
        for artifact in result.artifacts
    ]
    facts = {name: getattr(result, name) for name in ("model", "node", "host", "root", "warning")}
    failure = result.failure and describe_failure(result.failure)
    return {**facts, "seconds": round(result.seconds, 3), "artifacts": artifacts, "error": failure}


def _other_ranks(layout: Any) -> dict[str, int]:
    return {
        field: layout[kind][0]
        for kind, field in _RANKS.items()
        if isinstance(layout, dict) and isinstance(layout.get(kind), list) and layout[kind]
    }


def _rank_of(artifact: dict[str, Any]) -> str:
    others = (f"{field.removesuffix('_rank')} {artifact[field]}" for field in _RANKS.values() if field in artifact)
    return ", ".join([str(artifact["tp_rank"]), *others])


def _outcome_of(artifact: dict[str, Any]) -> str:
    # An engine does not say whether it found its compile cache or has just saved it.
    is_unknown = artifact["is_compile_cache"] and artifact["outcome"] == "local_hit"
    return "stored" if is_unknown else _OUTCOMES[artifact["outcome"]]


def print_prewarmed(summary: dict[str, Any]) -> None:
    results = summary["results"]
    rows = [
        (
            artifact["name"] or result["model"],
            node_name(result["host"], summary["cluster"] and result["node"]),
            "compile cache" if artifact["is_compile_cache"] else _rank_of(artifact),
            artifact["key"][:12],
            readable_size(artifact["size_bytes"]),
            _outcome_of(artifact),
            artifact["carrier"] + ", pinned" * artifact["pinned"],
        )
        for result in results
        for artifact in result["artifacts"]
    ]
    if rows:
        table(("MODEL", "NODE", "RANK", "KEY", "SIZE", "OUTCOME", "CARRIER"), rows)
    failed = [result for result in results if result["error"]]
    for result in failed:
        where = f" on {node_name(result['host'], summary['cluster'] and result['node'])}" if result["host"] else ""
        error(f"{result['model']}{where}: {result['error']['message']}")
    warm = [result for result in results if not result["error"]]
    models, nodes = (len({result[name] for result in warm}) for name in ("model", "node"))
    total = readable_size(sum(artifact["size_bytes"] for result in warm for artifact in result["artifacts"]))
    line = f"Prewarmed {count(models, 'model')} on {count(nodes, 'node')} in {summary['seconds']:.1f} s: {total}."
    say(f"{line} {len(failed)} of {len(results)} failed." if failed else line)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console(stderr=True).print(plain(record.getMessage()), style="yellow")


@contextlib.contextmanager
def warnings_shown() -> Iterator[None]:
    """Print the library's warnings through the console that draws the bars."""
    log, handler = logging.getLogger("raywei"), _StderrHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
