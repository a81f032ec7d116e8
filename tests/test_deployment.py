"""The deployment examples, checked with no cloud, no Kubernetes and no running Ray."""

import json
import os
import re
import runpy
import shlex
import stat
import subprocess
import sys
from importlib.resources import files
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from unittest import mock

import jsonschema
import pytest
import ray
import yaml
from ray.scripts.scripts import start

import raywei
from raywei.settings import Settings

REPO = Path(__file__).parent.parent
KUBERAY = REPO / "examples/kuberay"
GIB = 1 << 30
MODEL_BYTES = {"HuggingFaceTB/SmolLM2-135M-Instruct": 3 * 270_000_000}  # at most the whole model for each rank
INSTANCE_MEMORY = {"g6.12xlarge": 192 * GIB}

PLAN = yaml.safe_load((REPO / "examples/plan.yaml").read_text())["models"]
CLUSTER = yaml.safe_load((REPO / "cluster.yaml").read_text())
SERVICE = yaml.safe_load((KUBERAY / "ray-service.yaml").read_text())
NIGHTLY = {item["kind"]: item for item in yaml.safe_load_all((KUBERAY / "nightly-prewarm.yaml").read_text())}
DOCKERFILE = (KUBERAY / "Dockerfile").read_text()

(APP,) = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])["applications"]
HEAD = SERVICE["spec"]["rayClusterConfig"]["headGroupSpec"]
(WORKERS,) = SERVICE["spec"]["rayClusterConfig"]["workerGroupSpecs"]
CRON = NIGHTLY["CronJob"]["spec"]["jobTemplate"]["spec"]


def pod(group):
    return group["template"]["spec"]


def container(group):
    (only,) = pod(group)["containers"]
    return only


def volume_at(group, path):
    """The volume that is mounted at `path`."""
    (name,) = [mount["name"] for mount in container(group)["volumeMounts"] if mount["mountPath"] == str(path)]
    return next(volume for volume in pod(group)["volumes"] if volume["name"] == name)


def in_bytes(quantity):
    return int(quantity.removesuffix("Gi")) * GIB


def start_options(flags):
    """Flags as `ray start` parses them. Nothing is started."""
    return start.make_context("start", flags).params


def pod_options(group):
    return start_options([f"--{name}={value}" for name, value in group["rayStartParams"].items()])


def raylet(commands):
    """The variables and options of the launcher's `ray start`."""
    (command,) = [command for command in commands if "ray start" in command]
    variables, flags = command.split(";")[-1].split("ray start")
    return dict(word.split("=") for word in variables.split()), start_options(shlex.split(flags))


def holds_the_plan(options):
    return options["object_store_memory"] * Settings().plasma_share >= sum(MODEL_BYTES[m["source"]] for m in PLAN)


def shell(command, replacements, **options):
    """Run a container's `sh` command, with its mount points moved to a test's folders."""
    *program, script = command
    for old, new in replacements.items():
        script = script.replace(old, str(new))
    return subprocess.run([*program, script], capture_output=True, text=True, timeout=30, **options)


def test_cluster_yaml_fits_rays_schema():
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(CLUSTER, schema)
    with pytest.raises(jsonschema.ValidationError, match="max_worker"):
        jsonschema.validate(CLUSTER | {"max_worker": 1}, schema)


def test_no_head_takes_work():
    assert CLUSTER["available_node_types"][CLUSTER["head_node_type"]]["resources"] == {"CPU": 0}
    assert raylet(CLUSTER["head_start_ray_commands"])[1]["num_cpus"] == 0
    assert pod_options(HEAD)["num_cpus"] == 0


def test_the_plan_selects_the_workers_that_serve():
    (model,) = PLAN
    labels = model["nodes"]["labels"]
    assert labels == CLUSTER["available_node_types"]["llm"]["labels"] == WORKERS["labels"]
    assert labels == APP["deployments"][0]["ray_actor_options"]["label_selector"]
    assert not model.get("pin"), "a pinned artifact keeps the autoscaler from removing its node"


