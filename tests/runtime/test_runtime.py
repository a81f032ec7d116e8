"""Modes, reports, leases and post-load publication."""

import pickle

import pytest
import torch

import raywei
from testkit.helpers import (
    IDENTITY,
    MANIFEST,
    assert_same,
    ending,
    eventually,
    exit_code,
    fork,
    producer,
    publish,
    runtime,
    scripted,
    weights,
)
from testkit.peer import identity_of

POST_LOAD = {"lookup_phase": raywei.LookupPhase.POST_LOAD_ONLY}
PUBLISHING = raywei.ProductionPolicy(allow_post_load_publish=True)


def test_a_miss_produces_and_the_next_call_hits(root):
    made = producer()
    first, second = (runtime(root).resolve(IDENTITY, producer=made) for _ in range(2))
    assert (first.report.outcome, second.report.outcome, made.runs) == ("local_production", "local_hit", 1)
    lease = second.lease
    assert_same(lease.tensors, weights())
    assert (lease.identity, lease.report, lease.carrier) == (IDENTITY, second.report, "file")
    assert lease.carrier_reason == "this process is not connected to Ray"
    assert lease.provenance.resolution_id == second.report.resolution_id
    assert lease.provenance.artifact_content_sha256 == lease.manifest.artifact_content_sha256


def test_disabled_touches_nothing(root):
    disabled = runtime(root, "disabled")
    assert disabled.resolve().report.outcome == "canonical_direct"
    assert disabled.publish_after_load().outcome == "runtime_disabled"
    assert (disabled.enabled, disabled.store, root.exists()) == (False, None, False)


def test_an_enabled_runtime_needs_an_identity(root):
    with pytest.raises(ValueError, match="identity"):
        runtime(root).resolve()


@pytest.mark.parametrize(("mode", "outcome"), [("preferred", "canonical_fallback"), ("required", "failed")])
@pytest.mark.parametrize(
    ("made", "policy"),
    [(None, {}), (producer(**POST_LOAD), {}), (producer(), {"production": raywei.ProductionPolicy(False)})],
)
def test_a_miss_with_no_usable_producer(root, mode, outcome, made, policy):
    resolution = runtime(root, mode, **policy).resolve(IDENTITY, producer=made)
    assert resolution.report.outcome == outcome
    assert [attempt.failure.code for attempt in resolution.report.attempts] == ["local_miss", "producer_unavailable"]


@pytest.mark.parametrize("mode", ["preferred", "required"])
@pytest.mark.parametrize(
    ("made", "code"),
    [
        (scripted(lambda writer: 1 / 0), "producer_failed"),
        (producer(identity=identity_of(raywei, "other")), "producer_unsupported"),
        (producer(coordination_scope=raywei.CoordinationScope.GROUP_COHORT), "producer_unsupported"),
    ],
)
def test_a_faulty_producer_fails_in_both_modes(root, mode, made, code):
    assert ending(runtime(root, mode).resolve(IDENTITY, producer=made)) == ("failed", code)


@pytest.mark.parametrize("returned", [None, raywei.ProductionMetadata("other", "restorer/1")])
def test_a_producer_must_return_its_identitys_schemas(root, returned):
    made = producer()
    made.produce = lambda writer: made.write(writer) or returned
    assert ending(runtime(root).resolve(IDENTITY, producer=made)) == ("failed", "producer_failed")


def test_requiring_plasma_without_ray_is_a_typed_failure(root):
    publish(root)
    assert ending(runtime(root, "required", carrier="plasma").resolve(IDENTITY)) == ("failed", "insufficient_capacity")
    assert runtime(root, "preferred", carrier="plasma").resolve(IDENTITY).lease.carrier == "file"


