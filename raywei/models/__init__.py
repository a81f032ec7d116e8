"""Kept for saved models that name `raywei.models.offload`."""
