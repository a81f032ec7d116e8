"""Compilers' caches as artifacts, with one byte tensor per file."""
