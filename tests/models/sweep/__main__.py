"""python -m tests.models.sweep [KIND | CLASS ...] [--part 1/4]. It exits with 1 if any class comes out wrong."""

import argparse
import collections
import gc
import logging
import os
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")  # before the libraries read them

from tests.models.sweep import checks

KINDS = checks.PACKAGES.keys()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", help=f"{', '.join(KINDS)}, or names of classes")
parser.add_argument("--part", default="1/1", help="to split the run, as in 2/4")
arguments = parser.parse_args()
part, parts = map(int, arguments.part.split("/"))
logging.disable(logging.ERROR)
warnings.simplefilter("ignore")

cases = [(kind, name) for kind in KINDS for name in checks.names(kind)]
cases = [case for case in cases if not arguments.only or set(case) & set(arguments.only)][part - 1 :: parts]
if not cases:
    parser.error("no class is chosen")
counts = collections.defaultdict(collections.Counter)
for kind, name in cases:
    verdict, detail = checks.check(kind, name)
    counts[kind][verdict] += 1
    gc.collect()
    gc.freeze()  # or each cold load would scan all that the libraries have imported
    print(f"{kind} {verdict} {name} {' '.join(detail.split()):.200}", flush=True)
for kind, count in counts.items():
    print(f"{kind}: {', '.join(f'{number} {verdict}' for verdict, number in count.most_common())}")
sys.exit(any(count[checks.WRONG] for count in counts.values()))
