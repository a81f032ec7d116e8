"""`raywei.compile_cache`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from typing_extensions import Self

from raywei.checkpoint.request import whole_number
from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.compiled.folders import FileInfo, Folders, is_triton_group
from raywei.compiled.generations import MOST_GENERATIONS, Generations
from raywei.compiled.producer import GenerationProducer, entries_of
from raywei.contracts.config import RuntimeMode, ValidationLevel
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.connection import join, joined
from raywei.runtime.fallback import failure_of
from raywei.runtime.runtime import HostWeightRuntime
from raywei.runtime.stores import store_from
from raywei.settings import Settings, compiler_folders, deep_gemm_folder, read_settings
from raywei.store.labels import write_label
from raywei.store.lease import HostWeightLease
from raywei.transfer import directory
from raywei.transfer.remote_store import RemoteStore

if TYPE_CHECKING:
    import torch

log = logging.getLogger("raywei")

_LIMITS = 8 << 30, 100_000  # bytes and files
_KERNELS = ("triton", "flashinfer", "flashinfer-cubins", "flashinfer-autotune")  # whose files name no device
_TRIES = 4  # against a bad generation, or against others who publish at the same time


def compile_cache(
    name: str,
    *,
    folders: Mapping[str, str | os.PathLike[str]] | None = None,
    device: torch.device | str | int | None = None,
    max_bytes: int = _LIMITS[0],
    max_files: int = _LIMITS[1],
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
) -> CompileCache:
    """A block that starts with what other nodes compiled under `name`, and publishes what it adds.

    It carries the caches of Inductor, Triton, vLLM, FlashInfer and DeepGEMM, and your own `folders`, by a label that
    is the same on every node. `device` is the one to compile for, by default the current one. The files are code,
    which will run here. A failure, in any mode, means compiling locally and one warning.
    """
    if not (isinstance(name, str) and name.strip()):
        raise bad_argument(f"A compile cache needs a name, not {name!r:.80}.")
    if not isinstance(folders, Mapping | None):
        raise bad_argument(f"folders must map labels to paths, not {folders!r:.80}.")
    roots = compiler_folders()
    for label, path in (folders or {}).items():
        if not (isinstance(label, str) and re.fullmatch(r"\w[\w.-]*", label)):
            raise bad_argument(f"A folder's label must be one plain word, not {label!r:.80}.")
        if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
            raise bad_argument(f"The folder {label} must be a path, not {path!r:.80}.")
        roots[label] = os.path.expanduser(path)
    limits = whole_number("max_bytes", max_bytes), whole_number("max_files", max_files)
    return CompileCache(name, roots, device, read_settings(root=root, mode=mode), limits)


class CompileCache:
    """Get one from `raywei.compile_cache`."""

    def __init__(
        self, name: str, roots: dict[str, str], device: object, settings: Settings, limits: tuple[int, int] = _LIMITS
    ) -> None:
        self.adopted_files = 0  # that were not here before
        self.generation = 0  # the latest that was adopted or published
        self._name, self._roots, self._folders = name, roots, Folders(roots)
        self._device, self._limits = device, limits
        own = {"carrier": "file", "validation": ValidationLevel.FULL_CHECKSUM, "remote_on_miss": "try"}
        unplaced = {"numa_prefault": False, "verify_numa_residency": False}  # its bytes are read once, to be copied
        self._settings = settings.model_copy(update=own | unplaced)
        self._before: dict[str, FileInfo] = {}
        self._taken = 0  # the highest number in use, by a bad generation too
        self._warned = False

    def __enter__(self) -> Self:
        self.adopt()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # an interrupted compiler may have left half a file
            self.publish()

    @property
    def identity(self) -> WeightArtifactIdentity | None:
        """The identity of the current `generation`, or None if there is none."""
        return self._generations.identity(self.generation) if self.generation else None

    @property
    def identities(self) -> list[WeightArtifactIdentity]:
        """Those of all its artifacts. On an accelerator, the kernels that suit any of its indexes are a second one."""
        caches = (self, vars(self).get("_kernels"))
        return [cache.identity for cache in caches if cache and cache.identity]

    @joined()
    def adopt(self) -> None:
        """Install the latest generation. Entering the block does it."""
        if self._settings.mode is not RuntimeMode.DISABLED:
            with self._forgiving("adopt"):
                self._before = self._folders.scan()
                if self._kernels:
                    self._kernels.adopt()
                    self.adopted_files += self._kernels.adopted_files
                    self._kernels.adopted_files = 0
                with self._latest() as lease:
                    self._install(lease)

    @joined()
    def publish(self) -> None:
        """Publish a new generation if files were added or changed. A server should call it once it is warm."""
        if self._settings.mode is not RuntimeMode.DISABLED:
            with self._forgiving("publish"):
                if self._kernels:
                    self._kernels.publish()
                for _ in range(_TRIES):
                    if not self._publish_once():
                        break

    def _publish_once(self) -> bool:
        """Publish the next generation. True if another process did so first, perhaps without these files."""
        apart = _KERNELS if self._kernels else ()
        now = {name: entry for name, entry in self._folders.scan().items() if name.partition("/")[0] not in apart}
        made = {name: entry for name, entry in now.items() if self._before.get(name) != entry}
        if not (made or (now and not self.generation)):
            return False
        with self._latest(everywhere=True) as earlier:
            known = entries_of(earlier)
            # The folders serve other programs too, whose files join only a first generation, and only if they fit.
            new = now if earlier is None and self._excess(now) is None else made
            new = {name: entry for name, entry in new.items() if self._is_news(name, entry, known, earlier)}
            if not new:
                return False
            if excess := self._excess(known | new):
                raise ValueError(excess)
            if self._taken >= MOST_GENERATIONS:
                raise ValueError(f"it has grown {MOST_GENERATIONS} times. Give it a new name")
            identity = self._generations.identity(number := self._taken + 1)
            resolution = self._runtime.resolve(
                identity, producer=GenerationProducer(identity, self._folders, new, earlier)
            )
        if resolution.lease is None:
            raise failure_of(resolution.report)
        with resolution.lease as lease:
            published = entries_of(lease)
        if max(self._generations.among(self._known_keys()), default=0) > number:
            return True  # its number may have been free only because a later generation had replaced that one
        self._settle_on(number)
        self._before |= {name: entry for name, entry in new.items() if published.get(name) == entry}
        return any(published.get(name) != entry for name, entry in new.items())

    def _is_news(self, name: str, entry: FileInfo, known: dict[str, FileInfo], lease: HostWeightLease | None) -> bool:
        if name not in known:
            return self._folders.is_settled(name)
        # Two nodes that compile the same kernel get unequal files, and neither is news. A table that grew is.
        if lease is None or name not in self._before or not self._folders.is_settled(name):
            return False
        return (
            entry.size != known[name].size
            or b"".join(self._folders.read(name, entry)) != lease.tensors[name].numpy().data
        )

    @contextlib.contextmanager
    def _latest(self, *, everywhere: bool = False) -> Iterator[HostWeightLease | None]:
        """Lease the latest generation. The remote store is asked only if need be, so a warm start does not wait."""
        join(self._settings)
        numbers = self._generations.among(keys := self._known_keys())
        if self._settings.remote and (everywhere or not numbers):
            numbers = self._generations.among(keys | self._remote_keys())
        self._taken = max([self._taken, *numbers])
        for number in numbers[:_TRIES]:
            resolution = self._runtime.resolve(self._generations.identity(number))
            if resolution.lease is not None:
                with resolution.lease as lease:
                    self._settle_on(number)
                    yield lease
                return
            self._warn("adopt", failure_of(resolution.report))
        yield None

    def _known_keys(self) -> set[str]:
        domain = self._store.domain
        keys = directory.stored_keys(domain.paths)
        if domain.node is not None:
            keys |= directory.keys_under(domain.paths.base)
        if node := ray_private.connected_node():
            with contextlib.suppress(KVError):
                later = self._generations.keys_after(max(self._generations.among(keys), default=0))
                keys |= {*itertools.islice(directory.advertised_among(later), _TRIES)}
                if not self._generations.among(keys):  # asking new nodes starts a process on each
                    directory.scan_nodes(domain, node, self._settings.timeout_seconds)
                    keys |= {*itertools.islice(directory.advertised_among(later), _TRIES)}
        return keys

    def _remote_keys(self) -> set[str]:
        try:
            return RemoteStore(self._settings.remote, self._settings.timeout_seconds).stored_keys()
        except HostWeightError as error:
            self._warn("import", error)
            return set()

    def _install(self, lease: HostWeightLease | None) -> None:
        entries = entries_of(lease)
        if excess := self._excess(entries):
            raise ValueError(excess)
        for name in entries:
            self._folders.require_inside(name)
        for name in sorted(entries.keys() - self._before.keys(), key=is_triton_group):  # a group after its files
            if lease and (added := self._folders.install(name, entries[name], lease.tensors[name].numpy().data)):
                self.adopted_files += 1
                self._before[name] = added

    def _settle_on(self, number: int) -> None:
        """Make `number` the current generation, and remove older ones that are not in use. It has all their files."""
        self.generation, self._taken = number, max(self._taken, number)
        # On adopting too, since its publisher may have been interrupted before it wrote the name.
        paths, identity = self._store.domain.paths, self._generations.identity(number)
        write_label(paths, identity, self._name, f"compile cache {number}", replace=False)
        for older in self._generations.among(directory.stored_keys(self._store.domain.paths)):
            if older < number:
                self._store.cleanup(self._generations.identity(older))

    def _excess(self, entries: Mapping[str, FileInfo]) -> str | None:
        amounts = sum(entry.size for entry in entries.values()), len(entries)
        for unit, amount, limit in zip(("bytes", "files"), amounts, self._limits, strict=True):
            if amount > limit:
                return f"it has {amount} {unit}, and max_{unit} is {limit}"
        return None

    @cached_property
    def _generations(self) -> Generations:
        return Generations(self._name, self._roots, self._device)

    @cached_property
    def _kernels(self) -> CompileCache | None:
        if self._generations.is_for_cpu:
            return None
        roots = {label: self._roots[label] for label in _KERNELS} | {"deep-gemm": deep_gemm_folder()}
        return _KernelCache(self._name, roots, self._device, self._settings, self._limits)

    @cached_property
    def _runtime(self) -> HostWeightRuntime:
        return HostWeightRuntime(*store_from(self._settings))

    @property
    def _store(self) -> ClusterStore:
        assert isinstance(self._runtime.store, ClusterStore)
        return self._runtime.store

    @contextlib.contextmanager
    def _forgiving(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            log.debug("A compile cache failed", exc_info=True)
            self._warn(verb, fault)

    def _warn(self, verb: str, fault: Exception) -> None:
        log.log(
            logging.INFO if self._warned else logging.WARNING,
            "raywei cannot %s the compile cache %s: %s",
            verb,
            self._name,
            fault,
        )
        self._warned = True


class _KernelCache(CompileCache):
    """The part of an accelerator's cache that one GPU can compile for all others of its kind."""

    @cached_property
    def _generations(self) -> Generations:
        return Generations(self._name, self._roots, self._device, for_any_index=True)

    @cached_property
    def _kernels(self) -> None:
        return None
