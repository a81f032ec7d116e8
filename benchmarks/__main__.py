import argparse
import importlib.metadata
import inspect
import os
import platform
import tempfile
from pathlib import Path

BENCHMARKS = (
    "headline fanout simulated calls chain passes first_caller engine_miss live scaling tensors "
    "attach sharing publish producer cluster crowded remote models quantised engine reload compiled device cli"
).split()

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

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("ray", "torch", "safetensors", "vllm-omni"))
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {', '.join(versions)}")
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            run = importlib.import_module(f"benchmarks.{name}").run
            _, *options = inspect.signature(run).parameters
            run(Path(scratch), **{option: getattr(arguments, option) for option in options})
