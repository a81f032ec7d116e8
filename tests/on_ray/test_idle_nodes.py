"""What keeps a node that the autoscaler may remove. tests/system/test_autoscaler.py runs a real autoscaler."""

import ray

from raywei.admin.idle_nodes import IdleNodes
from raywei.admin.status import describe_domain
from raywei.cli.status import _print_domain
from raywei.cluster import autoscaler, ray_private
from raywei.cluster.nodes import alive_nodes
from raywei.coordinator import keeper
from raywei.store import pins
from raywei.store.domain import read_domain
from testkit.helpers import IDENTITY, eventually, publish
from tests.on_ray.cluster import coordinators


def test_a_pin_keeps_its_node_though_it_is_not_in_plasma(root):
    publish(root)
    domain, node = read_domain(str(root)), ray_private.connected_node()
    pins.pin(domain, "0" * 64, 0)
    assert not keeper.must_stay(domain.paths, node)
    pins.pin(domain, IDENTITY.key, 0)
    assert keeper.must_stay(domain.paths, node)


def test_status_remembers_an_idle_nodes_answer_and_says_how_old_it_is(root, monkeypatch, capsys):
    publish(root)
    # A coordinator that starts deletes what was remembered of its node.
    (coordinator,) = coordinators()
    eventually(lambda: ray.get(coordinator.__ray_call__.remote(lambda actor: actor._is_autoscaled is not None)))
    (node,) = alive_nodes().values()
    monkeypatch.setattr(autoscaler, "idle_nodes", lambda: {node.id})
    asked = describe_domain(str(root)) | {"nodes": [node.id], "coordinators": [], "reported_by": "store"}
    IdleNodes().remember([asked], [f"{node.host}:/other: unreadable"])
    assert IdleNodes().added_to([]) == []
    IdleNodes().remember([asked], [f"{node.host}0:/other: unreadable"])
    (remembered,) = IdleNodes().added_to([])
    _print_domain(asked)
    assert "answer of" not in capsys.readouterr().out
    _print_domain(remembered | {"as_of": remembered["as_of"] - 7200})
    assert "its answer of 2 h ago" in capsys.readouterr().out
