"""What the commands print. Results go to standard output; notes, bars and errors to standard error."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from raywei.contracts.progress import readable_progress, readable_size

if TYPE_CHECKING:
    from raywei.contracts.failures import HostWeightFailure
    from raywei.models.warmed import NodeResult

_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_OUTCOMES = {"local_hit": "already there", "local_production": "produced", "remote_import": "imported"}


def plain(value: object) -> str:
    """Names come from files, and must reach the terminal as text, never as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in ("-" if value is None else str(value)))


def say(message: str = "", *, style: str | None = None) -> None:
    _out.print(plain(message), style=style)


def note(message: str) -> None:
    err.print(plain(message), style="dim")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def print_error(failure: HostWeightFailure, *, as_json: bool) -> None:
    error(failure.message)
    if as_json:
        print_json({"error": _describe_failure(failure)})


def describe_result(result: NodeResult) -> dict[str, Any]:
    artifacts = [
        {"key": artifact.identity.key, "tp_rank": artifact.identity.layout.tensor_parallel_rank}
        | {name: getattr(artifact, name) for name in ("outcome", "size_bytes", "carrier", "carrier_reason", "pinned")}
        for artifact in result.artifacts
    ]
    facts = {name: getattr(result, name) for name in ("model", "node", "host", "root")}
    failure = result.failure and _describe_failure(result.failure)
    return {**facts, "seconds": round(result.seconds, 3), "artifacts": artifacts, "error": failure}


def _describe_failure(failure: HostWeightFailure) -> dict[str, Any]:
    return {"code": failure.code, "message": failure.message, "retryable": failure.retryable}


def node_name(host: str | None, node: str | None) -> str:
    return f"{host} ({node[:8]})" if node else host or "-"


def print_prewarmed(summary: dict[str, Any]) -> None:
    results = summary["results"]
    rows = [
        (
            result["model"],
            node_name(result["host"], summary["cluster"] and result["node"]),
            artifact["tp_rank"],
            artifact["key"][:12],
            readable_size(artifact["size_bytes"]),
            _OUTCOMES[artifact["outcome"]],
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
    _out.print(f"{line} {len(failed)} of {len(results)} failed." if failed else line)


def print_ended(result: dict[str, Any]) -> None:
    ended = f"Ended {count(len(result['ended']), 'coordinator')}. The stores' files are kept."
    _out.print(ended if result["cluster"] else "No Ray cluster was found, so there is no coordinator to end.")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def error(message: str) -> None:
    err.print(f"Error: {plain(' '.join(message.splitlines()))}", style="red")


def print_artifacts(domain: dict[str, Any]) -> None:
    artifacts = sorted(
        domain["artifacts"], key=lambda a: (a["name"] or "", a["dtype"] or "", a["tp_size"] or 0, a["tp_rank"] or 0)
    )
    if not artifacts:
        _out.print(plain(f"No artifacts in {domain['root']}"))
        return
    rows = [
        (
            a["key"][:12],
            a["name"],
            a["dtype"],
            a["tp_size"] and f"{a['tp_rank']} of {a['tp_size']}",
            readable_size(a["size_bytes"]),
            f"{a['state']} ({a['reason']})" if a["reason"] else a["state"],
            ("yes" if a["in_plasma"] else "no") + ", pinned" * a["pinned"],
            a["leases"],
        )
        for a in artifacts
    ]
    table(("KEY", "MODEL", "DTYPE", "RANK", "SIZE", "STATE", "PLASMA", "LEASES"), rows)


def print_status(result: dict[str, Any]) -> None:
    _out.print(plain(f"Ray cluster: {result['cluster'] or 'none'}"))
    if not result["domains"]:
        _out.print("No store yet. `raywei prewarm` or the first load creates one.")
    for domain in result["domains"]:
        used, free = readable_size(domain["store_bytes"]), readable_size(domain["filesystem_free_bytes"])
        _out.print()
        nodes = "".join(f" ({node[:8]})" for node in domain["nodes"])
        _out.print(plain(f"{domain['host']}:{domain['root']}{nodes}"), style="bold")
        _out.print(plain(f"{used} stored, {free} free on {domain['filesystem_type']}"))
        pids = [f"pid {coordinator['pid']}, up {_age(coordinator)}" for coordinator in domain["coordinators"]]
        _out.print(f"Coordinator: {'; '.join(pids) or 'not running'}")
        print_artifacts(domain)
        if leases := domain["leases"]:
            rows = [(x["key"][:12], x["pid"], x["program"], x["carrier"], _age(x)) for x in leases]
            table(("LEASE ON", "PID", "PROGRAM", "CARRIER", "FOR"), rows)
        if candidates := domain["candidates"]:
            rows = [(_wanted(x), x["pid"], x["program"], x["work"], _age(x)) for x in candidates]
            table(("WANTED", "PID", "PROGRAM", "ROLE", "FOR"), rows)
    if elections := result["elections"]:
        _out.print()
        rows = [(x["purpose"], x["keys"][0][:12], len(x["keys"]), _process(x), _progress(x)) for x in elections]
        table(("ELECTED TO", "KEY", "KEYS", "PROCESS", "PROGRESS"), rows)
    for cohort in result["cohorts"]:
        _out.print()
        missing = ", ".join(map(str, cohort["missing_ranks"]))
        _out.print(plain(f"Cohort {cohort['id']}" + (f" waits for rank {missing}" if missing else "")), style="bold")
        table(("RANK", "PROCESS", "PROGRESS"), [(x["rank"], _process(x), _progress(x)) for x in cohort["members"]])
    for problem in result["problems"]:
        error(problem)


def _wanted(candidate: dict[str, Any]) -> str:
    if "cohort" in candidate:
        return f"{candidate['cohort']}, rank {candidate['rank']}"
    return f"{candidate['key']:.12}" if "key" in candidate else "a fingerprint"


def _process(party: dict[str, Any]) -> str:
    return f"{party['pid']} on {node_name(party['host'], party['node'])}"


def _progress(party: dict[str, Any]) -> str:
    return readable_progress(party["doing"], party["done"], party["total"])


def _age(record: dict[str, Any]) -> str:
    seconds = max(0, time.time() - record["since"])
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header != "MODEL")
    for row in rows:
        table.add_row(*map(plain, row))
    if not _out.is_terminal:
        _out.width = 10_000  # one line a row, for grep
    _out.print(table)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(plain(record.getMessage()), style="yellow")


@contextlib.contextmanager
def warnings_shown() -> Iterator[None]:
    """Print the library's warnings through the console that draws the bars."""
    log, handler = logging.getLogger("raywei"), _NoteHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
