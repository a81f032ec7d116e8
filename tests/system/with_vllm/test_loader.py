"""`load_format="raywei"` against vLLM's default loader. The engines share a process, since importing vLLM is slow."""

import functools

import pytest
from huggingface_hub.constants import HF_HOME

from raywei.cluster.connection import embedded_ray
from testkit.helpers import OBJECT_STORE_BYTES, SMOLLM
from testkit.s3 import BUCKET, Relay
from testkit.vllm_process import RAYWEI, run_engines
from tests.system.with_vllm.checkpoints import save_llama, save_moe, save_mtp

pytestmark = pytest.mark.timeout(1000)
on_both_versions = pytest.mark.parametrize(
    "seen", [pytest.param("0.34", marks=pytest.mark.slow("0.34")), "0.35"], indirect=True
)
ON_BOTH_VERSIONS = ("default", "miss", "hit", "reloaded", "fp8, default", "fp8 miss", "fp8 hit")
ON_BOTH_VERSIONS += ("to fail", "failing, default", "failing", "after failing", "MTP, default", "MTP, miss", "MTP, hit")


def ours(**options):
    return RAYWEI | {"model_loader_extra_config": options}


@functools.cache
def run_all(version, scratch, s3):
    smollm, base, tuned = {"model": SMOLLM}, save_llama(scratch / "base", 0), save_llama(scratch / "tuned", 1)
    fp8 = save_llama(scratch / "fp8", 2, fp8=True) | {"dtype": "bfloat16"}
    (scratch / "vllm/torch_compile_cache").mkdir(parents=True)
    (scratch / "vllm/torch_compile_cache/graph.py").write_text("compiled")
    engines = {
        "default": smollm,
        "miss": smollm | RAYWEI,
        "hit": smollm | RAYWEI | {"max_num_seqs": 3, "max_model_len": 64},
        "reloaded": smollm | RAYWEI | {"reload": True},
        "base": base | RAYWEI,
        "tuned, default": tuned,
        "tuned": tuned | RAYWEI,
        "other rope": tuned
        | RAYWEI
        | {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}},
        "other kernels": tuned | RAYWEI | {"variables": {"VLLM_USE_DEEP_GEMM_E8M0": "0"}},
        "unchecked": tuned | ours(enable_weights_track=False),
        "MTP, default": (mtp := save_mtp(scratch / "mtp", 0)),
        "MTP, miss": mtp | RAYWEI,
        "MTP, hit": mtp | RAYWEI,
        "raw miss": tuned | ours(stage="raw"),
        "raw hit": tuned | ours(stage="raw"),
        "fp8, default": fp8,
        "fp8 miss": fp8 | RAYWEI,
        "fp8 hit": fp8 | RAYWEI,
        "to fail": (spoilt := save_llama(scratch / "spoilt", 3)) | RAYWEI,
        "failing, default": spoilt,
        "failing": spoilt | RAYWEI | {"failing_rank": 0},
        "after failing": spoilt | RAYWEI,
        "no store": tuned | ours(root="/proc/none"),
    }
    if version == "0.34":
        return run_engines(version, scratch, {name: engines[name] for name in ON_BOTH_VERSIONS})
    with (
        Relay(s3) as relay,
        Relay(s3) as mtp_relay,
        embedded_ray(num_cpus=1, object_store_memory=OBJECT_STORE_BYTES, log_to_driver=False) as address,
    ):
        s3.upload(tuned["model"], "tuned"), s3.upload(mtp["model"], "mtp")
        mirror = tuned | {"model": f"s3://{BUCKET}/tuned"}
        with_ray = ours(root=scratch / "new", address=address)
        on_ray = tuned | {"model": s3.uri("tuned", port=relay.port)} | with_ray
        mtp_on_ray = mtp | {"model": s3.uri("mtp", port=mtp_relay.port)} | with_ray
        engines |= {
            "mirror, reloaded": mirror | RAYWEI | {"reload": True},
            "reloaded from a mirror": base | RAYWEI | {"reload": mirror["model"]},
            "mirror, disabled": mirror | ours(mode="disabled"),
            "mirror, prewarm": mirror | {"prewarm": True},
            "MTP, prewarm": mtp | {"prewarm": True},
            # Last, since the process stays connected.
            "disk full": tuned | ours(root=scratch / "new", address=address, stage="raw") | {"disk_full": True},
            "MTP, mirror, cold": mtp_on_ray | {"disk_full": False},
            "MTP, mirror, warm": mtp_on_ray,
            "mirror, cold": on_ray,
            "mirror, warm": on_ray,
            "mirror, orphaned": on_ray | {"orphaned": True},
        }
        seen = run_engines(
            version, scratch, engines, XDG_CACHE_HOME=f"{scratch}/cache", HF_HOME=HF_HOME, **s3.variables
        )
    reads = relay.sent / (tuned["model"] / "model.safetensors").stat().st_size
    seen["MTP reads"] = mtp_relay.sent / (mtp["model"] / "model.safetensors").stat().st_size
    return seen | {"reads": reads, "kept": list(scratch.glob("cache/**/*.safetensors"))}


