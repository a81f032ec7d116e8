"""Finding the Ray cluster for a command, and saying which it is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from raywei.cli import output

_EMBEDDED_STORE_BYTES = 80 << 20  # Ray's least; nothing is staged in it


class Reach(NamedTuple):
    """The cluster that a command joined, or else the head that it found and that did not answer."""

    cluster: str | None = None
    silent_head: str | None = None

    def only(self, what: str) -> str:
        """Say why a command with no cluster got no further than `what`."""
        head = self.silent_head
        why = f"the Ray head at {head} does not answer" if head else "no Ray cluster was found"
        return f"Reached only {what}, since {why}."


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[str | None]:
    """Join the cluster that was named, or else the one that `ray.init()` would. Yield its address, if any.

    Print results after the block. Inside it, standard output is diverted, because Ray reports lost nodes there.
    """
    with reaching(address) as reach:
        yield reach.cluster


@contextlib.contextmanager
def reaching(address: str | None) -> Iterator[Reach]:
    """As `joined`, for a command whose result says what it reached."""
    with contextlib.redirect_stdout(sys.stderr), _joined(address) as reach:
        yield reach


@contextlib.contextmanager
def _joined(address: str | None) -> Iterator[Reach]:
    from raywei.cluster import connection, ray_private
    from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
    from raywei.settings import ray_address

    named = address or ray_address()
    found = ray_private.default_address() if named in (None, "auto") else named
    if named == "auto" and found is None:
        raise fail(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, "No running Ray cluster was found.")
    if found is None or found == "local":
        yield Reach()
        return
    try:
        connection.connect(found)
    except HostWeightError:
        if named:
            raise
        output.notice(f"The last Ray cluster that was started here, at {found}, does not answer.")
        yield Reach(silent_head=found)
        return
    import ray

    output.notice(f"Using the Ray cluster at {found}.")
    try:
        yield Reach(found)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def reaching_or_embedded(address: str | None) -> Iterator[Reach]:
    from raywei.cluster import connection
    from raywei.cluster.nodes import last_line

    with reaching(address) as reach:
        if reach.cluster:
            yield reach
            return
        output.notice("No Ray cluster found. Using an embedded one, on loopback, until this command ends.")
        with contextlib.ExitStack() as stack:
            try:
                options = {"num_cpus": 1, "object_store_memory": _EMBEDDED_STORE_BYTES, "log_to_driver": False}
                stack.enter_context(connection.embedded_ray(**options))
            except Exception as fault:
                output.notice(f"It did not start, so this node's store is used directly: {last_line(fault)}")
            yield reach