def test_post_load_publication(root):
    made, publisher = producer(**POST_LOAD), runtime(root, production=PUBLISHING)
    assert runtime(root).publish_after_load(IDENTITY, producer=made).outcome == "policy_disabled"
    reports = [publisher.publish_after_load(IDENTITY, producer=made) for _ in range(2)]
    assert [report.outcome for report in reports] == ["published", "already_present"]
    assert (reports[0].identity_digest, made.runs) == (IDENTITY.key, 1)
    assert not publisher.store.inspect_artifact(IDENTITY, validation=MANIFEST).artifact_lock_active
    assert_same(publisher.resolve(IDENTITY).lease.tensors, weights())


def test_post_load_failure_and_misuse(root):
    publisher = runtime(root, production=PUBLISHING)
    report = publisher.publish_after_load(IDENTITY, producer=producer({}, **POST_LOAD))
    assert (report.outcome, report.failure.code) == ("failed", "producer_failed")
    with pytest.raises(ValueError, match="POST_LOAD_ONLY"):
        publisher.publish_after_load(IDENTITY, producer=producer())


def test_a_raising_observer_changes_no_outcome(root):
    seen = []

    def observe(report):
        seen.append(report.outcome)
        raise RuntimeError

    config = runtime(root, production=PUBLISHING).config
    observed = raywei.HostWeightRuntime.from_config(config, observer=observe, publication_observer=observe)
    assert observed.publish_after_load(IDENTITY, producer=producer(**POST_LOAD)).outcome == "published"
    assert observed.resolve(IDENTITY).lease is not None
    assert seen == ["published", "local_hit"]


def test_a_write_is_private(root):
    publish(root)
    first, second = (runtime(root).resolve(IDENTITY).lease for _ in range(2))
    first.tensors["a"].add_(1)
    assert torch.equal(first.tensors["a"], weights()["a"] + 1)
    assert_same(second.tensors, weights())
    assert_same(runtime(root).resolve(IDENTITY).lease.tensors, weights())


def test_a_tensor_outlives_its_lease_and_holds_the_artifact(root):
    publish(root)
    store = runtime(root).store
    with runtime(root).resolve(IDENTITY).lease as lease:
        tensors, row = lease.tensors, lease.tensors["a"][1]
    assert (lease.closed, len(tensors), lease.mapped_regions) == (True, 0, ())
    assert store.cleanup(IDENTITY).code == "active_lease"
    assert row.tolist() == [4, 5, 6, 7]
    del row
    assert list(root.glob("raywei/leases/*")) == []
    assert store.cleanup(IDENTITY) is None
    assert lease.manifest.artifact_key == IDENTITY.key


def test_a_fork_neither_ends_a_lease_nor_loses_it(root, tmp_path):
    publish(root)
    lease, store = runtime(root).resolve(IDENTITY).lease, runtime(root).store
    assert exit_code(fork(lease.close)) == 0
    assert store.cleanup(IDENTITY).code == "active_lease"

    child = fork(lambda: eventually((tmp_path / "done").exists))
    lease.close()
    assert store.cleanup(IDENTITY).code == "active_lease"
    (tmp_path / "done").touch()
    assert exit_code(child) == 0
    assert store.cleanup(IDENTITY) is None


def test_a_lease_is_read_only_and_stays_in_its_process(root):
    publish(root)
    lease = runtime(root).resolve(IDENTITY).lease
    with pytest.raises(TypeError):
        lease.tensors["a"] = None
    for value in (lease, raywei.HostWeightLeaseCarrier(lease)):
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(value)


def test_a_lease_ignores_torchs_global_modes(root):
    tensors = weights() | {"empty": torch.empty(0, 2)}
    publish(root, tensors)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.device("meta"):
            lease = runtime(root).resolve(IDENTITY).lease
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(lease.tensors, tensors)


def test_a_carrier_hands_its_lease_over_once_or_closes_it(root):
    publish(root)
    taken, dropped = (runtime(root).resolve(IDENTITY).lease for _ in range(2))
    carrier = raywei.HostWeightLeaseCarrier(taken)
    assert carrier.take() is taken
    with pytest.raises(RuntimeError, match="taken"):
        carrier.take()
    carrier.close()
    raywei.HostWeightLeaseCarrier(dropped).close()
    assert (carrier.taken, taken.closed, dropped.closed) == (True, False, True)
