"""What `raywei status` last saw on idle nodes. Asking them again would keep the autoscaler from removing them."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from raywei.cluster import autoscaler, ray_private
from raywei.cluster.coordinator_client import DESCRIBED
from raywei.cluster.kv import KVError, ray_kv
from raywei.cluster.nodes import alive_among

_SETTLING_SECONDS = 10.0  # for which a node may look busy only because it was asked


class IdleNodes:
    """Keeps idle nodes' answers in Ray's key-value store, for later calls of `raywei status`.

    An answer is deleted when the node's coordinator starts or ends, and when another command runs there.
    """

    def __init__(self) -> None:
        self._idle = set[str]()
        self.described: dict[str, list[dict[str, Any]]] = {}  # the domains of each node that need not be asked
        if ray_private.connected_node():
            with contextlib.suppress(KVError):
                self._idle = autoscaler.idle_nodes()
                for key, (stamp, domains) in ray_kv.stamped(DESCRIBED).items():
                    node = key.removeprefix(DESCRIBED)
                    if node in self._idle or (time.time() - stamp < _SETTLING_SECONDS and alive_among([node])):
                        self.described[node] = [one | {"reported_by": "record", "as_of": stamp} for one in domains]

    def remember(self, domains: list[dict[str, Any]], problems: list[str]) -> None:
        """Keep what the idle nodes that were asked have answered, unless it will change by itself."""
        with contextlib.suppress(KVError):
            for node in alive_among(self._idle - self.described.keys()).values():
                own = [domain | {"nodes": [node.id]} for domain in domains if node.id in domain["nodes"]]
                is_in_use = any(domain[name] for domain in own for name in ("leases", "candidates", "coordinators"))
                has_problem = any(problem.startswith((f"{node.host}:", str(node))) for problem in problems)
                if not (is_in_use or has_problem):
                    ray_kv.put(DESCRIBED + node.id, own)

    def added_to(self, domains: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Several nodes may share a root, and a fresh description of it wins."""
        merged = {domain["place"]: domain for domain in domains}
        for node, remembered in self.described.items():
            for domain in remembered:
                first = merged.get(domain["place"], domain | {"nodes": []})
                merged[domain["place"]] = first | {"nodes": [*first["nodes"], node]}
        return sorted(merged.values(), key=lambda domain: (domain["host"], domain["root"]))
