"""A simulated cluster that runs raywei's real state machines under a seeded, hostile scheduler.

Every operation of a process takes a random time, so operations of different processes reorder. A put may be
applied twice, or fail and land late. A process may crash or be paused at any of its steps.
"""

import contextlib
import heapq
import itertools
import json
import random
import types
from collections import Counter, defaultdict
from typing import NamedTuple

from raywei.cluster.kv import KVError
from raywei.consensus.cohort import Vote, take_part
from raywei.consensus.election import Election, obtain
from raywei.consensus.election_service import ElectionService
from raywei.consensus.environment import ProcessId
from raywei.consensus.round import Round
from raywei.consensus.round_state import Member
from raywei.contracts.failures import FailureCode, ResolutionStage, fail

PATIENCE = 4.0


class Fault(NamedTuple):
    kind: str  # crash, node, pause, outage or error
    process: int  # a negative one stands for the coordinator of a node, whose steps count across its restarts
    step: int
    seconds: float = 0.0


class CrashedError(BaseException):
    pass


@types.coroutine
def elapse(seconds):
    yield seconds


class Simulation:
    def __init__(self, seed, faults=(), latency=0.02, least_latency=0.0):
        self.random, self.faults, self.latency = random.Random(seed), list(faults), latency
        self.least_latency = least_latency
        self.now, self.kv, self.processes = 0.0, {}, []
        self.stores = defaultdict(dict)  # by node: the production that each key came from
        self.dead_nodes = set()
        self.productions, self.publications = [], []
        self.calls = Counter()  # to the key-value store, by node
        self._coordinators, self.coordinator_steps = {}, Counter()
        self._events, self._order = [], itertools.count()

    def spawn(self, node, machine, start=0.0):
        process = Process(self, len(self.processes), node)
        self.processes.append(process)
        coroutine = process.run(machine)
        self.later(start, lambda: self._resume(coroutine))
        return process

    def coordinator(self, node):
        """A dead one is replaced, with nothing in its memory, after a second."""
        current = self._coordinators.get(node)
        if current is None or (current.state == "crashed" and self.now - current.died > 1):
            current = self._coordinators[node] = Coordinator(self, node)
        return current

    def later(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, limit):
        """All must be done within `limit` simulated seconds."""
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            assert self.now < limit, f"still waiting: {[p.me for p in self.processes if p.state == 'running']}"
            action()

    def holders(self, key):
        return [node for node, store in self.stores.items() if key in store and node not in self.dead_nodes]

    def _resume(self, coroutine):
        try:
            seconds = coroutine.send(None)
        except StopIteration:
            return
        self.later(seconds, lambda: self._resume(coroutine))


class Process:
    """The `RankEnvironment` of one process."""

    def __init__(self, simulation, number, node):
        self.simulation, self.number, self.node = simulation, number, node
        self.sessions = [ProcessId(f"t{number}", node, node, "/", node, number)]
        self.state, self.result, self.steps = "running", None, 0
        self.died = None
        self._outage_ends = 0.0
        self._broken = False
        self._overdue, self._asked = None, 0.0

    @property
    def me(self):
        return self.sessions[-1]

    def heartbeat(self):
        for session in self.sessions:
            self.simulation.kv[session.heartbeat_key] += 1

    async def run(self, machine):
        kv = self.simulation.kv
        kv[self.me.heartbeat_key] = 0
        try:
            self.result = await machine(self)
        except CrashedError:
            return
        except Exception as error:
            if not hasattr(error, "failure") and not isinstance(error, KVError):
                raise
            self.result = error
        self.state = "done"
        del kv[self.me.heartbeat_key]

    async def step(self, seconds=None):
        simulation = self.simulation
        self._require_life()
        self.steps += 1
        for fault in simulation.faults:
            if self._is_struck_by(fault):
                await self._suffer(fault)
        if seconds is None:
            seconds = simulation.least_latency + simulation.random.random() ** 4 * simulation.latency
        await elapse(seconds)
        self._require_life()

    async def work(self, seconds, pieces=4):
        """Something slow that shows its progress."""
        for _ in range(pieces):
            await self.step(seconds / pieces)
            self.heartbeat()
        if self._broken:
            raise fail(ResolutionStage.CAPACITY, FailureCode.ENOSPC, f"{self.me} is out of disk.", retryable=True)

    def now(self):
        return self.simulation.now

    async def read(self, keys):
        await self.step()
        self.simulation.calls[self.node] += 1
        self._require_kv()
        return [self.simulation.kv.get(key) for key in keys]

    async def put(self, key, value, *, overwrite):
        simulation, value = self.simulation, json.loads(json.dumps(value))

        def apply():
            if overwrite or key not in simulation.kv:
                simulation.kv[key] = value

        await self.step()
        simulation.calls[self.node] += 1
        if simulation.random.random() < (0.5 if simulation.now < self._outage_ends else 0.05):
            simulation.later(simulation.random.random() * 2, apply)  # a repeat, or a put that was thought lost
        self._require_kv()
        apply()
        await self.step()
        self._require_kv()

    async def is_dead(self, process_id):
        other = self.simulation.processes[process_id.pid]
        if other.state == "done" or process_id not in other.sessions:
            return True
        return other.state == "crashed" and self.now() - other.died > (2 if other.node != self.node else 0)

    async def pause(self, seconds, awaited, heartbeat):
        self.heartbeat()
        await self.step(max(seconds, 0.02))

    def start_heartbeat(self):
        pass

    async def ask_coordinator(self, method, *args, seconds):
        """A call that is not answered in time goes on all the same."""
        simulation, answers = self.simulation, []
        if self._overdue == [] and self.now() - self._asked < 5:
            return None
        coordinator = simulation.coordinator(self.node)

        async def serve():
            with contextlib.suppress(CrashedError, KVError):
                await coordinator.step()
                answer = await getattr(coordinator.service, method)(*args)
                await coordinator.step()
                answers.append(answer)

        await self.step()
        self._asked = self.now()
        simulation._resume(serve())
        while not answers and coordinator.state == "running" and self.now() - self._asked < seconds:
            self.heartbeat()
            await elapse(0.005 + (self.now() - self._asked) / 4)
        self._overdue = None if answers else answers
        await self.step()
        return answers[0] if self._overdue is None else None

    def _is_struck_by(self, fault):
        count = len(self.simulation.processes)
        return fault.process >= 0 and (fault.process % count, fault.step) == (self.number, self.steps)

    async def _suffer(self, fault):
        if fault.kind == "pause":
            await elapse(fault.seconds)
        elif fault.kind == "outage":
            self._outage_ends = self.now() + fault.seconds
        elif fault.kind == "error":
            self._broken = True
        else:
            if fault.kind == "node":
                self.simulation.dead_nodes.add(self.node)
            for process in self.simulation.processes:
                struck = process is self or process.node in self.simulation.dead_nodes
                if struck and process.state == "running":
                    process.state, process.died = "crashed", self.now()

    def _require_life(self):
        if self.state == "crashed":
            raise CrashedError

    def _require_kv(self):
        if self.now() < self._outage_ends:
            raise KVError("it is out of reach")


