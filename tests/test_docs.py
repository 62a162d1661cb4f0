"""The examples in the README and the manual run. Docstrings run as doctests."""

import importlib.metadata
import re

import pytest

import jax_embag as je
from tests.pages import PROJECT, README, README_OUTPUT, code_of
from tests.support import ROOT, output_of


def test_the_readme(tmp_path):
    assert output_of("-c", README, cwd=tmp_path) == README_OUTPUT


PAGES = sorted(path.name for path in ROOT.glob("docs/*.md") if code_of(path))
PAGES.remove("keras.md")  # tests/loops/test_keras.py runs it.


@pytest.mark.parametrize("page", PAGES)
def test_the_manual(page):
    pytest.importorskip("flax")
    code = code_of(f"docs/{page}")
    assert "assert " in code
    exec(code, {})


def test_the_api_pages_have_everything_public():
    pytest.importorskip("flax")
    text = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/api/*.md"))
    modules = je, je.optim, je.tree, je.nnx, je.linen
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert set(re.findall(r"::: (\S+)", text)) == public - {module.__name__ for module in modules}


def test_the_version_is_the_packages():
    assert je.__version__ == importlib.metadata.version("jax_embag")


def test_every_extra_with_flax_has_its_limits():
    extras = PROJECT["optional-dependencies"]
    with_flax = [extra for extra in extras.values() if any(x.startswith("flax") for x in extra)]
    assert len(with_flax) > 1
    assert all(set(extras["flax"]) <= set(extra) for extra in with_flax)
