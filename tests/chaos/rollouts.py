"""Faults in rollouts, on real vLLM behind Serve LLM with requests flowing: see docs/testing.md."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from testkit.vllm_process import SERVE_VERSION, environment


def finish(command):
    output, errors = command.communicate(timeout=600)
    assert command.returncode == 0, errors
    return json.loads(output)


def stop_in_turn(next_step, turn):
    for _ in range(turn):
        next_step().go_on()
    return next_step()


def kill_driver(application, tokens, old, new, turn, then_undo=False):
    """SIGKILL the driver while a replica is in mid-swap. `tokens` has each source's. Returns what is then served."""
    with application.traffic() as responses:
        with application.stepping() as next_step:
            driver = application.command(new)
            stop_in_turn(next_step, turn)
            driver.kill()
            driver.communicate()
        served = sorted(application.tokens_by_replica().values())
        assert served == sorted([tokens[new]] * (turn + 1) + [tokens[old]] * (len(served) - turn - 1))
        report = finish(application.command("--undo" if then_undo else new, "--json"))
    assert set(responses) <= {tokens[old], tokens[new]}
    assert report["previous"] == (None if then_undo else old)
    assert set(application.tokens_by_replica().values()) == {tokens[old if then_undo else new]}
    return old if then_undo else new


def kill_replica(application, tokens, old, new, turn):
    """SIGKILL a replica in mid-swap. The rollout is undone, and the replacement starts on the old weights."""
    before = application.tokens_by_replica()
    with application.traffic() as responses, application.stepping() as next_step:
        driver = application.command(new)
        os.kill((step := stop_in_turn(next_step, turn)).pid, signal.SIGKILL)
        step.go_on()
        for _ in range(turn):
            next_step().go_on()
        errors = driver.communicate(timeout=600)[1]
    assert (driver.returncode, "died in its turn. The rollout was undone" in errors) == (1, True), errors
    assert {one for one in responses if isinstance(one, tuple)} <= {tokens[old], tokens[new]}  # its own are lost
    application.await_replicas(len(before), without=[sorted(before)[turn]])
    assert set(application.tokens_by_replica().values()) == {tokens[old]}
    finish(application.command(new, "--json"))
    assert set(application.tokens_by_replica().values()) == {tokens[new]}
    return new


KINDS = {
    "kill the rollout's driver, and run it again": kill_driver,
    "kill the rollout's driver, and undo": lambda *arguments: kill_driver(*arguments, then_undo=True),
    "kill a replica in mid-swap": kill_replica,
}


def run(folder, seed, faults):
    from testkit.serve_llm import two_replicas
    from testkit.tiny_llm import save_fine_tune, start_fresh_engines

    sources = [str(save_fine_tune(folder / f"v{number}", number)) for number in range(3)]
    chance, fresh_tokens, kinds = random.Random(seed), start_fresh_engines(sources), []
    with two_replicas(folder, sources[0]) as (application, _):
        tokens, current = dict(zip(sources, fresh_tokens(), strict=True)), sources[0]
        for _ in range(faults):
            kinds = kinds or chance.sample([*KINDS], len(KINDS))
            kind, new, turn = kinds.pop(), chance.choice(sorted(tokens.keys() - {current})), chance.randrange(2)
            current = KINDS[kind](application, tokens, current, new, turn)
            print(f"Held: {kind}, in the turn of replica {turn + 1}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.chaos.rollouts", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=len(KINDS), help="how many to deal")
    given = parser.parse_args()
    if given.faults:
        with tempfile.TemporaryDirectory(prefix="chaos", dir="/tmp", ignore_cleanup_errors=True) as scratch:
            own = {name: value for name, value in os.environ.items() if not name.startswith(("RAYWEI_", "RAY_ADDRESS"))}
            own |= environment(SERVE_VERSION, Path(scratch)) | {
                "RAY_TMPDIR": scratch,
                "RAYWEI_ROOT": f"{scratch}/head/store",
            }
            own["RAY_worker_niceness"] = "0"  # or another campaign on this machine would starve the engines
            os.environ.clear()
            os.environ.update(own)
            sys.path.insert(0, own["PYTHONPATH"].partition(":")[0])
            run(Path(scratch), given.seed, given.faults)
        print(f"{given.faults} faults in rollouts, with --seed {given.seed}: every check held.")
