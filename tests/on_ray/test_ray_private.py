"""What raywei assumes of Ray's private API. tests/cli/test_cli.py covers the embedded start."""

import os
import stat
import time

import ray

from raywei.carriers import plasma
from raywei.cluster import ray_private
from raywei.cluster.kv import RayKVStore
from raywei.cluster.nodes import alive_among, alive_nodes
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


def test_an_allocated_object_lasts_exactly_as_long_as_its_buffer_is_held():
    exported, buffer = ray_private.allocate(1000)
    time.sleep(1.5)  # in which the raylet hears that it has no ref
    assert [len(found) for found in ray_private.local_buffers([exported])] == [1000]
    del buffer
    eventually(lambda: ray_private.local_buffers([exported]) is None)


def test_the_job_and_the_live_actors_are_known():
    assert ray_private.job_id() == ray.get_runtime_context().get_job_id()
    actor = ray.remote(type("Holder", (), {"pid": lambda _: os.getpid()})).options(name="holder").remote()
    pid, context = ray.get(actor.pid.remote()), ray.get_runtime_context()
    (found,) = [one for one in ray_private.live_actors() if one.name == "holder"]
    assert found == (actor._actor_id.hex(), context.get_job_id(), context.get_node_id(), pid, "holder", "Holder", "")


def test_the_driver_that_started_a_head_is_known():
    assert ray_private.starting_driver(plasma.raylet_pid()) == os.getpid()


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


def test_chosen_nodes_are_described_as_in_the_whole_table():
    assert alive_among([ray_private.connected_node(), "0" * 56]) == alive_nodes()
    assert alive_among(["0" * 56]) == alive_among([]) == {}
