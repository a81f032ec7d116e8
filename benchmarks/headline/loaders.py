"""How one rank gets its half of a bfloat16 Llama as float16, with each tool. All end with the same tensors."""

import contextlib
import fcntl
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import ray
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

import raywei
from benchmarks.common import runtime_on
from testkit.peer import identity_of, vllm_omni

MODEL, DTYPE, TP = "org/llama", torch.float16, 2
Tensors = dict[str, torch.Tensor]

_CUT = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 0) | {"o_proj": 1, "down_proj": 1}


def part(name: str, shape: list[int], rank: int) -> tuple[slice, ...]:
    dim = _CUT.get(name.split(".")[-2])
    return tuple(
        slice(rank * length // TP, (rank + 1) * length // TP) if number == dim else slice(None)
        for number, length in enumerate(shape)
    )


def download() -> str:
    """Once for each node: the ranks share its Hub cache, and its locks."""
    return f"{snapshot_download(MODEL)}/model.safetensors"


def converted(rank: int) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(download(), "pt") as file:
        for name in sorted(file.keys()):
            lazy = file.get_slice(name)
            yield name, lazy[part(name, lazy.get_shape(), rank)].to(DTYPE).contiguous()


class Loader(ABC):
    """One for each rank. Making it is not timed, so it imports what it needs."""

    def __init__(self, rank: int, meeting: Path) -> None:
        self.rank, self.folder = rank, Path(os.environ["RAYWEI_ROOT"]).with_name("peer")

    @abstractmethod
    def load(self) -> Tensors: ...

    def prewarm(self) -> None:
        """Called in one replica on each node. A tool that keeps nothing can only have its files in memory."""
        download()


class Raywei(Loader):
    def load(self) -> Tensors:
        lease = raywei.load(MODEL, dtype=DTYPE, tp_size=TP, tp_rank=self.rank, mode="required")
        assert lease.carrier == "plasma", lease.carrier_reason
        return dict(lease.tensors)


class Pretrained(Loader):
    def __init__(self, rank: int, meeting: Path) -> None:
        from transformers import LlamaForCausalLM

        super().__init__(rank, meeting)
        torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=TP)
        self.cls = LlamaForCausalLM

    def load(self) -> Tensors:
        model = self.cls.from_pretrained(MODEL, dtype=DTYPE, distributed_config={"tp_size": TP, "tp_plan": "auto"})
        return {name: getattr(weight, "to_local", weight.detach)() for name, weight in model.state_dict().items()}


class Safetensors(Loader):
    def load(self) -> Tensors:
        return dict(converted(self.rank))


class Streamer(Loader):
    def __init__(self, rank: int, meeting: Path) -> None:
        from runai_model_streamer import SafetensorsStreamer

        super().__init__(rank, meeting)
        os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = str(512 << 20)  # or eight ranks would each buffer the whole file
        self.cls = SafetensorsStreamer

    def load(self) -> Tensors:
        with self.cls() as streamer:
            streamer.stream_files([download()], owned=False)
            return {
                name: tensor[part(name, tensor.shape, self.rank)].to(DTYPE).contiguous()
                for name, tensor in streamer.get_tensors()
            }


class Tensorizer(Loader):
    """One finished file for each TP rank, which the first on a node writes."""

    def __init__(self, rank: int, meeting: Path) -> None:
        import tensorizer

        super().__init__(rank, meeting)
        self.api, self.path = tensorizer, self.folder / f"rank-{rank}.tensors"

    def prewarm(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(f"{self.path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.path.exists():
                with contextlib.closing(self.api.TensorSerializer(self.path)) as serializer:
                    serializer.write_state_dict(dict(converted(self.rank)))

    def load(self) -> Tensors:
        self.prewarm()
        with self.api.TensorDeserializer(self.path, device="cpu") as deserializer:
            return dict(deserializer)


class Holder:
    """Owns the objects, so that they outlive the ranks."""

    def __init__(self) -> None:
        self.refs = {}

    def ref(self, rank: int) -> list[ray.ObjectRef]:
        if rank not in self.refs:
            self.refs[rank] = ray.put({name: tensor.numpy() for name, tensor in converted(rank)})
        return [self.refs[rank]]

    def forget(self) -> None:
        self.refs = {}


class RayPut(Loader):
    def __init__(self, rank: int, meeting: Path) -> None:
        super().__init__(rank, meeting)
        self.holder = ray.get_actor("holder")

    def prewarm(self) -> None:
        self.load()

    def load(self) -> Tensors:
        (ref,) = ray.get(self.holder.ref.remote(self.rank))
        return {name: torch.from_numpy(array) for name, array in ray.get(ref).items()}


class Omni(Loader):
    """It is its own producer, which streams one tensor at a time."""

    def __init__(self, rank: int, meeting: Path) -> None:
        super().__init__(rank, meeting)
        self.api = api = vllm_omni()
        self.identity, self.leases = identity_of(api, MODEL, rank, TP), []
        self.spec = api.WeightProductionSpec(
            "test.producer", (self.identity,), api.ProductionSourceMode.FINALIZED_MODEL
        )

    def produce(self, writer: object) -> object:
        with safe_open(download(), "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
        specs = tuple(
            self.api.TensorWriteSpec(name, torch.empty(shape, device="meta")[part(name, shape, self.rank)].shape, DTYPE)
            for name, shape in shapes.items()
        )
        with writer.open_tensor_file("model.safetensors", specs, ordered=True) as output:
            for name, tensor in converted(self.rank):
                output.write_tensor(name, tensor)
        return self.api.ProductionMetadata("manifest/1", "restorer/1")

    def prewarm(self) -> None:
        self.load()

    def load(self) -> Tensors:
        self.leases = [runtime_on(self.api, self.folder).resolve(self.identity, producer=self).lease]
        return dict(self.leases[0].tensors)


LOADERS = {
    "raywei": Raywei,
    "from_pretrained": Pretrained,
    "safetensors": Safetensors,
    "Run:ai Model Streamer": Streamer,
    "tensorizer": Tensorizer,
    "ray.put": RayPut,
    "vLLM-Omni's store": Omni,
}
