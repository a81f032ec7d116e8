"""The NUMA domains of one root: each is a store in a folder `numa<node>` of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator

from raywei.common.progress import ProgressTask
from raywei.contracts.config import StorageDomainPolicy, StorageScope
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.memory.mapping import Backing
from raywei.numa import binding, placement, syscalls, topology
from raywei.numa.placement import Span
from raywei.store import files, locks
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain, read_domain
from raywei.store.roots import stores_in

log = logging.getLogger("raywei")

_NAMED = re.compile(r"(?:(?:numa|node|socket)[-_]?)?([0-9]{1,4})", re.IGNORECASE)


def on_own_node(policy: StorageDomainPolicy, named: int | None) -> StorageDomainPolicy:
    """Return the policy of the NUMA domain that this process uses. `domain_id`, else `named`, may choose the node."""
    if policy.scope is not StorageScope.NUMA:
        return policy
    if policy.domain_id not in ("node", "numa"):
        if not (match := _NAMED.fullmatch(policy.domain_id)):
            raise bad_argument(
                f"With scope=numa, domain_id names a NUMA node, such as numa1, not {policy.domain_id!r}."
            )
        named = int(match[1])
    node = binding.own_node(named)
    _warn_once(node)
    return dataclasses.replace(policy, root=policy.root / f"numa{node}", domain_id=f"numa{node}")


def siblings(domain: Domain) -> Iterator[Domain]:
    """Yield the root's other NUMA domains, and the node-wide store that it may have from before."""
    for root in stores_in(domain.paths.base) if domain.node is not None else ():
        if root != domain.paths.root:
            with contextlib.suppress(HostWeightError):
                yield read_domain(root, trusted_only=domain.trusted_only)


@contextlib.contextmanager
def spans_of(artifact: Artifact) -> Iterator[list[Span]]:
    with contextlib.ExitStack() as stack:
        yield [
            Span(stack.enter_context(open(f"{artifact.folder}/{name}", "rb", buffering=0)).fileno(), 0, size)
            for name, size in artifact.scan.payloads.items()
        ]


def prefault(domain: Domain, artifact: Artifact, timeout: float) -> None:
    """Bring the files into the domain's memory. Call it before touching them: a mapped page cannot be moved."""
    node, paths = domain.node, domain.paths
    assert node is not None

    def is_placed(spans: list[Span]) -> bool:
        try:
            found = placement.sample(spans, node)
        except OSError:  # this process may not ask, and so would place them for ever
            return False
        return found.resident == found.taken and not found.is_misplaced

    files.make_folder(paths.numa_locks)
    # One at a time, even to look, or two ranks would each keep the other from moving a page.
    with (
        spans_of(artifact) as spans,
        locks.acquire(f"{paths.numa_locks}/{artifact.key}.{node}", exclusive=True, timeout=timeout) as lock,
    ):
        if not is_placed(spans):
            task = ProgressTask(f"Placing on NUMA node {node}", artifact.size)
            for span in spans:
                placement.place_cached(span, node, task, lock.touch)


def require_local(domain: Domain, key: str, backing: Backing) -> None:
    node = domain.node
    assert node is not None
    try:
        found = placement.sample_mapped([(region.address, region.length) for region in backing.regions], node)
    except OSError:
        message = f"verify_numa_residency cannot tell where pages lie: {syscalls.obstacle(node)}."
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.UNSUPPORTED, message) from None
    if found.is_misplaced:
        cause = syscalls.obstacle(node) or "the node is full, or another process maps them where they are"
        cause = cause if domain.prefault or backing.carrier == "plasma" else "numa_prefault is off"
        message = f"Only {found.share:.1%} of the pages of {key[:12]} lie on NUMA node {node}: {cause}."
        raise fail(ResolutionStage.DOMAIN, FailureCode.NUMA_PLACEMENT_INVALID, message, retryable=True)


def count(base: str) -> int:
    """How many NUMA domains share this node's object store."""
    return max(len(topology.rank_nodes()), sum(root != base for root in stores_in(base)))


@functools.cache
def _warn_once(node: int) -> None:
    if obstacle := syscalls.obstacle(node):
        log.warning("raywei cannot be sure that the weights of domain numa%d lie on that node: %s.", node, obstacle)
