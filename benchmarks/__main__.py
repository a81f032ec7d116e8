import argparse
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path

BENCHMARKS = (
    "headline attach sharing publish producer cold scaling cluster crowded remote models engine compiled device cli"
).split()

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description="Needs 20 GiB of memory and 32 GiB of disk.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--repeats", type=int, default=7, help="samples of each timing")
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {min(unknown)}")

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("ray", "torch", "safetensors", "vllm-omni"))
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {', '.join(versions)}")
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            importlib.import_module(f"benchmarks.{name}").run(Path(scratch), arguments.repeats)
