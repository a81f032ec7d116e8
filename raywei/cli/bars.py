"""Progress on standard error: a bar for each step here, and one for each node elsewhere."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from rich import progress

from raywei.cli import output
from raywei.common.progress import ProgressTask, listening, readable_progress
from raywei.contracts.text import plain
from raywei.prewarming.results import NodeResult

_LOG_SECONDS = 10.0


class _Bars:
    def __init__(self) -> None:
        self.display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TimeElapsedColumn(),
            console=output.console(stderr=True),
            redirect_stdout=False,
        )
        self._steps: dict[str, tuple[progress.TaskID, set[ProgressTask]]] = {}  # tasks with one label share a bar
        self._nodes: dict[str, progress.TaskID] = {}
        self._logged: dict[str, float] = {}
        self._lock = threading.Lock()

    def show(self, task: ProgressTask) -> None:
        with self._lock:
            if task.where:
                self._show_node(task.where, task)
            elif task.total:
                if task.label not in self._steps:
                    self._steps[task.label] = self.display.add_task(plain(task.label)), set()
                bar, tasks = self._steps[task.label]
                tasks.add(task)
                self.display.update(bar, total=sum(t.total for t in tasks), completed=sum(t.done for t in tasks))

    def finished(self, result: NodeResult) -> None:
        name = output.node_name(result.host, result.node)
        with self._lock:
            if name not in self._logged:  # it ran in this process, so the summary follows at once
                return
            if name in self._nodes:
                self.display.remove_task(self._nodes.pop(name))
        ending = f"failed: {result.failure.message}" if result.failure else f"is warm after {result.seconds:.1f} s"
        output.notice(f"{name}: {result.model} {ending}")

    def _show_node(self, name: str, task: ProgressTask) -> None:
        is_terminal = self.display.console.is_terminal  # a job's log gets lines instead of bars
        if name not in self._nodes:
            self._nodes[name] = self.display.add_task("", total=None, visible=is_terminal)
            self._logged[name] = time.monotonic()
        description = plain(f"{name}: {task.label}")
        self.display.update(self._nodes[name], description=description, total=task.total, completed=task.done)
        if not is_terminal and time.monotonic() - self._logged[name] >= _LOG_SECONDS:
            self._logged[name] = time.monotonic()
            output.notice(f"{name}: {readable_progress(task.label, task.done, task.total)}")


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[NodeResult], None]]:
    """Show bars inside the block, and yield a callback for each node that finishes."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns if HF_HUB_DISABLE_PROGRESS_BARS=0
        disable_progress_bars()
    bars = _Bars()
    with bars.display, listening(bars.show):
        yield bars.finished
