import sys
from pathlib import Path

from testkit.helpers import run


def test_the_demo_generates_what_transformers_does_from_plasma():
    printed = run([sys.executable, Path(__file__).parents[2] / "examples/tensor_parallel_llm.py"])
    assert printed.count("local_hit on plasma") == 6
    assert "Paris" in printed
    assert "All 6 ranks generated the same 32 tokens as transformers." in printed
