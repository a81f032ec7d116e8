"""A rollout's pause on one Serve LLM replica, against its restart and against vLLM's own `reload_weights`."""

import json
import os
import statistics
import subprocess
from pathlib import Path

from benchmarks.common import GIB, remove, save_llama, show, spread, verdict
from benchmarks.engine import PREFIX
from testkit.tiny_llm import save_tokenizer
from testkit.vllm_process import environment

MOST_REPEATS = 3


def sample(scratch: Path, way: str, dtype: str, repeats: int, folders: list[str]) -> dict[str, list[float]]:
    arguments = [way, dtype, str(repeats), scratch, *folders]
    own = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "RAYWEI_ROOT": f"{scratch}/raywei"}
    env = os.environ | environment("0.34", scratch, PREFIX) | own
    command = [f"{PREFIX}/bin/python", "-m", "benchmarks.reload_sample", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((scratch / "figures").read_text())


def run(scratch: Path, repeats: int, shrink: int) -> None:
    folders = [save_llama(scratch / name, 2048 // shrink, 7, 32000 // shrink) for name in "ab"]
    for folder in folders:
        save_tokenizer(folder)
    size, repeats = os.path.getsize(f"{folders[0]}/model.safetensors") / GIB, min(repeats, MOST_REPEATS)
    for dtype, how in (("float32", "converted to float32"), ("bfloat16", "as saved")):
        seen = sample(scratch, "vllm", dtype, repeats, folders) | sample(scratch, "serve", dtype, repeats, folders)
        remove(scratch / "raywei")
        rows, targets = {}, {"restart": 20, "vllm": 3 if dtype == "float32" else None}
        for name, title in (("hit", "A swap that hits"), ("miss", "The first replica's swap, which misses")):
            rows[title] = [spread(seen[name], digits=3), spread(seen[f"after {name}"], digits=2)]
            for other, target in targets.items():
                ratio = statistics.median(seen[other]) / statistics.median(seen[name])
                has_target = target and name == "hit"
                rows[title].append(
                    verdict(f"{ratio:.1f}x of {target}x", ratio >= target) if has_target else f"{ratio:.1f}x"
                )
        rows["vLLM's own reload, from the page cache"] = [spread(seen["vllm"], digits=3), "", "", ""]
        rows["A replica's restart, which hits"] = [
            spread(seen["restart"]),
            spread(seen["after restart"], digits=2),
            "",
            "",
        ]
        rows["No change"] = ["", spread(seen["steady"], digits=2), "", ""]
        columns = ["Pause, s", "The next request, s", "Shorter than a restart", "Shorter than vLLM's"]
        show(f"Llama, {size:.2f} GiB of bfloat16, {how}", columns, rows)
