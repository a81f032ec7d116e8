"""Running a command as a Ray job, where `--address` names a dashboard."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from raywei.cli import output
from raywei.cli.common import reporting
from raywei.cli.job_entry import ARGUMENTS_FILE, BEGIN, END
from raywei.cli.pairs import parse_kwargs
from raywei.contracts.text import plain

if TYPE_CHECKING:
    from raywei.cluster.jobs import JobsClient

_ENTRYPOINT = "python -m raywei.cli.job_entry"
_FILES = {"plan": "The plan", "serve_config": "The Serve config", "tp_plan": "The plan"}  # the options that travel
_SOURCES = ("source", "config_from", "to")
_STOP_SECONDS = 30  # between a stopped job's SIGTERM and its SIGKILL
_OUTAGE_SECONDS = 60.0
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


class RemoteCapableCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        if "address" in ctx.params:
            with reporting(bool(ctx.params.get("as_json"))):
                if address := _dashboard(ctx.params):
                    raise typer.Exit(_run(address, *_travelling(self, ctx)))
        return super().invoke(ctx)


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Treat SIGTERM, which `ray job stop`, Kubernetes and CI runners send, as Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _dashboard(params: dict[str, Any]) -> str | None:
    from raywei.cluster.jobs import is_dashboard
    from raywei.contracts.failures import HostWeightError
    from raywei.settings import ray_address, read_settings

    address = params["address"]
    if not (address or params.get("local")):
        with contextlib.suppress(HostWeightError):  # which the command reports in its own way
            address = read_settings().address or ray_address()
    return str(address) if is_dashboard(address) else None


def _travelling(command: TyperCommand, ctx: Any) -> tuple[list[str], dict[str, bytes]]:
    """Return the command's words for the job, and the files that they name."""
    from raywei.contracts.failures import bad_argument

    options, positionals, files = [], list[str](), dict[str, bytes]()
    for param in command.params:
        name = str(param.name)
        if name == "address" or ctx.get_parameter_source(name).name != "COMMANDLINE":
            continue
        value = ctx.params[name]
        if name in _SOURCES:
            _require_not_local(value, "")
        if name == "kwarg":
            _require_no_local_lora(parse_kwargs(value), "")
        if name == "root" and not str(value).startswith(("/", "~")):  # the job's folder ends with the job
            raise bad_argument(f"--root {value} is relative. Give the absolute path that the nodes use.")
        if name in _FILES and (name, str(value)) != ("tp_plan", "auto"):
            # It keeps its name, by which a plan's pins are known.
            files[os.path.basename(value)], value = _contents(name, str(value)), os.path.basename(value)
        values = value if isinstance(value, list | tuple) else [value]
        if param.param_type_name == "argument":
            positionals += map(str, values)
        elif isinstance(value, bool):
            options.append((param.opts if value else param.secondary_opts)[0])
        else:
            options += [f"{max(param.opts, key=len)}={one}" for one in values]
    return [ctx.info_name, *options, "--", *positionals], files


def _contents(option: str, path: str) -> bytes:
    """Return the file without its comments, and with the LLM configs that it names. A pipe can be read only once."""
    import yaml

    from raywei.prewarming.plans import VERBATIM
    from raywei.settings import read_yaml

    content = read_yaml(path, _FILES[option], verbatim=VERBATIM if option == "plan" else ())
    folder = os.path.dirname(os.path.expanduser(path))
    models = content.get("models") if option == "plan" else None
    for entry in models if isinstance(models, list) else ():
        _require_not_local(entry.get("source") if isinstance(entry, dict) else entry, folder)
        _require_no_local_lora(entry.get("kwargs") if isinstance(entry, dict) else None, folder)
    if option == "serve_config":
        from raywei.contracts.serve_yaml import llm_configs_in

        with contextlib.suppress(AttributeError, KeyError, TypeError):  # the job says what is wrong with it
            for _, holder, place in llm_configs_in(content):
                if isinstance(name := holder[place], str):
                    beside = os.path.join(folder, name)
                    holder[place] = read_yaml(beside if os.path.exists(beside) else name, "The LLM config")
                _require_not_local(holder[place]["model_loading_config"].get("model_source"), "")
    return yaml.safe_dump(content, sort_keys=False).encode()


