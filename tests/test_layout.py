"""A newcomer can search the source for a class's name, and find one class."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ["zkcred", "tracing", "ml_adapters", "zkcred_cli"]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for package in PACKAGES:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert "Registry" in places
    assert not {name: found for name, found in places.items() if len(found) > 1}
