"""Whole models: capturing what a loader finished, and restoring it into an empty model. These import torch."""
