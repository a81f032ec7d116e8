import os

import torch

import raywei
from tests.on_cluster.cluster import call, results
from tests.test_compile_cache import variables_under


def compile_in(folder):
    from torch._dynamo.utils import counters

    os.environ.update(variables_under(folder))
    with raywei.compile_cache("gelu") as cache:
        result = torch.compile(lambda x: torch.nn.functional.gelu(x) * 2)(torch.arange(8.0))
    hits, misses = (counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss"))
    libraries = {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*.so")}
    return (hits, misses, cache.generation), result.tolist(), libraries


def test_a_second_node_compiles_nothing(ranks, tmp_path):
    first, second = (results(call(ranks[number], compile_in, tmp_path / str(number))) for number in (0, 1))
    assert (first[0], second[0]) == ((0, 1, 1), (1, 0, 1))
    assert first[1:] == second[1:]
    assert first[2]
