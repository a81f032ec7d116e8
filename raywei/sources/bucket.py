"""Objects under one URI, through `pyarrow.fs`. Requests are retried and bounded, and fail with a `remote_*` code."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from raywei.common import threads
from raywei.common.deadline import Deadline
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, bad_argument, remote_error
from raywei.metrics import count_transfer
from raywei.sources.uris import Uri
from raywei.store import files, mounts

T = TypeVar("T")

PIECE_BYTES = 8 << 20

_READS, _WRITES, _QUESTIONS = 8, 16, 16  # under way at a time
_ANSWER_SECONDS = 30.0  # at most, for a request that carries no weights
_SILENCE_SECONDS = 10.0  # after which S3's client gives a connection up
_PAUSES = (0.1, 0.5, 2.0)  # before each retry
_DENIED = re.compile(
    r"ACCESS_DENIED|SIGNATURE|ACCESS_KEY|AUTHENTICAT|PERMISSION_DENIED|EXPIRED|CLIENT_TOKEN|ExpiredToken|InvalidToken"
    r"|Authoriz|status 40[13]"
)
_SLOW = re.compile(r"curlCode: 28|REQUEST_TIMEOUT|DEADLINE_EXCEEDED")
_VERSIONS = ("ETag", "VersionId", "Last-Modified", "generation", "etag", "updated")


class _Client(NamedTuple):
    fs: Any
    path: str
    endpoint: str


_opened: dict[tuple[str, int, bool], _Client] = {}  # by process too: a fork must not share connections


class ObjectInfo(NamedTuple):
    is_folder: bool
    size: int
    mtime_ns: int


class OpenObject(NamedTuple):
    """An object that is open for reading."""

    name: str
    size: int
    version: str  # changes whenever it is written. It is no hash of the content
    file: Any  # None in a folder, where each would take a descriptor


class Bucket:
    """Names are relative to the URI. An object that does not exist is `remote_miss`."""

    def __init__(self, uri: Uri, timeout: float) -> None:
        self.uri, self._timeout = uri, timeout
        self._is_folder = uri.scheme == "file"

    def where(self, name: str) -> str:
        return f"{self.uri}/{name}" if name else str(self.uri)

    @property
    def endpoint(self) -> str:
        """The custom endpoint, known after the first request. It is empty for a cloud's own."""
        client = _opened.get((self.uri.whole, os.getpid(), False))
        return client.endpoint if client else ""

    def list(self, name: str) -> dict[str, ObjectInfo]:
        """List a folder. One that does not exist is empty."""

        def request() -> dict[str, ObjectInfo]:
            fs, path = self._locate(name)
            if self._is_folder and not os.path.isdir(path):
                return {}
            found = {
                info.path.removeprefix(path).lstrip("/"): ObjectInfo(
                    info.type == _arrow().FileType.Directory, info.size or 0, info.mtime_ns or 0
                )
                for info in fs.get_file_info(_arrow().FileSelector(path, allow_not_found=True))
            }
            # Any text can be an object's name, and must not lead outside a local folder.
            return {inner: entry for inner, entry in found.items() if not {"", ".", ".."} & set(inner.split("/"))}

        return self._ask(name, request)

    def open(self, names: Sequence[str]) -> Sequence[OpenObject]:
        def request(name: str) -> OpenObject:
            fs, path = self._locate(name)
            file = fs.open_input_file(path)
            if self._is_folder:
                with file:
                    return OpenObject(name, file.size(), _file_version(path), None)
            facts = file.metadata()
            version = [facts[fact].decode() for fact in _VERSIONS if facts.get(fact)]
            return OpenObject(name, file.size(), " ".join(version) or str(fs.get_file_info(path).mtime_ns), file)

        return self._ask_each(names, request)

    def read(self, objects: Iterable[OpenObject]) -> Generator[memoryview, None, None]:
        """Yield the objects' bytes in order, from ranges that are fetched in parallel. No piece spans two objects."""

        def request(source: OpenObject, offset: int) -> memoryview:
            length = min(PIECE_BYTES, source.size - offset)
            fs, path = self._locate(source.name)
            with fs.open_input_file(path) if source.file is None else contextlib.nullcontext(source.file) as file:
                data = file.read_at(length, offset)
            if len(data) != length:
                raise OSError(f"it ends before its {source.size:,} bytes")
            count_transfer("received", "remote", length)
            return memoryview(data)

        works = (
            functools.partial(self._retried, source.name, functools.partial(request, source, offset))
            for source in objects
            for offset in range(0, source.size, PIECE_BYTES)
        )
        return threads.imap("raywei-remote", works, _READS, self._timeout, self.uri)

    def read_small(self, names: Sequence[str]) -> Sequence[bytes | None]:
        """Read each object whole, or give None for one that does not exist."""

        def request(name: str) -> bytes | None:
            fs, path = self._locate(name)
            with contextlib.suppress(FileNotFoundError), fs.open_input_file(path) as file:
                return bytes(file.read(min(file.size(), files.MAX_JSON_BYTES + 1))) if file.size() else b""
            return None

        return self._ask_each(names, request)

    def write(self, name: str, send: Callable[[Callable[[bytes], bytes]], None]) -> None:
        """Upload an object. `send` passes each piece through its argument, and is called again on a retry.

        A failure may leave a part of the object, since pyarrow cannot abandon an upload.
        """

        def request() -> None:
            task, numbers = ProgressTask("Uploading"), itertools.count(1)

            def upload(piece: bytes) -> bytes:
                stream.write(piece)
                if next(numbers) % _WRITES == 0:  # or S3's client would queue the whole file in memory
                    stream.flush()
                count_transfer("sent", "remote", len(piece))
                task.advance()
                return piece

            with self._output(name) as stream:
                send(upload)

        call = threads.start("raywei-remote", functools.partial(self._retried, name, request))
        call.result_within(self._timeout, self.where(name))

    def write_small(self, contents: dict[str, bytes]) -> None:
        """Write each object atomically."""

        def request(name: str) -> None:
            draft = f"{name}.{files.new_id()}.partial" if self._is_folder else name
            with self._output(draft) as stream:
                stream.write(contents[name])
            if self._is_folder:
                os.replace(self._locate(draft)[1], path := self._locate(name)[1])
                files.sync_folder(os.path.dirname(path))

        self._ask_each([*contents], request)

    def remove_folder(self, name: str) -> None:
        """Remove a folder, ignoring failures."""

        def request() -> None:
            fs, path = self._locate(name)
            fs.delete_dir(path)

        with contextlib.suppress(HostWeightError, OSError):
            threads.start("raywei-remote", request).result_within(min(self._timeout, _ANSWER_SECONDS), self.where(name))

    @contextlib.contextmanager
    def _output(self, name: str) -> Iterator[Any]:
        fs, path = self._locate(name, writing=True)
        if self._is_folder:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with fs.open_output_stream(path, compression=None) as stream:
            yield stream
        if self._is_folder:
            with open(path, "rb") as written:
                os.fsync(written.fileno())
            files.sync_folder(os.path.dirname(path))

    def _locate(self, name: str, *, writing: bool = False) -> tuple[Any, str]:
        if (key := (self.uri.whole, os.getpid(), writing)) not in _opened:
            try:
                _opened[key] = _file_system(self.uri, writing)
            except (ValueError, NotImplementedError) as fault:
                raise bad_argument(f"{self.uri} cannot be opened: {self.uri.scrub(str(fault))}") from None
        fs, path, _ = _opened[key]
        return fs, f"{path.rstrip('/')}/{name}" if name else path

    def _ask(self, name: str, request: Callable[[], T]) -> T:
        return self._ask_each([name], lambda _: request())[0]

    def _ask_each(self, names: Sequence[str], request: Callable[[str], T]) -> Sequence[T]:
        works = (functools.partial(self._retried, name, functools.partial(request, name)) for name in names)
        return [*threads.imap("raywei-remote", works, _QUESTIONS, min(self._timeout, _ANSWER_SECONDS), self.uri)]

    def _retried(self, name: str, request: Callable[[], T]) -> T:
        pauses, deadline = iter(_PAUSES), Deadline(self._timeout)
        while True:
            try:
                return request()
            except (OSError, ValueError, NotImplementedError) as fault:
                if isinstance(fault, HostWeightError):
                    raise
                code, message = self._diagnose(name, fault)
            is_final = code in (FailureCode.REMOTE_MISS, FailureCode.REMOTE_AUTH_FAILED)
            pause = next(pauses, None)
            if is_final or pause is None or pause >= deadline.remaining:
                raise remote_error(code, message)  # here, where pyarrow's own words are not its context
            time.sleep(pause)

    def _diagnose(self, name: str, fault: Exception) -> tuple[FailureCode, str]:
        where, said = self.where(name), self.uri.scrub(str(fault) or repr(fault)).rstrip(".")
        if isinstance(fault, FileNotFoundError):
            return FailureCode.REMOTE_MISS, f"{where} does not exist."
        if isinstance(fault, PermissionError) or _DENIED.search(said):
            return FailureCode.REMOTE_AUTH_FAILED, f"{where} was refused: {said}. Check the keys and their rights."
        if isinstance(fault, TimeoutError) or _SLOW.search(said):
            return FailureCode.REMOTE_TIMEOUT, f"{where} stopped answering: {said}."
        return FailureCode.REMOTE_UNAVAILABLE, f"{where} is unavailable: {said}."