class Coordinator(Process):
    """A node's coordinator, with the real `ElectionService`. Its calls run side by side, and stop together."""

    def __init__(self, simulation, node):
        super().__init__(simulation, f"-{node}", node)
        self.service, self._paused_until = ElectionService(self, Lock), 0.0

    async def step(self, seconds=None):
        self.simulation.coordinator_steps[self.node] += 1
        await super().step(seconds)
        await elapse(max(0.0, self._paused_until - self.now()))
        self._require_life()

    def heartbeat(self):
        pass

    def _is_struck_by(self, fault):
        return (f"n{-1 - fault.process}", fault.step) == (self.node, self.simulation.coordinator_steps[self.node])

    async def _suffer(self, fault):
        if fault.kind == "pause":
            self._paused_until = self.now() + fault.seconds
        elif fault.kind == "outage":
            await super()._suffer(fault)
        else:
            self.state, self.died = "crashed", self.now()

    def _require_life(self):
        if self.state == "crashed" or self.node in self.simulation.dead_nodes:
            raise CrashedError


class Lock:
    """First come, first served, as asyncio's is."""

    def __init__(self):
        self._taken = self._released = 0

    async def __aenter__(self):
        turn, self._taken = self._taken, self._taken + 1
        while turn > self._released:
            await elapse(0.05)

    async def __aexit__(self, *_):
        self._released += 1


class Work:
    """The work of an election and of a cohort's member, on the simulated stores.

    Every production gives other bytes, so that a second one shows.
    """

    def __init__(self, process, key, outputs, production, *, together=False, seconds=1.0):
        self.process, self.simulation, self.key, self.outputs = process, process.simulation, key, outputs
        self.production, self.together, self.seconds = production, together, seconds
        self.store = self.simulation.stores[process.node]
        self.lease = None

    async def prepare(self, pins):
        await self.process.work(0.01, pieces=1)
        self.lease = self.store.get(self.key)
        return Vote(self.key, self.lease is not None, self.together, {}, {})

    async def obtain(self):
        await obtain(self.election(self.outputs), self)

    def election(self, keys):
        return Election(self.process, keys, PATIENCE)

    async def find(self):
        await self.process.step()
        for node in self.simulation.holders(self.key):
            if self.key not in self.store:
                await self._import_from(node)
        self.lease = self.lease or self.store.get(self.key)
        return self.lease is not None

    async def rescan(self):
        await self.process.step()

    async def produce(self):
        self.simulation.productions.append((self.production, self.process))
        await self.process.work(self.seconds)

    async def publish(self):
        self.simulation.publications.append((self.production, self.process, self.process.now()))
        await self.process.step()
        for key in [self.key] if self.together else self.outputs:
            self.store.setdefault(key, self.production)
        self.lease = self.lease or self.store[self.key]

    async def discard(self):
        pass

    async def _import_from(self, node):
        await self.process.work(self.seconds / 2)
        if node not in self.simulation.dead_nodes:
            self.store.setdefault(self.key, self.simulation.stores[node][self.key])


def cold_start(nodes):
    """One process on each node wants what takes 10 s to produce. Returns each node's calls to the key-value store."""
    return _calls_of(nodes, lambda process: Work(process, "key", ["key"], "bytes", seconds=10).obtain())


def warm_cohort(nodes):
    """Likewise, for one cohort with a member on each node, all of which have their artifact."""

    def vote(process):
        process.simulation.stores[process.node]["key"] = "bytes"
        round = Round(process, "cohort", Member(process.me, process.number, nodes), 600)
        return take_part(round, {}, Work(process, "key", ["key"], "bytes"))

    return _calls_of(nodes, vote)


def _calls_of(nodes, machine):
    """All start within 10 ms, which is the worst case, and a call takes 0.5 to 1.5 ms."""
    simulation = Simulation(0, latency=0.001, least_latency=0.0005)
    processes = [simulation.spawn(f"n{n}", machine, simulation.random.random() * 0.01) for n in range(nodes)]
    simulation.run(600)
    assert ({process.result for process in processes}, len(simulation.productions) <= 1) == ({None}, True)
    return simulation.calls
