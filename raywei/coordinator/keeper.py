"""Keeping the autoscaler from removing the last copy of a published version, which has no source to be made from.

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


def has_last_copy(paths: StorePaths, node: str) -> bool:
    """Whether some kept artifact here is on no other node that stays. Call `unmark` first."""
    kept = directory.servable_keys(paths).intersection(files.list_folder(paths.kept))
    return not all(_stays_elsewhere(key, node) for key in kept)


def _stays_elsewhere(key: str, node: str) -> bool:
    for sample in directory.sample_holders(key, node):
        others = [holder for holder in sample if holder.node != node]
        marks = ray_kv.read([_mark_of(holder.instance_id, holder.node) for holder in others]) if others else []
        if alive_among({holder.node for holder, is_marked in zip(others, marks, strict=True) if is_marked}):
            return True
    return False


def _mark_of(instance_id: str, node: str) -> str:
    return f"{KEEPERS}{instance_id}.{node}"
