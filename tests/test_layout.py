"""Rules of the code's layout that the import linter cannot see."""

import ast
from collections import Counter
from pathlib import Path

PROJECT = Path(__file__).parent.parent


def nodes_under(*folders):
    paths = [path for folder in folders for path in (PROJECT / folder).rglob("*.py")]
    assert paths
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_no_class_name_is_used_twice():
    names = Counter(node.name.lstrip("_") for node in nodes_under("raywei") if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_benchmarks_import_no_tests():
    nodes = nodes_under("benchmarks", "testkit")
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [module for module in modules if module.partition(".")[0] == "tests"] == []
