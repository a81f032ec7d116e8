import json
import os

import raywei
from testkit.helpers import cli, llama, save


def test_prewarm_stages_every_rank_and_status_shows_who_holds_them(root, tmp_path, cluster):
    tensors, config = llama()
    model = save(tmp_path / "model", tensors, config=config)
    done = cli("prewarm", model, "--dtype", "bf16", "--tp", 2, "--json", env=os.environ | {"RAY_ADDRESS": cluster})
    assert (done.returncode, f"Using the Ray cluster at {cluster}" in done.stderr) == (0, True)
    (result,) = json.loads(done.stdout)["results"]
    warmed = result["artifacts"]
    assert [(artifact["outcome"], artifact["carrier"]) for artifact in warmed] == [("local_production", "plasma")] * 2

    lease = raywei.load(model, dtype="bfloat16", tp_size=2, tp_rank=1)
    assert (lease.report.outcome, lease.carrier, lease.identity.key) == ("local_hit", "plasma", warmed[1]["key"])

    # From another root, so that the domain can only have come from its coordinator.
    domains = json.loads(cli("status", "--address", cluster, "--root", tmp_path / "none", "--json").stdout)["domains"]
    (domain,) = domains
    assert (domain["root"], len(domain["coordinators"])) == (str(root), 1)
    assert sorted((a["tp_rank"], a["in_plasma"], a["leases"]) for a in domain["artifacts"]) == [
        (0, True, 0),
        (1, True, 1),
    ]
    text = cli("status", "--address", cluster).stdout
    assert text.count(str(root)) == 1
    assert [lease.identity.key[:12], str(os.getpid())] in [line.split()[:2] for line in text.splitlines()]