def test_the_examples_name_one_version_of_ray():
    version = SERVICE["spec"]["rayClusterConfig"]["rayVersion"]
    for text in (DOCKERFILE, " ".join(CLUSTER["setup_commands"])):
        assert set(re.findall(r"(?:ray:|ray\[\w+\]==)([\d.]+)", text)) == {version}
    assert container(HEAD)["image"] == container(WORKERS)["image"]


def test_a_launched_worker_has_a_private_root_on_its_nvme():
    root = PurePosixPath(raylet(CLUSTER["worker_start_ray_commands"])[0]["RAYWEI_ROOT"])
    check, make = map(shlex.split, CLUSTER["worker_setup_commands"])
    assert check == ["mountpoint", str(root.parent)]
    assert str(root) in make
    assert make[make.index("-o") + 1] == CLUSTER["auth"]["ssh_user"]
    assert make[make.index("-m") + 1] == "0700"
    assert CLUSTER["provider"]["cache_stopped_nodes"] is False


def test_a_launched_workers_object_store_holds_the_plan_in_shared_memory():
    _, options = raylet(CLUSTER["worker_start_ray_commands"])
    memory = INSTANCE_MEMORY[CLUSTER["available_node_types"]["llm"]["node_config"]["InstanceType"]]
    assert holds_the_plan(options)
    assert "docker" not in CLUSTER, "a container would need --shm-size"
    assert options["object_store_memory"] < memory / 2  # the default size of /dev/shm


def test_the_launched_head_watches_the_plan_that_was_uploaded():
    submit, entrypoint = map(shlex.split, CLUSTER["head_start_ray_commands"][-1].split(" -- "))
    (plan,) = [remote for remote, local in CLUSTER["file_mounts"].items() if local == "examples/plan.yaml"]
    assert "--no-wait" in submit, "`ray up` would never return"
    assert entrypoint == ["raywei", "prewarm", "-f", plan, "--watch"]


@pytest.mark.parametrize("group", [HEAD, WORKERS], ids=["head", "workers"])
def test_a_pods_object_store_fits_dev_shm_and_that_fits_its_limit(group):
    shm = volume_at(group, "/dev/shm")["emptyDir"]
    limit = in_bytes(container(group)["resources"]["limits"]["memory"])
    assert shm["medium"] == "Memory"
    assert pod_options(group)["object_store_memory"] < in_bytes(shm["sizeLimit"]) <= limit - 4 * GIB


def test_a_worker_pods_object_store_holds_the_plan():
    assert holds_the_plan(pod_options(WORKERS))


@pytest.mark.parametrize("group", [HEAD, WORKERS, CRON], ids=["head", "workers", "cron"])
def test_a_pod_runs_as_the_images_user_with_no_fs_group(group):
    context = pod(group)["securityContext"] | container(group)["securityContext"]
    assert context["runAsNonRoot"] is True
    assert f"\nUSER {context['runAsUser']}\n" in DOCKERFILE
    assert "fsGroup" not in context


def test_the_init_container_makes_a_private_root_on_the_host_and_leaves_artifacts_alone(tmp_path):
    variables = {variable["name"]: variable["value"] for variable in container(WORKERS)["env"]}
    root = PurePosixPath(variables["RAYWEI_ROOT"])
    volume = volume_at(WORKERS, root.parent)
    (init,) = pod(WORKERS)["initContainers"]
    assert "hostPath" in volume
    assert init["volumeMounts"] == [{"name": volume["name"], "mountPath": str(root.parent)}]

    owner = "{runAsUser}:{runAsGroup}".format_map(pod(WORKERS)["securityContext"])
    assert f"chown {owner} " in init["command"][-1]
    here = {owner: f"{os.geteuid()}:{os.getegid()}", str(root.parent): tmp_path}
    shell(init["command"], here, check=True)
    store = tmp_path / root.name
    assert stat.S_IMODE(store.stat().st_mode) == 0o700

    (store / "artifact").touch(0o400)
    shell(init["command"], here, check=True)  # the host's next pod
    assert stat.S_IMODE((store / "artifact").stat().st_mode) == 0o400


