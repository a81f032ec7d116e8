"""`raywei.update` while other threads call the model."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.modules.module import register_module_parameter_registration_hook

import raywei
from raywei.integrations.updating.gate import CallGate
from testkit.helpers import eventually
from tests.models import zoo
from tests.models.test_pipelines import SD
from tests.models.test_pretrained import LM
from tests.models.test_update import pipelines  # noqa: F401


class Stop:
    """Stops the call that reaches it, until `go` is set."""

    def __init__(self):
        self.reached, self.go = threading.Event(), threading.Event()

    def __call__(self, *arguments):
        self.reached.set()
        assert self.go.wait(60)
        return arguments[-1]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def gates(monkeypatch):
    """Those that have been closed for a commit."""
    closed, wait = [], CallGate.wait_until_idle
    monkeypatch.setattr(CallGate, "wait_until_idle", lambda gate, *more: closed.append(gate) or wait(gate, *more))
    return closed


def generate(model, *processors):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(zoo.IDS, logits_processor=[*processors], **options).logits)


def paint(pipeline, callback=None):
    options = {"num_inference_steps": 3, "output_type": "pt", "callback_on_step_end": callback}
    return pipeline("a b", generator=torch.Generator().manual_seed(0), **options).images


def around_a_commit(pool, gates, prepared, call):
    """Return the results of a call that began before the commit, and of one that came during it."""
    early = pool.submit(call, stop := Stop())
    assert stop.reached.wait(60)
    commit = pool.submit(prepared.commit)
    eventually(lambda: gates)
    late = pool.submit(call)
    eventually(lambda: gates[-1]._waiting or late.done())
    was_waiting = not (commit.done() or late.done())
    stop.go.set()
    commit.result()
    assert was_waiting
    return early.result(), late.result()


@contextlib.contextmanager
def serving(pool, call, threads=2):
    """Yields the list of results, to which the threads go on adding."""
    results, done = [], threading.Event()

    def serve():
        while not done.is_set():
            results.append(call())

    futures = [pool.submit(serve) for _ in range(threads)]
    try:
        eventually(lambda: results or any(future.done() for future in futures))
        yield results
    finally:
        done.set()
        for future in futures:
            future.result()


def test_generate_runs_on_one_version(saved, pool, gates):
    model = raywei.from_pretrained(LM, saved("llama"))
    attributes, prepared = {*vars(model)}, raywei.prepare_update(model, saved("llama", 1))
    results = around_a_commit(pool, gates, prepared, lambda *stop: generate(model, *stop))
    for seed, result in enumerate(results):
        assert torch.equal(result, generate(LM.from_pretrained(saved("llama", seed))))
    assert {*vars(model)} == attributes


@pytest.mark.parametrize("whole", [True, False])
def test_a_pipelines_call_runs_on_one_version(pipelines, pool, gates, whole):  # noqa: F811
    pipeline = raywei.from_pretrained(SD, pipelines[0])
    target = pipeline if whole else pipeline.unet
    with pytest.raises(ValueError, match="from inside its own __call__"):
        paint(pipeline, lambda *_: raywei.update(target, pipelines[1]))
    prepared = raywei.prepare_update(target, pipelines[1])
    results = around_a_commit(pool, gates, prepared, lambda *stop: paint(pipeline, *stop))
    for folder, result in zip(pipelines, results, strict=True):
        assert torch.equal(result, paint(SD.from_pretrained(folder)))


def test_a_call_that_does_not_end_fails_the_commit(saved, pool, monkeypatch):
    raywei.from_pretrained(LM, saved("llama", 1))
    model = LM.from_pretrained(saved("llama"))
    monkeypatch.setenv("RAYWEI_TIMEOUT_SECONDS", "0.2")
    expected, prepared = generate(model), raywei.prepare_update(model, saved("llama", 1))
    stuck = pool.submit(generate, model, stop := Stop())
    assert stop.reached.wait(60)
    with pytest.raises(raywei.HostWeightError, match="its generate in another thread was still running after"):
        prepared.commit()
    assert torch.equal(pool.submit(generate, model).result(60), expected)
    stop.go.set()
    assert torch.equal(stuck.result(), expected)


@pytest.mark.parametrize("how", ["wrapped", pytest.param("in place", marks=pytest.mark.slow)])
def test_a_compiled_model_moves_between_calls_and_is_not_compiled_again(saved, pool, how):
    torch.compiler.reset()
    model, backend = raywei.from_pretrained(LM, saved("llama")), CompileCounter()
    if how == "wrapped":
        model = torch.compile(model, backend=backend, fullgraph=True)
    else:
        model.compile(backend=backend, fullgraph=True)
    expected = [zoo.output("llama", LM.from_pretrained(saved("llama", seed))) for seed in (0, 1)]
    zoo.output("llama", model)
    with serving(pool, lambda: zoo.output("llama", model)) as results:
        for seed in (1, 0, 1):
            raywei.update(model, saved("llama", seed))
            assert torch.equal(zoo.output("llama", model), expected[seed])
    assert all(any(torch.equal(result, one) for one in expected) for result in results)
    assert backend.frame_count == 1


@pytest.mark.parametrize(("name", "mode"), [("llama", "required"), ("llama", "disabled"), ("wan", "required")])
def test_a_forward_pass_does_not_see_what_the_loader_does_to_torch(saved, pool, name, mode):
    model = raywei.from_pretrained(zoo.ZOO[name].cls, saved(name), dtype=torch.bfloat16, mode=mode)
    new, seen, draws, register = saved(name, 1), set(), [], torch.nn.Module.register_parameter

    def look(*_):
        is_patched = torch.nn.Module.register_parameter is not register
        seen.add((torch.get_default_dtype(), torch.get_float32_matmul_precision(), is_patched))
        draws.append(torch.rand(()).item())

    for module in model.modules():
        module.register_forward_pre_hook(look)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        stack.enter_context(register_module_parameter_registration_hook(lambda *_: time.sleep(0.002)))
        torch.manual_seed(0)
        with serving(pool, lambda: zoo.output(name, model), threads=1):
            raywei.prepare_update(model, new).close()
    assert seen == {(torch.float32, "high", False)}
    torch.manual_seed(0)
    assert draws == [torch.rand(()).item() for _ in draws]
