"""The checks of `raywei doctor`. They only read."""
