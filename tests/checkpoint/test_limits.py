"""Small inputs that would cost much are refused at once, and an interrupted load's artifact gets its name."""

import functools
import json
import resource
import signal

import pytest
import torch

import raywei
from raywei.contracts.yaml_text import parse_yaml
from raywei.prewarming.plans import read_plan
from raywei.prewarming.tasks import Selector
from raywei.settings import read_settings, read_yaml
from raywei.store import files
from testkit.helpers import exit_code, fork, llama, save, weights
from tests.terminal import invoke


def nested(step, first, levels):
    return functools.reduce(step, range(1, levels), first)


YAML = {
    "100,000 values": nested(lambda inner, n: f"&a{n} [{inner}" + f",*a{n - 1}" * 9 + "]", "&a0 [x,x,x,x]", 12),
    "100,000 val": nested(lambda inner, n: f"&a{n} {{<<: [{inner}, *a{n - 1}, *a{n - 1}]}}", "&a0 {x: 1}", 25),
    "4,194,304 characters": f"[&a {'x' * 10_000}" + ",*a" * 1000 + "]",
    "64 levels": "[" * 5000,
    "64 lev": nested(lambda text, n: f"{text}, &a{n} [*a{n - 1}]", "[&a0 [x]", 200) + "]",
    "inside its own anchor": "&a [*a]",
    "256 characters": "0x" + "f" * 5000,
    "256 char": "1" + ":1" * 5000,
}


def assert_refused(cases):
    """In a child with little CPU and memory, so that a case which is not refused cannot take the machine."""

    def check():
        signal.signal(signal.SIGXCPU, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        with open("/proc/self/statm") as memory:
            limit = int(memory.read().split()[0]) * resource.getpagesize() + (2 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for cause, case in cases:
            with pytest.raises(ValueError, match=cause):
                case()

    assert exit_code(fork(check)) == 0


@pytest.mark.parametrize("cause", YAML)
def test_yaml_that_expands_without_bound(tmp_path, monkeypatch, cause):
    (path := tmp_path / "file.yaml").write_text(f"models: {YAML[cause]}")

    def as_option():
        raise ValueError(invoke("prewarm", "org/model", "--kwarg", f"x={YAML[cause]}", "--json").stdout)

    def as_settings():
        monkeypatch.setenv("RAYWEI_CONFIG", str(path))
        read_settings()

    reads = (lambda: read_plan(str(path), None, None, Selector()), as_option, as_settings)
    assert_refused([(cause, read) for read in reads])


def test_a_yaml_file_without_an_end_or_with_a_wrong_tag(tmp_path):
    (path := tmp_path / "file.yaml").write_text("mode: !!bool maybe")
    assert_refused([("4 MiB", lambda: read_yaml("/dev/zero", "It")), ("!!tag", lambda: read_yaml(str(path), "It"))])


def test_a_no_break_space_is_named(tmp_path):
    (path := tmp_path / "file.yaml").write_text("mode:\N{NO-BREAK SPACE}required\nroot: /data", encoding="utf-8")
    with pytest.raises(ValueError, match="no-break space"):
        read_yaml(str(path), "It")


def test_anchors_and_merges_work():
    text = """
    deep: {inner: {base: &base {tp: 1, revision: 1.10}, wide: &wide {<<: *base, tp: 2}}}
    model: {<<: *wide, nodes: &nodes [a, b], again: *nodes}
    """
    model = {"tp": 2, "revision": "1.10", "nodes": ["a", "b"], "again": ["a", "b"]}
    assert parse_yaml(text, ["revision"])["model"] == model


def test_sizes_and_plans(tmp_path):
    load = functools.partial(raywei.load, save(tmp_path / "model", {"w": torch.ones(16)}))
    tensors, config = llama()
    many_heads = save(tmp_path / "llama", tensors, config=config | {"num_attention_heads": 10**30})
    long_name = save(tmp_path / "long", {"a." * 50_000: torch.ones(2)})
    bomb = nested(lambda inner, _: [inner] * 10, [], 12)

    def plan(rules):
        return lambda: load(tp_size=2, tp_plan=rules)

    sizes = [name for name in raywei.Parallel.__dataclass_fields__ if name.endswith(("_size", "_degree"))]
    assert_refused(
        [
            ("limit of 1,024", lambda: load(tp_size=1025, tp_plan={"w": {"dim": 0, "kv_heads": 4}})),
            ("tp_size must fit in 64 bits", lambda: load(tp_size=10**5000)),
            ("tp_rank must fit in 64 bits", lambda: load(tp_rank=-(10**5000))),
            ("must be a whole number", lambda: load(tp_size=bomb)),
            ("dtype must be", lambda: load(dtype=bomb)),
            ("16,384 characters", lambda: raywei.load("s3:/a:" * 100_000)),
            ("fused.*1024", plan({"w": {"dim": 0, "fused": 10**9}})),
            ("kv_heads.*65536", plan({"w": {"dim": 0, "kv_heads": 10**5000}})),
            ("dim.*256", plan({"w": 10**5000})),
            ("valid integer", plan({"w": bomb})),
            ("limit of 10,000", plan(dict.fromkeys(map(str, range(10_001)), 0))),
            ("1,024 characters", plan({"[" * 100_000: 0})),
            ("1,024 characters", lambda: raywei.load(long_name, tp_size=2, tp_plan={"*b*c": 0})),
            ("limit of 65,536", lambda: raywei.load(many_heads, tp_size=2)),
            ("limit of 1,048,576", lambda: raywei.Parallel(data_parallel_size=1 << 20, cfg_parallel_size=2)),
            *((f"{name}.*less than", functools.partial(raywei.Parallel, **{name: 1 << 21})) for name in sizes),
        ]
    )
    assert raywei.Parallel(tensor_parallel_size=1024, data_parallel_size=1024).world_size == 1 << 20


def test_shapes(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**62] * 300_000, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    torch.save({"w": torch.ones(1).reshape([1] * 257)}, tmp_path / "b.bin")
    torch.save({"w": torch.ones(1).expand(1 << 40)}, tmp_path / "c.bin")
    causes = {"a.safetensors": "limit of 256", "b.bin": "limit of 256", "c.bin": "limit of 16 GiB"}
    assert_refused([(cause, functools.partial(raywei.load, tmp_path / name)) for name, cause in causes.items()])


def test_a_hit_names_an_artifact_whose_load_was_interrupted_and_otherwise_writes_nothing(tmp_path, root, monkeypatch):
    source, written = save(tmp_path / "model", weights()), []
    with monkeypatch.context() as patch:
        patch.setattr("raywei.checkpoint.load.write_labels", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            raywei.load(source)
    lease = raywei.load(source)
    assert lease.report.outcome == "local_hit"
    assert [files.read_sidecar(str(path))["name"] for path in root.glob("raywei/labels/*")] == [str(source)]
    monkeypatch.setattr("raywei.checkpoint.load.write_labels", lambda *_, **__: written.append(1))
    assert (raywei.load(source).report.outcome, written) == ("local_hit", [])
