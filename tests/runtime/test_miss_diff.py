"""What a miss says of the nearest artifact."""

import dataclasses
import logging
import os

import pytest

import raywei
from raywei import metrics
from raywei.contracts.reports import StoreResult, StoreStatus
from raywei.integrations.vllm.source import checkpoint_in
from raywei.runtime.attempt_log import prewarming
from raywei.runtime.miss_diff import explain_miss
from raywei.sources.local import LocalFolder
from raywei.store import identities
from raywei.store.labels import SourceName
from raywei.store.metadata_cache import MetadataCache
from testkit.helpers import (
    IDENTITY,
    llama,
    overwrite,
    producer,
    publish,
    runtime,
    save,
    save_sharded,
    scripted,
    weights,
)
from tests.terminal import NASTY, SHOWN


def changed(identity=IDENTITY, **sections):
    def section(name, fields):
        if "metadata" in fields:
            fields = fields | {"metadata": raywei.CanonicalJson.from_value(fields["metadata"])}
        return dataclasses.replace(getattr(identity, name), **fields)

    return dataclasses.replace(identity, **{name: section(name, fields) for name, fields in sections.items()})


def miss(root, identity):
    """The failure of the lookup, where the artifact can be produced."""
    report = runtime(root).resolve(identity, producer=producer(identity=identity)).report
    assert (report.outcome, report.attempts[0].result) == ("local_production", "miss")
    return report.attempts[0].failure


def test_the_report_and_the_log_name_what_differs(tmp_path, caplog):
    model = save(tmp_path / NASTY.replace("/", ""), {"a": weights()["a"]})
    first = raywei.load(model, dtype="fp16")
    assert (first.report.attempts[0].failure, caplog.records) == (None, [])

    failure = raywei.load(model, dtype="bf16").report.attempts[0].failure
    advice = "A prewarm for this load needs `--dtype bfloat16`, and the load's other arguments."
    assert failure.message.endswith(f" in dtype: float16 → bfloat16. {advice}")
    assert all(words in failure.message for words in (first.identity.key[:12], SHOWN.replace("/", "")))
    assert failure.details.to_value() == {
        "nearest": first.identity.key,
        "differences": [{"field": "representation.dtype", "stored": "torch.float16", "wanted": "torch.bfloat16"}],
    }
    assert [(record.levelname, failure.message in record.getMessage()) for record in caplog.records] == [
        ("WARNING", True)
    ]


def test_the_nearest_of_several_is_chosen_and_another_model_is_not(tmp_path):
    tensors, config = llama()
    model = save(tmp_path / "model", tensors, config=config)
    raywei.load(save(tmp_path / "other", weights()), dtype="fp16")
    nearest = raywei.load(model, dtype="bf16")
    assert nearest.report.attempts[0].failure is None
    split = raywei.load(model, dtype="fp32", tp_size=2).report.attempts[0].failure
    assert all(words in split.message for words in ("tensor_parallel_size: 1 → 2", "needs `--dtype float32 --tp 2`"))
    assert (
        raywei.load(model, dtype="fp16").report.attempts[0].failure.details.to_value()["nearest"]
        == nearest.identity.key
    )


@pytest.mark.parametrize(
    ("stored", "wanted", "said"),
    [
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": 1, "c": 3}}, "layout.metadata.a.c: 2 → 3"),
        ({"a": 1}, {"b": [1]}, "layout.metadata.b: (absent) → [1]; layout.metadata.a: 1 → (absent)"),
        ({"a": 1}, {"a": True}, "layout.metadata.a: 1 → true"),
        ({"a": 1}, {"a": "1"}, 'layout.metadata.a: 1 → "1"'),
        ({"a": "0" * 64}, {"a": "1" * 64}, "layout.metadata.a: 000000000000 → 111111111111"),
        ([1], None, "layout.metadata: [1] → null"),
        ({}, dict.fromkeys("abcdefghi", 0), "layout.metadata.f: (absent) → 0; and 3 more"),
    ],
)
def test_nested_metadata(root, stored, wanted, said):
    publish(root, identity=changed(layout={"metadata": stored}))
    assert miss(root, changed(layout={"metadata": wanted})).message.endswith(f" {said}.")


BY_CONTENT = changed(source={"model_id": "content"}, component={"metadata": {"config": "abc"}})


@pytest.mark.parametrize(
    ("stored", "change", "said"),
    [
        (IDENTITY, {"source": {"revision": "v2"}}, "revision: main → v2"),
        (IDENTITY, {"source": {"model_id": "another"}}, None),
        (IDENTITY, {"component": {"name": "vae"}}, None),
        (BY_CONTENT, {"component": {"name": "AnotherHead"}}, "component.name: transformer → AnotherHead"),
        (BY_CONTENT, {"source": {"fingerprint": "new"}}, None),
        (BY_CONTENT, {"source": {"fingerprint": "new"}, "component": {"metadata": {"config": "xyz"}}}, None),
        (changed(component={"name": "compile-cache"}), {"source": {"revision": "generation 2"}}, None),
    ],
)
def test_what_counts_as_related(root, caplog, stored, change, said):
    publish(root, identity=stored)
    failure = miss(root, changed(stored, **change))
    assert (failure and failure.message.partition(" in ")[2], len(caplog.records)) == (said and f"{said}.", bool(said))


