import re
import sys

import pytest

from testkit.helpers import run
from tests.models.test_examples import EXAMPLES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "split", "artifacts"), [("flux", "--tp", 2), ("flux", "--sp", 1), ("wan", "--sp", 1)]
)
def test_the_diffusion_job_runs_on_two_nodes(cluster, model, split, artifacts):
    printed = run([sys.executable, EXAMPLES / "parallel_diffusion.py", model, split, "2", "--address", cluster.address])
    nodes, keys = map(set, zip(*re.findall(r"on node (\w+): (\w+), \w+ on plasma", printed), strict=True))
    assert (len(nodes), len(keys)) == (2, artifacts)
    assert "Every rank's result equals the one without raywei." in printed
