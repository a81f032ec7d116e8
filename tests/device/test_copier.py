"""`lease.to`: its scheduling and its fallbacks, on a CPU."""

import gc
import threading

import pytest
import torch

import raywei
from raywei.device import copy_queue, page_locking
from raywei.device.copier import DeviceCopier
from raywei.memory import pages
from raywei.memory.mapping import MappingIndex
from testkit.helpers import IDENTITY, MIB, assert_same, eventually, publish, runtime, save
from tests.device.fake_stream import failing, linked, permissions

generator = torch.Generator().manual_seed(0)
WEIGHTS = {
    **{f"large{n}": torch.randn(300_000 + n, generator=generator) for n in range(6)},
    "matrix": torch.randn(30, 7, generator=generator).bfloat16(),
    "fp8": torch.randn(9, generator=generator).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(3),
    "nothing": torch.empty(3, 0),
}
TOTAL = sum(tensor.nbytes for tensor in WEIGHTS.values())


@pytest.fixture
def lease(root):
    publish(root, WEIGHTS)
    return runtime(root).resolve(IDENTITY).lease


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(copy_queue, "BOUNCE_BYTES", 100_000)
    with linked() as fake:
        yield fake


def regions(lease):
    return [MappingIndex().region(region.address, region.length) for region in lease.mapped_regions]


def test_copies_go_from_registered_pieces_within_the_budget(lease, fake):
    assert_same(lease.to("cpu", pin_bytes=MIB), WEIGHTS)
    assert (fake.direct_bytes, fake.staged_bytes) == (TOTAL, 0)
    assert (max(fake.pieces), fake.most_registered, fake.registered) == (MIB // 2, MIB, {})


def test_a_piece_is_bounded_whatever_the_budget(lease, fake, monkeypatch):
    monkeypatch.setattr(page_locking, "PIECE_BYTES", MIB)
    assert_same(lease.to("cpu", pin_bytes=1 << 40), WEIGHTS)
    assert max(fake.pieces) == MIB


@pytest.mark.parametrize("pin_bytes", [0, 100])
def test_with_no_budget_all_goes_through_two_staging_buffers(lease, fake, pin_bytes):
    assert_same(lease.to("cpu", pin_bytes=pin_bytes), WEIGHTS)
    assert (fake.staged_bytes, fake.calls["pinned"], fake.calls["register"]) == (TOTAL, 2, 0)


@pytest.mark.parametrize("pin_bytes", [0, MIB])
def test_no_private_copy_is_left_and_the_copies_need_no_lease(root, lease, fake, pin_bytes):
    moved = lease.to("cpu", pin_bytes=pin_bytes)
    assert not any(map(pages.is_written, regions(lease)))
    lease.close()
    assert runtime(root).store.cleanup(IDENTITY) is None
    assert_same(moved, WEIGHTS)
    eventually(lambda: not any(thread.name.startswith("raywei-transfer") for thread in threading.enumerate()))


@pytest.mark.parametrize("kernel_tells", [True, False])
def test_a_tensor_arrives_with_what_this_process_wrote_to_it(lease, fake, monkeypatch, kernel_tells):
    if not kernel_tells:
        monkeypatch.setattr(pages, "_kernel_tells", lambda: False)
    lease.tensors["large2"].numpy()[150_000] = 7
    moved = lease.to("cpu")
    assert moved["large2"][150_000] == 7
    assert_same(moved, lease.tensors)
    assert fake.staged_bytes == (WEIGHTS["large2"].nbytes if kernel_tells else TOTAL)


@pytest.mark.parametrize("after", [0, 3])
def test_when_registering_fails_the_rest_is_staged(lease, fake, after, caplog):
    fake.before["register"] = failing(after)
    assert_same(lease.to("cpu", pin_bytes=MIB), WEIGHTS)
    assert (fake.calls["register"], fake.registered, fake.sent_bytes) == (after + 1, {}, TOTAL)
    assert (fake.direct_bytes > 0, caplog.messages) == (after > 0, [])


def test_a_registration_that_stalls_is_left_behind_and_undone_when_it_ends(lease, fake):
    release = threading.Event()
    fake.before["register"] = lambda: fake.calls["register"] < 3 or release.wait(60)
    assert_same(lease.to("cpu", pin_bytes=MIB, pin_seconds=0.5), WEIGHTS)
    assert (fake.sent_bytes, fake.staged_bytes > 0) == (TOTAL, True)
    lease.close()
    release.set()
    eventually(lambda: fake.calls["unregister"] == fake.calls["register"] and not fake.registered)


def test_memory_that_cannot_be_unregistered_stays_mapped(lease, fake, monkeypatch):
    monkeypatch.setattr(page_locking, "_stuck", [])
    fake.before["unregister"] = failing()
    assert_same(lease.to("cpu", pin_bytes=MIB), WEIGHTS)
    gc.collect()
    assert {permissions(address) for address in fake.registered} == {"r--s"}
    assert fake.most_registered <= MIB


@pytest.mark.parametrize(
    ("call", "after"), [("fence", 0), ("follow", 0), ("pinned", 1), ("copy", 0), ("copy", 9), ("hand_over", 0)]
)
def test_any_other_failure_ends_in_a_plain_copy_and_one_warning(lease, fake, caplog, call, after):
    lease.tensors["large0"].add_(0)
    fake.before[call] = failing(after)
    moved = lease.to("cpu", pin_bytes=MIB)
    gc.collect()
    assert_same(moved, WEIGHTS)
    assert (moved["large1"].data_ptr() != lease.tensors["large1"].data_ptr(), fake.registered) == (True, {})
    assert fake.on_device == fake.most_on_device  # the device never needed room for a second copy
    assert ["plain Tensor.to" in message for message in caplog.messages] == [True]


def odd_views():
    fused = torch.arange(48.0).view(6, 8)
    return [fused, fused, fused[3:].T, fused[1].view(torch.int64), torch.arange(9)[4:].expand(3, 5)]


def assert_tied_and_strided(moved, given):
    assert [(t.tolist(), t.stride(), t.dtype) for t in moved] == [(t.tolist(), t.stride(), t.dtype) for t in given]
    assert (moved[0] is moved[1], len({t.untyped_storage().data_ptr() for t in moved})) == (True, 2)
    assert moved[4].untyped_storage().nbytes() == 40


def test_ties_and_strides_are_kept(fake):
    with DeviceCopier("cpu") as copier, torch.inference_mode():
        assert_tied_and_strided(copier.move(given := odd_views()), given)
    assert fake.sent_bytes == 48 * 4 + 40


def test_an_engines_own_memory_is_filled_in_place(lease, fake):
    sources = [lease.tensors["large1"], lease.tensors["matrix"].T, lease.tensors["matrix"][:, :3]]
    with DeviceCopier("cpu") as copier, torch.inference_mode():
        targets = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in sources]
        copier.fill(list(zip(targets, sources, strict=True)))
    assert all(map(torch.equal, targets, sources))
    assert fake.sent_bytes == sources[0].nbytes + sources[1].nbytes


