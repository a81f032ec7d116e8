"""Check and measure all that touches CUDA, and print the results as tables. It needs neither Ray nor a network.

    make gpu

Wheels in .wheels/ are installed in a temporary folder first, for a machine that lacks some of raywei's dependencies.
"""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

REPOSITORY = Path(__file__).parent.parent
NEEDED = ("torch", "transformers", "accelerate", "huggingface_hub", "pydantic", "pytest", "pytest_timeout", "rich")
CHECK_SECONDS, BENCHMARK_SECONDS = 200, 240  # so that a hang cannot take the whole past 8 minutes


def install_wheels(folder: Path) -> None:
    if wheels := sorted(REPOSITORY.glob(".wheels/*.whl")):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", folder]
        subprocess.run([*pip, *wheels], check=True)
    sys.path[:0] = [str(REPOSITORY), str(folder)]
    os.environ |= {"PYTHONPATH": f"{REPOSITORY}:{folder}", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Run `make gpu-wheels` where there is a network, and bring "
            ".wheels/ here. docs/gpu.md has its options."
        )


def run(*arguments: object, seconds: int) -> bool:
    """In a process of its own, because a CUDA error lasts for the rest of a process."""
    try:
        return not subprocess.run([sys.executable, *map(str, arguments)], cwd=REPOSITORY, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds} s.")
        return False


def results_of(report: Path) -> dict[str, list[str]]:
    """One row for each test, with the counts of its cases."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        ends = ["FAILED" for end in case if end.tag in ("failure", "error")]
        ends += [f"skipped ({end.get('message')})" for end in case if end.tag == "skipped"]
        counts[case.get("name", "").partition("[")[0].removeprefix("test_")][ends[0] if ends else "passed"] += 1
    return {name: [", ".join(f"{n} {end}" for end, n in ends.items())] for name, ends in counts.items()}


def main(scratch: Path) -> int:
    started = time.monotonic()
    install_wheels(scratch / "packages")
    import torch

    from benchmarks.common import show

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in NEEDED[:4])
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {versions}", flush=True)
    else:
        print(f"There is no GPU. This is a rehearsal on the CPU, and says nothing about CUDA. {versions}", flush=True)

    report, options = scratch / "checks.xml", ("--quiet", "--tb=short", "--disable-warnings", "--timeout=90")
    checked = run("-m", "pytest", "tests/gpu", *options, f"--junitxml={report}", seconds=CHECK_SECONDS)
    if report.exists():
        show("Check", ["Result"], results_of(report))
    measured = run("-m", "benchmarks.device", scratch, seconds=BENCHMARK_SECONDS)
    verdicts = f"The checks {'passed' if checked else 'FAILED'}, and the benchmark {'ran' if measured else 'FAILED'}"
    print(f"{verdicts}, in {time.monotonic() - started:.0f} s.")
    return 0 if checked and measured else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="raywei-gpu-") as folder:
        sys.exit(main(Path(folder)))
