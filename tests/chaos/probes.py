"""Instruments for each process of the campaign's cluster. They are patched in, so raywei has no hook for them.

They log productions and the moves of artifacts, note what a lease maps, and fail a call to the GCS on request.
The log is one file outside the small disks, so it outlasts kills. Nothing here imports torch: coordinators load it.
"""

import contextlib
import functools
import json
import os
import time
import types
import uuid
from pathlib import Path

import ray

from raywei.carriers import plasma
from raywei.checkpoint import streaming
from raywei.cluster import ray_private
from raywei.consensus.round import Round
from raywei.store import early_lease, pieces, unpersisted
from raywei.store.artifact import Artifact
from raywei.store.filesystem import FilesystemStore
from raywei.store.install import Installation
from raywei.store.persistence import SealedDraft
from raywei.store.production import Production
from raywei.transfer.sender import Sender
from tests.chaos import history
from tests.chaos.plants import PLANTS

FOLDER, PLANT = "CHAOS_FOLDER", "CHAOS_PLANT"  # variables
GCS_CALLS = ("internal_kv_multi_get", "internal_kv_put", "internal_kv_del", "internal_kv_keys", "nodes")

_PERSISTENCE_SECONDS = 0.2  # a small artifact would be on disk before a fault could find it on its way

# Of the job that this process is doing, if it is a rank.
current = types.SimpleNamespace(job=None, round=None, lease=None, regions=(), hashed=None, plasma=None, draft=None)


def install():
    # So that an artifact of under 2 MiB has several files, and a file several segments and pieces.
    assert min(streaming.FILE_BYTES, plasma.SEGMENT_BYTES, pieces.PIECE_BYTES) > 0
    streaming.FILE_BYTES, plasma.SEGMENT_BYTES, pieces.PIECE_BYTES = 256 << 10, 512 << 10, 256 << 10
    wrap(Production, "_run", _run)
    wrap(Production, "write", _write)
    wrap(Production, "write_in_cohort", _write)
    wrap(Installation, "commit", _commit)
    wrap(os, "rename", _rename)
    wrap(FilesystemStore, "find", _find)
    wrap(Artifact, "verify", _verify)
    wrap(plasma, "map_copy", _map_copy)
    wrap(unpersisted, "write", _record)
    wrap(unpersisted, "remove", _remove_record)
    wrap(early_lease, "view", _view_early)
    wrap(SealedDraft, "persist", _persist)
    wrap(Sender, "_read", _read_piece)
    wrap(Round, "join", _join)
    wrap(ray_private, "gcs", lambda real: _UnreliableClient(real()))
    wrap(ray, "nodes", functools.partial(_call_gcs, "nodes"))
    if name := os.environ.get(PLANT):
        wrap(*PLANTS[name].patch())


def wrap(owner, name, wrapper):
    """`wrapper` gets the real function, and then its arguments."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))


def events(folder):
    """All that was logged, in the order in which it began. What is under way, or was killed, has no `ended`."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for line in Path(folder, "events.jsonl").read_text().split("\n")[:-1]:
            event = json.loads(line)
            found.setdefault(event["id"], {}).update(event)
    return [*found.values()]


def _log(**facts):
    with open(f"{os.environ[FOLDER]}/events.jsonl", "ab", buffering=0) as log:
        log.write(json.dumps(facts).encode() + b"\n")


@contextlib.contextmanager
def _logged(event, **facts):
    name, site = uuid.uuid4().hex, Path(os.environ["RAYWEI_ROOT"]).parent.name
    _log(id=name, event=event, began=time.monotonic(), site=site, pid=os.getpid(), job=current.job, **facts)
    try:
        yield name
    finally:
        _log(id=name, ended=time.monotonic())


def _run(real, production, *arguments):
    if type(production._producer).__name__ == "_HashingProducer":  # it counts once its drafts get their keys
        return real(production, *arguments)
    with _logged("production", keys=production.keys, wanted=production.wanted) as production.logged_as:
        return real(production, *arguments)


def _write(real, production, installation, *arguments):
    installation.production = production
    if getattr(production._producer, "is_unused", False):
        return _run(real, production, installation, *arguments)
    return real(production, installation, *arguments)


def _commit(real, installation):
    if hasattr(installation, "production"):  # else it is an import, or the artifact was there after all
        _log(id=installation.production.logged_as, published=True)
    return real(installation)


def _rename(real, source, target, **options):
    """Every artifact enters and leaves a root by a rename."""
    before, after = Path(source), Path(target)
    if after.parent.name == "artifacts":
        event, key = "placed", after.name
    elif before.parent.name == "artifacts":
        event, key = "quarantined" if after.parent.name == "quarantine" else "evicted", before.name
    else:
        return real(source, target, **options)
    with _logged(event, key=key, copy=os.lstat(source).st_ino):
        return real(source, target, **options)


def _record(real, paths, key, record):
    """An artifact can be leased from here on. Its folder keeps its inode when it is published."""
    copy = os.lstat(f"{paths.staging}/{record.folder_name}").st_ino
    with _logged("sealed", key=key, copy=copy):
        return real(paths, key, record)


def _remove_record(real, paths, key, claimed):
    with contextlib.nullcontext() if os.path.exists(paths.artifact(key)) else _logged("lost", key=key):
        return real(paths, key, claimed)


def _view_early(real, paths, identity, record, *arguments):
    copy = os.lstat(f"{paths.staging}/{record.folder_name}").st_ino
    lease, current.draft = real(paths, identity, record, *arguments), copy
    return lease


def _persist(real, *arguments):
    time.sleep(_PERSISTENCE_SECONDS)
    return real(*arguments)


async def _read_piece(real, sender, offer, *arguments):
    """It marks the session of a draft that is being sent, and flips a bit on request."""
    data = await real(sender, offer, *arguments)
    if Path(offer.folder).parent.name == "staging":
        Path(os.environ[FOLDER], f"sending.{Path(offer.folder).name.partition('.')[2]}").touch()
    try:
        if data is not None:
            _fail_if_asked("piece")
    except ray.exceptions.RpcError:
        return bytes(data[:-1]) + bytes([data[-1] ^ 1])
    return data


def _find(real, store, identity, *arguments):
    current.hashed = current.draft = None
    found = real(store, identity, *arguments)
    if lease := found.lease:
        copy = current.draft or os.stat(store.domain.paths.artifact(identity.key)).st_ino
        mapped = current.plasma if lease.carrier == "plasma" else None
        current.lease = history.Lease(identity.key, lease.carrier, copy, mapped, current.hashed, time.monotonic())
        current.regions = lease.mapped_regions
    return found


def _verify(real, *arguments):
    current.hashed = time.monotonic()
    return real(*arguments)


def _map_copy(real, copy, *arguments):
    current.plasma = copy.id
    return real(copy, *arguments)


async def _join(real, round):
    await real(round)
    current.round = round._journal.generation


@functools.cache  # raywei tells clients apart by their identity
class _UnreliableClient:
    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        kind = "nodes" if name == "get_all_node_info" else name
        return functools.partial(_call_gcs, kind, getattr(self._client, name))


def _call_gcs(name, real, *arguments, **options):
    _fail_if_asked(f"{name}.request")
    answer = real(*arguments, **options)
    _fail_if_asked(f"{name}.answer")
    return answer


def _fail_if_asked(what):
    """The campaign asks by making a file. Only one process can remove it, so only one call fails."""
    try:
        os.unlink(f"{os.environ[FOLDER]}/lose.{what}")
    except FileNotFoundError:
        return
    with _logged("failed call", what=what):
        raise ray.exceptions.RpcError(f"The campaign lost this {what}.")
