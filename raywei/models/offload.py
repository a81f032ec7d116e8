"""The path under which release 0.1.0 pickled the hooks of an offloaded model."""

from raywei.offloading.offload import _Hook

__all__ = ["_Hook"]
