"""Writes a release's vLLM fixture to tests/data/releases/COMMIT, by running engines on that commit's raywei.

    .venv/bin/python scripts/offline.py .venv-vllm/bin/python -m tests.system.with_vllm.record 0f66853

The keys name the versions of vLLM and torch, and a model's config as transformers reads it. Record every release again
when tests/system/requirements.txt moves to other ones. They do not depend on the CPU, since no model here is quantised.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from testkit.vllm_process import RAYWEI, run_engines
from tests.compatibility.record import RELEASES, REPOSITORY, without_owner, write_json
from tests.system.with_vllm.checkpoints import save_llama, save_moe

VERSION = "0.35"
SMALL = {"hidden_size": 32, "head_dim": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}


def default_engines(sources):
    return {name: {"model": sources / name, "skip_tokenizer_init": True} for name in ("dense", "moe")}


def cached_engines(sources):
    """Each model with each value of `stage`."""
    return {
        f"{name}, {stage}": engine | RAYWEI | {"model_loader_extra_config": {"stage": stage, "compile_cache": False}}
        for name, engine in default_engines(sources).items()
        for stage in ("auto", "raw")
    }


def record(commit, scratch):
    (code := scratch / "code").mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "raywei"], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=code, check=True)
    sources = scratch / "sources"
    save_llama(sources / "dense", 0, **SMALL)
    save_moe(sources / "moe", **SMALL, moe_intermediate_size=32)
    seen = run_engines(VERSION, scratch, cached_engines(sources), code=code)
    ranks = {name: engine["ranks"][0] for name, engine in seen.items()}
    assert {rank["outcome"] for rank in ranks.values()} == {"local_production"}, json.dumps(ranks)
    write_json(RELEASES / commit / "vllm.json", {name: [rank["key"], rank["stage"]] for name, rank in ranks.items()})
    with tarfile.open(RELEASES / commit / "vllm.tar.xz", "w:xz") as fixture:
        for name in ("sources", "store"):
            fixture.add(scratch / name, name, filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