def test_the_serve_app_leases_what_the_plan_prewarms(monkeypatch):
    def deployment(cls):  # Serve is an extra, and is not installed for the tests
        return SimpleNamespace(bind=cls)

    monkeypatch.setitem(sys.modules, "ray.serve", SimpleNamespace(deployment=deployment))
    monkeypatch.setattr(ray, "serve", sys.modules["ray.serve"], raising=False)
    module, builder = APP["import_path"].split(":")
    with mock.patch.object(raywei, "load", autospec=True) as load:
        replica = runpy.run_path(str(KUBERAY / f"{module}.py"))[builder](APP["args"])

    (model,) = PLAN
    ranks = list(range(model["tp"]))
    assert load.call_args_list == [
        mock.call(model["source"], dtype=model["dtype"], tp_size=model["tp"], tp_rank=rank) for rank in ranks
    ]
    assert [shard["rank"] for shard in replica(None)] == ranks
    assert [entry["name"] for entry in APP["deployments"]] == [type(replica).__name__]
    assert f"COPY examples/kuberay/{module}.py " in DOCKERFILE


def run_the_cron_job(folder, active_cluster):
    """Run it against a stand-in for kubectl. Return its result, its calls, and the text of what it created."""
    kubectl = folder / "kubectl"
    kubectl.write_text(
        f'#!/bin/sh\necho "$@" >> calls\ncase $1 in get) printf "{active_cluster}";; create) cat > created;; esac\n'
    )
    kubectl.chmod(0o700)
    (folder / "created").touch()
    assert volume_at(CRON, "/template")["configMap"]["name"] == NIGHTLY["ConfigMap"]["metadata"]["name"]
    for name, text in NIGHTLY["ConfigMap"]["data"].items():
        (folder / name).write_text(text)
    result = shell(container(CRON)["command"], {"/template": "."}, cwd=folder, env={"PATH": f"{folder}:{os.defpath}"})
    calls = [line.split() for line in (folder / "calls").read_text().splitlines()]
    return result, calls, (folder / "created").read_text()


def test_the_cron_job_replaces_the_ray_job_with_one_for_the_active_cluster(tmp_path):
    result, (get, delete, _), created = run_the_cron_job(tmp_path, "raywei-x7k2p")
    job = yaml.safe_load(created)
    assert result.returncode == 0
    assert get[:3] == ["get", "rayservice", SERVICE["metadata"]["name"]]
    assert delete[:3] == ["delete", "rayjob", job["metadata"]["name"]]
    assert job["kind"] == "RayJob"
    assert job["spec"]["clusterSelector"] == {"ray.io/cluster": "raywei-x7k2p"}

    *command, plan = shlex.split(job["spec"]["entrypoint"])
    assert command == ["raywei", "prewarm", "-f"]
    assert "configMap" in volume_at(HEAD, PurePosixPath(plan).parent)


def test_the_cron_job_changes_nothing_while_the_service_has_no_cluster(tmp_path):
    result, calls, _ = run_the_cron_job(tmp_path, "")
    assert result.returncode == 1
    assert "no active cluster" in result.stderr
    assert [call[0] for call in calls] == ["get"]


def test_the_cron_jobs_account_may_make_its_calls(tmp_path):
    account = pod(CRON)["serviceAccountName"]
    assert account == NIGHTLY["ServiceAccount"]["metadata"]["name"]
    assert NIGHTLY["RoleBinding"]["subjects"] == [{"kind": "ServiceAccount", "name": account}]
    assert NIGHTLY["RoleBinding"]["roleRef"]["name"] == NIGHTLY["Role"]["metadata"]["name"]

    granted = {
        (verb, resource.removesuffix("s"), name)
        for rule in NIGHTLY["Role"]["rules"]
        for verb in rule["verbs"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [None])
    }
    _, (get, delete, _), _ = run_the_cron_job(tmp_path, "raywei-x7k2p")
    assert {tuple(get[:3]), tuple(delete[:3]), ("create", "rayjob", None)} <= granted
