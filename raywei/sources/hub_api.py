"""Requests to the Hub: bounded in time, retried, and with refusals told apart from outages."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from raywei.common import threads
from raywei.common.deadline import Deadline
from raywei.common.progress import ProgressTask, show_waiting
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    ResolutionStage,
    bad_source,
    fail,
    remote_error,
    resource_limit,
)
from raywei.sources.hashing import GIT_SHA1, SHA256

T = TypeVar("T")
Token = str | bool | None
Listing = dict[str, tuple[str, int]]  # each file's digest and size, by path

RESOLVE_SECONDS = 10.0
LIST_SECONDS = 60.0
# No retry begins later than this after the first try. A node that can do without the answer gives up sooner.
RETRY_SECONDS, WARM_RETRY_SECONDS = 6.0, 0.5

_FIRST_PAUSE = 0.2
# The client builds each chunk of a plain HTTP download in fresh memory, and copies it twice. At its own 10 MiB, the
# page faults nearly double a download's CPU time. It has only a global for this, which changes nothing else.
_CHUNK_BYTES = 1 << 20
_HEADS = 8  # under way at a time
_jitter = random.SystemRandom()  # ranks seed the global generator alike, and would all retry at once


class Access(NamedTuple):
    """How the caller reaches the Hub, under huggingface_hub's names."""

    token: Token = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


def resolve_commit(repo: str, revision: str, token: Token, *, is_warm: bool) -> str:
    """Resolve a branch or tag. The client's own `resolve_revision` takes no time-out, and hides an outage."""

    def request() -> str:
        commit = _client().model_info(repo, revision=revision, token=token, timeout=RESOLVE_SECONDS).sha
        if not is_commit(commit or ""):
            raise ValueError("its answer names no commit")
        return str(commit)

    return _ask(repo, revision, functools.partial(_within, RESOLVE_SECONDS, request), is_warm=is_warm)


def list_files(repo: str, commit: str, token: Token, *, is_warm: bool) -> Listing:
    seconds = RESOLVE_SECONDS if is_warm else LIST_SECONDS  # the client retries this one itself, for over 20 s
    request = functools.partial(_within, seconds, functools.partial(_tree_or_siblings, repo, commit, token))
    listing = {}
    for path, (name, size) in _ask(repo, commit, request, is_warm=is_warm).items():
        if (digest := digest_of(name)) is None:  # a gated model's digests are masked, and must not become a key
            raise _gated(repo)
        listing[path] = digest, size
    return listing


def download(repo: str, commit: str, path: str, access: Access, advance: Callable[[int], None]) -> str:
    """Fetch a file into the Hub's cache, unless it is there, and return its path."""

    def request() -> str:
        from huggingface_hub import constants, hf_hub_download

        constants.DOWNLOAD_CHUNK_SIZE = min(constants.DOWNLOAD_CHUNK_SIZE, _CHUNK_BYTES)
        return str(hf_hub_download(repo, path, revision=commit, tqdm_class=_reporting_bar(advance), **access._asdict()))

    try:
        return _ask(repo, commit, request, is_warm=False, offline=offline_reason(access))
    except HostWeightError as error:
        if error.failure.code is not FailureCode.REMOTE_UNAVAILABLE:
            raise
        raise outage(f"{repo}/{path} cannot be downloaded. {error}") from None


def read_start(repo: str, commit: str, path: str, token: Token, length: int) -> bytes:
    """Read up to `length` bytes from the start of a file, in one try. Any failure is an OSError."""

    def request() -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # it is documented

        headers = build_hf_headers(token=token) | {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(repo, path, revision=commit)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=RESOLVE_SECONDS
        ) as answer:
            if answer.status_code != 206:  # a server that ignores the range would send the whole file
                raise OSError(f"it answered {answer.status_code}")
            return bytes(answer.read())

    try:
        return _within(RESOLVE_SECONDS, request)
    except Exception as fault:
        raise OSError(f"a part of {repo}/{path} cannot be read: {fault}") from None


def own_token(token: Token) -> Token:
    """The token that this process would use, for work that another does on its behalf."""
    from huggingface_hub import get_token

    return get_token() or token if token in (None, True) else token


def identity(token: Token) -> tuple[str, Token]:
    """Which Hub this process asks, and as whom. It imports the client, so that nobody waits for that in a request."""
    return _client().endpoint, own_token(token) or None


def offline_reason(access: Access) -> str | None:
    """Why the user does not want the Hub to be asked, if so."""
    from huggingface_hub import constants

    if access.local_files_only:
        return "local_files_only is set"
    return "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else None


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def digest_of(name: str) -> str | None:
    """The digest that a blob's name stands for."""
    if not re.fullmatch(r"[0-9a-f]{64}|[0-9a-f]{40}", name):
        return None
    return f"{SHA256 if len(name) == 64 else GIT_SHA1}:{name}"


def outage(message: str) -> HostWeightError:
    return remote_error(FailureCode.REMOTE_UNAVAILABLE, message)


