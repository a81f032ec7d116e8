"""Denoise with a small random Flux or Wan, over rank actors that a placement group spreads across nodes.

    python examples/parallel_diffusion.py flux --tp 2
    python examples/parallel_diffusion.py wan --sp 2 --address 10.0.0.1:6379

Without an address it runs on a private Ray. Each rank takes a GPU if the cluster has any. It fails unless
the result equals that of the same ranks with diffusers' own loader.
"""

import argparse
import contextlib
import os
import socket
import sys
import tempfile

import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raywei
from raywei.cluster.connection import embedded_ray

STEPS = 4
SHAPE = {"num_attention_heads": 4, "attention_head_dim": 24, "in_channels": 4, "num_layers": 2}
FLUX = {"num_single_layers": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 8, 8)}
WAN = {"out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32}


def allow_parallelism_on_a_cpu() -> None:
    """diffusers refuses it, though it works."""
    from diffusers.hooks import tensor_parallel

    torch.accelerator.device_count = lambda: 1
    tensor_parallel._SUPPORTED_TP_DEVICES = (*tensor_parallel._SUPPORTED_TP_DEVICES, "cpu")


@ray.remote
class Rank:
    def address(self) -> str:
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as free:
            return "tcp://{}:{}".format(*free.getsockname())

    def run(self, name: str, tp: int, sp: int, rank: int, address: str) -> dict:
        import diffusers

        self.device = "cuda" if ray.get_gpu_ids() else "cpu"
        if self.device == "cpu":
            allow_parallelism_on_a_cpu()
        if "//127." in address:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(init_method=address, rank=rank, world_size=tp * sp)

        def options() -> dict:
            if tp > 1:
                return {"parallel_config": diffusers.TensorParallelConfig(tp_degree=tp)}
            ulysses = diffusers.ContextParallelConfig(ulysses_degree=sp)
            return {"parallel_config": diffusers.ParallelConfig(ulysses), "device_map": self.device}

        cls = diffusers.FluxTransformer2DModel if name == "flux" else diffusers.WanTransformer3DModel
        with tempfile.TemporaryDirectory() as folder:  # in place of a checkpoint that every node can read
            torch.manual_seed(0)
            cls(**SHAPE, **(FLUX if name == "flux" else WAN)).save_pretrained(folder)
            model = raywei.from_pretrained(cls, folder, **options())
            same = torch.equal(self.denoise(name, model), self.denoise(name, cls.from_pretrained(folder, **options())))
        report, node = raywei.report(model), ray.get_runtime_context().get_node_id()
        dist.destroy_process_group()
        return {"node": node[:8], "report": report, "same": same}

    @torch.no_grad()
    def denoise(self, name: str, model: torch.nn.Module) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(self.device)

        latents, prompt = noise(1, 4, 2, 8, 8), {"encoder_hidden_states": noise(1, 8, 32)}
        if name == "flux":
            latents = noise(1, 32, 4)
            prompt |= {"pooled_projections": noise(1, 32), "img_ids": noise(32, 3), "txt_ids": noise(8, 3)}
        for time in torch.linspace(1, 1 / STEPS, STEPS, device=self.device):
            timestep = time[None] * (1 if name == "flux" else 1000)
            latents = latents - model(hidden_states=latents, timestep=timestep, return_dict=False, **prompt)[0] / STEPS
        return latents


def run(name: str, tp: int, sp: int) -> list[dict]:
    gpus = int("GPU" in ray.cluster_resources())
    group = placement_group([{"CPU": 1, "GPU": gpus}] * (tp * sp), strategy="SPREAD")
    try:
        if not group.wait(300):
            sys.exit(f"The cluster has no room for {tp * sp} ranks.")
        places = (PlacementGroupSchedulingStrategy(group, number) for number in range(tp * sp))
        ranks = [Rank.options(num_cpus=1, num_gpus=gpus, scheduling_strategy=place).remote() for place in places]
        address = ray.get(ranks[0].address.remote())
        return ray.get([actor.run.remote(name, tp, sp, rank, address) for rank, actor in enumerate(ranks)])
    finally:
        remove_placement_group(group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["flux", "wan"])
    split = parser.add_mutually_exclusive_group(required=True)
    split.add_argument("--tp", type=int, default=1, choices=[2, 4], help="tensor-parallel ranks")
    split.add_argument("--sp", type=int, default=1, choices=[2, 4], help="Ulysses sequence-parallel ranks")
    parser.add_argument("--address", help="the Ray head, as host:port")
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        if options.address:
            ray.init(options.address, log_to_driver=False)
        else:
            stack.enter_context(embedded_ray(num_cpus=4, object_store_memory=256 << 20, log_to_driver=False))
        ranks = run(options.model, options.tp, options.sp)
    for rank, found in enumerate(ranks):
        report = found["report"]
        if report.identity is None or not found["same"]:
            sys.exit(f"Rank {rank} failed: {report.reason or 'its result differs from the one without raywei'}")
        print(f"rank {rank} on node {found['node']}: {report.identity.key[:12]}, {report.outcome} on {report.carrier}")
    print("Every rank's result equals the one without raywei.")


if __name__ == "__main__":
    main()
