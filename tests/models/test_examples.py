import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testkit.helpers import run

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_ddpm_paints_the_same_picture_cold_and_warm(tmp_path):
    for outcome in ("local_production", "local_hit"):
        command = [sys.executable, EXAMPLES / "ddpm_picture.py", tmp_path / f"{outcome}.png", "--steps", "4"]
        assert f"unet: {outcome}" in run(command)
    cold, warm = (np.asarray(Image.open(path)) for path in tmp_path.glob("*.png"))
    assert (cold.shape, cold.std() > 1, np.array_equal(cold, warm)) == ((32, 32, 3), True, True)


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_serve_answers_while_it_scales_to_three_replicas_with_one_production():
    printed = run([sys.executable, EXAMPLES / "serve_quantized_llm.py"], timeout=400)
    assert printed.count("local_production on plasma: The capital of France is Paris") == 1
    assert printed.count("local_hit on plasma: The capital of France is Paris") == 2
