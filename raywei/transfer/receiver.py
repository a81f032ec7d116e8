"""Importing an artifact from another domain's coordinator, in pieces that travel through plasma."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Generator
from typing import Any

from raywei import metrics
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import SILENCE_SECONDS, CoordinatorClient, CoordinatorError
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_nodes, last_line
from raywei.common import threads
from raywei.common.deadline import result_of
from raywei.common.progress import ProgressTask
from raywei.consensus.environment import ProcessId, drive
from raywei.consensus.session import Session
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    error_for,
    remote_error,
)
from raywei.contracts.manifest import FileManifestEntry
from raywei.store.domain import Domain
from raywei.store.install import Installation
from raywei.store.received import ReceivedArtifact
from raywei.transfer import directory, tree
from raywei.transfer.sender import ArtifactDescription

log = logging.getLogger("raywei")

PROVIDER = "ray"

_PIECE_BYTES = 16 << 20
_IN_FLIGHT = 4
_STORE_FRACTION = 32  # a piece is at most this small a part of either object store
_AVOID_SECONDS = 120.0


def remote_miss(key: str) -> HostWeightFailure:
    """Return a failure, not an error, since callers keep it and a traceback would keep their leases alive."""
    return remote_error(FailureCode.REMOTE_MISS, f"No other node has {key[:12]}.").failure


def usable_holders(domain: Domain, key: str) -> dict[ProcessId, float]:
    """Return the other domains that advertise `key`, except the dead and those that have just failed this one."""
    # A holder with this very node and path is a store that was deleted, and not worth starting a coordinator for.
    here = (ray_private.connected_node(), domain.paths.root)
    others = {
        holder: stamp
        for holder, stamp in directory.holders(key).items()
        if holder.instance_id != domain.instance_id and (holder.node, holder.root) != here
    }
    if not others:
        return {}
    alive, failures = alive_nodes(), ray_kv.read([_failed_peer_key(domain, key, holder) for holder in others])
    return {
        holder: stamp
        for (holder, stamp), failed in zip(others.items(), failures, strict=True)
        # A new advertisement may be of a new copy.
        if holder.node in alive and not (failed and failed["advertised"] == stamp and time.time() < failed["until"])
    }


class PeerImport:
    """The elected importer's work. It implements `tree.Peers`, and the tree chooses the sender."""

    def __init__(self, session: Session, installation: Installation, idle_seconds: float) -> None:
        self._session, self._installation, self._idle_seconds = session, installation, idle_seconds
        self._domain, self._key, self._timeout = installation.domain, installation.wanted, installation.timeout
        self._failure = remote_miss(self._key)

    def write(self, _: Installation) -> None:
        if not drive(tree.fetch(self._session, self._key, self, self._timeout)):
            raise error_for(self._failure)

    async def holders(self) -> list[ProcessId]:
        return [*usable_holders(self._domain, self._key)]

    async def holds(self, peer: ProcessId) -> bool:
        return directory.holds(peer, self._key) and peer.node in alive_nodes()

    async def receive(self, peer: ProcessId) -> bool:
        nodes = alive_nodes()
        stamps = {(h.instance_id, h.node): stamp for h, stamp in usable_holders(self._domain, self._key).items()}
        if peer.node not in nodes or (stamp := stamps.get((peer.instance_id, peer.node))) is None:
            return False
        stores = (nodes[node].resources.get("object_store_memory", 0) for node in {peer.node, self._session.me.node})
        piece = max(1 << 20, min(_PIECE_BYTES, int(min(stores)) // _STORE_FRACTION))
        client = CoordinatorClient(peer.node, peer.root, peer.instance_id, self._idle_seconds)
        try:
            self._receive(peer, client, piece)
        except HostWeightError as error:
            self._installation.discard()
            if error.failure.stage is not ResolutionStage.REMOTE:
                raise  # this domain's own fault, which no other peer would mend
            if error.failure.code is FailureCode.REMOTE_ARTIFACT_INVALID:
                with contextlib.suppress(CoordinatorError):
                    client.call("suspect", self._key, timeout=self._timeout)
            message = f"Cannot import {self._key[:12]} from {peer.host}:{peer.root}: {error}"
            self._failure = remote_error(error.failure.code, message).failure
            log.log(logging.INFO if error.failure.code is FailureCode.REMOTE_MISS else logging.WARNING, "%s", message)
            # Or each of this domain's ranks would wait for the same dead peer in turn.
            with contextlib.suppress(KVError):
                ray_kv.put(
                    _failed_peer_key(self._domain, self._key, peer),
                    {"advertised": stamp, "until": time.time() + _AVOID_SECONDS},
                )
            return False
        return True

    def _receive(self, peer: ProcessId, client: CoordinatorClient, piece: int) -> None:
        described: ArtifactDescription = self._ask(client, "describe", self._key)
        folder, self._installation.label = self._installation.folder(self._key), described.label
        received = ReceivedArtifact(self._domain, self._key, folder, described.manifest, described.marker)
        self._installation.staged.append(received)
        entries = received.manifest.files
        size = sum(entry.size for entry in entries)
        with contextlib.closing(self._pieces(client, described.fingerprint, entries, piece)) as pieces:
            received.fill(pieces, PROVIDER, ProgressTask(f"Importing from {peer.host}", size))
        metrics.count_transfer("received", "peer", size)

    def _pieces(
        self, client: CoordinatorClient, fingerprint: str, entries: tuple[FileManifestEntry, ...], piece: int
    ) -> Generator[memoryview, None, None]:
        """Yield every file's bytes in order. Only a few pieces are in flight, so any artifact fits any object store."""
        works = (
            functools.partial(
                self._piece, client, fingerprint, (entry.file_name, offset, min(piece, entry.size - offset))
            )
            for entry in entries
            for offset in range(0, entry.size, piece)
        )
        return threads.imap("raywei-import", works, _IN_FLIGHT, math.inf, f"the coordinator {client.name}")

    def _piece(self, client: CoordinatorClient, fingerprint: str, span: tuple[str, int, int]) -> memoryview:
        from ray.exceptions import OwnerDiedError

        seconds, tries = min(self._timeout, SILENCE_SECONDS), 0
        while True:
            (ref,) = self._ask(client, "piece", self._key, fingerprint, *span)
            try:
                return memoryview(result_of(ref.future(), seconds)).cast("B")
            except TimeoutError:
                raise remote_error(
                    FailureCode.REMOTE_TIMEOUT, f"a piece did not arrive within {seconds:.3g} s."
                ) from None
            except Exception as fault:
                if not isinstance(fault, OwnerDiedError) or (tries := tries + 1) > 2:  # a coordinator restarts
                    raise remote_error(FailureCode.REMOTE_UNAVAILABLE, last_line(fault)) from None

    def _ask(self, client: CoordinatorClient, method: str, *arguments: object) -> Any:
        try:
            return client.call(method, *arguments, timeout=self._timeout)
        except CoordinatorError as fault:
            raise remote_error(FailureCode.REMOTE_UNAVAILABLE, f"{fault}.") from None
        except HostWeightError as error:  # whatever is wrong with the peer's copy, another peer may do better
            raise remote_error(FailureCode.REMOTE_MISS, str(error)) from None


def _failed_peer_key(domain: Domain, key: str, peer: ProcessId) -> str:
    return f"tree/{key}/{domain.instance_id}/failed.{peer.instance_id}.{peer.node}"
