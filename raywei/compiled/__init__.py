"""`raywei.compile_cache`: compilers' caches as artifacts, with one byte tensor per file."""
