"""Requests to the Hub, each bounded in time, with its refusals put into words."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from raywei.contracts import threads
from raywei.contracts.failures import HostWeightError, bad_source
from raywei.sources.hashing import GIT_SHA1, SHA256

T = TypeVar("T")
Token = str | bool | None
Listing = dict[str, tuple[str, int]]  # each file's digest and size, by path

RESOLVE_SECONDS = 10.0
LIST_SECONDS = 60.0


class Access(NamedTuple):
    """How the caller reaches the Hub, under huggingface_hub's names."""

    token: Token = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


class UnreachableError(Exception):
    """The Hub gave no answer, so what is cached has to do."""


def resolve_commit(repo: str, revision: str, access: Access) -> str:
    with _asking(repo, revision):
        import huggingface_hub as hub

        options: Any = {"revision": revision, "token": access.token, "cache_dir": access.cache_dir}
        return _within(RESOLVE_SECONDS, lambda: hub.HfApi().resolve_revision(repo, **options).resolved)


def list_files(repo: str, commit: str, token: Token) -> Listing:
    with _asking(repo, commit):
        import huggingface_hub as hub

        tree = _within(
            LIST_SECONDS, lambda: [*hub.HfApi().list_repo_tree(repo, recursive=True, revision=commit, token=token)]
        )
    listing = {}
    for entry in tree:
        if isinstance(entry, hub.RepoFile):
            digest = digest_of(entry.lfs.sha256 if entry.lfs else entry.blob_id)
            if digest is None:  # a gated model's digests are masked, and must not become a key
                raise _gated(repo)
            listing[entry.path] = digest, entry.size
    return listing


def download(repo: str, commit: str, path: str, access: Access, advance: Callable[[int], None]) -> str:
    """Fetch a file into the Hub's cache, unless it is there, and return its path."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            advance(int(n or 0))
            return super().update(n)

        def update_transfer(self, _: int) -> None:
            """Xet counts network bytes here, and would otherwise count them through `update` too."""
            advance(0)

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            pass

    try:
        with _asking(repo, commit):
            return str(hub.hf_hub_download(repo, path, revision=commit, tqdm_class=Bar, **access._asdict()))
    except UnreachableError as fault:
        raise bad_source(f"{repo}/{path} is not in the Hub's cache, and cannot be downloaded: {fault}.") from None


def own_token(token: Token) -> Token:
    """The token that this process would use, for work that another does on its behalf."""
    from huggingface_hub import get_token

    return get_token() or token if token in (None, True) else token


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.is_offline_mode()


def digest_of(name: str) -> str | None:
    """The digest that a blob's name stands for."""
    if not re.fullmatch(r"[0-9a-f]{64}|[0-9a-f]{40}", name):
        return None
    return f"{SHA256 if len(name) == 64 else GIT_SHA1}:{name}"


def _within(seconds: float, request: Callable[[], T]) -> T:
    """These requests take no time-out, so one that hangs is left behind on its thread."""
    pending = threads.start("raywei-hub", request)
    if not pending.wait(seconds):
        raise TimeoutError(f"no answer from the Hub in {seconds:.0f} s")
    return pending.result()


@contextlib.contextmanager
def _asking(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise _gated(repo) from None
    except errors.RevisionNotFoundError:
        raise bad_source(f"{repo} has no branch, tag or commit {revision!r} on the Hub.") from None
    except errors.RepositoryNotFoundError:
        raise bad_source(
            f"{repo} is neither a local path nor a model on the Hub. "
            "If it is private, pass a token or run `hf auth login`."
        ) from None
    except errors.HfHubHTTPError as fault:
        status = fault.response.status_code
        if status >= 500 or status == 429:
            raise UnreachableError(f"the Hub answered {status}") from None
        raise bad_source(
            f"The Hub refused {repo} at {revision!r} with HTTP {status}. Check the name, the revision and your token."
        ) from None
    except Exception as fault:
        if is_offline():
            raise UnreachableError("HF_HUB_OFFLINE is set") from None
        raise UnreachableError(" ".join(str(fault.__cause__ or fault).split()) or repr(fault)) from fault


def _gated(repo: str) -> HostWeightError:
    return bad_source(f"{repo} is gated. Ask for access on its Hub page, then pass a token or run `hf auth login`.")
