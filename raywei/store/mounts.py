"""Which kind of filesystem a path lies on, and how far its timestamps can be trusted."""

import functools
import os
import re
import time

MOUNT_TABLE = "/proc/self/mountinfo"
IN_MEMORY = frozenset({"tmpfs", "ramfs", "devtmpfs"})

_NETWORK = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "gfs2", "glusterfs", "gpfs", "lustre", "ncpfs", "nfs", "nfs4", "ocfs2"}
    | {"panfs", "pvfs2", "smb3", "smbfs", "virtiofs", "wekafs"}
)
SANDBOXED = frozenset({"9p", "virtiofs", "fuse.virtiofs"})  # how gVisor and Kata give a container its own disks
_LOCAL_FUSE = frozenset({"fuse.fuse-overlayfs"})


def filesystem_type(path: str) -> str:
    """The type of the filesystem that holds `path`, or would. The path must have no links in it."""
    target = os.fsencode(path).rstrip(b"/") + b"/"
    longest, found = -1, b"unknown"
    with open(MOUNT_TABLE, "rb") as table:
        lines = table.read().split(b"\n")  # a carriage return in a name is not escaped
    for line in filter(None, lines):
        point = line.split(b" ", 5)[4]
        if b"\\" in point:
            point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        point = point.rstrip(b"/") + b"/"
        if len(point) >= longest and target.startswith(point):  # a later mount covers an earlier one
            longest, found = len(point), line.partition(b" - ")[2].split(b" ", 1)[0]
    return os.fsdecode(found)


def local_devices() -> set[int]:
    """The `st_dev` of each mount on which no call can wait for a server."""
    with open(MOUNT_TABLE, "rb") as table:
        lines = [line for line in table.read().split(b"\n") if line]
    kinds = {line.split(b" ")[2]: os.fsdecode(line.partition(b" - ")[2].split(b" ", 1)[0]) for line in lines}
    return {os.makedev(*map(int, device.split(b":"))) for device, kind in kinds.items() if not is_network(kind)}


@functools.cache
def boot_id() -> str:
    """Identify this running kernel. Processes with the same id agree on device and inode numbers."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return os.uname().nodename


def is_network(kind: str) -> bool:
    """Whether locks and mappings cannot be trusted there. FUSE mounts are mostly buckets and ssh."""
    return kind in _NETWORK or (kind.split(".")[0] == "fuse" and kind not in _LOCAL_FUSE)


def has_true_stamps(kind: str, ctime_ns: int) -> bool:
    """Whether a file's inode and times identify it. FUSE invents them, and container images have fixed ones."""
    return not kind.startswith("fuse") and ctime_ns % 1_000_000_000 != 0


def outwait_clock_tick(status: os.stat_result) -> None:
    """Wait out the filesystem's clock tick, within which a second write would leave a file's times unchanged."""
    tick = 2.0 if status.st_ctime_ns % 1_000_000_000 == 0 else 0.02
    time.sleep(min(tick, max(0.0, status.st_ctime + tick - time.time())))
