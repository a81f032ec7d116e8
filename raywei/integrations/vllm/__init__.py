"""vLLM's `--load-format raywei`. These modules hold raywei's uses of vLLM's private API."""
