from vllm.v1.worker.cpu_worker import CPUWorker  # must come first: it patches torch

# isort: split
import cpu_shim_ops
from vllm import _cpu_ops

for _name, _fn in cpu_shim_ops.OPS.items():
    assert hasattr(_cpu_ops, _name), _name
    setattr(_cpu_ops, _name, _fn)


class ShimWorker(CPUWorker):
    pass
