"""Logging raywei's calls to the GCS, and the tasks and actors that it starts, in every process of a local cluster."""

import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import ray

from raywei.cluster import ray_private
from raywei.cluster.kv import RayKVStore

_AT_START = """
import sys
if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[:3]):
    from testkit.call_log import install
    sys.call_log = install({path!r})
"""


def install(path):
    """Each line has the node's folder, "gcs" or "task", and what was asked. Closing the result undoes it."""
    stack, node = contextlib.ExitStack(), Path(os.environ.get("RAYWEI_ROOT", "")).parent.name

    def log(owner, name, kind, subject):
        @functools.wraps(real := getattr(owner, name))
        def logged(*arguments, **options):
            if not options.get("get_if_exists"):  # which calls itself, if there is no such actor
                with open(path, "a") as file:
                    file.write(f"{node}\t{kind}\t{name} {hash(repr(arguments[subject]))}\n")
            return real(*arguments, **options)

        stack.enter_context(mock.patch.object(owner, name, logged))

    for name in ("_read", "_put", "_delete", "_keys"):
        log(RayKVStore, name, "gcs", slice(1, 2))
    for name in ("live_node_infos", "has_autoscaler_v2", "has_launching_autoscaler_v1"):
        log(ray_private, name, "gcs", slice(1))
    for name in ("nodes", "get_actor"):
        log(ray, name, "gcs", slice(1))
    for kind in (ray.remote_function.RemoteFunction, ray.actor.ActorClass):
        log(kind, "_remote", "task", slice(0))
    return stack


@contextlib.contextmanager
def logging_calls(folder):
    """Start the cluster inside this block. It yields a function that returns the new lines, split."""
    (path := folder / "calls").touch()
    (folder / "sitecustomize.py").write_text(_AT_START.format(path=str(path)))
    variables = {"PYTHONPATH": f"{folder}:{Path(__file__).parent.parent}", "PYTHONHASHSEED": "0"}
    with mock.patch.dict(os.environ, variables), install(path), open(path) as lines:
        yield lambda: [line.split("\t") for line in lines]
