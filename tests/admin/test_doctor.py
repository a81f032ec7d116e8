"""`raywei doctor` with no cluster."""

import json
import re
import shlex
import subprocess
import sys

import pytest

import raywei
from raywei.admin.doctor import memory
from raywei.numa import topology
from raywei.settings import Settings
from raywei.store import mounts
from raywei.store.domain import read_domain
from testkit.helpers import FULL, IDENTITY, overwrite, publish, runtime
from tests.terminal import answer, invoke


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


def faults(check, *arguments):
    (node,) = answer("doctor", *arguments)["nodes"]
    found = [finding for finding in node["findings"] if finding["check"] == check and finding["level"] != "ok"]
    assert all(finding["mend"] for finding in found)
    return found


def test_a_sound_node_passes_every_check_and_gets_no_store(root):
    result = answer("doctor")
    checks = ["version", "filesystem", "permissions", "shared_memory", "object_store", "numa"]
    assert (result["ok"], [finding["check"] for finding in result["nodes"][0]["findings"]]) == (True, checks)
    assert ("0 errors" in invoke("doctor").stdout, root.exists()) == (True, False)


def test_the_mends_for_permissions_work(root):
    publish(root)
    subprocess.run(["chmod", "-R", "ug+w", root], check=True)  # much as a pod's fsGroup does
    result = invoke("doctor")
    assert (result.exit_code, "Mend: Run `chmod -R go-w" in result.stdout) == (1, True)
    while found := faults("permissions"):
        subprocess.run(re.search("`(.*)`", found[0]["mend"])[1], shell=True, check=True)
    assert runtime(root).resolve(IDENTITY).report.outcome == "local_hit"


def test_a_root_that_is_a_file_or_another_users(root, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "is not a folder" in faults("permissions", "--root", tmp_path / "file/store")[0]["message"]
    publish(root)
    monkeypatch.setattr("os.geteuid", lambda: 54321)
    assert "chown -R 54321" in faults("permissions")[0]["mend"]


def test_real_mounts_that_are_small_full_or_read_only(tmp_path):
    doctor = f"{shlex.quote(sys.executable)} -m raywei.cli doctor --json --root"
    script = f"""
        set -e; cd {tmp_path}; mkdir full sealed
        mount -t tmpfs -o size=64m tmpfs /dev/shm
        mount -t tmpfs -o size=1m,mode=700 tmpfs full; head -c 1040000 /dev/zero > full/junk
        mount -t tmpfs -o ro,mode=700 tmpfs sealed
        {doctor} full > full.json; ! {doctor} sealed > sealed.json
    """
    subprocess.run(["unshare", "-Urm", "sh", "-c", script], check=True, timeout=120)
    full, sealed = (
        {finding["check"]: finding for finding in json.loads((tmp_path / name).read_text())["nodes"][0]["findings"]}
        for name in ("full.json", "sealed.json")
    )
    assert ("64.0 MiB" in full["shared_memory"]["message"], "--shm-size" in full["shared_memory"]["mend"]) == (
        True,
        True,
    )
    assert (full["filesystem"]["level"], "raywei evict" in full["filesystem"]["mend"]) == ("warning", True)
    assert (sealed["filesystem"]["level"], "read-only" in sealed["filesystem"]["message"]) == ("error", True)


@pytest.mark.parametrize(("kind", "level"), [("nfs4", "error"), ("overlay", "warning")])
def test_a_filesystem_that_will_not_do(root, tmp_path, monkeypatch, kind, level):
    (tmp_path / "mounts").write_text(f"1 1 0:1 / / rw - {kind} source rw\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", str(tmp_path / "mounts"))
    assert [finding["level"] for finding in faults("filesystem")] == [level]


def test_a_store_that_is_damaged_full_or_of_a_later_format(root, tmp_path):
    overwrite(next(publish(root).glob("*.safetensors")), -1, b"\xff")
    runtime(root, integrity=raywei.IntegrityPolicy(FULL)).resolve(IDENTITY)
    assert IDENTITY.key[:12] in faults("store")[0]["message"]
    runtime(tmp_path / "full", capacity=raywei.CapacityPolicy(max_store_bytes=100))
    assert "raywei policy" in faults("store", "--root", tmp_path / "full")[0]["mend"]
    overwrite(root / "domain.json", (root / "domain.json").read_text().index('"schema_version":1') + 17, b"2")
    assert "later format" in faults("store")[0]["message"]


def test_bad_settings_are_findings(monkeypatch):
    for variable in ("RAYWEI_MODE", "RAYWEI_VALIDATON", "RAYWEI_SERVICE_HOST"):
        monkeypatch.setenv(variable, "sometimes")
    misspelt, bad = faults("settings")
    assert (misspelt["mend"], bad["level"], "RAYWEI_MODE" in bad["message"]) == (
        "Rename it to RAYWEI_VALIDATION.",
        "error",
        True,
    )


def test_the_object_store_is_judged_by_what_is_stored(root, monkeypatch):
    size = sum(path.stat().st_size for path in publish(root).iterdir())
    monkeypatch.setattr(memory, "_plasma", lambda _: None)  # which needs Ray

    def judged(store_bytes):
        return memory.check_memory(Settings(carrier="plasma"), [read_domain(str(root))], store_bytes)[1]

    assert (judged(2 * size).level, judged(size).level) == ("ok", "warning")
    assert f"--object-store-memory={2 * size}" in judged(size).mend


def test_numa(tmp_path, monkeypatch):
    nodes = tmp_path / "devices/system/node"
    for node in (0, 1):
        (nodes / f"node{node}").mkdir(parents=True)
        (nodes / f"node{node}/cpulist").write_text(str(node))
    (nodes / "online").write_text("0-1")
    monkeypatch.setattr(topology, "SYSFS", str(tmp_path))
    monkeypatch.setattr(topology, "PROC", str(tmp_path))
    assert "RAYWEI_SCOPE=numa" in faults("numa")[0]["mend"]
    monkeypatch.setenv("RAYWEI_SCOPE", "numa")
    monkeypatch.setenv("RAYWEI_NUMA_NODE", "7")
    assert [(finding["level"], "no NUMA node 7" in finding["message"]) for finding in faults("numa")] == [
        ("error", True)
    ]
