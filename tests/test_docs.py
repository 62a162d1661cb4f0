"""The examples in the README and the manual run. Docstrings run as doctests."""

import importlib.metadata
import re

import pytest

import jax_embag as je
from tests.support import ROOT, output_of


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S))


def test_the_readme(tmp_path):
    code = code_of("README.md") + "print(*state[0].m.nonzero())"
    assert output_of("-c", code, cwd=tmp_path) == "[ 4 17 99]\n"


@pytest.mark.parametrize("page", ["reference", "sparse-training", "sharding"])
def test_the_manual(page):
    pytest.importorskip("flax")
    code = code_of(f"docs/{page}.md")
    assert "assert " in code
    exec(code, {})


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    functions = [name for name in je.__all__ + je.optim.__all__ if name.islower()]
    assert [name for name in functions if name not in text] == []


def test_the_version_is_the_packages():
    assert je.__version__ == importlib.metadata.version("jax_embag")
