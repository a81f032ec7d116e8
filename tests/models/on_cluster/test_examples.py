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


@pytest.mark.slow
def test_two_replicas_follow_a_trainer_on_another_node(cluster):
    printed = run([sys.executable, EXAMPLES / "follow_training.py", "--address", cluster.address])
    served = re.findall(r"replica \d on node (\w+) serves \S+@(\d): (.+)", printed)
    assert [number for _, number, _ in served] == [*"22334455"]
    assert re.search(r"trainer on node (\w+)", printed)[1] not in {node for node, _, _ in served}
    assert served[0][2] != served[-1][2] == "3 4 5 6 7 8 9"
