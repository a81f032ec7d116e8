"""Paint a picture with google/ddpm-cifar10-32. It needs no Ray, and a second run is a hit.

python examples/ddpm_picture.py picture.png
"""

import argparse

import torch
from diffusers import DDIMPipeline

import raywei


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    pipeline = raywei.from_pretrained(DDIMPipeline, "google/ddpm-cifar10-32")
    print("unet:", raywei.report(pipeline.unet).outcome)
    pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
    pipeline(num_inference_steps=options.steps, generator=torch.manual_seed(0)).images[0].save(options.output)
    print("Wrote", options.output)


if __name__ == "__main__":
    main()
