"""A cluster made by `ray start`, with each node in a network namespace of its own, joined by a bridge.

    unshare -Urn --pid --fork --kill-child --mount-proc python -m tests.on_cluster.namespaces FOLDER

No namespace has a route to anywhere else, and every process ends with this one. It prints what it saw as JSON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import ray
import torch

from raywei.cluster.nodes import alive_nodes
from testkit.cluster import Node, call, key_of, resolve, results
from testkit.helpers import MIB, eventually, leftovers, published, save
from tests.on_cluster.test_peers import resolve_pausing_midway

HEAD = "192.0.2.1"
RAY = str(Path(sys.executable).with_name("ray"))
START = [RAY, "start", "--disable-usage-stats", f"--object-store-memory={100 * MIB}"]


def ip(command, inside=()):
    subprocess.run([*inside, "ip", *command.split()], check=True)


def start_node(folder, number):
    keeper = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    eventually(lambda: os.readlink(f"/proc/{keeper.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    inside, address = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"], f"192.0.2.{10 + number}"
    ip(f"link add port{number} type veth peer name eth0 netns {keeper.pid}")
    ip(f"link set port{number} master br0 up")
    for command in ("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up"):
        ip(command, inside)
    options = [f"--address={HEAD}:6379", f"--node-ip-address={address}", "--num-cpus=1", f"--labels=number={number}"]
    options.append(f"--temp-dir={os.environ['RAY_TMPDIR']}/{number}")  # or they would unpack a job over one another
    env = os.environ | {"RAYWEI_ROOT": str(folder / f"store{number}")}
    subprocess.run([*inside, *START, *options], check=True, env=env, stdout=2)


def submit_job(folder):
    save(folder / "job/model", {"w": torch.ones(1000)})
    (folder / "job/plan.yaml").write_text("models: [{source: model, dtype: bf16}]")
    submit = [RAY, "job", "submit", f"--address=http://{HEAD}:8265", f"--working-dir={folder / 'job'}", "--"]
    entry = [sys.executable, "-m", "raywei.cli", "prewarm", "-f", "plan.yaml"]
    done = subprocess.run([*submit, *entry], capture_output=True, text=True)
    return [done.returncode, done.stdout + done.stderr]


def cut_off_the_sender(folder, nodes):
    ranks, gate = [node.start_rank() for node in nodes], folder / "gate"
    for rank in ranks[:2]:
        assert results(call(rank, resolve, "cut", mebibytes=60)).right
    before = [node.ask_coordinator("sent").get(key_of("cut"), 0) for node in nodes[:2]]
    importing = call(ranks[2], resolve_pausing_midway, "cut", gate, timeout=8)
    eventually(gate.exists)

    def senders():
        return [n for n in range(2) if nodes[n].ask_coordinator("sent").get(key_of("cut"), 0) > before[n]]

    (sender,) = senders()
    ip(f"link set port{sender} nomaster")  # its packets vanish, and no connection is closed
    gate.unlink()
    seen, other = results(importing), 1 - sender
    from_the_other = nodes[other].ask_coordinator("sent")[key_of("cut")] - before[other]
    return [seen.outcome, seen.right, from_the_other // MIB, len(leftovers(nodes[2].root))]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for command in ("link set lo up", "link add br0 type bridge", f"addr add {HEAD}/24 dev br0", "link set br0 up"):
        ip(command)
    head = ["--head", f"--node-ip-address={HEAD}", f"--dashboard-host={HEAD}", "--num-cpus=0"]
    subprocess.run([*START, *head], check=True, stdout=2)
    for number in range(3):
        start_node(folder, number)
    ray.init(f"{HEAD}:6379", _node_ip_address=HEAD, log_to_driver=False)
    ids = {int(node.labels["number"]): node.id for node in alive_nodes().values() if "number" in node.labels}
    nodes = [Node(ids[number], folder / f"store{number}", None) for number in range(3)]
    seen = {"job": submit_job(folder), "prewarmed": [published(node.root) for node in nodes]}
    print(json.dumps(seen | {"cut": cut_off_the_sender(folder, nodes)}), flush=True)
    os._exit(0)
