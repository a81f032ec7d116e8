"""A stand-in for an engine: each replica leases a model's shards, and answers with how it got them."""

from ray import serve

import raywei


@serve.deployment
class Shards:
    def __init__(self, source: str, dtype: str, tp: int) -> None:
        # An engine would make one of these calls in each rank's process.
        self.leases = [raywei.load(source, dtype=dtype, tp_size=tp, tp_rank=rank) for rank in range(tp)]

    def __call__(self, _request: object) -> list[dict[str, object]]:
        return [
            {
                "rank": rank,
                "tensors": len(lease.tensors),
                "outcome": lease.report.outcome,
                "carrier": lease.carrier,
                "carrier_reason": lease.carrier_reason,
            }
            for rank, lease in enumerate(self.leases)
        ]


def build(args: dict):
    return Shards.bind(**args)
