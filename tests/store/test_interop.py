"""Against the real vLLM-Omni wheel, in both directions."""

import json
import tarfile
import threading
from pathlib import Path

import pytest
import torch

import raywei
from testkit.helpers import assert_same, ending, eventually, llama, overwrite, runtime, save, weights
from testkit.peer import DictProducer, identity_of, vllm_omni

omni = vllm_omni()
BOTH_WAYS = pytest.mark.parametrize(("first", "second"), [(raywei, omni), (omni, raywei)], ids=["ours", "theirs"])

# Three bytes first, so that vLLM-Omni leaves the rest misaligned.
TENSORS = {"0.mask": torch.ones(3, dtype=torch.uint8), "fp8": torch.arange(8.0).to(torch.float8_e4m3fn)} | weights()


def build(api, root, **policies):
    identity = identity_of(api)
    return runtime(root, api=api, **policies).resolve(identity, producer=DictProducer(api, identity, TENSORS))


def checksummed(api):
    return {"integrity": api.IntegrityPolicy(api.ValidationLevel.FULL_CHECKSUM)}


@BOTH_WAYS
def test_each_opens_the_store_of_the_other(root, first, second):
    made = build(first, root)
    found = runtime(root, api=second, **checksummed(second)).resolve(identity_of(second))
    assert (made.report.outcome, found.report.outcome) == ("local_production", "local_hit")
    assert_same(found.lease.tensors, TENSORS)
    assert found.lease.manifest.to_dict() == made.lease.manifest.to_dict()
    assert found.lease.provenance.domain_uuid == made.lease.provenance.domain_uuid


def test_separate_productions_have_equal_keys_and_content_digests(tmp_path):
    ours, theirs = (build(api, tmp_path / api.__name__).lease.manifest for api in (raywei, omni))
    assert (ours.artifact_key, ours.artifact_content_sha256) == (theirs.artifact_key, theirs.artifact_content_sha256)


def test_vllm_omni_hits_what_load_published(root, tmp_path):
    tensors, config = llama()
    lease = raywei.load(save(tmp_path / "model", tensors, config=config), dtype="bf16", tp_size=2, tp_rank=1)
    identity = omni.WeightArtifactIdentity.from_dict(lease.identity.to_dict())
    found = runtime(root, api=omni, **checksummed(omni)).resolve(identity)
    assert (identity.key, found.report.outcome) == (lease.identity.key, "local_hit")
    assert_same(found.lease.tensors, lease.tensors)


def test_the_sample_store_opens_with_aligned_tensors(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/omni-store.tar.gz") as archive:
        archive.extractall(
            tmp_path, filter=lambda member, _: member.replace(uid=None, gid=None, uname=None, gname=None)
        )
    manifest = next(tmp_path.glob("store/artifacts/*/manifest.json"))
    identity = raywei.WeightManifest.from_dict(json.loads(manifest.read_text())).identity
    lease = runtime(tmp_path / "store", **checksummed(raywei)).resolve(identity).lease
    assert len(lease.tensors) == 6
    for tensor in lease.tensors.values():
        assert raw_equal(tensor, torch.arange(tensor.numel()).to(tensor.dtype))
        assert tensor.data_ptr() % tensor.element_size() == 0


def raw_equal(tensor, flat):
    return torch.equal(tensor.flatten().view(torch.uint8), flat.view(torch.uint8))


@BOTH_WAYS
def test_a_lease_of_one_stops_the_cleanup_of_the_other(root, first, second):
    lease = build(first, root).lease
    store = runtime(root, api=second).store
    assert store.cleanup(identity_of(second)).code == "active_lease"
    lease.close()
    assert store.cleanup(identity_of(second)) is None
    assert ending(runtime(root, api=first).resolve(identity_of(first)))[0] == "canonical_fallback"


@BOTH_WAYS
def test_what_one_denies_the_other_rebuilds(root, first, second):
    build(first, root).lease.close()
    overwrite(next(root.glob("artifacts/*/*.safetensors")), -1, b"\xff")
    assert runtime(root, api=first, **checksummed(first)).resolve(identity_of(first)).lease is None
    rebuilt = build(second, root)
    assert rebuilt.report.attempts[0].failure.code == "artifact_denied"
    assert_same(rebuilt.lease.tensors, TENSORS)
    with runtime(root, api=first).resolve(identity_of(first)).lease as lease:
        assert_same(lease.tensors, TENSORS)


@BOTH_WAYS
def test_one_waits_for_the_build_of_the_other(root, first, second):
    builder, proceed = DictProducer(first, identity_of(first), TENSORS), threading.Event()
    builder.write = lambda writer, write=builder.write: proceed.wait(60) and write(writer)
    thread = threading.Thread(target=lambda: runtime(root, api=first).resolve(identity_of(first), producer=builder))
    thread.start()
    eventually(lambda: builder.runs)
    threading.Timer(0.3, proceed.set).start()
    waiter = DictProducer(second, identity_of(second), TENSORS)
    resolution = runtime(root, api=second).resolve(identity_of(second), producer=waiter)
    thread.join()
    assert (resolution.report.outcome, waiter.runs) == ("local_production", 0)


@BOTH_WAYS
def test_capacity_policies_are_shared(root, first, second):
    build(first, root, capacity=first.CapacityPolicy(max_store_bytes=1 << 30))
    assert build(second, root, capacity=second.CapacityPolicy(max_store_bytes=1 << 30)).report.outcome == "local_hit"
    assert ending(build(second, root)) == ("failed", "domain_policy_mismatch")


@pytest.mark.parametrize("mode", ["preferred", "required"])
def test_reports_take_the_same_steps(tmp_path, mode):
    def steps(api):
        identity, root = identity_of(api), tmp_path / api.__name__
        good, broken = DictProducer(api, identity, TENSORS), DictProducer(api, identity, {})
        reports = []
        for number, producer in enumerate((None, broken, good, None, None, good)):
            if number == 4:
                overwrite(next(root.glob("artifacts/*/manifest.json")), 0, b"?")
            resolution = runtime(root, mode, api).resolve(identity, producer=producer)
            reports.append(resolution.report)
            if resolution.lease:
                resolution.lease.close()
        return [
            (r.outcome.value, [(a.stage.value, a.result.value, a.action.value) for a in r.attempts]) for r in reports
        ]

    assert steps(raywei) == steps(omni)
