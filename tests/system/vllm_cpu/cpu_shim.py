"""Test-only vLLM platform plugin: runs the official CUDA wheel on a CPU with no compiled kernels."""

import os


def platform():
    return "cpu_shim_platform.ShimPlatform" if os.environ.get("VLLM_CPU_SHIM") == "1" else None