def _require_no_local_lora(kwargs: object, folder: str) -> None:
    from raywei.integrations.huggingface.lora_entries import with_sources

    if isinstance(kwargs, dict):
        with_sources(kwargs.get("lora"), lambda source: _require_not_local(source, folder))


def _require_not_local(source: object, folder: str) -> None:
    """An absolute path means the cluster's own. A relative one would be taken there for a Hub id."""
    from raywei.contracts.failures import bad_argument

    is_relative = isinstance(source, str) and source and not source.startswith(("/", "~"))
    if is_relative and any(os.path.lexists(os.path.join(base, str(source))) for base in (folder, "")):
        raise bad_argument(
            f"{source} is a path on this machine, and only plans and configs go to the cluster. "
            "Give a Hub id, a URI, or an absolute path that the nodes have."
        )


def _run(address: str, words: list[str], files: dict[str, bytes]) -> int:
    from raywei.cluster.jobs import JobsClient
    from raywei.contracts.failures import HostWeightError, unavailable

    client, job = JobsClient(address), f"raywei-{words[0]}-{secrets.token_hex(4)}"
    # In a file, since the dashboard shows a job's command line, and a URI may hold credentials.
    files = files | {ARGUMENTS_FILE: json.dumps(words).encode()}
    log = _JobLog(client, job)
    with stoppable():
        try:
            client.submit(job, _ENTRYPOINT, files, {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)})
            output.notice(f"Running as the job {job} at {client.address}.")
            info = log.follow()
        except KeyboardInterrupt:
            output.notice(f"Stopping the job {job}.")
            try:
                client.stop(job)
                info = log.follow()
            except HostWeightError as error:
                output.notice(f"It may still be running: {error}")
            if log.result is None:
                return 130
    if log.result is None:
        cause = (str(info.get("message") or "").strip().splitlines() or ["it gave no reason"])[-1]
        cure = "" if log.has_begun else " The head's `python` must have raywei, in a version that takes jobs."
        raise unavailable(f"The job {job} ended as {info['status']}, with no result: {cause.rstrip('.')}.{cure}")
    sys.stdout.write(log.result["output"])
    return int(log.result["code"])


class _JobLog:
    """Copies a job's log to standard error, and takes its result out of it."""

    def __init__(self, client: JobsClient, job: str) -> None:
        self._client, self._job, self._lines_read = client, job, 0
        self.has_begun = False
        self.result: dict[str, Any] | None = None

    def follow(self) -> dict[str, Any]:
        """Wait until the job has ended, and return its description. Ray ends one that cannot start."""
        from raywei.contracts.failures import HostWeightError, unavailable

        started = answered = time.monotonic()
        while True:
            try:
                info = self._client.info(self._job)
                if info.get("driver_agent_http_address"):  # until then it has no log
                    self._read()
                if self.result or info.get("status") in _ENDED:
                    return info
                answered = time.monotonic()
            except HostWeightError as error:
                if not error.failure.retryable or time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise unavailable(f"{error} The job {self._job} may still be running.") from None
            time.sleep(min(5.0, 0.25 + (time.monotonic() - started) / 60))  # each request returns the whole log

    def _read(self) -> None:
        *lines, _ = self._client.logs(self._job).split("\n")
        for line in lines[self._lines_read :]:
            before, is_last, result = line.rpartition(END)
            if is_last and result.startswith('{"code"'):
                self.result, line = json.loads(result), before
            if self.has_begun and line:  # what comes before is Ray's own
                output.console(stderr=True).print(plain(line))
            self.has_begun = self.has_begun or line == BEGIN
        self._lines_read = len(lines)
