import sys
from pathlib import Path

from testkit.helpers import run


def test_the_demo_generates_what_transformers_does_from_plasma():
    printed = run([sys.executable, Path(__file__).parent.parent / "examples/tensor_parallel_llm.py"])
    assert printed.count("local_hit on plasma") == 6
    assert "Paris" in printed
    assert "All 6 ranks generated the same 32 tokens as transformers." in printed


def test_the_producer_in_the_docs_runs(tmp_path):
    page = (Path(__file__).parent.parent / "docs/producers.md").read_text()
    code = page.split("```python\n")[1].split("```")[0]
    assert run([sys.executable, "-c", code], cwd=tmp_path) == "local_production tensor(1.)\n"
