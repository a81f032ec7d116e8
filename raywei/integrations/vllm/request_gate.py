"""Holding a replica's new requests while its weights change. vLLM's own pauses reject them, or mix two versions."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any

from raywei.contracts.failures import unavailable

AsgiApp = Callable[[MutableMapping[str, Any], Any, Any], Awaitable[None]]


class RequestGate:
    """Lets any number of requests run, or one swap. It belongs to one event loop."""

    def __init__(self) -> None:
        self._running, self._refusal = 0, ""
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._idle.set()

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        while not self._open.is_set():  # the next swap may have closed it before this request woke
            await self._open.wait()
        if self._refusal:
            raise unavailable(self._refusal)
        self._running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    @contextlib.asynccontextmanager
    async def closed(self, drain_seconds: float) -> AsyncIterator[None]:
        """Hold new requests, and enter the block once the running ones have finished. One caller at a time."""
        self._open.clear()
        try:
            try:
                await asyncio.wait_for(self._idle.wait(), drain_seconds)
            except asyncio.TimeoutError:
                message = f"{self._running} of its requests did not finish within {drain_seconds:g} s."
                raise unavailable(f"{message} Give the rollout more drain seconds.") from None
            yield
        finally:
            self._open.set()

    def refuse(self, reason: str) -> None:
        """Fail the held requests, and all later ones."""
        self._refusal = reason

    def around_stream(self, method: Callable[..., AsyncGenerator[Any, None]]) -> Callable[..., Any]:
        """Wrap an engine's method, so that it counts as a request until its last item."""

        @functools.wraps(method)
        async def stream(*arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
            async with self.request(), contextlib.aclosing(method(*arguments, **options)) as items:
                async for item in items:
                    yield item

        return stream

    def around_app(self, app: AsgiApp) -> AsgiApp:
        """ASGI middleware. A GET runs no model, and may be a health check."""

        async def call(scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
            if scope["type"] == "lifespan" or scope.get("method") == "GET":
                await app(scope, receive, send)
            else:
                async with self.request():
                    await app(scope, receive, send)

        return call
