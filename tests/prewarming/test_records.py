"""When a prewarm for vLLM spares its engine, and what `--check` makes of its record.

There is no Ray and no vLLM. The engine's stand-in reads the source as its workers do, and stores one artifact.
A real one is in tests/system.
"""

import dataclasses
import importlib.metadata
import os
import shutil
import time

import pytest

import raywei
from raywei.integrations.call import LoadContext, OpenedSource
from raywei.integrations.results import LoadResult, SourceRead
from raywei.integrations.vllm import denial
from raywei.prewarming import environment
from raywei.prewarming.engine_loader import EngineLoader, _engine_in_this_process
from raywei.prewarming.source_files import changed_since
from raywei.runtime.shared_metadata import node_metadata
from raywei.runtime.stores import store_from
from raywei.settings import read_settings
from raywei.sources.hub_api import Access
from raywei.store import files
from testkit.helpers import variables_under
from tests.commands import command
from tests.prewarming.conftest import save_model
from tests.prewarming.test_serve_config import model as llm_config
from tests.prewarming.test_serve_config import write

ARGUMENTS = {"dtype": "float16", "hf_overrides": {"num_key_value_heads": 2}, "hf_token": "hunter22"}
FLAGS = ["--kwarg", "dtype=float16", "--kwarg", "hf_overrides={num_key_value_heads: 2}"]


@pytest.fixture(autouse=True)
def engines(monkeypatch, tmp_path):
    """The sources of the engines that have started."""
    started = []

    def run(self, settings, pool, placement):
        started.append(self.source)
        with raywei.load(self.source, root=settings.root) as lease, raywei.compile_cache("engine") as cache:
            outcomes = {(None, lease.identity.key): lease.report.outcome}
        outcomes |= {(None, identity.key): "local_hit" for identity in cache.identities}
        source = OpenedSource(LoadContext(settings), self.source, node_metadata(settings), Access(), {})
        source.fingerprinted = ["model.safetensors"]
        return LoadResult(outcomes, (source.reading(),), self.environment())

    for name, path in (variables_under(tmp_path) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, path)
    monkeypatch.setattr(EngineLoader, "run", run)
    return started


def prewarm(source, **options):
    assert raywei.prewarm(source, for_="vllm", **{"kwargs": ARGUMENTS} | options).ok


def reason(source, **options):
    results = raywei.prewarm(source, for_="vllm", check=True, **{"kwargs": ARGUMENTS} | options).results
    return results[-1].failure and results[-1].failure.message


def test_a_disabled_loader_can_be_prewarmed_and_fails_the_check(model):
    disabled = ARGUMENTS | {"model_loader_extra_config": {"mode": "Disabled"}}
    prewarm(model, kwargs=disabled)
    assert (reason(model), "`mode: disabled`" in reason(model, kwargs=disabled)) == (None, True)


def test_a_cache_that_a_variable_disables_fails_the_check_unless_the_engine_enables_it(model, monkeypatch):
    prewarm(model)
    monkeypatch.setenv("RAYWEI_MODE", "disabled")
    enabled = ARGUMENTS | {"model_loader_extra_config": {"mode": "preferred"}}
    assert ("RAYWEI_MODE" in reason(model), reason(model, kwargs=enabled)) == (True, None)


def test_the_same_prewarm_starts_one_engine_and_its_record_holds_no_secret(model, engines, root):
    assert reason(model) == f"No prewarm of {model} for vllm is on record."
    secret = {"kv_transfer_config": {"password": "hunter23"}}
    prewarm(model, kwargs=ARGUMENTS | secret)
    prewarm(model, kwargs=ARGUMENTS | secret | {"hf_token": "rotated"})
    (model / "README.md").write_text("Nothing reads this.")
    assert (len(engines), reason(model, kwargs=ARGUMENTS | secret)) == (1, None)
    (record,) = root.glob("raywei/sources/prewarm.*")
    assert ("float16" in record.read_text(), "hunter2" in record.read_text()) == (True, False)


def test_flags_and_a_serve_config_share_a_record(model, engines, tmp_path):
    prewarm(model)
    engine = ARGUMENTS | {"load_format": "raywei", "tensor_parallel_size": 1, "enable_expert_parallel": False}
    engine["model_loader_extra_config"] = {"mode": "required"}
    config = llm_config(str(model), engine_kwargs=engine, runtime_env={"env_vars": {"HF_TOKEN": "hunter22"}})
    assert raywei.prewarm(serve_config=write(tmp_path / "serve.yaml", config), check=True).ok


