"""`raywei.load`: one rank's tensors, from the cache or else the ordinary way."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from raywei.checkpoint.mesh import MeshRank
from raywei.checkpoint.one_pass import fingerprinted
from raywei.checkpoint.producer import CheckpointProducer
from raywei.checkpoint.request import CheckpointRequest, require_fit, whole_number, write_labels
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import CarrierChoice, RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.parallel import Parallel, tp_size_of
from raywei.contracts.protocols import WeightProducer
from raywei.contracts.reports import ResolutionOutcome, ResolutionReport
from raywei.contracts.text import brief
from raywei.memory.mapping import Backing
from raywei.runtime.cohort_member import subject_of
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of, fall_back
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import (
    allows_ordinary_load,
    report_bad_input,
    require_cohort,
    resolver_for,
)
from raywei.runtime.shared_metadata import metadata_of
from raywei.settings import Settings, read_settings
from raywei.store.labels import SourceName, has_label
from raywei.store.lease import HostWeightLease

if TYPE_CHECKING:
    import torch


@joined()
def load(
    source: str | os.PathLike[str] | WeightArtifactIdentity,
    *,
    dtype: str | torch.dtype | None = None,
    keep_dtype: str | Sequence[str] | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    tp_plan: Mapping[str, Any] | Literal["auto"] | None = None,
    parallel: Parallel | None = None,
    rank: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
) -> HostWeightLease:
    """Lease one rank's tensors of a checkpoint: a Hub id, or a folder or one file, here or at a URI.

    Call it in the process that will use the tensors. The first caller in a cluster converts and splits the
    checkpoint for all ranks; the others wait for it, import their part if need be, and map it.
    `source` may also be the identity of an artifact that some node has; there is then no ordinary load.
    `parallel` and a global `rank`, which a `cohort` can also bring, stand for `tp_size` and `tp_rank`.
    They can also ask for pipeline stages, expert parallelism and HSDP shards. Tensors keep the checkpoint's names.
    `keep_dtype` has patterns for the tensors and modules that `dtype` must leave as they were saved.

    In `preferred` mode, the default, a failure of the cache ends in a private copy and one warning. In
    `required` mode it raises HostWeightError. Bad input raises in both, and is also a ValueError.
    The members of a `cohort` all get leases, or all fall back, or all raise.
    """

    def check() -> tuple[CheckpointRequest | WeightArtifactIdentity, MeshRank]:
        if isinstance(source, WeightArtifactIdentity):
            options = (dtype, keep_dtype, tp_plan, parallel, rank, revision, subfolder, variant)
            if (tp_size, tp_rank) != (1, 0) or any(option is not None for option in options):
                raise bad_argument(
                    "An identity names one rank's finished tensors, so it takes no dtype, TP or revision."
                )
            return source, MeshRank(0, 0, 0, 0)
        layout, place = _global_rank(tp_size, tp_rank, parallel, rank, cohort)
        where = revision, subfolder, variant
        request = CheckpointRequest(source, dtype, tp_size, tp_plan, *where, token, layout, keep_dtype)
        size = request.tp_size
        if layout is None and not 0 <= place < size:
            raise bad_argument(f"tp_rank must be from 0 to {size - 1} when tp_size is {size}, not {place}.")
        return request, request.mesh.rank_of(place)

    require_cohort(cohort)
    try:
        loading = _CheckpointLoad(read_settings(root=root, mode=mode, carrier=carrier), cohort, *check())
    except HostWeightError as error:
        report_bad_input(cohort, error, root, mode)
        raise
    try:
        return loading.run()
    finally:
        loading.close()


def _global_rank(
    tp_size: int, tp_rank: int, parallel: Parallel | None, rank: int | None, cohort: Cohort | None
) -> tuple[Parallel | None, int]:
    if cohort is not None and cohort.parallel is not None:
        if parallel not in (None, cohort.parallel) or rank not in (None, cohort.rank):
            raise bad_argument("parallel and rank differ from the cohort's own. Give them in one place.")
        parallel, rank = cohort.parallel, cohort.rank
    if parallel is None:
        if rank is not None:
            raise bad_argument("rank goes with parallel. With tp_size, give tp_rank.")
        return None, whole_number("tp_rank", tp_rank)
    tp_size_of(parallel, tp_size)
    if rank is None:
        rank = cohort.rank if cohort is not None and cohort.size == parallel.world_size else None
    if rank is None and parallel.world_size > 1:
        raise bad_argument(f"parallel needs rank, this process's place among its {parallel.world_size} ranks.")
    rank = 0 if rank is None else whole_number("rank", rank)
    place = parallel.layout(rank).tensor_parallel_rank
    if tp_rank not in (0, place):
        raise bad_argument(f"tp_rank is {brief(tp_rank)}, but rank {rank} of this Parallel is TP rank {place}.")
    return parallel, rank


class _CheckpointLoad:
    def __init__(
        self,
        settings: Settings,
        cohort: Cohort | None,
        wanted: CheckpointRequest | WeightArtifactIdentity,
        rank: MeshRank,
    ) -> None:
        self._settings, self._wanted, self._rank = settings, wanted, rank
        self._resolver = resolver_for(settings, cohort, "load")
        self._producer: CheckpointProducer | None = None
        self._revisions: dict[str, str] = {}
        self._maker: WeightProducer | None = None  # `_producer`, or what it has produced ahead
        self._drafts = contextlib.ExitStack()

    def run(self) -> HostWeightLease:
        resolver, wanted = self._resolver, self._wanted
        if self._settings.mode is RuntimeMode.DISABLED:
            if not isinstance(wanted, CheckpointRequest):
                raise bad_argument("An identity can be loaded only from the cache, and the mode is disabled.")
            return self._fall_back(resolver.attempts.conclude(None).report)
        if not isinstance(wanted, CheckpointRequest):  # which has no ordinary load
            resolver.attempts.falls_back = lambda _: False
        with self._drafts:
            resolution = resolver.resolve(
                wanted.subject if isinstance(wanted, CheckpointRequest) else subject_of(wanted), self._make_request
            )
        self._adopt(resolver.revisions)
        if resolution.lease is None:
            return self._fall_back(resolution.report)
        if self._producer and resolver.store:
            require_fit(self._producer, resolution.lease)
            paths, outcome = resolver.store.domain.paths, resolution.report.outcome
            source = SourceName(self._producer.checkpoint.label, self._producer.checkpoint.commit)
            if outcome is not ResolutionOutcome.LOCAL_HIT or not has_label(paths, resolution.lease.identity, source):
                write_labels(paths, self._producer, replace=outcome is ResolutionOutcome.LOCAL_PRODUCTION)
            self._producer.warn_of_narrowing(is_cold=outcome is not ResolutionOutcome.LOCAL_HIT)
        return resolution.lease

    def close(self) -> None:
        if self._producer is not None:
            self._producer.checkpoint.folder.close()

    def _make_request(self, revisions: dict[str, str]) -> ResolveRequest:
        config, store = self._resolver.open()
        if not isinstance(self._wanted, CheckpointRequest):
            return ResolveRequest(config, store, self._wanted, None)
        self._adopt(revisions)
        producer = self._open_source(self._wanted)
        maker = self._maker = self._maker or self._drafts.enter_context(fingerprinted(producer, config, store))
        identity, sizes = producer.identity(self._rank), producer.mesh.sizes
        shared_config = {"tp_size": sizes.tp, "pipeline_parallel_size": sizes.pipeline}
        shared_config |= {"the expert-parallel size": sizes.experts, "hsdp_shard_size": sizes.hsdp}
        request = ResolveRequest(
            config, store, identity, maker, shared_config=shared_config, revisions=self._wanted.revisions(producer)
        )
        request.source = SourceName(producer.checkpoint.label, producer.checkpoint.commit)
        if producer.mesh.size > 1:  # ranks that split nothing may each have a checkpoint of their own
            rules = producer.split.encoded
            request.shared_config |= {
                "the checkpoint's fingerprint": identity.source.fingerprint[:16],
                "dtype": identity.representation.dtype,
                "keep_dtype": identity.representation.metadata.to_value().get("keep_dtype", []),
                "tp_plan": hashlib.sha256(rules).hexdigest()[:16] if b'"derived"' in rules else rules.decode(),
            }
        return request

    def _adopt(self, revisions: dict[str, str]) -> None:
        self._revisions = revisions
        if self._producer and isinstance(self._wanted, CheckpointRequest):
            own = self._wanted.revisions(self._producer)
            if any(revisions.get(name, commit) != commit for name, commit in own.items()):
                self._producer = self._maker = None

    def _open_source(self, request: CheckpointRequest) -> CheckpointProducer:
        if self._producer is None:
            store = self._resolver.store
            metadata = metadata_of(store, self._settings.timeout_seconds)
            self._producer = request.at_revisions(self._revisions).producer(metadata, store.domain if store else None)
        return self._producer

    def _fall_back(self, report: ResolutionReport) -> HostWeightLease:
        if not isinstance(request := self._wanted, CheckpointRequest):
            raise failure_of(report)
        tensors, report, reason = fall_back(
            report,
            lambda failure: self._settings.mode is not RuntimeMode.REQUIRED and allows_ordinary_load(failure),
            lambda: self._open_source(request).checkpoint.label,
            lambda: self._open_source(request).load_privately(self._rank),
        )
        self._open_source(request).warn_of_narrowing(is_cold=False)
        lease = HostWeightLease(tensors, Backing("private", [], reason), None)
        lease.report = report
        return lease
