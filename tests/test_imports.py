"""The package's parts import each other in one direction only."""

import ast
from pathlib import Path

import jax_embag

# A part may import those before it.
ORDER = [
    *("_base", "_sharding", "_validation", "_formats", "_ffi", "_primitives", "_ops", "_raw"),
    *("_sparse", "_autodiff", "_touched_rows", "optim", "_layers", "_checkpoints", "linen", "nnx"),
]


def test_imports_run_one_way():
    root = Path(jax_embag.__file__).parent
    edges = {
        (path.parent.name, node.module.split(".")[1])
        for path in root.glob("*/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax_embag.")
    }
    assert {part for part, _ in edges} == set(ORDER)
    assert {(a, b) for a, b in edges if ORDER.index(a) < ORDER.index(b)} == set()