@pytest.fixture
def seen(request, tmp_path_factory, s3):
    version = getattr(request, "param", "0.35")
    return run_all(version, tmp_path_factory.getbasetemp() / f"vllm-{version}", s3)


def assert_as_default(seen, default, outcome, stage="processed", shared=1):
    assert seen["tokens"] == default["tokens"]
    for rank in seen["ranks"]:
        assert (rank["outcome"], rank["stage"], rank["shared"]) == (outcome, stage, shared)
    assert [rank["weights"] for rank in seen["ranks"]] == [rank["weights"] for rank in default["ranks"]]


@on_both_versions
@pytest.mark.parametrize(("name", "outcome"), [("miss", "local_production"), ("hit", "local_hit")])
def test_a_miss_and_a_hit_give_the_default_loaders_weights_and_tokens_with_no_copy(seen, name, outcome):
    assert_as_default(seen[name], seen["default"], outcome)


@on_both_versions
def test_a_restored_model_can_reload_its_weights(seen):
    assert_as_default(seen["reloaded"], seen["default"], "local_hit")


def test_a_reload_from_a_mirror_hits_the_artifact_of_its_original(seen):
    engine, default = seen["reloaded from a mirror"], seen["tuned, default"]
    (before,), (after,) = engine["ranks"], engine["reloaded"]
    assert (engine["tokens"], after["weights"]) == (default["tokens"], default["ranks"][0]["weights"])
    assert (before["outcome"], before["shared"]) == ("local_hit", 1)
    assert (after["outcome"], after["key"], after["shared"]) == ("local_hit", seen["tuned"]["ranks"][0]["key"], 1)


def assert_fell_back(seen, default, cause):
    assert seen["tokens"] == default["tokens"]
    assert [rank["weights"] for rank in seen["ranks"]] == [rank["weights"] for rank in default["ranks"]]
    ((outcome, reason),) = {(rank["outcome"], rank["reason"]) for rank in seen["ranks"]}
    assert (outcome, cause in reason) == ("canonical_fallback", True), reason


@on_both_versions
@pytest.mark.parametrize(("name", "cause"), [("failing", "cannot use these"), ("after failing", "artifact_denied")])
def test_a_hit_that_cannot_be_restored_ends_in_the_default_loaders_model_and_is_not_tried_again(seen, name, cause):
    assert_fell_back(seen[name], seen["failing, default"], cause)


def test_a_fine_tune_with_the_same_shapes_gets_its_own_weights(seen):
    assert_as_default(seen["tuned"], seen["tuned, default"], "local_production")
    assert seen["tuned"]["tokens"] != seen["base"]["tokens"]


@pytest.mark.parametrize("name", ["other rope", "other kernels", "unchecked"])
def test_what_may_change_the_weights_changes_the_key(seen, name):
    assert seen[name]["ranks"][0]["outcome"] == "local_production"


def assert_draft_as_default(seen, default, outcome):
    assert_as_default(seen, default, outcome)
    assert_as_default(seen | {"ranks": seen["drafts"]}, default | {"ranks": default["drafts"]}, outcome)


@on_both_versions
@pytest.mark.parametrize(("name", "outcome"), [("miss", "local_production"), ("hit", "local_hit")])
def test_an_mtp_draft_is_cached_beside_its_target(seen, name, outcome):
    assert_draft_as_default(seen[f"MTP, {name}"], seen["MTP, default"], outcome)


def test_a_target_and_its_mtp_draft_download_their_mirror_once_between_them(seen):
    assert_draft_as_default(seen["MTP, mirror, cold"], seen["MTP, default"], "local_production")
    assert_draft_as_default(seen["MTP, mirror, warm"], seen["MTP, default"], "local_hit")
    assert 1 <= seen["MTP reads"] < 1.1


def test_a_prewarm_names_the_drafts_artifact_too(seen):
    assert seen["MTP, prewarm"] == ["local_hit"] * 3  # with the compile cache


def test_a_producers_weights_move_into_plasma_as_they_are_written(seen):
    assert seen["MTP, mirror, cold"]["moved"] == [pytest.approx(1, abs=0.05)] * 2


def test_after_a_failed_publication_the_producers_model_leaves_plasma_and_serves(seen):
    assert_fell_back(seen["disk full"], seen["tuned, default"], "No space left")
    assert (seen["disk full"]["moved"], seen["disk full"]["ranks"][0]["shared"]) == ([pytest.approx(1, abs=0.01)], 0)


@pytest.mark.parametrize(("name", "outcome"), [("raw miss", "local_production"), ("raw hit", "local_hit")])
def test_weights_from_before_post_processing_give_the_same(seen, name, outcome):
    assert_as_default(seen[name], seen["tuned, default"], outcome, "raw")


@on_both_versions
@pytest.mark.parametrize(("name", "outcome"), [("fp8 miss", "local_production"), ("fp8 hit", "local_hit")])
def test_a_compressed_tensors_fp8_checkpoint_is_cached_before_post_processing(seen, name, outcome):
    # Post-processing makes 16 bytes of parameters anew.
    assert_as_default(seen[name], seen["fp8, default"], outcome, "raw", pytest.approx(1, abs=1e-5))


