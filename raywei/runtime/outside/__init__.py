"""Kept for pickled Serve configs that name `raywei.runtime.outside.uris`."""
