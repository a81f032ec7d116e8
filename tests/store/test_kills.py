"""SIGKILL before each call that may change a file, for each way in which an artifact is published."""

import dataclasses
import gc
import itertools
import os
import signal
import sys
import threading

import pytest

import raywei
from raywei.common.progress import ProgressTask
from raywei.store import eviction, files
from raywei.store.domain import change_policy, read_domain
from raywei.store.install import Installation
from raywei.store.liveness import LivenessFile
from raywei.store.production import Production
from raywei.store.received import ReceivedArtifact
from testkit.helpers import (
    FULL,
    assert_same,
    exit_code,
    fork,
    leftovers,
    overwrite,
    producer,
    publish,
    published,
    runtime,
    weights,
)
from testkit.peer import identity_of
from tests.store.test_production import IMPATIENT, RANKS, Bundle

# Listed this way round, so that a call which raywei takes up later is a step too.
HARMLESS = {
    *"stat lstat fstat statvfs listdir scandir readlink pread preadv close flock fcntl".split(),
    *"fspath _path_normpath getpid geteuid urandom".split(),
}


def die_at(step):
    steps = itertools.count()

    def watch(frame, event, called):
        is_step = event == "c_call" and called.__module__ in ("posix", "fcntl") and called.__name__ not in HARMLESS
        if is_step and (frame.f_code.co_name, called) != ("sync_folder", os.open) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    gc.disable()  # which would copy the parent's heap
    threading.setprofile(watch)
    sys.setprofile(watch)


def in_a_new_root(root):
    return lambda: publish(root, identity=RANKS[0])


def over_an_invalid_one(root):
    overwrite(publish(root, identity=RANKS[0]) / "manifest.json", 0, b"?")
    return lambda: publish(root, identity=RANKS[0])


def as_an_elected_bundle(root):
    domain, pair = runtime(root).store.domain, Bundle(written=RANKS[:2])
    pair.spec = dataclasses.replace(pair.spec, outputs=tuple(RANKS[:2]))

    def produce():
        with LivenessFile(domain.paths.sessions, "ticket", {}, inheritable=False) as session:
            production = Production(domain, RANKS[0], pair, 1)
            installation = Installation(domain, production.wanted, 1, production.keys, session.name)
            installation.prepare()
            production.write(installation)
            installation.commit()

    return produce


def as_an_import_that_evicts(root):
    source, key = publish(root.with_name("peer"), identity=RANKS[0]), RANKS[0].key
    publish(root, identity=identity_of(raywei, "old"))
    domain = change_policy(
        read_domain(str(root)), {"eviction": "lru", "max_store_bytes": files.tree_size(str(root)) + 999}
    )
    manifest, marker, data = (
        source.joinpath(name).read_bytes() for name in ("manifest.json", "READY.json", "model.safetensors")
    )

    def receive():
        with LivenessFile(domain.paths.sessions, "ticket", {}, inheritable=False) as session:
            installation = Installation(domain, key, 1, session_id=session.name)
            installation.prepare()
            installation.staged.append(
                received := ReceivedArtifact(domain, key, installation.folder(key), manifest, marker)
            )
            received.fill(iter([memoryview(data)]), "ray", ProgressTask("Importing"))
            installation.commit()
        assert published(root) == [key]

    return receive


@pytest.mark.parametrize("way", [in_a_new_root, over_an_invalid_one, as_an_elected_bundle, as_an_import_that_evicts])
def test_a_kill_at_any_step_leaves_an_artifact_whole_or_absent_and_nothing_else(tmp_path, way, monkeypatch):
    monkeypatch.setattr(files, "ABANDONED_SECONDS", -1)
    monkeypatch.setattr("raywei.store.leftovers.SWEEP_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", os.isatty)  # still a step, but one that no kill can tell from the slow one
    for step in itertools.count():
        work = way(root := tmp_path / str(step) / "store")
        code = exit_code(fork(lambda: (die_at(step), work())))  # noqa: B023

        if root.joinpath("domain-policy.json").exists():
            change_policy(read_domain(str(root)), {"max_store_bytes": None})
        after = runtime(root, integrity=raywei.IntegrityPolicy(FULL), **IMPATIENT)
        eviction.sweep_abandoned(after.store.domain)
        records = [*root.glob("raywei/tickets/*"), *root.glob("raywei/leases/*")]
        assert [*leftovers(root), *root.rglob("*.partial"), *records] == [], step
        found = [after.resolve(identity).lease for identity in RANKS[: 2 if way is as_an_elected_bundle else 1]]
        assert found[0] or code == -signal.SIGKILL
        for rank, lease in enumerate(found):
            assert_same(
                (lease or after.resolve(RANKS[rank], producer=producer(weights(rank), RANKS[rank])).lease).tensors,
                weights(rank),
            )
        del found, lease
        if code != -signal.SIGKILL:
            break
    assert (code, step > 40) == (0, True)
