"""The faults. Each is a generator: it yields None until it has found something to hit, then says what it hit, and
lasts until it ends. Victims are found in the roots' own ledgers, so a count is never that of a blow into the air.
"""

import contextlib
import functools
import os
import shutil
import signal
import time

from raywei.cluster.plasma import Copy, key_of
from raywei.store import files
from tests.chaos.site import INODES, signal_all

TIMEOUT = 3.0  # raywei's, in every process


def producers(_, site):
    return [[one["pid"]] for one in site.writers() if one["work"] == "producing"]


def importers(_, site):
    return [[one["pid"]] for one in site.writers() if one["work"] == "importing"]


def members(_, site):
    return [[one["pid"]] for one in site.holders(site.paths.tickets) if "cohort" in one]


def holders(_, site):
    return [[one["pid"]] for one in site.holders(site.paths.leases)]


def coordinators(campaign, site):
    return [[one["pid"]] for one in site.holders(site.paths.coordinators) if _is_busy(campaign, site)]


def nodes(campaign, site):
    return [site.pids()] if _is_busy(campaign, site) else []


def _is_busy(campaign, site):
    """It is writing an artifact, or has one that another node is importing."""
    wanted = {one["key"] for other in campaign.sites for one in other.writers() if one["work"] == "importing"}
    return bool(site.writers() or wanted & set(site.listed(site.paths.artifacts)))


def _caught(campaign, victims):
    """Stop a victim, and look again, so that it is known to be in the act."""
    while True:
        site = campaign.chance.choice(campaign.sites)
        if found := [pids for pids in victims(campaign, site) if campaign.paused.isdisjoint(pids)]:
            signal_all(pids := campaign.chance.choice(found), signal.SIGSTOP)
            if any(again[0] == pids[0] for again in victims(campaign, site)):
                return site, pids
            signal_all(pids, signal.SIGCONT)
        yield


def kill(victims, campaign):
    site, pids = yield from _caught(campaign, victims)
    campaign.kill(pids)
    yield f"{site.name}/{pids[0]}"


def pause(victims, campaign):
    """For a moment, or past the time-out and until all others have finished: they must not need it to go on."""
    site, pids = yield from _caught(campaign, victims)
    campaign.paused |= {*pids}
    is_long, began = campaign.chance.random() < 0.7, time.monotonic()
    yield f"{site.name}/{pids[0]}, {'until the others are done' if is_long else 'for a moment'}"
    yield from _lasting(1.5 * TIMEOUT if is_long else TIMEOUT / 3)
    while is_long and any(job.began < began + 1 for job in campaign.running() if job.kind != "prewarm"):
        yield
    signal_all(pids, signal.SIGCONT)
    campaign.paused -= {*pids}


def fill(what, campaign):
    """Take all of a disk's blocks or inodes while an artifact is written, and whatever eviction frees after that."""
    while True:
        if (site := campaign.chance.choice(campaign.sites)).writers():
            with contextlib.suppress(OSError):  # another fault is filling it
                (filler := site.disk / "filler").mkdir()
                break
        yield

    def top_up():
        with contextlib.suppress(OSError):
            for _ in range(INODES):
                (filler / files.new_id()).write_bytes(bytes(1 << 20) if what == "blocks" else b"")

    top_up()
    yield site.name
    for _ in _lasting(campaign.chance.uniform(0.5, 2.5)):
        yield top_up()
    shutil.rmtree(filler, ignore_errors=True)


def corrupt(damage, campaign):
    """Damage an artifact that is in use, and ask for it there."""
    while True:
        site = campaign.chance.choice(campaign.sites)
        if keys := [key for key in site.listed(site.paths.artifacts) if key in campaign.wishes]:
            key = campaign.chance.choice(keys)
            with contextlib.suppress(OSError, IndexError):  # it was evicted just now
                if done := damage(campaign.chance, site, key):
                    break
        yield
    campaign.ask_again(site, key)
    yield f"{site.name}: {key[:12]}, {done}"


def flip_in_file(chance, site, key):
    path = chance.choice(sorted((site.root / "artifacts" / key).glob("*.safetensors")))
    site.note_damage(key, "file")
    return _flip(path, chance.randrange(os.path.getsize(path)))


def flip_in_record(chance, site, key):
    folder = site.paths.artifact(key)
    path = chance.choice([f"{folder}/manifest.json", f"{folder}/READY.json", site.paths.index(key)])
    return f"{os.path.basename(path)[-13:]}, {_flip(path, chance.randrange(os.path.getsize(path)))}"


def flip_in_plasma(chance, site, key):
    for name in {lease["copy"] for lease in site.holders(site.paths.leases)} - {None}:
        if key_of(name) == key and site.node.id in name and (note := files.read_note(f"{site.paths.plasma}/{name}")):
            copy = Copy.from_note(note)
            site.note_damage(key, "plasma")
            offset = copy.place.offset + copy.starts[0] + chance.randrange(1 << 20)
            return _flip(f"/proc/{site.raylet.pid}/fd/{copy.store_fd}", offset)
    return None


def lose_file(chance, site, key):
    """Cutting one short in place would end its holders with SIGBUS, which nothing can prevent."""
    path = chance.choice(sorted((site.root / "artifacts" / key).glob("*")))
    if chance.random() < 0.5:
        path.unlink()
        return f"{path.name} removed"
    (short := site.disk / "short").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    short.chmod(0o444)
    short.rename(path)
    return f"{path.name} cut short"


def _flip(path, offset):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    return f"byte {offset}"


def _lasting(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield


_VICTIMS = {
    "a producer, while it writes": producers,
    "an importer, while it writes": importers,
    "a cohort's member, in a round": members,
    "a holder of a lease": holders,
    "a coordinator, during a build or transfer": coordinators,
    "a node, during a build or transfer": nodes,
}
FAULTS = {
    **{f"{act.__name__} {who}": functools.partial(act, one) for act in (kill, pause) for who, one in _VICTIMS.items()},
    "fill a disk's blocks": functools.partial(fill, "blocks"),
    "fill a disk's inodes": functools.partial(fill, "inodes"),
    "flip a bit in a file of tensors": functools.partial(corrupt, flip_in_file),
    "flip a bit in a manifest, marker or index": functools.partial(corrupt, flip_in_record),
    "flip a bit in a leased copy in plasma": functools.partial(corrupt, flip_in_plasma),
    "remove a file, or cut it short": functools.partial(corrupt, lose_file),
}
