"""Commands from a machine that reaches only the dashboard. `testkit.namespaces.run_isolated` runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from testkit.helpers import eventually, published, save
from testkit.namespaces import HEAD, finish, start_cluster

DASHBOARD = f"http://{HEAD}:8265"


def start(folder, *arguments, **variables):
    """RAY_ADDRESS names another cluster, to which Ray's own client would go."""
    own = {"RAY_TMPDIR": f"{folder}/laptop", "RAYWEI_ROOT": f"{folder}/laptop/store", "RAY_ADDRESS": "127.0.0.1:1"}
    command = [sys.executable, "-m", "raywei.cli", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder / "laptop", env=os.environ | own | variables, **pipes)


def ended(process):
    out, err = process.communicate(timeout=200)
    return [process.returncode, out, err]


def essentials(folder, run):
    (folder / "laptop/plan.yaml").write_text(f"models: [{{source: {folder / 'model'}, dtype: bf16}}]")
    return {
        "cold": run("prewarm", "-f", "plan.yaml", "--check", "--json"),
        "prewarm": run("prewarm", "-f", "plan.yaml", "--no-pin"),
        "wrong token": run("status", RAY_AUTH_TOKEN="0" * 32),
    }


def the_rest(folder, run):
    (folder / "laptop/models").mkdir()
    config = {"model_loading_config": {"model_id": str(folder / "model")}, "accelerator_config": {"kind": "cpu"}}
    (folder / "laptop/models/llm.yaml").write_text(json.dumps(config | {"engine_kwargs": {"load_format": "raywei"}}))
    (folder / "laptop/serve.yaml").write_text("applications: [{args: {llm_configs: [models/llm.yaml]}}]")
    seen = {
        "serve": run("prewarm", "--serve-config", "serve.yaml", "--dry-run"),
        "publish": run("publish", "policy", folder / "model", "--no-promote", "--label", "a=b c", "--label=d=e"),
        "promote": run("promote", "policy", 1),
        "versions": ended(start(folder, "versions", "--json", RAY_ADDRESS=DASHBOARD)),
        "rollout": run("rollout", "absent", "raywei://policy"),
        "status": run("status", "--json"),
    }
    watch = start(folder, "prewarm", "raywei://policy", "--watch", "--address", DASHBOARD)
    eventually(lambda: "is warm after" in watch.stderr.readline() or watch.poll() is not None)
    watch.send_signal(signal.SIGTERM)
    return seen | {"watch": ended(watch)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # the head's `python`
    os.environ["RAYWEI_ROOT"] = str(folder / "head")
    (node,) = start_cluster(folder, 1)
    (folder / "laptop").mkdir()
    save(folder / "model", {"w": torch.ones(1000)}, config={"model_type": "llama"})

    def run(*arguments, **variables):
        return ended(start(folder, *arguments, "--address", DASHBOARD, **variables))

    seen = {"essentials": essentials, "the rest": the_rest}[sys.argv[2]](folder, run)
    finish(seen | {"stored": published(node.root), "laptop's store": (folder / "laptop/store").exists()})
