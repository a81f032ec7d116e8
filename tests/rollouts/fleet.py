"""The real driver and replicas in one process, with stand-ins for vLLM, Serve and the checkpoints."""

import asyncio
import threading
from types import SimpleNamespace

from raywei.cluster.kv import KVStore
from raywei.contracts.failures import bad_source
from raywei.integrations.vllm.prefetch import Pinned
from raywei.integrations.vllm.replica import ReplicaConfig, ServeReplica, SwapLimits
from raywei.integrations.vllm.rollout_state import RolloutRegister
from raywei.rollouts.driver import RolloutDriver
from raywei.rollouts.replicas import Replicas
from raywei.rollouts.serve_private import ListedReplica, ReplicaGoneError
from raywei.settings import Settings


class Killed(BaseException):
    pass


class MemoryStore(KVStore):
    name = "A dict"

    def __init__(self):
        self.values = {}

    def _read(self, keys):
        return [self.values.get(key) for key in keys]

    def _put(self, key, data, overwrite):
        self.values.setdefault(key, data)

    def _delete(self, key):
        self.values.pop(key, None)

    def _keys(self, prefix):
        return [key for key in [*self.values] if key.startswith(prefix)]


class Engine:
    """`faults` maps a source to what happens when it is loaded: "refused", "ruined" or "hangs"."""

    def __init__(self, fleet, name, source):
        self.fleet, self.name, self.faults, self.can_reset = fleet, name, {}, True
        self._busy, self.is_asleep = asyncio.Lock(), False
        self.load(source)

    def load(self, source):
        self.source, self.key = source, self.fleet.contents[source]
        self.fleet.artifacts.add(self.key)

    async def collective_rpc(self, method, kwargs):
        async with self._busy:
            return [await getattr(self, method)(**kwargs)]

    async def raywei_serving(self):
        return {"source": self.source, "key": self.key, "outcome": "local_hit", "node": f"node of {self.name}"}

    async def raywei_check(self, source):
        if (key := self.fleet.contents[source]) == "misfit":
            return {"error": f"{source} has other shapes."}
        return {"source": source, "key": key, "cached": key in self.fleet.artifacts}

    async def reload_weights(self, weights_path):
        self.fleet.events.append(f"{self.name} loads {weights_path}")
        if (fault := self.faults.get(weights_path)) == "hangs":
            await asyncio.sleep(1.1)
        elif fault:
            if fault == "ruined":
                self.source = self.key = None
            raise RuntimeError("Traceback\nOut of memory")
        self.load(weights_path)

    async def reset_prefix_cache(self, reset_connector):
        return self.can_reset

    async def is_sleeping(self):
        return self.is_asleep

    async def reset_encoder_cache(self):
        pass


class Files:
    def __init__(self, fleet, name):
        self.fleet, self.name = fleet, name

    async def open(self, source, nodes, seconds):
        if (source := self.fleet.names.get(source, source)) not in self.fleet.contents:
            raise bad_source(f"{source} does not exist.")
        return Pinned(source, self.fleet.contents[source])

    async def fetch(self):
        self.fleet.events.append(f"{self.name} fetches")

    async def close(self):
        pass


class Fleet:
    """It stands for `ServeDeployment`. `before_step` runs before each of a driver's calls and writes."""

    app, name = "app", "LLMServer:model"

    def __init__(self):
        self.contents = {source: source.upper() for source in ("v1", "v2", "v3")} | {"wide": "misfit"}
        self.names, self.artifacts, self.events, self.held, self.members = {"latest": "v1"}, set(), [], [], {}
        self.before_step, self._store = lambda: None, MemoryStore()
        self.register = RolloutRegister(self._store, self.app, self.name)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def begin_start(self, name, configured="latest", obstacle=None, weights=""):
        """Build the engine. Returns the rest of the start."""
        config = ReplicaConfig(name, "model", configured, Settings(), obstacle, weights)
        replica = ServeReplica(config, self.register, Files(self, name), lambda: self.members.pop(name))
        target = self.run(replica.read_target())
        engine = Engine(self, name, target or weights or self.names.get(configured, configured))
        member = self.members[name] = SimpleNamespace(replica=replica, engine=engine, is_starting=True)

        def finish(is_listed=True):
            self.run(replica.attach(engine, target))
            member.is_starting = not is_listed
            return member

        return finish

    def start(self, name, **options):
        return self.begin_start(name, **options)()

    def serving(self):
        return {name: member.engine.source for name, member in self.members.items()}

    def driver(self, drain_seconds=5.0, timeout_seconds=5.0, observer=lambda result: None):
        def spread(keys, statuses, is_made):
            if is_made:
                self.events.append(f"{keys[0]} goes to {', '.join(status.config.id for status in statuses)}")
            return is_made

        def hold(sources):
            self.held = sorted(set(sources) - {"latest", ""})

        def update(change):
            self.before_step()
            return self.register.update(change)

        replicas = Replicas(self, self.register, SwapLimits(drain_seconds, timeout_seconds))
        return RolloutDriver(replicas, SimpleNamespace(update=update), spread, hold, observer)

    def replicas(self):
        return [ListedReplica(name, member.is_starting, name) for name, member in sorted(self.members.items())]

    def call(self, listed, operation, *arguments):
        async def answer():
            if listed.id not in self.members:
                raise ReplicaGoneError
            found = getattr(self.members[listed.id].replica, operation)
            return found if operation == "heartbeat" else await found(*arguments)

        self.before_step()
        return asyncio.run_coroutine_threadsafe(answer(), self._loop)

    def result(self, call):
        self.before_step()
        if fault := call.exception():
            fault.cause = fault  # as Ray wraps it
        return call.result()
