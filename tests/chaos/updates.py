"""Kills during `publish` and `update`, while two replicas of two ranks answer requests: see docs/testing.md."""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.__main__ import CONFINED


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos.updates", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=20, help="how many to deal; 20 reach every point")
    parser.add_argument(
        "--plant", choices=("skip-undo", "half-swap"), help="patch in a bug, and succeed only if a check finds it"
    )
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.faults:
        return
    if not given.confined:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAYWEI_", "RAY_ADDRESS"))}
        env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
        again = [sys.executable, "-m", "tests.chaos.updates", f"--seed={given.seed}", *sys.argv[1:], "--confined"]
        os.execvpe(CONFINED[0], CONFINED + again, env)
    from tests.chaos.update_campaign import FindingError, run

    folder, finding = Path(tempfile.mkdtemp(prefix="chaos", dir="/tmp")), None  # short, for sockets
    try:
        run(folder, given)
    except FindingError as error:
        print(finding := error)
    if passed := "other weights" in str(finding) if given.plant else finding is None:
        print(f"{given.plant} was caught." if given.plant else f"Seed {given.seed}: every check held.")
        shutil.rmtree(folder, ignore_errors=True)
    else:
        print(f"FAILED with --seed {given.seed} --faults {given.faults}. The logs are in {folder}.")
    sys.stdout.flush()
    os._exit(0 if passed else 1)  # the cluster ends with the namespace


if __name__ == "__main__":
    main()
