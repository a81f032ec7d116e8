"""What a hit does when it cannot be restored, and what a reload does to a restored model."""

import gc
import os
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import vllm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.utils import is_weights_pre_processed

import raywei
from raywei.integrations.vllm import engine_load, ranks
from raywei.integrations.vllm.loader import RayweiLoader
from raywei.prewarming.options import PrewarmOptions
from raywei.settings import read_settings
from raywei.store.paths import StorePaths
from raywei.store.slow_loads import slow_loads
from tests.commands import command
from tests.system.with_vllm.without_engine.loading import by_default, cached


def raise_error(layer):
    raise RuntimeError("this backend cannot use pre-processed weights")


def convert_again(layer):
    layer.weight.data.mul_(2)


def on_a_hit(action):
    """Make a method on raywei's list misbehave when it meets post-processed weights."""
    process = UnquantizedLinearMethod.process_weights_after_loading
    return mock.patch.object(
        UnquantizedLinearMethod,
        "process_weights_after_loading",
        lambda self, layer: action(layer) if is_weights_pre_processed() else process(self, layer),
    )


FAULTS = {
    "cannot use pre-processed weights": lambda: on_a_hit(raise_error),
    "was post-processed a second time": lambda: on_a_hit(convert_again),
    "out of memory": lambda: mock.patch.object(engine_load, "unpack", side_effect=MemoryError("out of memory")),
    "does not hold what the artifact does": lambda: mock.patch.object(engine_load, "unpack", return_value=None),
}


def stored(root):
    return os.listdir(root / "artifacts")


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_restore_ends_in_a_good_model_and_the_artifact_is_not_used_again(base, root, cause):
    default = by_default(base)
    assert cached(base).report.outcome == "local_production"
    gc.collect()
    with FAULTS[cause]():
        loaded = cached(base)
    assert (loaded.report.outcome, loaded.weights) == ("canonical_fallback", default.weights)
    assert cause in loaded.report.reason
    again = cached(base)
    assert (again.report.outcome, again.weights) == ("canonical_fallback", default.weights)
    assert cause in again.report.reason
    assert "artifact_denied" in again.report.reason


def test_a_denied_artifact_is_neither_imported_nor_produced_until_its_note_is_deleted(base, root, tmp_path):
    remote = {"remote": f"file://{tmp_path}/remote"}
    (tmp_path / "remote").mkdir()
    cached(base)
    command("push", "--all", "--to", remote["remote"])
    shutil.rmtree(root)
    with on_a_hit(raise_error):
        first = cached(base, remote)
    assert ("remote", "success") in [(attempt.stage, attempt.result) for attempt in first.report.attempts]
    assert stored(root) == []
    second = cached(base, remote)
    assert (second.report.outcome, stored(root)) == ("canonical_fallback", [])
    assert cached(base, {"stage": "raw"}).report.outcome == "local_production"
    os.unlink(second.report.reason.partition("delete ")[2].partition(". (")[0])
    assert cached(base, remote).report.outcome == "remote_import"


def test_the_failed_model_is_freed_before_the_next_is_built(base, monkeypatch):
    cached(base)
    build, built, alive = RayweiLoader.create_model, [], []

    def note_and_build(self, **arguments):
        alive.append([type(module()).__name__ for module in built if module() is not None])
        model = build(self, **arguments)
        built.extend(map(weakref.ref, model.modules()))
        return model

    monkeypatch.setattr(RayweiLoader, "create_model", note_and_build)
    with on_a_hit(raise_error):
        loaded = cached(base)
    assert alive == [[], []]
    layers = loaded.config.compilation_config.static_forward_context.values()
    assert len(layers) == 2
    assert set(layers) <= set(loaded.model.modules())


def test_in_required_mode_a_failed_restore_raises_its_cause(base):
    cached(base)
    with on_a_hit(raise_error), pytest.raises(raywei.HostWeightError, match="cannot use pre-processed weights"):
        cached(base, {"mode": "required"})


