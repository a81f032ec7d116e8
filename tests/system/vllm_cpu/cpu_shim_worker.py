from vllm.v1.worker.cpu_worker import CPUWorker  # must come first: it patches torch

# isort: split
import cpu_shim_ops
from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

for _name, _fn in cpu_shim_ops.OPS.items():
    assert hasattr(_cpu_ops, _name), _name
    setattr(_cpu_ops, _name, _fn)

_apply = CPUUnquantizedExperts.apply


def _apply_own_experts(self, *, topk_ids, expert_map, **arguments):
    """vLLM's CPU experts ignore the map, which expert parallelism needs. Another rank's expert becomes -1."""
    own_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    return _apply(self, topk_ids=own_ids, expert_map=None, **arguments)


CPUUnquantizedExperts.apply = _apply_own_experts


class ShimWorker(CPUWorker):
    pass
