"""Which NUMA node this process belongs to."""

from __future__ import annotations

import contextlib
import logging
import os
import sys

from raywei.contracts.failures import bad_argument
from raywei.numa import syscalls, topology
from raywei.settings import read_settings, visible_gpus

log = logging.getLogger("raywei")

_bound: int | None = None
_first_seen_on: int | None = None


def bind_to_numa(node: int | None = None) -> int:
    """Run this process on one NUMA node's CPUs, take its memory from there, and make that node its domain.

    Call it first in a rank actor. By default the node is RAYWEI_NUMA_NODE, else that of the process's GPU, else
    that of its CPUs. A node with no memory gets the nearest that has some. Returns the domain's node.
    """
    global _bound
    named = read_settings().numa_node if node is None else node
    node, known = _home() if named is None else named, topology.nodes()
    if isinstance(node, bool) or node not in known:
        raise bad_argument(f"This host has no NUMA node {node!r}, only {', '.join(map(str, known))}.")
    memory = topology.nearest_memory(node)
    if len(known) > 1:
        if not _run_on(topology.cpus_of(node)):
            cause = f"NUMA node {node} has no CPU, or none in this process's cpuset"
            if named is not None:
                raise bad_argument(f"{cause}.")
            log.warning("raywei leaves this process on its CPUs, and takes only memory from its GPU's node: %s.", cause)
        with contextlib.suppress(OSError):  # the CPUs alone give nearly the same
            syscalls.prefer(memory)
    _bound = memory
    return memory


def own_node(named: int | None = None) -> int:
    """Return the node whose domain this process uses. A `named` node that this host lacks still names a domain."""
    if named is not None:
        return named if named not in topology.nodes() else topology.nearest_memory(named)
    return topology.nearest_memory(_home()) if _bound is None else _bound


def _run_on(cpus: set[int]) -> bool:
    """Move all of this process's threads to `cpus`. False if its cpuset has none of them."""
    try:
        os.sched_setaffinity(0, cpus & os.sched_getaffinity(0) or cpus)
    except OSError:
        return False
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it has ended, or is one of the kernel's
            os.sched_setaffinity(int(thread), os.sched_getaffinity(0))
    return True


def _home() -> int:
    global _first_seen_on
    if (node := _node_of_gpu()) is not None:
        return node
    allowed = os.sched_getaffinity(0)
    among = [node for node in topology.nodes() if topology.cpus_of(node) & allowed] or topology.nodes()
    if _first_seen_on not in among:  # a process that may run anywhere keeps to one domain
        cpu = syscalls.current_cpu()
        _first_seen_on = next((node for node in among if cpu in topology.cpus_of(node)), among[0])
    assert _first_seen_on is not None
    return _first_seen_on


def _node_of_gpu() -> int | None:
    """Return the GPU's node without initialising CUDA, which would break a later fork. All visible GPUs must agree."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        with contextlib.suppress(AttributeError, RuntimeError):
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            return topology.node_of_pci(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    visible = visible_gpus()
    found = {
        topology.node_of_pci(address)
        for index, (address, uuid) in enumerate(topology.nvidia_gpus().items())
        if visible is None or any(name == str(index) or uuid.startswith(name) for name in visible)
    }
    return found.pop() if len(found) == 1 else None
