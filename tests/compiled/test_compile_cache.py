"""`raywei.compile_cache` on one store. Each `Node` has compilers' folders of its own."""

import json
import os
import threading
import types
from unittest import mock

import pytest
import torch

import raywei
from raywei.compiled import generations
from raywei.compiled.producer import GenerationProducer
from raywei.settings import compiler_folders
from testkit.helpers import overwrite, producer, published, runtime, variables_under
from tests.commands import command


class Node:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch

    def cache(self, name="model", **options):
        for variable, path in variables_under(self.folder).items():
            self._monkeypatch.setenv(variable, path)
        return raywei.compile_cache(name, **options)

    def write(self, name, text="code"):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def files(self):
        return {
            str(path.relative_to(self.folder)): path.read_text() for path in self.folder.rglob("*") if path.is_file()
        }

    def adopt(self, **options):
        with self.cache(**options):
            return self.files()


@pytest.fixture
def node(tmp_path, monkeypatch):
    return lambda name: Node(tmp_path / name, monkeypatch)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_adopting_names_a_generation_whose_publisher_was_interrupted(node, root):
    a = node("a")
    a.write("triton/k/k.cubin")
    interrupted = mock.patch("raywei.compiled.cache.write_label", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        a.cache().publish()
    node("b").adopt()
    assert [(row["name"], row["dtype"]) for row in command("ls")["artifacts"]] == [("model", "compile cache 1")]


def test_every_compilers_files_travel_with_their_times_and_modes(node, root):
    a, b = node("a"), node("b")
    with a.cache(folders={"mine": a.folder / "mine"}) as cache:
        a.write("torchinductor/ab/kernel.so").chmod(0o755)
        for name in ("triton/k/k.cubin", "vllm/torch_compile_cache/h/graph.py", "vllm/flashinfer_autotune_cache/t"):
            a.write(name, name)
        a.write("flashinfer/.cache/flashinfer/cubins/x.cubin"), a.write("mine/empty", "")
        expected = a.files()
        for name in ("torchinductor/locks/a", "triton/k/tmp.pid_1_2/k", "torchinductor/a.lock", "vllm/assets/video"):
            a.write(name)
        (a.folder / "mine/link").symlink_to(a.write("secret"))
    assert (cache.generation, len(published(root))) == (1, 1)
    with b.cache(folders={"mine": b.folder / "mine"}) as cache:
        assert (b.files(), cache.adopted_files) == (expected, 6)
    ours, theirs = ((one.folder / "torchinductor/ab/kernel.so").stat() for one in (a, b))
    assert (ours.st_mtime_ns, ours.st_mode, cache.generation) == (theirs.st_mtime_ns, theirs.st_mode, 1)


def test_the_default_folder_is_inductors_own(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    assert compiler_folders()["inductor"] == default_cache_dir()


def test_growth_is_a_new_generation_that_replaces_the_old(node, root):
    a, b = node("a"), node("b")
    a.write("triton/earlier")
    with a.cache():
        a.write("triton/table", "1")
    with b.cache() as cache:
        b.write("triton/table", "1")
        cache.publish()
        assert cache.generation == 1
        b.write("triton/table", "2"), b.write("triton/new")
        cache.publish()
        assert node("c").adopt() == {"triton/earlier": "code", "triton/table": "2", "triton/new": "code"}
    a.write("triton/of another program")
    with a.cache() as cache:
        assert a.files()["triton/table"] == "1"
        a.write("triton/newer")
    assert (cache.generation, len(published(root))) == (3, 1)
    assert node("d").adopt() == node("c").files() | {"triton/newer": "code"}


def test_numa_domains_share_generations_with_no_ray_wherever_their_pages_lie(node, monkeypatch):
    for name, value in (("SCOPE", "numa"), ("VERIFY_NUMA_RESIDENCY", "1"), ("NUMA_NODE", "98")):
        monkeypatch.setenv(f"RAYWEI_{name}", value)
    with node("a").cache() as cache:
        node("a").write("triton/kernel", "code" * 4096)
    monkeypatch.setenv("RAYWEI_NUMA_NODE", "99")
    assert (cache.generation, node("b").adopt()) == (1, node("a").files())


def test_a_publisher_that_two_others_overtake_loses_nothing(node):
    def publish(name):
        with node(name).cache():
            node(name).write(f"triton/{name}")

    def overtaken(*arguments):
        patch.stop()
        publish("b"), publish("c")
        return GenerationProducer(*arguments)

    (patch := mock.patch("raywei.compiled.cache.GenerationProducer", overtaken)).start()
    publish("a")
    assert sorted(node("d").adopt()) == ["triton/a", "triton/b", "triton/c"]


def test_those_who_publish_at_once_lose_nothing(node):
    caches = {name: node(name).cache() for name in "abc"}
    for name, cache in caches.items():
        cache.adopt()
        node(name).write(f"triton/{name}"), node(name).write("triton/common", name)
    threads = [threading.Thread(target=cache.publish) for cache in caches.values()]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(node("d").adopt()) == ["triton/a", "triton/b", "triton/c", "triton/common"]


def test_half_written_files_are_not_published(node):
    a = node("a")
    with a.cache(), pytest.raises(KeyboardInterrupt), a.cache("interrupted"):
        raise KeyboardInterrupt(a.write("triton/whole"))
    assert node("b").adopt(name="interrupted") == {}
    with open(a.write("triton/linking.so"), "a"), a.cache("linking"):
        pass
    assert node("c").adopt(name="linking") == {"triton/whole": "code"}


def test_names_versions_and_cpus_keep_caches_apart(node, monkeypatch):
    with node("a").cache():
        node("a").write("triton/k")
    assert node("b").adopt(name="other") == {}
    for part in ("_versions", "cpu_facts"):
        with monkeypatch.context() as patch:
            facts = getattr(generations, part)()
            patch.setattr(generations, part, lambda facts=facts: dict.fromkeys(facts, "another"))
            assert node("b").adopt() == {}
    assert node("b").adopt() == {"triton/k": "code"}


def test_a_corrupt_generation_installs_nothing_and_is_succeeded(node, root, caplog):
    with node("a").cache():
        node("a").write("triton/k", "good")
    overwrite(next(root.glob("artifacts/*/files.safetensors")), -1, b"!")
    with node("b").cache():
        assert node("b").files() == {}
        node("b").write("triton/k", "again")
    assert len(warnings(caplog)) == 1
    assert node("c").adopt() == {"triton/k": "again"}


@pytest.mark.parametrize("name", ["triton/../outside", "triton//outside", "other/outside", "triton/link/outside"])
def test_no_file_is_installed_outside_the_folders(node, root, tmp_path, caplog, name):
    a = node("a")
    cache = a.cache()
    (a.folder / "triton").mkdir(parents=True)
    (a.folder / "triton/link").symlink_to(tmp_path)
    identity = generations.Generations("model", compiler_folders(), None).identity(1)

    def produce(writer):
        producer({name: torch.ones(3, dtype=torch.uint8)}).write(writer)
        facts = raywei.CanonicalJson.from_value({"files": {name: [0, False]}})
        return raywei.ProductionMetadata(generations.SCHEMA, generations.SCHEMA, facts)

    spec = raywei.WeightProductionSpec("raywei.compiled", (identity,), raywei.ProductionSourceMode.FINALIZED_MODEL)
    crafted = types.SimpleNamespace(spec=spec, produce=produce)
    assert runtime(root).resolve(identity, producer=crafted).lease
    cache.adopt()
    assert (cache.generation, len(warnings(caplog))) == (1, 1)
    assert not [file for _, _, files in os.walk(tmp_path) for file in files if file == "outside"]


@pytest.mark.parametrize("limit", [{"max_bytes": 7}, {"max_files": 1}])
def test_limits_hold_in_both_directions(node, root, caplog, limit):
    with node("a").cache(**limit):
        node("a").write("triton/1"), node("a").write("triton/2")
    assert published(root) == []
    node("a").adopt()
    assert (node("b").adopt(**limit), len(published(root))) == ({}, 1)
    assert [min(limit) in warning for warning in warnings(caplog)] == [True, True]


@pytest.mark.parametrize("mode", ["preferred", "required"])
def test_a_broken_store_costs_one_warning(node, caplog, mode):
    with node("a").cache(root="/proc/none", mode=mode):
        node("a").write("triton/k")
    assert len(warnings(caplog)) == 1


def test_disabled_touches_nothing(node, root):
    with node("a").cache(mode="disabled"):
        node("a").write("triton/k")
    assert not root.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": ""}, "needs a name"),
        ({"folders": ["x"]}, "must map labels to paths"),
        ({"folders": {"a/b": "x"}}, "one plain word"),
        ({"folders": {"a": ""}}, "must be a path"),
        ({"max_bytes": "1G"}, "whole number"),
    ],
)
def test_bad_arguments_are_errors(options, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.compile_cache(**{"name": "model"} | options)


def test_tritons_groups_name_the_adopters_own_files(node):
    a, b = node("a"), node("b")
    with a.cache():
        a.write("triton/h/__grp__k.json", json.dumps({"child_paths": {"k.cubin": str(a.write("triton/h/k.cubin"))}}))
    with b.cache() as cache:
        group = json.loads(b.files()["triton/h/__grp__k.json"])
    assert (group, cache.generation) == ({"child_paths": {"k.cubin": str(b.folder / "triton/h/k.cubin")}}, 1)


def test_kernels_serve_every_gpu_of_their_kind_and_generated_code_only_its_own(node, monkeypatch):
    def describe(device):
        return {"device": f"cuda:{device % 8}", "kind": "H100" if device < 8 else "A100"}

    monkeypatch.setattr(generations, "_accelerator", describe)
    kernels = {"triton/k/k.cubin": "code", "vllm/deep_gemm/cache/kernel.cubin": "code"}
    with node("a").cache(device=0) as cache:
        for name in (*kernels, "torchinductor/wrapper.py"):
            node("a").write(name)
    assert len(cache.identities) == 2
    assert [node(f"n{device}").adopt(device=device) for device in (0, 1, 8)] == [node("a").files(), kernels, {}]
