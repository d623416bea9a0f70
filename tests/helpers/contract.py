"""Finds changes to an engine that would slip past `Contract`, which sees only those made on `self` or through it."""

import ast
from pathlib import Path

_SETTERS = {"setattr", "delattr"}


def bare_assignments(source):
    """The lines that set or delete an attribute of anything but a method's `self`, or by a computed name."""
    tree = ast.parse(source)
    in_classes = {node for cls in ast.walk(tree) if isinstance(cls, ast.ClassDef) for node in ast.walk(cls)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if node not in in_classes or getattr(node.value, "id", None) != "self":
                yield node.lineno
        elif isinstance(node, ast.Name) and node.id in _SETTERS:
            yield node.lineno


def bare_assignments_in(package):
    files = Path(package.__file__).parent.rglob("*.py")
    return [f"{file.name}:{line}" for file in files for line in bare_assignments(file.read_text())]