def with_version(monkeypatch, package, version):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == package else real(name))


def rewrite_keeping_its_time(path):
    before = path.stat()
    save_model(path.parent, 2.0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "has changed since the prewarm, or": lambda model, _: rewrite_keeping_its_time(model / "model.safetensors"),
    "model has changed since the prewarm.": lambda model, _: (model / "config.json").write_text("{}"),
    "changed since the prewarm.": lambda model, _: (model / "consolidated.pt").touch(),
    "vllm was unset, and is 0.99 here": lambda _, patch: with_version(patch, "vllm", "0.99"),
    "and is NVIDIA B200 here": lambda _, patch: patch.setattr(environment, "_gpus", lambda: "NVIDIA B200"),
    "VLLM_USE_DEEP_GEMM differs": lambda _, patch: patch.setenv("VLLM_USE_DEEP_GEMM", "0"),
    "VLLM_A_TOKEN_THRESHOLD differs": lambda _, patch: patch.setenv("VLLM_A_TOKEN_THRESHOLD", "64"),
    "dtype was float16, and is bfloat16 now": lambda *_: {"dtype": "bfloat16"},
    "max_num_batched_tokens was unset, and is 512 now": lambda *_: {"max_num_batched_tokens": 512},
    "hf_overrides differs": lambda *_: {"hf_overrides": {"num_key_value_heads": 4}},
}


@pytest.mark.parametrize("said", CHANGES)
def test_a_change_fails_the_check_and_starts_an_engine(model, engines, monkeypatch, said):
    prewarm(model)
    changed = CHANGES[said](model, monkeypatch)
    arguments = ARGUMENTS | (changed if isinstance(changed, dict) else {})
    assert said in reason(model, kwargs=arguments)
    prewarm(model, kwargs=arguments)
    assert (len(engines), reason(model, kwargs=arguments)) == (2, None)


def test_objects_are_compared_by_their_fields_and_functions_never(model, engines):
    @dataclasses.dataclass
    class Config:
        level: object

    for level in (1, 1, 2):
        prewarm(model, kwargs={"compilation_config": Config(level)})
    assert len(engines) == 2
    for _ in range(2):
        prewarm(model, kwargs={"hf_overrides": abs})
    assert (len(engines), "is a function" in reason(model, kwargs={"hf_overrides": abs})) == (4, True)


def test_a_branch_that_moves_is_seen_and_the_check_leaves_the_old_commit_in_place(hub, model, engines):
    old = hub.push("org/model", model)
    prewarm("org/model")
    new = hub.push("org/model", save_model(model, 2.0))
    assert reason("org/model") == f"main of org/model moved from {old[:7]} to {new[:7]}."
    hub.outage = 400
    assert reason("org/model") is None  # an engine would go on with the old commit
    hub.outage = None
    prewarm("org/model"), prewarm("org/model")
    assert (len(engines), reason("org/model")) == (2, None)


def test_a_name_that_moves_to_another_version_is_seen(model, engines):
    raywei.publish("policy", model)
    prewarm("raywei://policy"), prewarm("raywei://policy")
    raywei.publish("policy", save_model(model, 2.0))
    assert (len(engines), reason("raywei://policy")) == (1, "raywei://policy moved from version 1 to 2.")
    prewarm("raywei://policy")
    assert (len(engines), reason("raywei://policy")) == (2, None)


def test_a_uri_needs_its_small_files_in_the_download_cache_and_its_old_bytes(model, engines, tmp_path):
    prewarm(uri := f"file://{model}")
    next(tmp_path.glob("cache/raywei-downloads/*/files/tokenizer.json")).unlink()
    assert reason(uri) == f"It lacks tokenizer.json of {uri}."
    prewarm(uri)
    assert (len(engines), reason(uri)) == (1, None)
    save_model(model, 2.0)
    assert "has changed since the prewarm" in reason(uri)
    prewarm(uri)
    assert (len(engines), reason(uri)) == (2, None)


