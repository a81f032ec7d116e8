"""Keeping the autoscaler from removing a node that has a pin, or the last copy of a published version.

A running coordinator keeps its node, and has a mark that says so. One that wants to end first removes its mark, and
then looks for another's. So of two that try together, at least one stays.
"""

from raywei.cluster.coordinator_client import KEEPERS
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_among
from raywei.store import files
from raywei.store.paths import StorePaths
from raywei.transfer import directory


def mark(instance_id: str, node: str) -> None:
    ray_kv.put(_mark_of(instance_id, node), True)


def unmark(instance_id: str, node: str) -> None:
    ray_kv.delete(_mark_of(instance_id, node))


def must_stay(paths: StorePaths, node: str) -> bool:
    """Whether an artifact here is pinned, or is kept and on no other node that stays. Call `unmark` first.

    A pinned artifact need not be in plasma: it may not fit, or the store may be in memory.
    """
    stored = directory.servable_keys(paths)
    pinned, kept = (stored.intersection(files.list_folder(folder)) for folder in (paths.pins, paths.kept))
    return bool(pinned) or not all(_stays_elsewhere(key, node) for key in kept)


def _stays_elsewhere(key: str, node: str) -> bool:
    for sample in directory.sample_holders(key, node):
        others = [holder for holder in sample if holder.node != node]
        marks = ray_kv.read([_mark_of(holder.instance_id, holder.node) for holder in others]) if others else []
        if alive_among({holder.node for holder, is_marked in zip(others, marks, strict=True) if is_marked}):
            return True
    return False


def _mark_of(instance_id: str, node: str) -> str:
    return f"{KEEPERS}{instance_id}.{node}"
