"""Writes a release's fixtures to tests/data/releases/COMMIT, by running that commit's raywei.

    make record-release COMMIT=0f66853

The keys of whole models name the versions of torch and the model libraries. Record every release again when
requirements-dev.txt moves to other ones.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
RELEASES = REPOSITORY / "tests/data/releases"


def run_release(commit):
    """Runs this module again, with the commit's raywei ahead of the working tree's."""
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit, "raywei"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RAYWEI_")}
        variables["PYTHONPATH"] = f"{checkout}:{REPOSITORY}"
        subprocess.run([sys.executable, "-m", __spec__.name, commit, checkout], cwd=checkout, env=variables, check=True)


def record(target, checkout):
    import raywei
    from tests.compatibility import interface, json_output

    assert Path(raywei.__file__).is_relative_to(checkout)
    target.mkdir(parents=True, exist_ok=True)
    write_json(target / "interface.json", interface.describe(checkout / "scratch"))
    (folder := checkout / "fixture").mkdir()
    write_json(target / "artifacts.json", fill_stores(folder))
    with tarfile.open(target / "stores.tar.xz", "w:xz") as archive:
        for name in ("sources", "store", "remote"):
            archive.add(folder / name, name, filter=without_owner)
    write_json(target / "json-output.json", json_output.describe(checkout / "commands"))


def fill_stores(folder):
    from huggingface_hub import constants

    from testkit.fake_hub import FakeHub
    from tests.commands import command
    from tests.compatibility import stores

    os.environ["RAYWEI_ROOT"], constants.HF_HUB_CACHE = str(folder / "store"), str(folder / "hub-cache")
    stores.save_sources(sources := folder / "sources")
    loads = {name: load(sources, mode="required") for name, load in stores.LOADS.items()}
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        hub.push(stores.REPO, sources / "llama")
        loads["from the Hub"] = [stores.load_from_hub(mode="required")]
    with stores.compile_cache(folder / "compilers") as cache:
        (own := folder / "compilers/own").mkdir(parents=True)
        (own / "kernel.so").write_bytes(stores.KERNEL)
    found = {name: [stores.summary(one)[1:] for one in loaded] for name, loaded in loads.items()}
    command("pin", *(key for key, _ in found["tensors with TP"]))
    limits = [f"--{name.removesuffix('_bytes').replace('_', '-')}={size}" for name, size in stores.POLICY.items()]
    command("policy", *limits, "--keep-free", "3%")
    command("push", "--all", "--to", folder / "remote")
    del loads
    listed = {row.pop("key"): row for row in command("ls")["artifacts"]}
    labels = {key: {name: row[name] for name in ("name", "dtype", "tp_rank", "pinned")} for key, row in listed.items()}
    return {"loads": found, "hub": hub.url, "compile cache": cache.identity.key, "listed": labels}


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_json(path, content):
    """One entry a line, so that a new recording has a readable diff."""
    lines = (f"{json.dumps(name)}: {json.dumps(value, sort_keys=True)}" for name, value in sorted(content.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_release(sys.argv[1])
    else:
        record(RELEASES / sys.argv[1], Path(sys.argv[2]))
