"""Runs every command with `--json` on a busy one-node cluster, and describes the fields that they print."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import raywei
from raywei.cluster.connection import embedded_ray
from testkit.helpers import IDENTITY, OBJECT_STORE_BYTES, eventually, llama, producer, runtime, save, scripted
from testkit.peer import DictProducer, identity_of

# Their keys are data, and differ by artifact.
OPEN_OBJECTS = ("metadata", "details")


def describe(folder):
    """Maps `raywei COMMAND --json .a[].b` to the JSON type that the field had."""
    root, found = folder / "store", {}
    tensors, config = llama()
    model = save(folder / "model", tensors, config=config)
    variables = {"RAYWEI_ROOT": str(root), "RAYWEI_REMOTE": str(folder / "remote")}
    with (
        mock.patch.dict(os.environ, variables),
        embedded_ray(num_cpus=2, object_store_memory=OBJECT_STORE_BYTES, log_to_driver=False) as address,
    ):

        def run(name, *arguments, case=""):
            command = [sys.executable, "-m", "raywei.cli", name, *map(str, arguments), "--json"]
            done = subprocess.run(command, capture_output=True, env=os.environ | {"RAY_ADDRESS": address}, timeout=180)
            output, prefix = json.loads(done.stdout), f"raywei {name} --json{case} "
            found.update({prefix + path: {"type": kind} for path, kind in _fields(output)})
            found[prefix + "exit"] = {"code": done.returncode}
            return output

        run("prewarm", model, "--tp", 2, "--pin", "--push")
        slow = runtime(root).resolve(IDENTITY, producer=scripted(_write_slowly)).lease
        with slow, _unfinished_work(root):
            eventually(lambda: (status := run("status"))["elections"] and status["cohorts"])
        with raywei.load(IDENTITY):
            run("inspect", IDENTITY.key)
        run("ls")
        run("doctor")
        run("policy", "--max-store", "1GiB", "--max-artifact", "1GiB")
        run("push", "--all")
        run("verify")
        run("pin", IDENTITY.key)
        run("evict", "--all", "--dry-run")
        run("down")
        run("inspect", "not a key", case=" (bad input)")
    return found


def _write_slowly(writer):
    time.sleep(3)  # so that it counts as a slow start
    producer().write(writer)


@contextlib.contextmanager
def _unfinished_work(root):
    """An election whose producer waits, and a cohort that lacks a member."""
    identity, started, finish = identity_of(raywei, "unfinished"), threading.Event(), threading.Event()

    def write(writer):
        started.set()
        finish.wait()
        producer(identity=identity).write(writer)

    def member(rank):
        made = DictProducer(raywei, IDENTITY, {})
        return runtime(root).resolve(IDENTITY, producer=made, cohort=raywei.Cohort("pair", rank, 2))

    with ThreadPoolExecutor(3) as pool:
        calls = [
            pool.submit(runtime(root).resolve, identity, producer=scripted(write, identity)),
            pool.submit(member, 0),
        ]
        try:
            assert started.wait(60)
            yield
        finally:
            finish.set()
            calls.append(pool.submit(member, 1))
    for call in calls:
        call.result().lease.close()


def _fields(value, path=""):
    """A null says that the field exists, and nothing of its type."""
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    if value is not None:
        yield path or ".", kinds[type(value)]
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(OPEN_OBJECTS):
        for name, item in value.items():
            yield f"{path}.{name}?", "present"
            yield from _fields(item, f"{path}.{name}")
