"""The error of `multiply` and of JAX's own `*`, against float64."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_embag as je
from benchmarks.contenders import OURS, PLAIN
from benchmarks.report import Report
from benchmarks.timing import Effort

_PAIRS = (
    ("int32", "float16"),
    ("int32", "bfloat16"),
    ("float16", "float16"),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float32"),
)
_ROWS, _WIDTH = 4096, 64


def _worst_error(got: jax.Array, want: Any) -> str:
    return f"{np.max(np.abs(np.asarray(got, np.float64) / want - 1)):.1e}"


def _errors(multiply: Callable[[Any, Any], jax.Array], a: Any, b: Any) -> tuple[str, str]:
    """Of the product, and of the gradient of b, which is broadcast over a's rows."""
    product, pull_back = jax.vjp(lambda b: jax.jit(multiply)(a, b), b)
    cotangent = np.full(product.shape, 2.0**-14, product.dtype)  # keeps the sum within float16
    exact = a.astype(np.float64)
    return (
        _worst_error(product, exact * b.astype(np.float64)),
        _worst_error(pull_back(cotangent)[0], exact.sum(axis=0) * 2.0**-14),
    )


def run(_: Effort) -> Iterator[Report]:
    rng = np.random.default_rng(0)
    rows = []
    for first, second in _PAIRS:
        largest = 100_000 if first == "int32" else 100
        a = rng.uniform(1, largest, (_ROWS, _WIDTH)).astype(jnp.dtype(first))
        b = rng.uniform(0.01, 0.5, _WIDTH).astype(jnp.dtype(second))
        errors = {OURS: _errors(je.multiply, a, b), PLAIN: _errors(jnp.multiply, a, b)}
        parts = enumerate(("product", "gradient"))
        cells = {f"{part}, {name}": own[i] for i, part in parts for name, own in errors.items()}
        rows.append({"Types": f"{first} x {second}", **cells})
    yield Report("multiply: the worst relative error", rows)
