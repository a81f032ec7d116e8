"""What the commands print. Results go to standard output; notes, bars and errors to standard error."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Table

from raywei.contracts.failures import HostWeightFailure
from raywei.contracts.progress import Task, listening, readable_size

_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_OUTCOMES = {"local_hit": "already there", "local_production": "produced"}


def plain(value: object) -> str:
    """Names come from files, and must reach the terminal as text, never as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in ("-" if value is None else str(value)))


def note(message: str) -> None:
    _err.print(plain(message), style="dim")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def print_error(failure: HostWeightFailure, *, as_json: bool) -> None:
    _err.print(f"Error: {plain(' '.join(failure.message.splitlines()))}", style="red")
    if as_json:
        print_json({"error": {"code": failure.code, "message": failure.message, "retryable": failure.retryable}})


def print_prewarmed(result: dict[str, Any]) -> None:
    artifacts = result["artifacts"]
    rows = [
        (a["tp_rank"], a["key"][:12], readable_size(a["size_bytes"]), _OUTCOMES[a["outcome"]], a["carrier"])
        for a in artifacts
    ]
    _table(("RANK", "KEY", "SIZE", "OUTCOME", "CARRIER"), rows)
    total = readable_size(sum(artifact["size_bytes"] for artifact in artifacts))
    _out.print(plain(f"Prewarmed {result['source']} in {result['seconds']:.1f} s: {total} in {result['root']}"))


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
            "yes" if a["in_plasma"] else "no",
            a["leases"],
        )
        for a in artifacts
    ]
    _table(("KEY", "MODEL", "DTYPE", "RANK", "SIZE", "STATE", "PLASMA", "LEASES"), rows)


def print_status(result: dict[str, Any]) -> None:
    _out.print(plain(f"Ray cluster: {result['cluster'] or 'none'}"))
    if not result["domains"]:
        _out.print("No store yet. `raywei prewarm` or the first load creates one.")
    for domain in result["domains"]:
        used, free = readable_size(domain["store_bytes"]), readable_size(domain["filesystem_free_bytes"])
        _out.print()
        _out.print(plain(f"{domain['host']}:{domain['root']}"), style="bold")
        _out.print(plain(f"{used} stored, {free} free on {domain['filesystem_type']}"))
        pids = [f"pid {coordinator['pid']}, up {_age(coordinator)}" for coordinator in domain["coordinators"]]
        _out.print(f"Coordinator: {'; '.join(pids) or 'not running'}")
        print_artifacts(domain)
        if leases := domain["leases"]:
            rows = [(x["key"][:12], x["pid"], x["program"], x["carrier"], _age(x)) for x in leases]
            _table(("LEASE ON", "PID", "PROGRAM", "CARRIER", "FOR"), rows)
        if candidates := domain["candidates"]:
            rows = [
                (x["key"][:12], x["pid"], x["program"], "producing" if x["producing"] else "waiting", _age(x))
                for x in candidates
            ]
            _table(("WANTED", "PID", "PROGRAM", "ROLE", "FOR"), rows)
    for name in result["silent_coordinators"]:
        _err.print(plain(f"Error: {name} gave no answer."), style="red")


def _age(record: dict[str, Any]) -> str:
    seconds = max(0, time.time() - record["since"])
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header != "MODEL")
    for row in rows:
        table.add_row(*map(plain, row))
    if not _out.is_terminal:
        _out.width = 10_000  # one line a row, for grep
    _out.print(table)


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    display = bars.Progress(
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TimeElapsedColumn(),
        console=_err,
        redirect_stdout=False,
    )
    shown: dict[str, tuple[bars.TaskID, set[Task]]] = {}  # tasks with one label, such as each rank's, share a bar
    lock = threading.Lock()

    def show(task: Task) -> None:
        with lock:
            if task.total:
                if task.label not in shown:
                    shown[task.label] = display.add_task(task.label), set()
                bar, tasks = shown[task.label]
                tasks.add(task)
                display.update(bar, total=sum(t.total for t in tasks), completed=sum(t.done for t in tasks))

    with warnings.catch_warnings(action="ignore"):  # it warns if HF_HUB_DISABLE_PROGRESS_BARS=0
        disable_progress_bars()
    with display, listening(show):
        yield


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _err.print(plain(record.getMessage()), style="yellow")


@contextlib.contextmanager
def warnings_shown() -> Iterator[None]:
    """Print the library's warnings through the console that draws the bars."""
    log, handler = logging.getLogger("raywei"), _NoteHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