def test_a_later_compile_cache_will_do_and_none_will_not(model, engines, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton/first").touch()
    prewarm(model)
    with raywei.compile_cache("engine") as cache:
        (tmp_path / "triton/second").touch()
    assert (cache.generation, reason(model)) == (2, None)
    prewarm(model)
    command("evict", cache.identity.key)
    assert (len(engines), reason(model)) == (1, f"It lacks the compile cache {cache.identity.key[:12]}.")
    prewarm(model)
    assert (len(engines), reason(model)) == (2, None)


def test_a_new_cluster_needs_no_engine_after_a_push(hub, model, engines, root, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "remote"))
    hub.push("org/model", model)
    prewarm("org/model", push=True)
    shutil.rmtree(root), shutil.rmtree(tmp_path / "hub-cache")
    (node,) = command("prewarm", "org/model", "--for=vllm", "--dry-run", *FLAGS)["models"][0]["nodes"]
    prewarm("org/model")
    assert (node["action"], len(engines), reason("org/model")) == ("import", 1, None)
    assert hub.downloads.count("model.safetensors") == 1


def test_a_config_that_is_written_while_a_loader_runs_is_noticed(model):
    reading = OpenedSource(LoadContext(None), str(model), node_metadata(read_settings()), Access(), {}).reading()
    started = time.time()
    assert not changed_since(started, [reading])
    time.sleep(0.02)  # past the tick of the clock that stamps files
    (model / "config.json").write_text("{}")
    assert changed_since(started, [reading])


def test_a_branch_that_moves_to_a_commit_without_weights_fails_the_check(hub, model):
    old = hub.push("org/model", model)
    prewarm("org/model")
    (model / "model.safetensors").unlink()
    new = hub.push("org/model", model)
    assert reason("org/model") == f"main of org/model moved from {old[:7]} to {new[:7]}."


def test_a_draft_that_was_read_by_its_commit_is_recorded_by_its_branch():
    loader = EngineLoader("model", "/model", {"speculative_config": {"model": "org/draft", "revision": "v2"}})
    read = [SourceRead(name, None, None, Access(), (), (), {}, "1" * 40) for name in ("/model", "org/draft")]
    assert [one.revision for one in loader._all_readings(read, None, None, read_settings())] == [None, "v2"]


def test_with_no_cluster_a_serve_config_still_has_its_variables_and_its_store(model, root, tmp_path):
    def serve_config(**variables):
        engine = {"load_format": "raywei", "model_loader_extra_config": {"root": str(tmp_path / "own")}}
        config = llm_config(str(model), engine_kwargs=engine, runtime_env={"env_vars": variables})
        return write(tmp_path / "serve.yaml", config)

    path = serve_config(VLLM_MLA_DISABLE="1")
    assert raywei.prewarm(serve_config=path).ok
    (record,) = tmp_path.glob("own/raywei/sources/prewarm.*")
    assert "VLLM_MLA_DISABLE" in files.read_sidecar(str(record))["environment"]
    assert (raywei.prewarm(serve_config=path, check=True).ok, os.getenv("VLLM_MLA_DISABLE")) == (True, None)
    (result,) = raywei.prewarm(serve_config=serve_config(HF_HOME=str(tmp_path / "elsewhere"))).results
    assert "HF_HOME of its runtime_env cannot apply" in result.failure.message


def test_the_variables_that_an_engine_sets_do_not_reach_the_next(monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    before = dict(os.environ)
    with _engine_in_this_process():
        os.environ.update(VLLM_USE_DEEP_GEMM_E8M0="1", VLLM_MLA_DISABLE="1")
    assert dict(os.environ) == before


def test_an_engine_starts_if_the_only_copy_is_damaged(model, engines, root):
    prewarm(model)
    os.chmod(payload := next(root.glob("artifacts/*/*.safetensors")), 0o600)
    os.truncate(payload, 10)
    prewarm(model)
    assert (len(engines), reason(model)) == (2, None)


def test_an_artifact_that_an_engine_has_failed_to_restore_fails_the_check(model):
    prewarm(model)
    with raywei.load(model) as lease:  # so that it stays, as one that is imported again would
        denial.deny(store_from(read_settings())[1], lease.identity, "It did not fit.")
    assert "restoring it failed before. It did not fit." in reason(model)
