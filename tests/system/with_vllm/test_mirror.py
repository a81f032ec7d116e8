"""vLLM on a model in a real S3 bucket, with Ray."""

import pytest

from raywei.cluster.connection import embedded_ray
from tests.helpers import OBJECT_STORE_BYTES
from tests.system.s3 import BUCKET, Relay, s3_server
from tests.system.with_vllm.engines import RAYWEI, run_engines
from tests.system.with_vllm.test_loader import assert_as_default, ours, save_llama

pytestmark = pytest.mark.timeout(1000)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("mirror")
    (scratch / "vllm").mkdir()
    local = save_llama(scratch / "model", 0)
    with (
        s3_server(scratch / "s3") as s3,
        Relay(s3) as relay,
        embedded_ray(num_cpus=1, object_store_memory=OBJECT_STORE_BYTES, log_to_driver=False) as address,
    ):
        s3.upload(scratch / "model", "llama")
        counted, plain = (local | {"model": uri} for uri in (s3.uri("llama", port=relay.port), f"s3://{BUCKET}/llama"))
        engines = {
            "default": local,
            "cold": counted | RAYWEI,
            "warm": counted | RAYWEI,
            "orphaned": counted | RAYWEI | {"orphaned": True},
            "original": local | RAYWEI,
            "reloaded": plain | RAYWEI | {"reload": True},
            "disabled": plain | ours(mode="disabled"),
            "prewarm": plain | {"prewarm": True},
        }
        variables = s3.variables | {"RAYWEI_ADDRESS": address, "XDG_CACHE_HOME": f"{scratch}/cache"}
        seen = run_engines("0.35", scratch, engines, **variables)
    return seen | {"scratch": scratch, "reads": relay.sent / (scratch / "model/model.safetensors").stat().st_size}


@pytest.mark.parametrize("name", ["cold", "warm", "orphaned", "original", "reloaded"])
def test_it_gives_the_default_loaders_weights_and_tokens_from_one_artifact(seen, name):
    assert_as_default(seen[name], seen["default"], "local_production" if name == "cold" else "local_hit")
    assert seen[name]["ranks"][0]["carrier"] == "plasma"


def test_three_starts_download_the_weights_once_and_none_stay(seen):
    assert 1 <= seen["reads"] < 1.1
    assert list(seen["scratch"].glob("cache/**/*.safetensors")) == []


def test_the_default_loader_reads_the_mirror_when_the_cache_is_disabled(seen):
    (rank,), (default,) = seen["disabled"]["ranks"], seen["default"]["ranks"]
    assert (rank["outcome"], rank["weights"]) == ("canonical_direct", default["weights"])


def test_a_prewarms_engine_works_out_the_same_key(seen):
    assert seen["prewarm"][0] == "local_hit"
