"""A real Serve LLM application under constant requests, whose swaps can be stopped half-way. It needs vLLM's venv."""

import asyncio
import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import httpx
import ray
import requests
from ray import serve
from ray.serve._private.common import DeploymentID, RequestMetadata
from ray.serve.llm import LLMConfig, build_openai_app
from ray.serve.llm.deployment import LLMServer
from ray.serve.llm.openai_api_models import CompletionRequest

import raywei
from raywei.rollouts.serve_private import ServeDeployment
from testkit.cluster import started
from testkit.tiny_llm import ARGUMENTS, NEW_TOKENS, PROMPT

APP, MODEL = "chat", "org/tiny-1.0"
SECONDS = 300
REQUEST = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "max_tokens": NEW_TOKENS}
REQUEST |= {"ignore_eos": True, "return_token_ids": True}


def eventually(find, what, period=0.05):
    deadline = time.monotonic() + SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(period)
    return found


class SteppedServer(LLMServer):
    """A user's own class. While the folder `$STEPS` exists, each reload ends by waiting there: see `Step`."""

    async def start(self):
        os.environ["OWN_NODE"] = ray.get_runtime_context().get_node_id()  # see tiny_llm.OnOwnNode
        await super().start()
        client = self.engine._engine_client
        call = client.collective_rpc

        async def call_and_wait(method, **arguments):
            answers = await call(method, **arguments)
            if method == "reload_weights" and os.path.isdir(os.environ["STEPS"]):
                step = Path(os.environ["STEPS"], f"{os.getpid()} {time.monotonic_ns()}")
                step.touch()
                while step.exists() and not step.stat().st_size:
                    await asyncio.sleep(0.02)
                if step.exists():
                    step.unlink()
                    raise RuntimeError("The device fell off the bus")
            return answers

        client.collective_rpc = call_and_wait

    async def complete(self):
        request = CompletionRequest(**REQUEST)
        (response,) = [response async for response in await self.completions(request)]
        return tuple(response.choices[0].token_ids)

    async def complete_natively(self):
        transport = httpx.ASGITransport(await self.__serve_build_asgi_app__())  # in this process, with no socket
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return tuple((await client.post("/v1/completions", json=REQUEST)).json()["choices"][0]["token_ids"])


class Step:
    """A replica in mid-swap: it has the new weights, and holds its requests."""

    def __init__(self, path):
        self._path, self.pid = path, int(path.name.split()[0])

    def go_on(self):
        self._path.unlink()

    def fail(self):
        self._path.write_text("fail")
        eventually(lambda: not self._path.exists(), "the replica to fail")


class Application:
    def __init__(self, folder, address, port):
        self._steps, self.address, self._url = Path(folder, "steps"), address, f"http://127.0.0.1:{port}/v1/completions"
        self.deployment = None

    def deploy(self, source, replicas, server_cls=SteppedServer, **arguments):
        config = LLMConfig(
            model_loading_config={"model_id": MODEL, "model_source": str(source)},
            accelerator_config={"kind": "cpu"},
            engine_kwargs=ARGUMENTS | arguments,
            deployment_config={"num_replicas": replicas, "autoscaling_config": None},
            runtime_env={"env_vars": {"STEPS": str(self._steps)}},
            log_engine_metrics=False,
            server_cls=server_cls,
        )
        self.deployment = ServeDeployment(APP, f"{server_cls.__name__}:org--tiny-1_0")
        ingress = {"ray_actor_options": {"num_cpus": 0}, "autoscaling_config": {"min_replicas": 1, "max_replicas": 1}}
        ingress["autoscaling_config"]["initial_replicas"] = 1
        configs = [raywei.for_serve(config, mode="required", compile_cache=False)]
        built = build_openai_app({"llm_configs": configs, "ingress_deployment_config": ingress})
        serve.run(built, name=APP, external_scaler_enabled=True)

    def scale(self, replicas):
        controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
        ray.get(controller.update_deployment_replicas.remote(DeploymentID(self.deployment.name, APP), replicas))

    def await_replicas(self, count, without=()):
        def find():
            running = [one for one in self.deployment.replicas() if not one.is_starting and one.id not in without]
            return len(running) == count and running

        return eventually(find, f"{count} replicas", 0.25)

    def complete(self, stream=False, **changes):
        """Returns the tokens, or the error's text."""
        body = REQUEST | {"stream": stream, **changes}
        try:
            reply = requests.post(self._url, json=body, timeout=SECONDS)
        except requests.RequestException as fault:
            return repr(fault)
        try:
            parts = [line.removeprefix("data: ") for line in reply.text.splitlines() if line and "[DONE]" not in line]
            return tuple(token for part in parts for token in json.loads(part)["choices"][0]["token_ids"])
        except (ValueError, LookupError, TypeError):
            return reply.text

    def tokens_by_replica(self):
        return {one.id: self.ask_directly(one, "complete") for one in self.deployment.replicas() if not one.is_starting}

    def ask_directly(self, replica, method):
        name = f"direct-{time.monotonic_ns()}"
        metadata = pickle.dumps(RequestMetadata(name, name, method))
        return ray.get(ray.get_actor(replica.actor_name, "serve").handle_request.remote(metadata), timeout=SECONDS)

    @contextlib.contextmanager
    def traffic(self, clients=3):
        """Yields a list that gets each response. Some of the clients stream."""
        responses, done = [], threading.Event()

        def ask(stream):
            while not done.is_set():
                responses.append(self.complete(stream))

        threads = [threading.Thread(target=ask, args=(number % 3 != 0,)) for number in range(clients)]
        for thread in threads:
            thread.start()
        try:
            eventually(lambda: len(responses) >= clients, "the first responses")
            yield responses
            count = len(responses)
            eventually(lambda: len(responses) >= count + 2 * clients, "the last responses")
        finally:
            done.set()
            for thread in threads:
                thread.join()

    @contextlib.contextmanager
    def stepping(self):
        """Yields a function that waits for the next replica to be in mid-swap. All go on when the block ends."""
        self._steps.mkdir()
        try:
            yield lambda: Step(eventually(lambda: next(self._steps.iterdir(), None), "a replica's swap"))
        finally:
            self._steps.rename(f"{self._steps} {time.monotonic_ns()}")

    def command(self, *arguments):
        """Start `raywei rollout`."""
        words = [sys.executable, "-m", "raywei.cli", "rollout", APP, *map(str, arguments), "--address", self.address]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@contextlib.contextmanager
def serving(folder, address):
    """Start Serve on the cluster that this process is connected to."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    try:
        yield Application(folder, address, port)
    finally:
        serve.shutdown()


@contextlib.contextmanager
def two_replicas(folder, source):
    """Each on a node of its own, with its own store. Yields the application and the cluster."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{folder}/cache"), started(folder) as cluster:
        for name in "ab":
            cluster.add(name, num_cpus=2)
        with serving(folder, cluster.address) as application:
            application.deploy(source() if callable(source) else source, 2)
            yield application, cluster
