"""`raywei.from_pretrained`, for transformers and diffusers."""
