"""A worker extension. Each worker that imports it leaves what vLLM would key its compiled code by in `$HASHES`."""

import json
import os
import time
from pathlib import Path

from raywei.integrations.vllm.loader import RayweiLoader

_load_model = RayweiLoader.load_model


def _load_and_record(self, vllm_config, model_config, prefix=""):
    import raywei

    model = _load_model(self, vllm_config, model_config, prefix)
    seen = {"factors": vllm_config.compile_factors(), "path": model_config.model}
    seen |= {"outcome": raywei.report(model).outcome, "root": os.environ["RAYWEI_ROOT"]}
    seen["batch"] = vllm_config.scheduler_config.max_num_batched_tokens
    Path(os.environ["HASHES"], str(time.time_ns())).write_text(json.dumps(seen, default=str))
    return model


RayweiLoader.load_model = _load_and_record


class RecordingHashes:
    pass
