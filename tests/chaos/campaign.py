"""One loop that deals out work and faults, and checks each result as it comes."""

import collections
import contextlib
import dataclasses
import itertools
import multiprocessing.forkserver
import os
import random
import signal
import time

from raywei import Cohort
from tests.chaos import checks, work
from tests.chaos.faults import FAULTS, TIMEOUT
from tests.chaos.site import Rank, Site, is_running, signal_all
from tests.helpers import save
from tests.on_cluster.cluster import started

WORK = ["load"] * 8 + ["cohort"] * 4 + ["group producer"] * 3 + ["evict"] * 3 + ["verify", "prewarm"]

_TICK, _WORK_SECONDS, _FAULT_SECONDS = 0.02, 0.3, 0.7
_MOST_FAULTS = 3  # at a time
_SETTLE_SECONDS = 45


@dataclasses.dataclass
class Job:
    kind: str
    rank: Rank
    wish: tuple = ()  # a model and a rank of it
    cohort: list = dataclasses.field(default_factory=list)
    keeps: bool = False
    began: float = dataclasses.field(default_factory=time.monotonic)
    leased_after: float = dataclasses.field(default_factory=time.monotonic)
    seconds: float = 0.0  # less the time for which its own process was paused
    result: object = None

    def __str__(self):
        return f"{self.kind} {self.wish or ''} on {self.rank}"


