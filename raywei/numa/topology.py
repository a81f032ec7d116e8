"""This host's NUMA nodes, from sysfs. A kernel without NUMA counts as having the one node 0."""

from __future__ import annotations

import os

SYSFS = "/sys"
PROC = "/proc"
DEV = "/dev"


def nodes() -> list[int]:
    return _numbers(_read_node("online")) or [0]


def memory_nodes() -> list[int]:
    """Return the nodes that have memory, and that this process's cpuset allows."""
    having = _numbers(_read_node("has_memory")) or nodes()
    listed = [line for line in _read(f"{PROC}/self/status").splitlines() if line.startswith("Mems_allowed_list:")]
    allowed = _numbers(listed[0].partition(":")[2]) if listed else having
    return [node for node in having if node in allowed] or having


def rank_nodes() -> list[int]:
    """Return the nodes that are nearest to some CPU. That leaves out the memory of GPUs and CXL devices."""
    return sorted({nearest_memory(node) for node in nodes() if cpus_of(node)}) or memory_nodes()


def cpus_of(node: int) -> set[int]:
    if not _read_node("online"):
        return os.sched_getaffinity(0) if node == 0 else set()
    return set(_numbers(_read_node(f"node{node}/cpulist")))


def nearest_memory(node: int) -> int:
    """Return `node`, or the nearest one in which this process can have memory."""
    distances = dict(zip(nodes(), map(int, _read_node(f"node{node}/distance").split()), strict=False))
    return min(memory_nodes(), key=lambda other: (other != node, distances.get(other, 0)))


def node_of_pci(address: str) -> int | None:
    node = _read(f"{SYSFS}/bus/pci/devices/{address.lower()}/numa_node").strip()
    return int(node) if node.isdecimal() else None  # -1 where the firmware does not say


def nvidia_gpus() -> dict[str, str]:
    """Return each GPU's UUID by its PCI address, in the order of `nvidia-smi`."""
    folder = f"{PROC}/driver/nvidia/gpus"
    found = {}
    for address in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        facts = dict(line.partition(":")[::2] for line in _read(f"{folder}/{address}/information").splitlines())
        # A container sees all of the host's GPUs here, and numbers only those whose device files it has.
        if os.path.exists(f"{DEV}/nvidia{facts.get('Device Minor', '').strip()}"):
            found[address] = facts.get("GPU UUID", "").strip()
    return found


def _read_node(name: str) -> str:
    return _read(f"{SYSFS}/devices/system/node/{name}")


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _numbers(listed: str) -> list[int]:
    """Parse the kernel's list form, such as `0-3,8`."""
    spans = (part.partition("-") for part in listed.strip().split(",") if part)
    return [number for first, _, last in spans for number in range(int(first), int(last or first) + 1)]
