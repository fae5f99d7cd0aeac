"""Checks that no docstring in the source is a fragment that continues its definition's name."""

import ast
import re

from runs import TESTS

FOLDERS = ["src/ringrl", "actors", "learner", "shm", "protocol"]
FRAGMENT = re.compile(r"\s*(Of|For|And|With|Or|But|So)\b")


def fragments_in(source):
    """Returns the line of each offending docstring, including those of attributes."""
    return sorted(
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and FRAGMENT.match(str(node.value.value))
    )


def test_fragments_are_found_in_functions_and_attributes():
    source = '"""Offline data."""\nn = 1\n"""Of rows."""\ndef f():\n    """So many."""\n'
    assert fragments_in(source) == [3, 5]


def test_no_docstring_begins_with_a_preposition_or_a_conjunction():
    root = TESTS.parent
    paths = {path.resolve() for folder in FOLDERS for path in (root / folder).rglob("*.py")}
    assert all(any(path.is_relative_to(root / folder) for path in paths) for folder in FOLDERS)
    found = [
        f"{path.relative_to(root)}:{line}"
        for path in sorted(paths)
        for line in fragments_in(path.read_text())
    ]
    assert not found, "Rewrite each of these so that it can be read alone:\n" + "\n".join(found)
