"""Put a model's config, tokenizer and safetensors in the Hub's cache, unless they are there."""

import sys

from huggingface_hub import snapshot_download, try_to_load_from_cache

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]

if __name__ == "__main__":
    model = sys.argv[1]
    if not all(isinstance(try_to_load_from_cache(model, name), str) for name in FILES):
        snapshot_download(model, allow_patterns=FILES)
