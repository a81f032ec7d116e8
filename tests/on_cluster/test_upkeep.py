import json
import os

from raywei.store.domain import change_policy, read_domain
from testkit.cluster import call, key_of, resolve, results
from testkit.helpers import cli, eventually, overwrite, published


def command(cluster, *arguments, code=0):
    done = cli(*arguments, "--address", cluster.address, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def test_a_flipped_byte_is_found_never_served_and_repaired_from_a_peer(cluster, ranks, name):
    results([call(rank, resolve, name) for rank in ranks[:3]])
    key, (_, verified, scrubbed, _) = key_of(name), cluster.nodes[:4]
    for node in (verified, scrubbed):
        overwrite(node.root / "artifacts" / key / "model.safetensors", -1, b"\xff")

    (row,) = command(cluster, "verify", key[:8], "--node", verified.id[:8])["artifacts"]
    assert (row["state"], row["root"]) == ("repaired", str(verified.root))

    change_policy(read_domain(str(scrubbed.root)), {"scrub_bytes_per_second": 1 << 30})
    try:
        eventually(lambda: [*scrubbed.root.glob(f"quarantine/{key}.*")] and key in published(scrubbed.root))
    finally:
        change_policy(read_domain(str(scrubbed.root)), {"scrub_bytes_per_second": 0})
    seen = results([call(rank, resolve, name, scope=None) for rank in ranks[1:3]])
    assert {(found.outcome, found.right, found.provider) for found in seen} == {("local_hit", True, "ray")}


def test_pin_and_evict_act_on_a_node_or_the_cluster(cluster, ranks, name):
    results([call(rank, resolve, name) for rank in ranks[:2]])
    key, (first, second) = key_of(name), cluster.nodes[:2]
    command(cluster, "pin", key[:8], "--node", first.id)
    eventually(lambda: [*first.root.glob(f"raywei/plasma/*{key}*")])
    rows = command(cluster, "evict", key[:8], code=1)["artifacts"]
    assert {row["root"]: row["kept_because"] for row in rows} == {str(first.root): "pinned", str(second.root): None}
    assert (key in published(first.root), key in published(second.root)) == (True, False)
    os.unlink(first.root / "raywei/pins" / key)
    assert results(call(ranks[1], resolve, name, scope=None)).outcome == "remote_import"
