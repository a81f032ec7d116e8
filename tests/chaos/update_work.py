"""What the trainer and the ranks of `tests.chaos.updates` do, each in its own process."""

import contextlib
import functools
import hashlib
import logging
import os
import threading
import time
from unittest import mock

import ray
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import raywei
from raywei.cluster import ray_private
from raywei.integrations.updating import swap, twins
from raywei.publishing.folder import VersionFolder
from raywei.publishing.registry import Registry
from raywei.snapshot.capture import Capture
from raywei.store.install import Installation
from raywei.store.tensor_file import TensorWriter
from tests.chaos.update_checks import Seen

NAME, IDS = "policy", torch.arange(3, 11)[None]

# Where a process can be stopped: once this function has returned.
PUBLISHING = {
    "a tensor is written": (TensorWriter, "write_tensor"),
    "its shards are stored": (Installation, "commit"),
    "the name has moved": (Registry, "change"),
}
UPDATING = {
    "the version is imported": (VersionFolder, "_write"),
    "the artifact is written": (Capture, "write"),
    "the twin is loaded": (twins.ModelUpdate, "load"),
    "the model is idle": (twins.CallGate, "wait_until_idle"),
    "the weights are swapped": (swap.WeightSwap, "apply"),
}
PLANTS = {
    "skip-undo": (swap.WeightSwap, "undo", lambda _: None),
    "half-swap": (swap, "_rebind", lambda pairs, rebind=swap._rebind: rebind(pairs[1:])),
}


_own = {"answers": set()}


def serve(pipe, address, node, root, log, plant):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    os.environ["RAYWEI_ROOT"] = root
    if plant:
        setattr(*PLANTS[plant])
    with ray_private.loopback_only_start(), mock.patch("ray._private.services.find_node_ids", return_value={node}):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    while True:
        function, arguments, point = pipe.recv()
        try:
            with _stopping(pipe, point) if point else contextlib.nullcontext():
                result = "done", function(*arguments)
        except raywei.HostWeightError as error:
            result = "failed", str(error)
        pipe.send(result)


def _stopping(pipe, point):
    (owner, name), stops = (PUBLISHING | UPDATING)[point], [True]
    real = getattr(owner, name)

    def stop_after(*arguments, **options):
        result = real(*arguments, **options)
        if stops and stops.pop():
            pipe.send(("stopped", None))
            pipe.recv()
        return result

    return mock.patch.object(owner, name, stop_after)


@functools.lru_cache(1)
def _model_at(step):
    torch.manual_seed(step)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=1024)).eval()


def _digest(*tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:12]


@torch.no_grad()
def _answer(model):
    return int(model(IDS).logits[0].argmax(-1) @ 1024 ** (IDS[0] % 6))  # tokens, which no alignment changes


def expected(step):
    """The weights and the answer of a step, worked out with no help from raywei."""
    return _digest(*_model_at(step).state_dict().values()), _answer(_model_at(step))


def publish(step):
    return raywei.publish(NAME, _model_at(step), labels={"step": step}, keep=4).number


def versions():
    """Each kept version's step, and the current one's number."""
    kept = raywei.versions(NAME)
    return {one.number: int(one.labels["step"]) for one in kept}, next(one.number for one in kept if one.is_current)


def start():
    model = _own["model"] = raywei.from_pretrained(LlamaForCausalLM, f"raywei://{NAME}")

    def answer_for_ever():
        while True:
            try:
                _own["answers"].add(_answer(model))
            except Exception as fault:
                _own["answers"].add(repr(fault))
            time.sleep(0.05)

    threading.Thread(target=answer_for_ever, daemon=True).start()


def update(cohort):
    raywei.update(_own["model"], f"raywei://{NAME}", cohort=cohort)


def look():
    model, answers, _own["answers"] = _own["model"], _own["answers"], set()
    weights = _digest(*model.state_dict().values())
    return Seen(int(raywei.report(model).revision), weights, frozenset({*answers.copy(), _answer(model)}))
