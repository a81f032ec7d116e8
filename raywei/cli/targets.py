"""Which domains and artifacts a command acts on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from raywei.admin import maintenance
from raywei.admin.domains import DomainRef, find_domains, on_domains
from raywei.cli import output
from raywei.cli.cluster import Reach, reaching
from raywei.cli.names import choose_model
from raywei.contracts.failures import bad_argument, unavailable
from raywei.settings import Settings
from raywei.store.domain import Domain
from raywei.store.keys import full_key, key_prefix
from raywei.store.roots import root_of

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(s|m|min|h|d|w)")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


class Targets:
    def __init__(self, reach: Reach, refs: list[DomainRef], problems: list[str], timeout: float) -> None:
        self._reach, self.refs, self.problems, self._timeout = reach, refs, problems, timeout
        self.mismatch: str | None = None  # why --model matches nothing, and what is nearest

    def call(self, function: Callable[[Domain], Any], extra_seconds: float = 0) -> dict[DomainRef, Any]:
        results, problems = on_domains(function, self.refs, self._timeout + extra_seconds)
        self.refs, self.problems = [*results], self.problems + problems  # so that a silent node is waited for once
        return results

    def rows(
        self, function: Callable[[Domain], list[maintenance.Row]], extra_seconds: float = 0
    ) -> list[maintenance.Row]:
        return [ref.to_dict() | row for ref, rows in self.call(function, extra_seconds).items() for row in rows]

    def choose(self, keys: list[str] | None, model: str | None, older_than: str | None) -> maintenance.ArtifactFilter:
        seconds = None if older_than is None else _seconds(older_than)
        choice = None
        if model is not None:  # decided once for all stores, or one that lacks the name would read it as a pattern
            choice, self.mismatch = choose_model(model, set().union(*self.call(maintenance.models).values()))
        prefixes = [*map(key_prefix, keys or ())]
        known = {key for sizes in self.call(maintenance.sizes).values() for key in sizes} if keys else set()
        for prefix in prefixes if self.problems else ():
            if not any(key.startswith(prefix) for key in known):
                message = f"No artifact's key begins with {prefix} where raywei could look. {self.problems[0]}"
                raise unavailable(message)
        return maintenance.ArtifactFilter(tuple(full_key(prefix, known) for prefix in prefixes), choice, seconds)

    def require_match(self, rows: list[maintenance.Row]) -> None:
        if not rows and not self.problems:
            why = self.mismatch or "No artifact matches. `raywei status` shows what there is."
            raise bad_argument(f"{why} {self.reached}")

    def summary(self, **more: object) -> dict[str, Any]:
        reached = {**self._reach._asdict(), "reached": [ref.to_dict() for ref in self.refs]}
        return {**reached, **more, "mismatch": self.mismatch, "problems": self.problems}

    @property
    def reached(self) -> str:
        """Say which stores answered, so that acting on too few does not pass for success."""
        stores = output.count(len(self.refs), "store")
        if not self._reach.cluster:
            return self._reach.only(f"this node ({stores})")
        hosts = output.count(len({ref.host for ref in self.refs}), "host")
        return f"Reached {stores} on {hosts} of the Ray cluster at {self._reach.cluster}."


@contextlib.contextmanager
def open_targets(settings: Settings, *, named_root: bool, local: bool, nodes: list[str] | None) -> Iterator[Targets]:
    """Join the cluster, and yield all of its domains, or those of the named root or nodes."""
    if local and nodes:
        raise bad_argument("Give --local or --node, not both.")
    root = root_of(settings)
    with reaching(settings.address) as reach:
        refs, problems = find_domains(root, cluster=not local)
        if named_root:
            refs = [ref for ref in refs if re.fullmatch(f"{re.escape(root)}(/numa[0-9]+)?", ref.root)]
        if nodes:
            for name in nodes:
                if not any(_is_on(ref, name) for ref in refs):
                    raise bad_argument(f"No store is on a node named {name!r}. `raywei status` shows hosts and ids.")
            refs = [ref for ref in refs if any(_is_on(ref, name) for name in nodes)]
        if not refs and not problems:
            output.notice(f"There is no store at {root} yet.")
        yield Targets(reach, refs, problems, settings.timeout_seconds)


def _is_on(ref: DomainRef, name: str) -> bool:
    return name == ref.host or (len(name) >= 4 and any(node.startswith(name) for node in ref.nodes))


def _seconds(text: str) -> float:
    # To systemd, 6M is six months.
    if text.strip().endswith("M") or not (match := _DURATION.fullmatch(text.strip().lower())):
        raise bad_argument(f"--older-than takes a time such as 90s, 30min, 12h, 7d or 2w, not {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]
