import sys
from pathlib import Path

from testkit.helpers import run


def test_the_producer_in_the_docs_runs(tmp_path):
    page = (Path(__file__).parent.parent / "docs/producers.md").read_text()
    code = page.split("```python\n")[1].split("```")[0]
    assert run([sys.executable, "-c", code], cwd=tmp_path) == "local_production tensor(1.)\n"
