"""Deleting the elections of an artifact that nobody will ask for again, ahead of their expiry."""

from __future__ import annotations

from raywei.cluster.kv import KVStore
from raywei.consensus.election import election_name
from raywei.consensus.election_service import Term
from raywei.consensus.journal import HEADS, JOURNALS


def forget_elections(kv: KVStore, key: str, purposes: list[str]) -> None:
    """An election with an open term stays. One who still reads a deleted journal learns that it has expired."""
    (bundle,) = kv.read([making := f"making/{key}"])
    for name in {bundle, *(election_name([key], purpose) for purpose in purposes)} - {None}:
        (head,), entries = kv.read([HEADS + name]), kv.keys(f"{JOURNALS}{name}/")
        if head is not None and all(int(entry.split("/")[2]) < head for entry in entries):
            entries.sort(key=lambda entry: not entry.endswith("/0"))
            for entry in (*entries, *(Term(name, number, []).other_nodes_key for number in range(head)), HEADS + name):
                kv.delete(entry)
    kv.delete(making)
