"""Whose a lease is."""

import os
import subprocess

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raywei
from raywei.admin.holders import ancestors_of, name_holders
from raywei.admin.status import describe_domains
from raywei.cli.artifacts import print_leases
from testkit.helpers import python, save, weights


@ray.remote(num_cpus=0)
class Engine:
    def hold(self, model, root):
        self.lease = raywei.load(model, root=root, carrier="file")
        return os.getpid()

    def hold_in_subprocess(self, model, root):
        code = "import sys, raywei; lease = raywei.load(sys.argv[1], root=sys.argv[2]); print(flush=True); input()"
        self.child = subprocess.Popen(python(code, model, root), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.child.stdout.readline()
        return self.child.pid


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_lease_names_its_job_actor_deployment_and_replica(root, tmp_path, capsys):
    serve = pytest.importorskip("ray.serve._private.common")  # which names replicas' actors and placement groups
    name = serve.ReplicaID("x7k2", serve.DeploymentID("LLM", "chat")).to_full_id_str()
    model = save(tmp_path / "model", weights())
    lease, group = raywei.load(model), placement_group([{"CPU": 0.001}], name=name)
    replica = Engine.options(name=name).remote()
    worker = Engine.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
    try:
        child, ranked = ray.get([replica.hold_in_subprocess.remote(model, root), worker.hold.remote(model, root)])
        name_holders(domains := describe_domains(str(root))[0])
    finally:
        ray.kill(replica)
        remove_placement_group(group)
    leases = {one["pid"]: one for domain in domains for one in domain["leases"] if one["key"] == lease.identity.key}
    job = ray.get_runtime_context().get_job_id()
    fields = ("job", "actor", "actor_id", "application", "deployment", "replica")
    assert {pid: [one[field] for field in fields] for pid, one in leases.items()} == {
        os.getpid(): [job, None, None, None, None, None],
        child: [job, "Engine", replica._actor_id.hex(), "chat", "LLM", "x7k2"],
        ranked: [job, "Engine", worker._actor_id.hex(), "chat", "LLM", "x7k2"],
    }
    print_leases("LEASE ON", [("key", leases[child])])
    assert f"{job} Engine ({replica._actor_id.hex()[:8]}) chat/LLM x7k2" in " ".join(capsys.readouterr().out.split())


def test_a_lease_of_another_pod_is_not_given_to_an_actor_with_its_pid(root, tmp_path):
    engine = Engine.remote()
    try:
        pid = ray.get(engine.hold.remote(save(tmp_path / "model", weights()), root))
        (domain,) = [domain for domain in describe_domains(str(root))[0] if domain["root"] == str(root)]
        (lease,) = domain["leases"]
        foreign = lease | {"host": "another-pod"}
        assert (lease["pid"], bool(lease["ancestors"]), ancestors_of(foreign)) == (pid, True, [])
        name_holders([domain | {"leases": [lease, foreign], "nodes": [ray.get_runtime_context().get_node_id()]}])
    finally:
        ray.kill(engine)
    assert (lease["actor"], foreign["actor"]) == ("Engine", None)
