"""Removing the versions that their names no longer list, and all that was made from them."""

from __future__ import annotations

import contextlib
import re
import time

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.forgetting import forget_elections
from raywei.contracts.failures import HostWeightError
from raywei.store import eviction, files
from raywei.store.domain import Domain
from raywei.store.keys import is_key
from raywei.store.labels import read_label
from raywei.transfer import directory, names

UNFINISHED = "unfinished"  # stands for the number in the label of a part whose publisher has none yet

_LABEL = re.compile(rf"raywei://([^/@]+)@(\d+|{UNFINISHED})(/.*)?")
_UNFINISHED_SECONDS = 600.0  # a live publisher leases its parts, but one rank may die just after the name has moved


def sync_names(domain: Domain) -> None:
    """Bring this domain's records and the cluster's up to date with each other."""
    if known := names.names_on_disk(domain.paths):
        for name in known:
            names.adopt(domain, name, names.exchange(name, names.on_disk(domain.paths, name)))
        remove_forgotten(domain)


def remove_forgotten(domain: Domain) -> None:
    """What is leased or pinned stays, until a later call."""
    paths = domain.paths
    with contextlib.suppress(OSError, HostWeightError):
        labels = {key: read_label(paths, key) for key in filter(is_key, files.list_folder(paths.labels))}
        # After the labels, so that the records are at least as new.
        records = {name: names.on_disk(paths, name) for name in names.names_on_disk(paths)}
        for key, label in labels.items():
            if not (found := _LABEL.fullmatch(label.name or "")):
                continue
            record = records.get(found[1], names.NameRecord())
            if found[2] == UNFINISHED:
                is_old = time.time() - files.modified(paths.label(key)) > _UNFINISHED_SECONDS
                is_forgotten = is_old and not any(key in version.keys for version in record.versions)
            else:
                is_forgotten = record.last >= int(found[2]) not in [version.number for version in record.versions]
            is_gone = is_forgotten and eviction.evict(domain, eviction.candidate_of(paths, key)) is None
            if is_gone and (node := ray_private.connected_node()):
                with contextlib.suppress(KVError):  # they expire in the end
                    directory.withdraw_for_good(domain.instance_id, node, key)
                    forget_elections(ray_kv, key, ["produce", f"import {domain.host_group}"])
