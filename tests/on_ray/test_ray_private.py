"""What raywei assumes of Ray's private API. tests/cli/test_cli.py covers the embedded start."""

import os
import stat

import numpy
import ray

from raywei.cluster import ray_private
from raywei.cluster.kv import RayKVStore
from testkit.helpers import eventually, python, run


def test_the_connection_is_seen(cluster):
    assert ray_private.connected_node() == ray.get_runtime_context().get_node_id()
    assert stat.S_ISSOCK(os.stat(ray_private.plasma_socket_path()).st_mode)


def test_a_fork_is_connected_only_by_a_connection_of_its_own(cluster):
    code = """
        import os, sys, ray
        from raywei.cluster.ray_private import connected_node
        if not os.fork():
            ray.init(sys.argv[1])
            print(connected_node() is not None, flush=True)
            if not os.fork():
                print(connected_node() is not None, flush=True)
                os._exit(0)
            os.wait()
            os._exit(0)
        os.wait()
    """
    assert run(python(code, cluster)).split() == ["True", "False"]


def test_an_exported_ref_finds_its_object_and_does_not_pin_it():
    ref = ray.put(numpy.full(1000, 7, numpy.uint8))
    exported = ray_private.export_ref(ref)
    assert bytes([7]) * 1000 in ray_private.local_buffer(exported).to_pybytes()
    del ref
    eventually(lambda: ray_private.local_buffer(exported) is None)


def test_the_key_value_store_has_put_if_absent_batched_reads_and_listing():
    kv = RayKVStore()
    for value in (1, 2):
        kv.put("a/once", value, overwrite=False)
        kv.put("a/again", value)
    assert kv.read(["a/once", "absent", "a/again"]) == [1, None, 2]
    kv.delete("a/once")
    assert kv.items("a/") == {"a/again": 2}


def test_the_default_address_is_the_last_started_clusters(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert ray_private.default_address() is None
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.1:1")
    assert ray_private.default_address() == "127.0.0.1:1"