@pytest.mark.parametrize(
    ("producer_id", "said"),
    [("raywei.vllm", "vLLM needs `--for vllm`."), ("raywei.diffusers", "diffusers needs `--for diffusers`.")],
)
def test_a_miss_after_a_prewarm_for_another_loader_names_the_option(root, tmp_path, producer_id, said):
    (identity,) = raywei.prewarm(model := save(tmp_path / "model", weights())).identities
    wanted = changed(identity, producer={"producer_id": producer_id}, component={"name": "LlamaForCausalLM"})
    message = runtime(root).resolve(wanted).report.attempts[0].failure.message
    assert message.endswith(f"({model}) was prewarmed or loaded for tensors; {said}")


def test_a_sharded_model_that_was_prewarmed_for_tensors_is_not_said_to_have_changed_for_vllm(root, tmp_path):
    (identity,) = raywei.prewarm(model := save_sharded(tmp_path / "model", weights())).identities
    checkpoint = checkpoint_in(LocalFolder(str(model), MetadataCache(None)))[0]
    assert checkpoint.fingerprint() != identity.source.fingerprint
    wanted = changed(
        identity, source={"fingerprint": checkpoint.fingerprint()}, producer={"producer_id": "raywei.vllm"}
    )
    found = explain_miss(StoreResult(StoreStatus.MISS), runtime(root).store, wanted, SourceName(checkpoint.label))
    assert found.failure.message.endswith("for tensors; vLLM needs `--for vllm`.")


def test_only_a_models_resolution_counts_as_a_load(root, tmp_path, monkeypatch):
    counted = []
    monkeypatch.setattr(metrics, "count_resolution", lambda *arguments: counted.append(arguments[-1]))
    runtime(root).resolve(changed(component={"name": "compile-cache"}))
    runtime(root).resolve(IDENTITY)
    with prewarming():
        runtime(root).resolve(IDENTITY)
    assert counted == ["compile_cache", "load", "prewarm"]


def test_new_weights_in_the_same_folder_are_named(tmp_path):
    old = raywei.load(save(tmp_path / "model", weights())).identity.key
    message = raywei.load(save(tmp_path / "model", weights(1))).report.attempts[0].failure.message
    assert f"the weights in {tmp_path / 'model'} have changed since {old[:12]} was made" in message


def test_a_fallback_keeps_its_outcome_and_a_cohort_says_it_once(root, caplog):
    publish(root)
    wanted = changed(representation={"dtype": "int8"})
    with caplog.at_level(logging.INFO, "raywei"):
        report = runtime(root).resolve(wanted).report
        assert (report.outcome, report.attempts[-1].failure.code) == ("canonical_fallback", "producer_unavailable")
        assert "dtype: mixed → int8" in report.attempts[-1].failure.message
        runtime(root).resolve(wanted, producer=producer(identity=wanted), cohort=raywei.Cohort("one", 0, 1))
    assert [record.levelname for record in caplog.records if "mixed → int8" in record.getMessage()] == [
        "INFO",
        "WARNING",
    ]


def test_a_manifest_is_read_once_and_not_past_its_identity_and_a_hit_reads_none(root, monkeypatch):
    # What comes before the identity may be long, and may look like one.
    decoy = {"a": "x" * (1 << 20), "identity": changed(source={"revision": "decoy"}).to_dict(), "z": "x" * (1 << 19)}
    made = scripted(producer().write)
    made.produce = lambda writer: dataclasses.replace(
        producer().produce(writer), format_metadata=raywei.CanonicalJson.from_value(decoy)
    )
    runtime(root).resolve(IDENTITY, producer=made)
    read, real = [], identities._read_identity
    monkeypatch.setattr(identities, "_read_identity", lambda paths, key: read.append(key) or real(paths, key))
    assert (runtime(root).resolve(IDENTITY).report.outcome, read) == ("local_hit", [])
    for _ in range(2):
        failure = runtime(root).resolve(changed(source={"revision": "v2"})).report.attempts[0].failure
        assert ("revision: main → v2" in failure.message, read) == (True, [IDENTITY.key])


def test_a_removed_artifact_is_forgotten(root):
    publish(root)
    wanted = changed(source={"revision": "v2"})
    assert "differs" in runtime(root).resolve(wanted).report.attempts[0].failure.message
    assert runtime(root).store.cleanup(IDENTITY) is None
    assert miss(root, wanted) is None


@pytest.mark.parametrize("damage", ["manifest", "pipe", "note"])
def test_damage_changes_no_outcome(root, damage):
    folder = publish(root)
    if damage == "manifest":
        overwrite(folder / "manifest.json", (folder / "manifest.json").read_bytes().index(b'"main"'), b'"evil"')
    elif damage == "pipe":
        folder.chmod(0o700)
        (folder / "manifest.json").unlink()
        os.mkfifo(folder / "manifest.json")
    else:
        identities.files.write_sidecar(f"{root}/raywei/identities.v1", {IDENTITY.key: 7})
    assert miss(root, changed(source={"revision": "v2"})) is None


def test_the_log_and_errors_show_names_as_text(root, tmp_path, caplog):
    runtime(root, capacity=raywei.CapacityPolicy(max_artifact_bytes=10))
    name = NASTY.replace("/", "") + "\nERROR forged"
    assert raywei.load(save(tmp_path / name, weights())).carrier == "private"

    def observer(_):
        raise ValueError(NASTY)

    raywei.HostWeightRuntime(raywei.HostWeightRuntimeConfig(), observer=observer).resolve()
    assert ("title\\x07\\nERROR forged" in caplog.text, f"ValueError: {SHOWN}" in caplog.text) == (True, True)
    assert "\x1b" not in "".join(record.getMessage() + (record.exc_text or "") for record in caplog.records)
    with pytest.raises(ValueError, match="does not exist") as caught:
        raywei.load(tmp_path / NASTY)
    assert SHOWN in str(caught.value)
