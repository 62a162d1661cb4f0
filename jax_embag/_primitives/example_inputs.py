"""The operands that the kernels' examples are made from."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, DType
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.gradients import SortedGrad
from jax_embag._formats.quantized import QuantizedTable, scale_type


class Sample:
    """A small problem for a table of one type. Its sums are exact, so their order does not matter.

    One bag, and the run of one row, are long enough to be summed in pieces.

    Attributes:
        batches: ragged bags with every option, bags of one size, and bags of one id.
        quantized: tables of each number of bits, if the type is float32.
        gradients: the sorted gradients of a weighted sum and of a maximum.
    """

    ROWS, IDS = 300, 3000

    def __init__(self, dtype: DType, width: int) -> None:
        self._rng = np.random.default_rng(0)
        self.dtype, self.wide, self.width = dtype, accumulation_dtype(dtype), width
        self.table = self.floats(dtype, self.ROWS, self.width)
        self.quantized = [self._quantized(bits) for bits in (8, 4, 2) if dtype == np.float32]
        ids = np.maximum(self._rng.integers(-self.ROWS, self.ROWS, self.IDS, np.int32), 0)
        self.ids = jnp.asarray(ids)
        ragged = BagCSR(
            ids=self.ids,
            offsets=jnp.array([0, 5, 5, 2400, 2401, 2900], np.int32),
            divisors=jnp.array([2, 1, 4, 0, 0.5], self.wide),
            scales=self.weights(),
            num_rows=self.ROWS,
            padding=7,
        )
        fixed = (BagCSR(ids=self.ids.reshape(-1, n), num_rows=self.ROWS) for n in (10, 1))
        self.batches = [ragged, *fixed]

        offsets = np.cumsum([0, *np.bincount(ids, minlength=self.ROWS)])
        runs = SortedGrad(
            count=jnp.asarray(self.ROWS, np.int32),
            rows=jnp.asarray(np.arange(self.ROWS, dtype=np.uint32)),
            offsets=jnp.asarray(offsets, np.int32),
            bag_ids=self.integers(50, self.IDS),
            values=self.floats(self.wide, 50, self.width),
        )
        scales = {
            "scale": jnp.array(-0.5, self.wide),
            "run_scales": self.floats(self.wide, self.ROWS),
        }
        weighted = runs.replace(weights=self.weights(), **scales)
        argmax, positions = self.integers(4, 50, self.width), self.integers(4, self.IDS)
        self.gradients = [weighted, runs.replace(argmax=argmax, position_in_bag=positions)]

    def floats(self, dtype: DType, *shape: int) -> Array:
        return jnp.asarray((self._rng.integers(-128, 128, shape) / 16).astype(dtype))

    def _quantized(self, bits: int) -> Any:
        codes = self._rng.integers(0, 256, (self.ROWS, -(-self.width * bits // 8)), np.uint8)
        pairs = (self._rng.integers(-2, 3, (self.ROWS, 2)) / 16).astype(scale_type(bits))
        return QuantizedTable(
            jnp.asarray(np.hstack([codes, pairs.view(np.uint8)])), bits, self.width
        )

    def weights(self) -> Array:
        return jnp.asarray((self._rng.integers(1, 5, self.IDS) / 2).astype(self.wide))

    def integers(self, end: int, *shape: int) -> Array:
        """From -1, which stands for "none", up to `end`."""
        return jnp.asarray(self._rng.integers(-1, end, shape, np.int32))