def test_with_no_store_the_default_loader_runs(seen):
    (rank,) = seen["no store"]["ranks"]
    assert (rank["outcome"], seen["no store"]["tokens"]) == ("canonical_fallback", seen["tuned, default"]["tokens"])
    assert "/proc/none" in rank["reason"]


@on_both_versions
def test_the_compile_cache_is_published_before_the_engine_serves(seen):
    assert (seen["default"]["artifacts"], seen["miss"]["artifacts"]) == (
        [],
        ["files.safetensors", "model-00001.safetensors"],
    )


@pytest.mark.parametrize("name", ["cold", "warm", "orphaned"])
def test_a_mirror_in_s3_gives_the_same_cold_warm_and_with_its_coordinator_dead(seen, name):
    outcome = "local_production" if name == "cold" else "local_hit"
    assert_as_default(seen[f"mirror, {name}"], seen["tuned, default"], outcome)
    assert seen[f"mirror, {name}"]["ranks"][0]["carrier"] == "plasma"


def test_three_starts_download_a_mirrors_weights_once_and_none_stay(seen):
    assert (1 <= seen["reads"] < 1.1, seen["kept"]) == (True, [])


def test_a_mirror_has_its_originals_key_in_an_engine_and_in_a_prewarm(seen):
    assert_as_default(seen["mirror, reloaded"], seen["tuned, default"], "local_hit")
    assert seen["mirror, prewarm"][0] == "local_hit"


def test_the_default_loader_reads_a_mirror_when_the_cache_is_disabled(seen):
    (rank,), (default,) = seen["mirror, disabled"]["ranks"], seen["tuned, default"]["ranks"]
    assert (rank["outcome"], rank["weights"]) == ("canonical_direct", default["weights"])


@pytest.fixture(scope="module")
def parallel(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("parallel")
    moe = save_moe(scratch / "moe")
    layouts = {
        "dense": {"model": SMOLLM, "tensor_parallel_size": 3},
        "MoE, TP": moe | {"tensor_parallel_size": 2},
        "MoE, EP": moe | {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    }
    engines = {}
    for name, layout in layouts.items():
        engines |= {f"{name}, default": layout, f"{name}, miss": layout | RAYWEI, f"{name}, hit": layout | RAYWEI}
    engines |= {"failing": layouts["MoE, EP"] | RAYWEI | {"failing_rank": 1}, "after": layouts["MoE, EP"] | RAYWEI}
    engines["stuck"] = layouts["MoE, TP"] | ours(timeout_seconds=10) | {"failing_rank": 1, "in_a_collective": True}
    return run_engines("0.35", scratch, engines | {"MoE, whole": moe})


@pytest.mark.slow("parallel")
@pytest.mark.parametrize(
    ("name", "size", "stage"), [("dense", 3, "processed"), ("MoE, TP", 2, "raw"), ("MoE, EP", 2, "raw")]
)
def test_parallel_ranks_give_the_default_loaders_weights_and_tokens(parallel, name, size, stage):
    default = parallel[f"{name}, default"]
    assert len({rank["weights"] for rank in default["ranks"]}) == size
    assert_as_default(parallel[f"{name}, miss"], default, "local_production", stage)
    assert_as_default(parallel[f"{name}, hit"], default, "local_hit", stage)


@pytest.mark.slow("parallel")
def test_the_cpu_plugin_gives_a_moe_model_the_same_tokens_however_it_is_split(parallel):
    tp, ep = parallel["MoE, TP, default"], parallel["MoE, EP, default"]
    assert tp["tokens"] == ep["tokens"] == parallel["MoE, whole"]["tokens"]
    assert tp["ranks"][0]["weights"] != ep["ranks"][0]["weights"]


@pytest.mark.slow("parallel")
@pytest.mark.parametrize(("name", "cause"), [("failing", "cannot use these"), ("after", "artifact_denied")])
def test_all_ranks_fall_back_for_one_cause_when_one_cannot_restore(parallel, name, cause):
    assert_fell_back(parallel[name], parallel["MoE, EP, default"], cause)
    assert "Rank 1 " in parallel[name]["ranks"][0]["reason"]


@pytest.mark.slow("parallel")
def test_an_engine_fails_and_does_not_hang_when_ranks_wait_in_a_collective_for_one_that_cannot_restore(parallel):
    assert "initialization failed" in parallel["stuck"]


@pytest.mark.slow
def test_the_last_pipeline_stage_caches_its_draft_without_the_other_stages(tmp_path):
    split = save_mtp(tmp_path / "mtp", 0) | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    seen = run_engines("0.35", tmp_path, {"default": split, "miss": split | RAYWEI, "hit": split | RAYWEI})
    for engine in seen.values():
        assert engine["drafts"][:2] == [None, None]
        del engine["drafts"][:2]
    assert_draft_as_default(seen["miss"], seen["default"], "local_production")
    assert_draft_as_default(seen["hit"], seen["default"], "local_hit")
