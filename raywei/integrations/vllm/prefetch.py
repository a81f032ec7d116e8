"""Reading a checkpoint on a replica's nodes before its swap. Whatever a vLLM worker does stops its engine meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from raywei.cluster import ray_private
from raywei.cluster.nodes import placed_on
from raywei.common import threads
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import unavailable
from raywei.integrations.vllm.options import EXTRA, Options
from raywei.runtime.shared_metadata import metadata_of
from raywei.runtime.stores import store_from
from raywei.sources.checkpoint import open_folder
from raywei.sources.folder import Folder
from raywei.sources.hub_api import Access
from raywei.sources.uris import Uri, as_source


class Pinned(NamedTuple):
    source: str
    fingerprint: str


class NodePrefetch:
    """One node's part. A bucket's downloads stay until `close`."""

    def __init__(self, engine_arguments: Mapping[str, Any]) -> None:
        self._settings = Options.split(engine_arguments.get(EXTRA) or {})[0].settings
        self._access = Access(engine_arguments.get("hf_token"), engine_arguments.get("download_dir"))
        self._folder: Folder | None = None

    def open(self, source: str) -> Pinned:
        """Resolve the source, and have this node learn its fingerprint and its small files."""
        work = threads.start("raywei-prefetch", lambda: self._open(source))
        return work.result_within(self._settings.timeout_seconds, str(as_source(source)))

    def fetch(self) -> None:
        work = threads.start("raywei-prefetch", lambda: self._checkpoint.folder.fetch(self._files))
        work.result_within(self._settings.timeout_seconds, self._checkpoint.label)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()
            self._folder = None

    def _open(self, given: str) -> Pinned:
        from raywei.integrations.compatibility import TOKENIZER_FILES
        from raywei.integrations.vllm.source import Source, checkpoint_in, require_weights

        store = None if self._settings.mode is RuntimeMode.DISABLED else store_from(self._settings)[1]
        source, metadata = Source.parse(given), metadata_of(store, self._settings.timeout_seconds)
        folder = open_folder(source.name, metadata, self._access, revision=source.revision)
        self.close()  # only now, or the same source would lose its downloads
        self._folder = folder
        require_weights(folder)
        self._checkpoint, index = checkpoint_in(folder)
        self._files = [*self._checkpoint.files, *index]
        folder.fetch([name for name in ("config.json", *TOKENIZER_FILES) if folder.has(name)])
        pinned = source.pinned(folder)
        return Pinned(
            pinned.name.whole if isinstance(pinned.name, Uri) else str(pinned), self._checkpoint.fingerprint()
        )


class CheckpointPrefetch:
    """Runs a `NodePrefetch` on each node of an engine: here in a thread, and elsewhere in an actor.

    The actors inherit the replica's environment, so they have its tokens and its cache folders.
    """

    def __init__(self, engine_arguments: Mapping[str, Any]) -> None:
        self._arguments = {name: engine_arguments.get(name) for name in (EXTRA, "hf_token", "download_dir")}
        self._here = NodePrefetch(self._arguments)
        self._actors: dict[str, Any] = {}

    async def open(self, source: str, nodes: Collection[str | None], seconds: float) -> Pinned:
        pinned = await asyncio.to_thread(self._here.open, source)
        for node in {node for node in nodes if node} - {ray_private.connected_node(), *self._actors}:
            await self._start_on(node, seconds)
        others = await asyncio.gather(*(actor.open.remote(pinned.source) for actor in self._actors.values()))
        if any(other != pinned for other in others):
            raise unavailable(f"Its nodes do not all see the same weights in {as_source(source)}.")
        return pinned

    async def fetch(self) -> None:
        elsewhere = (actor.fetch.remote() for actor in self._actors.values())
        await asyncio.gather(asyncio.to_thread(self._here.fetch), *elsewhere)

    async def close(self) -> None:
        actors, self._actors = self._actors, {}  # each ends with its handle
        await asyncio.to_thread(self._here.close)
        with contextlib.suppress(Exception):
            await asyncio.wait_for(asyncio.gather(*(actor.close.remote() for actor in actors.values())), 10)

    async def _start_on(self, node: str, seconds: float) -> None:
        import ray

        actor: Any = ray.remote(NodePrefetch).options(**placed_on(node)).remote(self._arguments)
        try:
            await asyncio.wait_for(actor.close.remote(), seconds)
        except asyncio.TimeoutError:
            raise unavailable(f"Node {node[:8]} started no process within {seconds:g} s.") from None
        self._actors[node] = actor
