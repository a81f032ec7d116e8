"""Put the models that the tests, examples and benchmarks use in the Hub's cache, unless they are there."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"
    ),
    "google/ddpm-cifar10-32": "config.json diffusion_pytorch_model.safetensors model_index.json scheduler_config.json",
}

if __name__ == "__main__":
    for model, names in MODELS.items():
        if not all(isinstance(try_to_load_from_cache(model, name), str) for name in names.split()):
            snapshot_download(model, allow_patterns=names.split())
