"""Tensors stay right while the coordinator is dead and all free plasma is overwritten."""

import subprocess
import sys

import pytest

from testkit.helpers import MIB, OBJECT_STORE_BYTES, python, run
from tests.on_ray.cluster import churn, kill_coordinator, save_pattern

SIZE = 48
TRIALS = ["close", "shutdown", "child drops it", "parent drops it", "parent exits"]


@pytest.fixture
def trial_of(root, tmp_path, cluster):
    holders = []

    def run_trial(*arguments):
        """A holder's verdict on its tensor, and the process itself."""
        command = [sys.executable, "-m", "tests.on_ray.holder", cluster, save_pattern(tmp_path, SIZE), *arguments]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        holders.append(holder)
        assert holder.stdout.readline() == "holding\n"
        kill_coordinator(root, for_good=True)
        assert churn() > OBJECT_STORE_BYTES - (SIZE + 20) * MIB
        print(file=holder.stdin, flush=True)
        return holder.stdout.readline().strip(), holder

    yield run_trial
    for holder in holders:
        holder.communicate(timeout=60)


@pytest.mark.parametrize("trial", TRIALS)
def test_tensors_stay_right(trial_of, trial):
    verdict, holder = trial_of(trial)
    assert verdict == "right"
    if trial == "parent drops it":  # and once the child has gone, the parent must let go
        assert holder.stdout.readline() == "parent lives\n"
        assert churn() > OBJECT_STORE_BYTES - 20 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("trial", ["shutdown", "child drops it", "parent drops it"])
def test_the_same_trials_corrupt_a_tensor_that_only_holds_rays_buffer(trial_of, trial):
    assert trial_of(trial, "uncured")[0] == "wrong"


@pytest.mark.slow
def test_tensors_outlive_the_whole_cluster_and_the_next_one_serves_the_store(tmp_path):
    code = """
        import sys, torch, raywei
        from raywei.cluster.connection import embedded_ray
        from tests.on_ray.cluster import pattern
        leases = []
        for _ in range(2):
            with embedded_ray(num_cpus=1, object_store_memory=100 << 20):
                leases.append(raywei.load(sys.argv[1]))
        for lease in leases:
            print(lease.report.outcome, lease.carrier, torch.equal(lease.tensors["w"], pattern(8)))
            lease.close()
    """
    printed = run(python(code, save_pattern(tmp_path, 8)))
    assert printed.splitlines() == ["local_production plasma True", "local_hit plasma True"]


@pytest.mark.slow
def test_a_ray_whose_plasma_is_on_disk_falls_back_to_files(tmp_path):
    code = """
        import sys, raywei
        from raywei.cluster.connection import embedded_ray
        with embedded_ray(num_cpus=1, object_store_memory=100 << 20, _plasma_directory=sys.argv[1]):
            lease = raywei.load(sys.argv[1])
        print(lease.carrier, lease.carrier_reason)
    """
    printed = run(python(code, save_pattern(tmp_path, 1)))
    assert printed.startswith("file ")
    assert "/dev/shm is too small" in printed
