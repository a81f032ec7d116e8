import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import raywei
from testkit.peer import DictProducer, identity_of

MIB = 1 << 20
OBJECT_STORE_BYTES = 256 * MIB
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANIFEST, FULL = raywei.ValidationLevel.MANIFEST_AND_METADATA, raywei.ValidationLevel.FULL_CHECKSUM
IDENTITY = identity_of(raywei)


def runtime(root, mode="preferred", api=raywei, **policies):
    config = api.HostWeightRuntimeConfig(api.RuntimeMode(mode), api.StorageDomainPolicy(Path(root)), **policies)
    return api.HostWeightRuntime.from_config(config)


def weights(seed=0):
    return {"a": torch.arange(12.0).reshape(3, 4) + seed, "b": torch.arange(5), "c": torch.ones(2, 64).bfloat16()}


def producer(tensors=None, identity=IDENTITY, **spec):
    return DictProducer(raywei, identity, weights() if tensors is None else tensors, **spec)


def scripted(write, identity=IDENTITY):
    """A producer whose writing is `write(writer)`."""
    made = producer(identity=identity)
    made.write = write
    return made


def publish(root, tensors=None, identity=IDENTITY):
    resolution = runtime(root, "required").resolve(identity, producer=producer(tensors, identity))
    assert resolution.lease is not None, resolution.report
    resolution.lease.close()
    return root / "artifacts" / identity.key


def ending(resolution):
    """The outcome, and the code of the last failure."""
    failure = resolution.report.attempts[-1].failure
    return resolution.report.outcome, failure and failure.code


def raw(tensor):
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    return bytes(tensor.detach().clone(memory_format=torch.contiguous_format).untyped_storage().tolist())


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name], tensor) if tensor.numel() > 4096 else raw(actual[name]) == raw(tensor), name


def overwrite(path, offset, data):
    """Change a file in place, even a read-only one. A negative offset counts from the end."""
    mode = path.stat().st_mode
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)
    path.chmod(mode)


def save(folder, tensors, name="model.safetensors", config=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / name)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_sharded(folder, tensors, shard="model-{:05}-of-00002.safetensors", index="model.safetensors.index.json"):
    weight_map = {name: shard.format(1 + number % 2) for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save(folder, {name: tensors[name] for name in tensors if weight_map[name] == file}, file)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def llama(heads=4, kv_heads=2, head_size=2, intermediate=12, bias=False):
    """The tensors and the config of a one-layer Llama."""
    hidden, generator = heads * head_size, torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens.weight": (10, hidden), "model.layers.0.input_layernorm.weight": (hidden,)}
    for name, shape in {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_heads * head_size, hidden),
        "self_attn.v_proj": (kv_heads * head_size, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }.items():
        shapes[f"model.layers.0.{name}.weight"] = shape
        if bias:
            shapes[f"model.layers.0.{name}.bias"] = shape[:1]
    config = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}, config


def persisted(root):
    """Wait until what loads have made in `root` is on disk, and return it."""
    eventually(lambda: not list(root.glob("raywei/unpersisted/*")))
    return root


def published(root):
    return sorted(path.name for path in root.glob("artifacts/*"))


def leftovers(root):
    return [*root.glob("tmp/*"), *root.glob("raywei/staging/*")]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def stopped(pid):
    def every_thread_has_stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # one ended after it was listed
            return all("(stopped)" in one.read_text() for one in Path(f"/proc/{pid}/task").glob("*/status"))

    os.kill(pid, signal.SIGSTOP)
    try:
        # On a busy machine, a thread may go on answering until another has taken the signal.
        eventually(every_thread_has_stopped)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def python(code, *arguments, wrapper=()):
    """The command that runs `code` in a new interpreter."""
    return [*wrapper, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(command, timeout=180, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cli(*arguments, **options):
    command = [Path(sys.executable).with_name("raywei"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


def fork(work):
    """Run `work` in a forked child, which exits with 0 unless it raises."""
    if pid := os.fork():
        return pid
    try:
        torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
        work()
        os._exit(0)
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE")


def variables_under(folder):
    return {name: str(folder / name.split("_")[0].lower()) for name in VARIABLES}
