"""The fault campaign: see docs/testing.md."""

import argparse
import contextlib
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from tests.chaos import checks, report
from tests.chaos.history import History
from tests.chaos.plants import PLANTS

# Its own mounts, for the small disks, and its own pids, so that it can signal no stranger and leaves no process.
CONFINED = ["unshare", "-Urm", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]

_MOST_SHOWN = 10  # of one check's findings


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=100, help="how many to deal")
    parser.add_argument("--kinds", metavar="PATTERN", help="deal only the kinds of fault whose names match")
    parser.add_argument("--plant", choices=PLANTS, help="patch in a bug, and succeed as soon as its check finds it")
    parser.add_argument("--keep", action="store_true", help="keep the history and the logs of a run that succeeds")
    parser.add_argument("--judge", type=Path, metavar="HISTORY", help="check a kept history.json, and run nothing")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.judge:
        sys.exit(0 if judge(History.load(given.judge), given.plant) else 1)
    if not given.confined:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAYWEI_", "RAY_ADDRESS"))}
        env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
        again = [sys.executable, "-m", "tests.chaos", f"--seed={given.seed}", *sys.argv[1:], "--confined"]
        os.execvpe(CONFINED[0], CONFINED + again, env)

    folder = Path(tempfile.mkdtemp(prefix="chaos", dir="/tmp"))  # short, for sockets
    os.environ["RAY_TMPDIR"] = str(folder)
    passed = run(folder, given, parser.error)
    if passed and not given.keep:
        shutil.rmtree(folder, ignore_errors=True)
    else:
        print(f"{'Passed' if passed else 'FAILED'} with --seed {given.seed} --faults {given.faults}.", end=" ")
        print(f"history.json, timeline.log and all other logs are in {folder}.")
    sys.stdout.flush()
    os._exit(0 if passed else 1)  # the cluster ends with the namespace


def run(folder, given, refuse):
    from tests.chaos import probes
    from tests.chaos.campaign import Campaign
    from tests.chaos.faults import FAULTS

    plant = PLANTS.get(given.plant)
    pattern = plant.kinds if plant and given.kinds is None else given.kinds or ""
    if not (kinds := [name for name in FAULTS if re.search(pattern, name)]):
        refuse(f"--kinds matches none of these: {'; '.join(FAULTS)}")
    os.environ[probes.PLANT] = given.plant or ""
    campaign, finished = Campaign(folder, given.seed, kinds), True
    try:
        with open(folder / "ray.log", "w") as log, contextlib.redirect_stdout(log):  # Ray tells of each death
            campaign.run(given.faults, lambda: plant and any(checks.CHECKS[plant.check](campaign.recorded())))
    except Exception:
        print(traceback.format_exc())
        finished = False
    history = campaign.recorded()
    history.save(folder / "history.json")
    (folder / "timeline.log").write_text(report.timeline(history))
    return judge(history, given.plant) and finished


def judge(history, plant):
    findings = checks.judge(history)
    for name, found in findings.items():
        print(f"The check of {name} has {len(found)} findings:", *found[:_MOST_SHOWN], sep="\n  ")
    if plant:
        is_caught = PLANTS[plant].check in findings
        print(f"{plant} was {'caught' if is_caught else 'NOT caught'} in {len(history.dealt)} faults.")
        return is_caught
    print(report.summary(history))
    return not findings


if __name__ == "__main__":
    main()
