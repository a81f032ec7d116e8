"""`raywei doctor` and `raywei inspect` across nodes."""

import json
import os

import pytest
import ray

from raywei.cluster.coordinator_client import NAME_PREFIX, NAMESPACE
from testkit.cluster import Rank, call, key_of, resolve, results
from testkit.helpers import cli


def test_inspect_finds_each_copy_its_origin_and_its_holders(cluster, ranks, name, start_rank):
    def hold():
        import raywei
        from testkit.peer import identity_of

        raywei.held = raywei.load(identity_of(raywei, name), carrier="file")
        return os.getpid()

    results(call(ranks[0], resolve, name))
    holder = start_rank(cluster.nodes[1])
    pid = results(call(holder, hold))
    found = json.loads(cli("inspect", key_of(name)[:8], "--address", cluster.address, "--json").stdout)
    assert (found["identity"]["source"]["model_id"], [tensor["name"] for tensor in found["tensors"]]) == (name, ["w"])
    assert [
        (h["nodes"], h["origin"]["provider"], [lease["pid"] for lease in h["leases"]]) for h in found["holders"]
    ] == [
        ([cluster.nodes[0].id], None, []),
        ([cluster.nodes[1].id], "ray", [pid]),
    ]
    assert [start["outcome"] for start in found["slow_starts"]] == ["remote_import", "local_production"]


@pytest.mark.slow
def test_doctor_finds_what_is_wrong_with_each_node(cluster, add_node, tmp_path, monkeypatch):
    def node_with(path, text, **options):
        path.parent.mkdir(parents=True)
        path.write_text(text)
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", f"{tmp_path / path.relative_to(tmp_path).parts[0]}:{os.environ['PYTHONPATH']}")
            return add_node(**options).id

    bare = node_with(tmp_path / "bare/sitecustomize.py", "import sys; sys.modules['raywei'] = None")
    old = node_with(tmp_path / "old/raywei-0.0.1.dist-info/METADATA", "Name: raywei\nVersion: 0.0.1\n")
    (tmp_path / "plasma").mkdir()
    on_disk, first = add_node(plasma_directory=str(tmp_path / "plasma")).id, cluster.nodes[0].id
    stranger = Rank.options(name=f"{NAME_PREFIX}v0-{first[:16]}-place", namespace=NAMESPACE, num_cpus=1000).remote()
    try:
        done = cli("doctor", "--address", cluster.address, "--json")
    finally:
        ray.kill(stranger)
    nodes = {node["node"]: node["findings"] for node in json.loads(done.stdout)["nodes"]}

    def said(node, check):
        return [f"{one['level']}: {one['message']} {one['mend']}" for one in nodes[node] if one["check"] == check]

    assert (done.returncode, len(nodes)) == (1, len(cluster.nodes) + 1)
    assert said(bare, "version")[0].startswith("error: raywei cannot be imported")
    assert said(old, "version")[0].startswith("error: It has raywei 0.0.1")
    assert all("Install raywei 0." in said(node, "version")[0] for node in (bare, old))
    assert said(on_disk, "shared_memory")[0].startswith("warning: Ray's object store is on disk")
    assert said(first, "shared_memory")[0].startswith("ok: Ray's object store is in /dev/shm")
    assert said(on_disk, "object_store")[0].startswith("ok: raywei may fill 50.0 MiB of its 100.0 MiB")
    assert str(cluster.nodes[0].root) in said(first, "filesystem")[0]
    assert ("raywei down" in said(first, "coordinators")[0], said(old, "coordinators")) == (True, [])
