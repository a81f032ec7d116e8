"""The processes, faults and checks of `tests.chaos.updates`."""

import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import random
import signal
import time

import raywei
from raywei.store.liveness import live_records
from raywei.store.paths import StorePaths
from testkit.cluster import started
from testkit.helpers import eventually
from tests.chaos import update_work as work
from tests.chaos.update_checks import findings

TIMEOUT = 30  # raywei's, in every process
DEADLINE = 4 * TIMEOUT  # of any one call

forks = multiprocessing.get_context("forkserver")


class FindingError(Exception):
    """A check has failed."""


class Process:
    def __init__(self, cluster, node, plant):
        self.node, (self.pipe, theirs) = node, forks.Pipe()
        arguments = theirs, cluster.address, node.id, str(node.root), str(cluster.folder / "processes.log"), plant
        self.process = forks.Process(target=work.serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def kill(self):
        self.process.kill()

    def kill_coordinator(self):
        folder = StorePaths(str(self.node.root)).coordinators
        eventually(lambda: live_records(folder, sweep=False))
        os.kill(live_records(folder, sweep=False)[0].facts["pid"], signal.SIGKILL)


def run_all(calls, point=None, strike=None):
    """Make each process's call, and `strike` the first that reaches `point`. Returns how each call ended."""
    for process, (function, *arguments) in calls.items():
        process.pipe.send((function, arguments, point))
    waiting, ends, deadline = {process.pipe: process for process in calls}, {}, time.monotonic() + DEADLINE
    while waiting:
        if not (ready := multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))):
            raise FindingError(f"A call has waited for {DEADLINE} s.")
        process = waiting[pipe := ready[0]]
        try:
            if (end := pipe.recv())[0] == "stopped":
                strike, _ = None, strike and strike(process)
                pipe.send(None)
                continue
        except (EOFError, ConnectionError):
            end = "killed", None
        ends[waiting.pop(pipe)] = end
    if strike:
        raise FindingError(f"No process came to where {point}: {[*ends.values()]}")
    return ends


def succeed(calls):
    ends = run_all(calls)
    if failures := [end for end in ends.values() if end[0] != "done"]:
        raise FindingError(f"With no fault, a call ended thus: {failures[0]}")
    return [ends[process][1] for process in calls]


class Deployment:
    """A trainer on one node. Each replica has a rank on each of the two others."""

    def __init__(self, cluster, plant):
        self._start = functools.partial(Process, cluster, plant=plant)
        first, *others = (cluster.add(f"node{number}") for number in range(3))
        self.trainer, self.replicas = self._start(first), [[*map(self._start, others)] for _ in range(2)]
        self.step, self._weights, self._answers = 0, {}, set()
        self.publish()
        succeed({rank: [work.start] for replica in self.replicas for rank in replica})
        self.served = self.current

    def publish(self):
        succeed({self.trainer: [work.publish, self.step]})
        if self._look_at_name()[self.current] != self.step:
            raise FindingError(f"Step {self.step} was published, but is not the current version.")

    def updates(self):
        return {
            rank: [work.update, raywei.Cohort(f"replica{number}", place, len(replica))]
            for number, replica in enumerate(self.replicas)
            for place, rank in enumerate(replica)
        }

    def follow(self):
        succeed(self.updates())
        for replica in self.replicas:
            self._check(replica, {self.current})
        self.served = self.current

    def fault_in_publish(self, point, strike):
        self.step += 1
        end = run_all({self.trainer: [work.publish, self.step]}, point, strike)[self.trainer][0]
        if end == "killed":
            self.trainer = self._start(self.trainer.node)
        if (step := self._look_at_name()[self.current]) not in (self.step - (end != "done"), self.step):
            raise FindingError(f"The current version has step {step}, after a publish of {self.step} was {end}.")
        self.follow()  # whichever version is current must be whole
        self.publish()
        self.follow()
        return end

    def fault_in_update(self, point, strike):
        self.step += 1
        self.publish()
        ends = run_all(self.updates(), point, strike)
        for replica in self.replicas:
            live = [rank for rank in replica if ends[rank][0] != "killed"]
            self._check(live, {self.current if ends[rank][0] == "done" else self.served for rank in live})
            for place, rank in enumerate(replica):
                if rank not in live:  # its replacement starts on the current version, perhaps ahead of the other
                    replica[place] = self._start(rank.node)
                    succeed({replica[place]: [work.start]})
        self.follow()
        return ", ".join(sorted(end for end, _ in ends.values()))

    def _look_at_name(self):
        steps, self.current = succeed({self.trainer: [work.versions]})[0]
        for number in steps.keys() - self._weights.keys():
            self._weights[number], answer = work.expected(steps[number])
            self._answers.add(answer)
        return steps

    def _check(self, ranks, allowed):
        seen = succeed({rank: [work.look] for rank in ranks})
        if found := [*findings(seen, self._weights, self._answers, allowed)]:
            raise FindingError("\n".join(found))


KINDS = {
    "kill the trainer in mid-publish": (Deployment.fault_in_publish, work.PUBLISHING, Process.kill),
    "kill a coordinator during a publish": (Deployment.fault_in_publish, work.PUBLISHING, Process.kill_coordinator),
    "kill a rank in mid-update": (Deployment.fault_in_update, work.UPDATING, Process.kill),
    "kill a coordinator during an update": (Deployment.fault_in_update, work.UPDATING, Process.kill_coordinator),
}


def deal(seed, count):
    """The kinds take turns, and each goes through all of its points before it repeats one."""
    chance, left = random.Random(seed), {kind: [] for kind in KINDS}
    for number in range(count):
        kind = [*KINDS][number % len(KINDS)]
        left[kind] = left[kind] or chance.sample([*KINDS[kind][1]], len(KINDS[kind][1]))
        yield kind, left[kind].pop()


def run(folder, given):
    os.environ |= {"RAY_TMPDIR": str(folder), "RAYWEI_TIMEOUT_SECONDS": str(TIMEOUT), "RAY_worker_niceness": "0"}
    forks.set_forkserver_preload([work.__name__, "raywei.integrations.updating.update", "raywei.publishing.modules"])
    multiprocessing.forkserver.ensure_running()  # which imports while the cluster starts
    faults = (
        [("kill a rank in mid-update", "the weights are swapped")] if given.plant else deal(given.seed, given.faults)
    )
    with started(folder) as cluster:
        deployment = Deployment(cluster, given.plant)
        for kind, point in faults:
            print(f"{kind}, once {point}: ", end="", flush=True)
            fault, _, strike = KINDS[kind]
            print(fault(deployment, point, strike), flush=True)
