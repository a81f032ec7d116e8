"""Tiny random models and pipelines of every class, loaded by raywei and by their own library."""