def test_an_artifact_is_not_blamed_for_what_fails_the_default_loader_too(base):
    cached(base)
    failing = mock.patch.object(UnquantizedLinearMethod, "process_weights_after_loading", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        cached(base)
    assert cached(base).report.outcome == "local_hit"


def test_a_manifest_that_is_too_large_falls_back_and_is_not_produced_again(base, monkeypatch):
    monkeypatch.setattr("raywei.store.files.MAX_JSON_BYTES", 4000)
    default = by_default(base)
    with mock.patch.object(engine_load, "DeltaBuilder", wraps=engine_load.DeltaBuilder) as productions:
        for loaded in (cached(base), cached(base)):
            assert (loaded.report.outcome, loaded.weights) == ("canonical_fallback", default.weights)
            assert "artifact_too_large" in loaded.report.reason
    assert productions.call_count == 1


def test_a_hit_names_an_artifact_whose_producer_was_interrupted(base, root):
    with mock.patch.object(ranks, "write_label", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        cached(base)
    key = cached(base).report.identity.key
    assert str(base["model"]) in (root / "raywei/labels" / key).read_text()


def leases(root):
    gc.collect()
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{root}/artifacts" in line]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_after_a_reload_neither_the_report_nor_a_lease_names_the_artifact(base, tuned, root, scheme):
    cached(base)
    loaded = cached(base)
    assert loaded.how == ("local_hit", "processed")
    assert leases(root)
    loaded.reload(f"{scheme}{tuned['model']}")
    assert loaded.weights == by_default(tuned).weights
    assert (loaded.how, loaded.report.carrier, leases(root)) == (("canonical_direct", None), "private", [])
    assert command("status")["domains"][0]["leases"] == []


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_reload_from_a_folder_without_weights_raises_also_for_an_engine_from_a_uri(base, tuned, tmp_path, scheme):
    (empty := tmp_path / "empty").mkdir()
    shutil.copy(base["model"] / "config.json", empty)
    loaded = cached(base, model=f"file://{base['model']}")
    loaded.reload()
    assert loaded.weights == by_default(base).weights
    loaded.reload(tuned["model"])
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        loaded.reload(f"{scheme}{empty}")


def test_ray_datas_stage_hands_a_uri_to_vllm_and_downloads_nothing():
    from ray.llm._internal.batch.stages import vllm_engine_stage
    from ray.llm._internal.common.utils.download_utils import CloudModelDownloader

    from raywei.integrations.vllm.data_stage import RayweiEngineUDF

    with (
        mock.patch.object(vllm_engine_stage, "vLLMEngineWrapper") as engine,
        mock.patch.object(CloudModelDownloader, "get_model", return_value="/downloaded"),
    ):
        engine().get_scheduler_config().max_num_seqs = 1
        for uri, given in (
            ("s3://bucket/model",) * 2,
            ("azure://models@account.blob.core.windows.net/a", "/downloaded"),
        ):
            RayweiEngineUDF("__data", [], 1, 1, uri, {"load_format": "raywei"})
            assert engine.call_args.kwargs["model_source"] == given


def test_a_vllm_that_is_too_old_is_refused_by_name(base, monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 30, 0))
    with pytest.raises(raywei.HostWeightError, match=r"needs vLLM 0\.34"):
        cached(base)


def test_a_file_uri_loads_offline(base, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    uri = f"file://{base['model']}"
    assert cached(base, model=uri, tokenizer=uri).weights == by_default(base).weights


@pytest.mark.parametrize("before", [None, "1"])
def test_a_prewarm_leaves_its_callers_environment_as_it_was(base, monkeypatch, before):
    name, during = "VLLM_ENABLE_V1_MULTIPROCESSING", []
    monkeypatch.setenv(name, before) if before else monkeypatch.delenv(name)

    def start_and_fail(*_, **__):
        vllm.envs.enable_envs_cache()
        during.append(getattr(vllm.envs, name))
        raise RuntimeError("no room")

    monkeypatch.setattr(vllm, "LLM", start_and_fail)
    with pytest.raises(raywei.HostWeightError, match="no room"):
        PrewarmOptions(for_="vllm").task(str(base["model"]), None).loader.run(read_settings(), None, None)
    assert (during, os.environ.get(name), getattr(vllm.envs, name)) == ([False], before, True)


@pytest.mark.parametrize("options", [{}, {"raywei_heartbeat_key": "engine/1"}])
def test_only_a_prewarms_worker_is_no_slow_start(base, root, options):
    cached(base, options)
    assert [one["is_prewarm"] for one in slow_loads(StorePaths(str(root)))] == [bool(options)]
