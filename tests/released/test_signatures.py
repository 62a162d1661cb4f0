"""The public interface only grows from that of each release."""

import json
from pathlib import Path

import pytest

pytest.importorskip("flax")
from tests.released.signatures import breaks, public_interface


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_every_released_call_still_fits(folder):
    released = json.loads((Path(__file__).parent / folder / "signatures.json").read_text("utf-8"))
    current = public_interface()
    assert released.keys() - current.keys() == set()
    found = {name: breaks(signature, current[name]) for name, signature in released.items()}
    assert {name: faults for name, faults in found.items() if faults} == {}


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        ("(a, b=1, d=None, *, c=2, e=None, **rest)", []),
        ("(a=0, b=1, c=2, **options)", []),
        ("(a, b=1, *, c=2)", ["lost **"]),
        ("(a, b=1, **rest)", ["lost c"]),
        ("(a, b=1, *, c=2, d, **rest)", ["needs d"]),
        ("(a, d=0, b=1, *, c=2, **rest)", ["moved b"]),
        ("(a, *, b=1, c=2, **rest)", ["moved b"]),
        ("(a, /, b=1, *, c=2, **rest)", ["moved a"]),
        ("(a, b, *, c=3, **rest)", ["changed the default of b", "changed the default of c"]),
        ("", ["changed between an attribute and a function"]),
    ],
)
def test_the_comparison_notices_each_kind_of_break(new, faults):
    assert breaks("(a, b=1, *, c=2, **rest)", new) == faults
