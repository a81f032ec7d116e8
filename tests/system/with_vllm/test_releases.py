"""The vLLM artifacts that a release wrote open whole, and still hit unless they may be wrong."""

import json
import tarfile

import pytest

from testkit.vllm_process import run_engines
from tests.commands import command
from tests.compatibility.record import RELEASES
from tests.system.with_vllm.record import VERSION, cached_engines, default_engines

pytestmark = pytest.mark.timeout(900)

# A release's artifacts of these kinds may be wrong, so their keys have changed. docs/serve-llm.md lists them.
REKEYED = {"0f66853": ("moe, auto",)}


@pytest.mark.parametrize("release", sorted(REKEYED))
def test_a_releases_artifacts_are_sound_and_each_engine_gets_the_default_loaders_weights(release, tmp_path):
    with tarfile.open(RELEASES / release / "vllm.tar.xz") as fixture:
        fixture.extractall(tmp_path, filter=lambda entry, _: entry.replace(uid=None, gid=None, uname=None, gname=None))
    recorded = json.loads((RELEASES / release / "vllm.json").read_text())
    assert {stage for _, stage in recorded.values()} == {"raw", "processed"}
    verified = command("verify")["artifacts"]
    assert {row["key"]: row["state"] for row in verified} == {key: "sound" for key, _ in recorded.values()}

    seen = run_engines(VERSION, tmp_path, default_engines(tmp_path / "sources") | cached_engines(tmp_path / "sources"))
    for name, (key, _) in recorded.items():
        default, (rank,) = seen[name.partition(",")[0]], seen[name]["ranks"]
        assert (seen[name]["tokens"], rank["weights"]) == (default["tokens"], default["ranks"][0]["weights"]), name
        if name in REKEYED[release]:
            assert rank["key"] not in (None, key), name
        else:
            assert (rank["outcome"], rank["key"]) == ("local_hit", key), name
