"""The package's layout: the direction of its imports, and the names of its modules."""

import ast
import collections
import importlib
import pickle
from pathlib import Path

import pytest

import jax_embag

# A part may import those before it.
ORDER = [
    *("_base", "_sharding", "_validation", "_formats", "_ffi", "_primitives", "_ops", "_raw"),
    *("_sparse", "_autodiff", "optim", "_host", "_layers", "_checkpoints", "linen", "nnx"),
    "_selfcheck",
]
ROOT = Path(jax_embag.__file__).parent


def test_imports_run_one_way():
    edges = {
        (path.relative_to(ROOT).parts[0], node.module.split(".")[1])
        for path in ROOT.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax_embag.")
    }
    assert {part for part, _ in edges} == set(ORDER)
    assert {(a, b) for a, b in edges if ORDER.index(a) < ORDER.index(b)} == set()


def test_no_two_modules_share_a_name():
    names = collections.Counter(path.stem.strip("_") for path in ROOT.rglob("*.py"))
    # `linen/_modules.py` and `nnx/_modules.py` hold the same four layers.
    assert {name for name, count in names.items() if count > 1} == {"init", "modules"}


@pytest.mark.parametrize("suffix", ["", ".optim", ".tree", ".linen", ".nnx"])
def test_public_objects_report_their_public_module(suffix):
    if suffix in (".linen", ".nnx"):
        pytest.importorskip("flax")
    module = importlib.import_module(f"jax_embag{suffix}")
    for public in filter(callable, (getattr(module, name) for name in module.__all__)):
        assert public.__module__ == module.__name__
        assert pickle.loads(pickle.dumps(public)) is public
