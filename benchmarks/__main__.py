import argparse
import importlib.metadata
import inspect
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHMARKS = (
    "headline fanout simulated calls chain passes first_caller engine_miss live scaling tensors "
    "attach sharing publish producer cluster crowded remote models quantised engine reload compiled device cli"
).split()
PACKAGES = ("ray", "torch", "safetensors", "vllm-omni")


def run_one(name: str, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        run = importlib.import_module(f"benchmarks.{name}").run
        _, *options = inspect.signature(run).parameters
        run(Path(scratch), **{option: getattr(arguments, option) for option in options})


def run_each(names: list[str], arguments: argparse.Namespace) -> None:
    """Each gets a process of its own, so that none inherits another's memory, and one that fails stops no other."""
    options, failed = [], []
    for option, value in vars(arguments).items():
        if option != "names" and value != []:
            options += [f"--{option}", *map(str, value if isinstance(value, list) else [value])]
    for name in names:
        began = time.monotonic()
        if subprocess.run([sys.executable, "-m", "benchmarks", name, *options]).returncode:
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s.", flush=True)
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description="Needs 20 GiB of memory and 32 GiB of disk.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--repeats", type=int, default=7, help="samples of each timing; slow ones take 3 or 5 at most")
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16), help="divides the cold path's sizes")
    parser.add_argument("--tools", nargs="+", default=[], help="only these of the headline's, with no chart")
    parser.add_argument("--states", nargs="+", default=[], help="likewise: any of cold, capped, restart and prewarmed")
    parser.add_argument("--once", nargs="+", default=[], help="states of the headline that get only one sample")
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {min(unknown)}")

    if len(arguments.names) == 1:
        versions = (f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
        print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {', '.join(versions)}")
        run_one(arguments.names[0], arguments)
    else:
        run_each(arguments.names or BENCHMARKS, arguments)