def _tree_or_siblings(repo: str, commit: str, token: Token) -> dict[str, tuple[str, int]]:
    """Each file's blob name and size. Some mirrors have no tree API, but a model's description lists its files too."""
    from huggingface_hub import RepoFile, errors, get_hf_file_metadata, hf_hub_url

    try:
        tree = _client().list_repo_tree(repo, recursive=True, revision=commit, token=token)
        return {entry.path: _blob_of(entry) for entry in tree if isinstance(entry, RepoFile)}
    except (errors.HfHubHTTPError, ValueError) as fault:
        if isinstance(fault, errors.HfHubHTTPError) and _is_transient(fault.response.status_code):
            raise
    info = _client().model_info(repo, revision=commit, token=token, files_metadata=True, timeout=RESOLVE_SECONDS)
    if not info.siblings or info.sha != commit:
        raise outage(f"The Hub does not list the files of {repo}. If HF_ENDPOINT is a mirror, it needs the tree API.")

    def describe(file: Any) -> tuple[str, int]:
        if file.blob_id and file.size is not None:
            return _blob_of(file)
        found = get_hf_file_metadata(hf_hub_url(repo, file.rfilename, revision=commit), token=token)
        if not digest_of(found.etag or ""):
            raise outage(f"The Hub gives no checksum of {repo}/{file.rfilename}.")
        return str(found.etag), found.size or 0

    blobs = threads.for_each(info.siblings, lambda file, _: describe(file), _HEADS, ProgressTask("Listing"))
    return {file.rfilename: blob for file, blob in zip(info.siblings, blobs, strict=True)}


def _blob_of(file: Any) -> tuple[str, int]:
    return file.lfs.sha256 if file.lfs else file.blob_id, file.size


def _client() -> Any:
    from huggingface_hub import HfApi

    return HfApi()


def _reporting_bar(advance: Callable[[int], None]) -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or each of these classes would start a thread that never ends

        def update(self, n: float | None = 1) -> Any:
            advance(int(n or 0))
            return super().update(n)

        def update_transfer(self, _: int) -> None:
            """Xet counts network bytes here, and would otherwise count them through `update` too."""
            advance(0)

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            pass

    return Bar


def _within(seconds: float, request: Callable[[], T]) -> T:
    """Bound a request. The client's time-out covers neither a DNS lookup nor a slow trickle."""
    _client()  # whose import takes seconds on a busy machine
    pending = threads.start("raywei-hub", request)
    if not pending.wait(seconds):
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return pending.result()


def _ask(repo: str, revision: str, request: Callable[[], T], *, is_warm: bool, offline: str | None = None) -> T:
    """Make a request, with retries. A refusal by the Hub is bad input, and any other failure is retryable."""
    last_retry, pause = Deadline(WARM_RETRY_SECONDS if is_warm else RETRY_SECONDS), _FIRST_PAUSE
    while True:
        try:
            return request()
        except HostWeightError:
            raise
        except Exception as fault:
            if offline and not resource_limit(fault):
                raise bad_source(f"Not all of {repo} is in the Hub's cache, and {offline}.") from None
            cause, asked_pause = _transient_cause(repo, revision, fault)
        seconds = max(pause, asked_pause) * _jitter.uniform(1, 2)
        if seconds > last_retry.remaining:
            raise outage(f"The Hub is unavailable for {repo}: {cause}.")
        show_waiting()
        time.sleep(seconds)
        pause *= 2


def _transient_cause(repo: str, revision: str, fault: BaseException) -> tuple[str, float]:
    """Return what went wrong and the pause that the Hub asks for, or raise if a retry would not help."""
    from huggingface_hub import errors

    chain = [fault]  # the client wraps the first cause in errors of its own
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and isinstance(inner, Exception) and len(chain) < 8:
        chain.append(inner)
    for link in chain:
        if limit := resource_limit(link):
            raise limit from None
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk of the Hub's cache has no room for {repo}. Free some, or move it with HF_HUB_CACHE."
            raise fail(ResolutionStage.CAPACITY, FailureCode.ENOSPC, message, retryable=True) from None
    if isinstance(fault, errors.HFValidationError):
        raise bad_source(f"{repo} is neither a local path nor a valid Hub id.") from None
    answer = next((one for one in (fault, fault.__cause__) if isinstance(one, errors.HfHubHTTPError)), None)
    if answer is None:
        return " ".join(str(fault.__cause__ or fault).split()).rstrip(".") or repr(fault), 0
    status, asked_pause = answer.response.status_code, 0
    # Only files that the Hub has listed are asked for, so a missing one is the Hub's fault.
    if status < 500 and not _is_transient(status) and not isinstance(answer, errors.EntryNotFoundError):
        raise _refusal(repo, revision, answer) from None
    with contextlib.suppress(ValueError):
        asked_pause = min(int(answer.response.headers.get("Retry-After", 0)), 3600)
    return f"it answered {status}", asked_pause


def _is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def _refusal(repo: str, revision: str, answer: Any) -> HostWeightError:
    from huggingface_hub import errors

    if isinstance(answer, errors.GatedRepoError):
        return _gated(repo)
    if isinstance(answer, errors.RevisionNotFoundError):
        return bad_source(f"{repo} has no branch, tag or commit {revision!r} on the Hub.")
    if isinstance(answer, errors.RepositoryNotFoundError):
        return bad_source(
            f"{repo} is neither a local path nor a model on the Hub. "
            "If it is private, pass a token or run `hf auth login`."
        )
    status = answer.response.status_code
    return bad_source(
        f"The Hub refused {repo} at {revision!r} with HTTP {status}. Check the name, the revision and your token."
    )


def _gated(repo: str) -> HostWeightError:
    return bad_source(f"{repo} is gated. Ask for access on its Hub page, then pass a token or run `hf auth login`.")
