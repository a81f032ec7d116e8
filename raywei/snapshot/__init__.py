"""Capturing a loaded `nn.Module` as an artifact, and restoring it into an empty one. These import torch."""
