import hashlib
import random

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import raywei
from raywei import TensorWriteSpec as Spec
from raywei.contracts.dtypes import DTYPES
from raywei.store.tensor_file import Coverage
from testkit.helpers import FULL, IDENTITY, assert_same, ending, leftovers, producer, published, raw, runtime, scripted
from testkit.peer import identity_of

A = Spec("a", (4, 2), torch.float32)
ROWS = torch.arange(8.0).reshape(4, 2)


def resolve(root, made):
    return runtime(root, integrity=raywei.IntegrityPolicy(FULL)).resolve(IDENTITY, producer=made)


def every_dtype():
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randint(0, 2, (3, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype.torch)
        for name, dtype in DTYPES.items()
    }
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.empty(3, 0), "wide": torch.ones(4, 16), "é ✓": ROWS}


def test_every_dtype_is_stored_aligned_and_as_safetensors_reads_it(root):
    tensors = every_dtype()
    lease = resolve(root, producer(tensors)).lease
    assert_same(lease.tensors, tensors)
    path = root / "artifacts" / IDENTITY.key / "model.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        assert_same({name: file.get_tensor(name) for name in file.keys()}, tensors)  # noqa: SIM118

    (region,) = lease.mapped_regions
    assert lease.manifest.files[0].sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    for entry in lease.manifest.tensors:
        tensor = lease.tensors[entry.name]
        assert (entry.sha256, entry.stride) == (hashlib.sha256(raw(tensor)).hexdigest(), tensor.stride())
        assert tensor.untyped_storage().nbytes() == entry.nbytes
        if entry.nbytes:
            assert region.address <= tensor.data_ptr() < region.address + region.length
            assert tensor.data_ptr() % (tensor.element_size() if entry.nbytes % 64 else 64) == 0


def test_views_and_parameters_are_written_by_value(root):
    complex_values = torch.complex(ROWS, ROWS)
    tensors = {
        "transposed": ROWS.t(),
        "expanded": torch.ones(1).expand(3, 3),
        "one": ROWS[1:2, 1],
        "offset": ROWS[2:],
        "parameter": torch.nn.Parameter(ROWS.clone()),
        "conjugate": complex_values.conj(),
        "negated": complex_values.conj().imag,
    }
    lease = resolve(root, producer(tensors)).lease
    for name, tensor in tensors.items():
        assert torch.equal(lease.tensors[name], tensor), name


def test_rows_may_come_in_any_order_from_a_reused_buffer(root):
    tensors = {"a": torch.randn(3000, 1000), "b": torch.randn(700, 1001)}

    def write(writer):
        pieces = [(name, start) for name, tensor in tensors.items() for start in range(0, len(tensor), 100)]
        random.Random(0).shuffle(pieces)
        with writer.open_tensor_file(
            "m.safetensors", [Spec(n, tuple(t.shape), t.dtype) for n, t in tensors.items()]
        ) as file:
            for name, start in pieces:
                buffer = tensors[name][start : start + 100].clone()
                file.write_rows(name, start, buffer)
                buffer.zero_()

    assert_same(resolve(root, scripted(write)).lease.tensors, tensors)


def test_many_files(root):
    def write(writer):
        for number in range(40):
            with writer.open_tensor_file(f"{number}.safetensors", [Spec(f"t{number}", (4, 2), torch.float32)]) as file:
                file.write_tensor(f"t{number}", ROWS + number)

    assert_same(resolve(root, scripted(write)).lease.tensors, {f"t{number}": ROWS + number for number in range(40)})


def in_file(*steps, specs=(A,), name="m.safetensors", ordered=False):
    def write(writer):
        with writer.open_tensor_file(name, specs, ordered=ordered) as file:
            for method, *arguments in steps:
                getattr(file, method)(*arguments)

    return write


WHOLE = ("write_tensor", "a", ROWS)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (in_file(("write_rows", "a", 0, ROWS[:1]), ("write_rows", "a", 2, ROWS[2:])), "not fully written"),
        (in_file(("write_rows", "a", 0, ROWS[:3]), ("write_rows", "a", 2, ROWS[2:])), "written twice"),
        (in_file(WHOLE, WHOLE), "written twice"),
        (in_file(("write_rows", "a", 3, ROWS[:2])), "does not fit"),
        (in_file(("write_rows", "a", -1, ROWS[:1])), "does not fit"),
        (in_file(("write_bytes", "a", 31, memoryview(b"xx"))), "outside"),
        (in_file(("write_tensor", "a", ROWS.half())), "was declared"),
        (in_file(("write_tensor", "a", ROWS.t())), "was declared"),
        (in_file(("write_tensor", "a", ROWS.to("meta"))), "meta"),
        (in_file(("write_tensor", "z", ROWS)), "not declared"),
        (in_file(WHOLE, ("close",), WHOLE), "is closed"),
        (
            in_file(("write_tensor", "b", ROWS), WHOLE, specs=(A, Spec("b", (4, 2), ROWS.dtype)), ordered=True),
            "ordered",
        ),
        (in_file(specs=(A, A)), "distinct names"),
        (in_file(WHOLE, name="../m.safetensors"), "plain file name"),
        (in_file(WHOLE, name="manifest.json"), "must end in .safetensors"),
        (lambda w: [in_file(WHOLE)(w), in_file(WHOLE)(w)], "opened twice"),
        (lambda w: [in_file(WHOLE)(w), in_file(WHOLE, name="n.safetensors")(w)], "unique"),
        (lambda w: w.open_tensor_file("m.safetensors", [A]).write_tensor("a", ROWS), "never closed"),
        (lambda w: w.output(identity_of(raywei, "other")), "not an output"),
        (lambda w: None, "at least one tensor"),
    ],
)
def test_misuse_fails_the_production_and_leaves_nothing(root, write, cause):
    resolution = resolve(root, scripted(write))
    assert ending(resolution) == ("failed", "producer_failed")
    assert cause in resolution.report.attempts[-1].failure.message
    assert published(root) == leftovers(root) == []


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6))))
def test_coverage_agrees_with_a_set_of_bytes(writes):
    coverage, written = Coverage(2), {0, 1}
    for begin, length in writes:
        span = set(range(begin, begin + length))
        assert coverage.overlaps(begin, begin + length) == bool(span & written)
        if not span & written:
            coverage.add(begin, begin + length)
            written |= span
        assert coverage.prefix == min(set(range(50)) - written)


def test_a_shape_with_absurdly_many_dimensions_is_refused():
    with pytest.raises(ValueError, match="256"):
        raywei.TensorWriteSpec("w", (1,) * 257, torch.uint8)
    entry = {"name": "w", "kind": "parameter", "role": "weight", "file_name": "f", "storage_key": "w", "nbytes": 1}
    entry |= {"dtype": "torch.uint8", "sha256": "0" * 64}
    assert raywei.TensorManifestEntry.from_dict(entry | {"shape": [1] * 256, "stride": [1] * 256})
    with pytest.raises(raywei.ManifestValidationError, match="256"):
        raywei.TensorManifestEntry.from_dict(entry | {"shape": [1] * 257, "stride": [1] * 257})