def _file_version(path: str) -> str:
    """Identify one version of a file for all nodes and clusters, which may have another file at that path."""
    status, kind = os.stat(path), mounts.filesystem_type(os.path.realpath(path))
    mounts.outwait_clock_tick(status)
    is_shared = mounts.is_network(kind) and mounts.has_true_stamps(kind, status.st_ctime_ns)
    place = kind if is_shared else f"{mounts.boot_id()} {status.st_dev}"
    return f"{place} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_system(uri: Uri, writing: bool) -> _Client:
    is_anonymous = uri.whole.startswith("s3://anonymous@")  # Serve LLM's spelling, which pyarrow knows only for GCS
    fs, path = _arrow().FileSystem.from_uri(uri.whole.replace("anonymous@", "", 1) if is_anonymous else uri.whole)
    _, parts = fs.__reduce__()  # the only way to learn what it made of the URI and the environment
    options = parts[0] if parts and isinstance(parts[0], dict) else {}
    if uri.scheme == "s3":
        # A read is retried here. An upload would start over, so its client retries each part.
        retries = _arrow().AwsStandardS3RetryStrategy(3 if writing else 1)
        silence = _ANSWER_SECONDS if writing else _SILENCE_SECONDS  # a server joins an upload's parts in silence
        limits = {"connect_timeout": _SILENCE_SECONDS, "request_timeout": silence, "retry_strategy": retries}
        fs = _arrow().S3FileSystem(**options | limits | {"anonymous": is_anonymous, "allow_delayed_open": True})
    return _Client(fs, path, str(options.get("endpoint_override") or ""))


def _arrow() -> Any:
    return importlib.import_module("pyarrow.fs")  # which takes a moment, and has no types