class Campaign:
    """The seed decides the order of the kinds of work and of faults. Timing, and so each victim, is the machine's."""

    def __init__(self, folder, seed):
        self._folder, self._seed, self.chance = folder, seed, random.Random(seed)
        self._began = self._ticked = time.monotonic()
        self.timeline, self.paused = [], set()
        self.wishes = {}  # what each key of a checkpoint stands for
        self._counts = collections.defaultdict(collections.Counter)
        self._again, self._corrupted = [], set()
        self._models, self._longest = 0, 0.0

    def run(self, count):
        os.environ |= {"RAYWEI_TIMEOUT_SECONDS": str(TIMEOUT), "RAYWEI_VALIDATION": "full_checksum"}
        os.environ |= {"RAY_worker_niceness": "0"}  # or the ranks, which are drivers, would starve the coordinators
        multiprocessing.forkserver.ensure_running()  # which imports while the cluster starts
        with started(self._folder) as cluster:
            self.sites = [Site(cluster, f"node{number}") for number in range(3)]
            self._drain()
            model = self._model()
            for site in self.sites:  # with one producer, since each that surveys the nodes starts a worker on each
                self._load(Job("load", site.ranks[0], (model, 0)))
            self._drain()
            self._torment(count)
            self._drain()
            self._check_afterwards()

    def summary(self):
        faults, seconds = self._counts["Faults"].total(), time.monotonic() - self._began
        lines = [f"Seed {self._seed}: {faults} faults in {seconds:.0f} s, and all checks held."]
        for title, counts in sorted(self._counts.items()):
            lines += [f"{title}: {counts.total()}", *(f"{count:7} {name}" for name, count in sorted(counts.items()))]
        return "\n".join([*lines, f"The longest wait, but for a prewarm's, was {self._longest:.1f} s."])

    @property
    def ranks(self):
        return [rank for site in self.sites for rank in site.ranks]

    def running(self):
        return [rank.job for rank in self.ranks if rank.job and rank.pid not in self.paused]

    def kill(self, pids):
        for rank in self.ranks:
            rank.doomed |= rank.pid in pids
        signal_all(pids, signal.SIGKILL)

    def ask_again(self, site, key):
        self._corrupted.add(key)
        self._again.append((site, self.wishes[key]))

    def _torment(self, count):
        works, faults = _deck(WORK, self._seed), itertools.islice(_deck(FAULTS, self._seed), count)
        kind, next_work, next_fault = next(works), 0.0, 0.0
        name, aiming, lasting = None, None, {}
        while count or lasting or self._again:
            now = self._tick()
            self._ask_again()
            if now >= next_work and self._start(kind):
                kind, next_work = next(works), now + _WORK_SECONDS
            for fault in list(lasting):
                if next(fault, StopIteration) is StopIteration:
                    self._note(f"over: {lasting.pop(fault)}")
            if count and not aiming and now >= next_fault and len(lasting) < _MOST_FAULTS:
                aiming, next_fault = FAULTS[name := next(faults)](self), now
            if aiming and (hit := next(aiming)):
                self._note(f"FAULT: {name}: {hit}")
                self._counts["Faults"][name] += 1
                lasting[aiming], aiming, count, next_fault = name, None, count - 1, now + _FAULT_SECONDS
            assert not aiming or now - next_fault < 2 * checks.DEADLINE, f"There was no chance to {name}."

    def _start(self, kind):
        """False if too few ranks are free."""
        chance, idle = self.chance, self._idle()
        if len(idle) < (work.SIZE if kind in ("cohort", "group producer") else 1):
            return False
        chance.shuffle(idle)
        if kind == "load":
            model = self._model()
            for rank in idle[: chance.randint(1, 3)]:
                self._load(Job(kind, rank, (model, chance.randrange(work.SIZE))))
        elif kind in ("cohort", "group producer"):
            model, name, jobs = self._model(), f"cohort{len(self.timeline)}", []
            jobs += [Job(kind, rank, (model, place), jobs) for place, rank in enumerate(idle[: work.SIZE])]
            for place, job in enumerate(jobs):
                self._load(job, Cohort(name, place, work.SIZE))
        elif kind == "prewarm":
            if all(rank.job is None or rank.job.kind != kind for rank in self.ranks):  # each imports torch on its nodes
                labels = chance.choice([{}, *({"site": site.name} for site in self.sites)])
                self._send(Job(kind, idle[0]), work.prewarm, self._folder / "models", self._model(), labels)
        elif kind == "evict":
            keys = idle[0].site.listed(idle[0].site.paths.artifacts)
            self._send(Job(kind, idle[0]), work.evict, tuple(key for key in keys if chance.random() < 0.5))
        else:
            self._send(Job(kind, idle[0]), work.verify)
        return True

    def _ask_again(self):
        for site, wish in list(self._again):
            if rank := next((rank for rank in self._idle() if rank.site is site), None):
                self._again.remove((site, wish))
                self._load(Job("load", rank, wish))

    def _model(self):
        """One of the latest few, or a new one, so that there is always something to produce, import and evict."""
        if not self._models or self.chance.random() < 0.3:
            self._models += 1
            save(self._folder / "models" / str(self._models), work.checkpoint(self._models))
            return self._models
        return max(1, self._models - self.chance.randrange(3))

    def _load(self, job, cohort=None):
        carrier = self.chance.choice(["plasma", "plasma", "file"])
        job.keeps = job.rank.kept is None and self.chance.random() < 0.5
        if job.kind == "group producer":
            self._send(job, work.produce_together, job.wish[0], carrier, job.keeps, cohort)
        else:
            self._send(job, work.load, self._folder / "models", *job.wish, carrier, job.keeps, cohort)

    def _send(self, job, function, *arguments):
        self._note(f"begin {job}")
        job.rank.job = job
        job.rank.pipe.send((function, arguments))
        return job

    def _idle(self):
        return [rank for rank in self.ranks if not (rank.job or rank.doomed or rank.pid in self.paused)]

    def _tick(self, keep_seconds=5):
        time.sleep(_TICK)
        before, self._ticked = self._ticked, time.monotonic()
        for job in self.running():
            job.seconds += self._ticked - before
        for site in self.sites:
            if lost := site.is_lost:  # it was killed, or paused until Ray gave it up
                self.kill(site.pids())
            for rank in list(site.ranks):
                self._hear(rank)
            if lost and not site.ranks:
                site.replace_node()
                self._note(f"{site.name} has a new Ray node")
            if not site.is_lost and site.raylet.pid not in self.paused:
                for rank in site.top_up():
                    self._send(Job("start", rank), work.settle_in)
        for job in self.running():
            checks.in_time(job)
        for rank in self._idle():
            if rank.kept and self._ticked - rank.kept.began > keep_seconds:
                self._send(Job("release", rank, leased_after=rank.kept.began), work.release)
                rank.kept = None
        return self._ticked

    def _hear(self, rank):
        try:
            if rank.pipe.poll():
                self._finish(rank.job, rank.pipe.recv())
        except (EOFError, ConnectionResetError):
            assert rank.doomed or not is_running(rank.site.raylet.pid), f"{rank} died by itself."
            rank.site.ranks.remove(rank)
            if rank.job:
                self._finish(rank.job, work.Result("killed"))

    def _finish(self, job, result):
        job.result, rank, job.rank.job = result, job.rank, None
        if job.kind == "start":
            with contextlib.suppress(OSError):  # it was killed
                rank.first_descriptors = checks.descriptors(rank.pid)
            return
        checks.result_of(job, self._corrupted)
        self._note(f"end {job}: {result.outcome} {(result.key or '')[:12]} {result.carrier or ''} {_cause(result)}")
        checks.one_verdict(job.cohort)
        self._counts["Work"][f"{job.kind}: {result.outcome}"] += 1
        if result.failure:
            self._counts["Causes of fallbacks and failures"][result.failure.code] += 1
        if result.key:
            self._counts["Leases compared"][result.carrier if result.right else "damaged after the load"] += 1
            rank.kept = job if job.keeps else rank.kept
            if job.kind in ("load", "cohort"):
                self.wishes[result.key] = job.wish
        if job.kind != "prewarm":
            self._longest = max(self._longest, job.seconds)

    def _drain(self):
        self._tick(keep_seconds=0)
        while any(rank.job or rank.kept or rank.doomed for rank in self.ranks):
            self._tick(keep_seconds=0)

    def _check_afterwards(self):
        self._note("The faults are over.")
        model = self._model()
        self._await_none("A node does not serve", lambda: self._unserved(model))
        for site in self.sites:
            checks.age(site)
        self._await_none("Left behind", lambda: [left for site in self.sites for left in checks.left_in(site)])
        self._await_none("Left after evicting everything", self._evict_everything)
        self._await_none("Still open", self._descriptors)

    def _unserved(self, model):
        folder = self._folder / "models"
        jobs = [
            self._send(Job("load", rank, (model, place)), work.load, folder, model, place, "plasma", False)
            for site in self.sites
            for place, rank in enumerate(site.ranks)
        ]
        self._drain()
        return [f"{job}: {job.result}" for job in jobs if job.result.carrier != "plasma"]

    def _descriptors(self):
        found = [*map(checks.left_open, self.ranks), *map(checks.left_open_by_coordinators, self.sites)]
        return [*itertools.chain(*found)]

    def _evict_everything(self):
        for site in self.sites:
            if site.listed(site.paths.artifacts):
                self._send(Job("evict", site.ranks[0]), work.evict, ())
        self._drain()
        stored = [f"{site.name}: {key}" for site in self.sites for key in site.listed(site.paths.artifacts)]
        return stored + checks.left_in_plasma(self.sites)

    def _await_none(self, complaint, find):
        deadline = time.monotonic() + _SETTLE_SECONDS
        while found := find():
            assert time.monotonic() < deadline, "\n  ".join([f"{complaint}:", *found])
            time.sleep(0.5)

    def _note(self, text):
        self.timeline.append(f"{time.monotonic() - self._began:8.2f} {text}")


def _deck(cards, seed):
    """Shuffled anew when it has run out, so that even a short run has every kind."""
    chance = random.Random(seed)
    while True:
        yield from chance.sample(list(cards), len(cards))


def _cause(result):
    return f"{result.failure.code}: {result.failure.message}" if result.failure else ""
