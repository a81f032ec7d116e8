"""Copying shared host tensors to a GPU."""
