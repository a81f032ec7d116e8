import os

import pytest

from raywei.memory import cgroup

HOST = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def confine(monkeypatch, folder, memberships, files):
    """Gives raywei a /proc/self/cgroup and a /sys/fs/cgroup that hold these."""
    for name, text in {"memberships": memberships, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroup, "MEMBERSHIPS", folder / "memberships")
    monkeypatch.setattr(cgroup, "MOUNT", folder)


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/", {"memory.max": "max"}, HOST),
        ("0::/pod/container", {"pod/memory.max": 1000, "pod/container/memory.max": "max"}, 1000),
        ("0::/pod/a:b", {"pod/memory.max": 1000, "pod/a:b/memory.max": 500, "other/memory.max": 1}, 500),
        ("4:memory:/docker/id\n3:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 1000}, 1000),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 9223372036854771712}, HOST),
        ("4:memory:/job", {}, HOST),
    ],
)
def test_the_memory_limit_is_the_lowest_that_applies(tmp_path, monkeypatch, memberships, files, expected):
    confine(monkeypatch, tmp_path, memberships, files)
    assert cgroup.memory_limit() == expected
