"""The fault campaign: see docs/faults.md."""

import argparse
import contextlib
import os
import random
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

# Its own mounts, for the small disks, and its own pids, so that it can signal no stranger and leaves no process.
CONFINED = ["unshare", "-Urm", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.confined:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAYWEI_", "RAY_ADDRESS"))}
        env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
        again = [sys.executable, "-m", "tests.chaos", f"--seed={given.seed}", f"--faults={given.faults}", "--confined"]
        os.execvpe(CONFINED[0], CONFINED + again, env)

    folder = os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="chaos", dir="/tmp")  # short, for sockets
    from tests.chaos.campaign import Campaign

    campaign = Campaign(Path(folder), given.seed)
    try:
        with open(f"{folder}/ray.log", "w") as log, contextlib.redirect_stdout(log):  # Ray tells of each death
            campaign.run(given.faults)
    except Exception:
        Path(folder, "timeline.log").write_text("\n".join(campaign.timeline))
        print(*campaign.timeline[-300:], traceback.format_exc(), sep="\n")
        print(f"FAILED with --seed {given.seed} --faults {given.faults}. All the logs are in {folder}.", flush=True)
        os._exit(1)
    print(campaign.summary(), flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # the cluster ends with the namespace


if __name__ == "__main__":
    main()
