import sys
from pathlib import Path

import pytest

from testkit.helpers import run


@pytest.mark.slow
@pytest.mark.timeout(600)  # six ranks wait for one another at each layer, which is slow on a busy machine
def test_the_demo_generates_what_transformers_does_from_plasma():
    printed = run([sys.executable, Path(__file__).parents[2] / "examples/tensor_parallel_llm.py"], timeout=540)
    assert printed.count("local_hit on plasma") == 6
    assert "Paris" in printed
    assert "All 6 ranks generated the same 32 tokens as transformers." in printed