def test_a_copy_that_nobody_takes_is_still_finished_safely(lease, fake):
    DeviceCopier("cpu").send([lease.tensors[f"large{n}"].view(torch.uint8) for n in range(6)])
    eventually(lambda: fake.calls["unregister"] and not fake.registered and not fake.on_device)


def test_a_lease_from_the_ordinary_load_is_staged(tmp_path, fake):
    moved = raywei.load(save(tmp_path / "model", WEIGHTS), mode="disabled").to("cpu")
    assert_same(moved, WEIGHTS)
    assert fake.sent_bytes == TOTAL


def test_the_cpu_needs_no_copy_and_other_devices_get_a_plain_one(lease):
    assert all(tensor is lease.tensors[name] for name, tensor in lease.to("cpu").items())
    on_meta = lease.to("meta")
    assert [(t.is_meta, t.shape) for t in on_meta.values()] == [(True, t.shape) for t in lease.tensors.values()]


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("gpu", {}, "The device 'gpu' cannot be used"),
        ("cuda:99", {}, "The device 'cuda:99' cannot be used"),
        (torch.float32, {}, "cannot be used"),
        ("cpu", {"pin_bytes": -1}, "pin_bytes"),
        ("cpu", {"pin_seconds": float("nan")}, "pin_seconds"),
    ],
)
def test_bad_arguments_are_named(lease, device, options, cause):
    with pytest.raises(ValueError, match=cause):
        lease.to(device, **options)


def test_a_closed_lease_says_so(lease):
    lease.close()
    with pytest.raises(ValueError, match="closed"):
        lease.to("cpu")


def test_dropping_pages_keeps_the_written_ones(lease):
    lease.tensors["large2"][150_000] = 7
    expected = {name: tensor.clone() for name, tensor in lease.tensors.items()}
    assert pages.resident_bytes(regions(lease)) >= TOTAL
    pages.drop(regions(lease))
    assert pages.resident_bytes(regions(lease)) <= 2 * pages.PAGE
    assert_same(lease.tensors, expected)
