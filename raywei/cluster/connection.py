"""Joining a Ray cluster by address, and starting a private one."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

from raywei.cluster import ray_private
from raywei.contracts.failures import bad_argument, unavailable
from raywei.settings import engine_address, engine_node

RUN_ON_A_NODE = "raywei must run on one of the cluster's nodes: use a Ray task, or `ray job submit`."

PROBE_SECONDS = 10.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def connect(address: str, probe_seconds: float = PROBE_SECONDS) -> None:
    """Join the cluster whose GCS is at `host:port`, from one of its nodes."""
    if address.startswith("ray://"):
        raise bad_argument(f"{address} is a Ray Client address, not a head's host:port. {RUN_ON_A_NODE}")
    host, _, port = address.rpartition(":")
    if not host or "/" in address or not port.isdecimal() or int(port) > 65535:
        raise bad_argument(f"{address!r} is not the host:port of a Ray head, such as 10.0.0.1:6379.")
    import ray

    node = engine_node() if address == engine_address() else None
    try:
        _probe(host.strip("[]"), int(port), probe_seconds)
        with _keeping_sigterm(), ray_private.outliving_the_head(), ray_private.preferring_node(node):
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as fault:
        message = f"Cannot join the Ray cluster at {address}: {fault}"
        raise unavailable(message) from fault


def disconnect() -> None:
    """Leave the cluster. Leases stay valid, those on plasma too."""
    with _keeping_sigterm():
        sys.modules["ray"].shutdown()


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restore the application's SIGTERM handler, which Ray replaces as it connects and resets as it leaves."""
    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(256)  # room for a struct sigaction
    handler = signal.getsignal(signal.SIGTERM)
    libc.sigaction(signal.SIGTERM, None, action)
    try:
        yield
    finally:
        if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        libc.sigaction(signal.SIGTERM, action, None)  # which, unlike Python's call, works in any thread


def _probe(host: str, port: int, seconds: float) -> None:
    """Check that a GCS answers there, since `ray.init` retries a dead or wrong address for many minutes."""
    with socket.create_connection((host, port), seconds) as connection:
        connection.sendall(_HTTP2_GREETING)
        with contextlib.suppress(ConnectionResetError):  # as a head with TLS may answer
            if connection.recv(1).decode("latin-1").strip("\0\x15"):  # neither a frame nor a TLS alert
                raise OSError("it is not a Ray head's port, which is usually 6379")


@contextlib.contextmanager
def embedded_ray(**options: Any) -> Iterator[str]:
    """Run a one-node Ray that listens on loopback only and contacts nothing, and yield its address.

    `options` go to `ray.init`. The library itself never calls this: the CLI, the examples and the tests do.
    """
    import ray

    with ray_private.loopback_only_start():
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **options)
    try:
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()
