"""The tables and batches that the benchmark runs on."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

# Calls cycle through this many batches, so that one call's rows are not cached for the next.
BATCHES = 8
PADDING = 0
_ZIPF_EXPONENT = 1.05


def draw_ids(
    rng: np.random.Generator, rows: int, shape: tuple[int, ...], distribution: str
) -> NDArray[np.int32]:
    """Ids that are "uniform", all "equal", or "zipf" with the popular rows scattered."""
    if distribution == "uniform":
        return rng.integers(rows, size=shape, dtype=np.int32)
    if distribution == "equal":
        return np.full(shape, rows // 2, np.int32)
    popularity = np.arange(1, rows + 1) ** -_ZIPF_EXPONENT
    by_rank = rng.permutation(rows).astype(np.int32)
    return rng.choice(by_rank, size=shape, p=popularity / popularity.sum())


def draw_floats(rng: np.random.Generator, shape: tuple[int, ...], dtype: str = "float32") -> Any:
    values = rng.random(shape, np.float32)
    values -= 0.5
    return values.astype(jnp.dtype(dtype), copy=False)


def short(count: int) -> str:
    if count >= 10**6:
        return f"{count // 10**6}M"
    return f"{count // 1000}k" if count >= 10_000 else str(count)


class Feature(NamedTuple):
    """One batch's bags in one table."""

    ids: Any  # [N] with offsets, and [B, L] without
    offsets: Any
    weights: Any

    def closed_offsets(self) -> Any:
        if self.offsets is not None:
            return self.offsets
        return np.arange(len(self.ids) + 1, dtype=np.int32) * self.ids.shape[1]


class Data(NamedTuple):
    tables: list[Any]
    batches: list[list[Feature]]  # a feature for each table
    targets: list[Any]  # shaped like each table's result; also the dense gradient's cotangent


@dataclasses.dataclass(frozen=True)
class Workload:
    """Bags in one table, or in several.

    Attributes:
        lengths: "fixed"; "ragged", with `bag_size` as the mean of about geometric lengths; or
            "one huge", where one bag takes all the ids but 4 for each of the others.
        weighted: whether there are per-sample weights, whose gradient is then computed too.
        padded: whether a quarter of the ids are `padding_idx`.
    """

    rows: int | tuple[int, ...]
    width: int | tuple[int, ...]
    bags: int
    bag_size: int | tuple[int, ...]
    distribution: str = "uniform"
    mode: str = "sum"
    dtype: str = "float32"
    lengths: str = "fixed"
    weighted: bool = False
    padded: bool = False
    title: str = ""

    def __str__(self) -> str:
        if not isinstance(self.rows, int):
            return self.title
        notes = [
            field.name if value is True else value
            for field in dataclasses.fields(self)[4:]
            if (value := getattr(self, field.name)) != field.default
        ]
        sizes = f"{short(self.rows)} x {self.width}, {self.bags} x {self.bag_size}"
        return ", ".join([sizes, *notes])

    def data(self) -> Data:
        rng = np.random.default_rng(0)
        shapes = np.column_stack(np.broadcast_arrays(self.rows, self.width, self.bag_size)).tolist()
        features = [self._features(rng, rows, size) for rows, _, size in shapes]
        return Data(
            tables=[draw_floats(rng, (rows, width), self.dtype) for rows, width, _ in shapes],
            batches=[list(batch) for batch in zip(*features, strict=True)],
            targets=[draw_floats(rng, (self.bags, width), self.dtype) for _, width, _ in shapes],
        )

    def _features(self, rng: np.random.Generator, rows: int, size: int) -> list[Feature]:
        features = []
        for ids in draw_ids(rng, rows, (BATCHES, self.bags, size), self.distribution):
            if self.padded:  # at the ends of the bags, from none to half of each
                ids[np.arange(size) >= rng.integers(size // 2, size + 1, (self.bags, 1))] = PADDING
            offsets = None if self.lengths == "fixed" else self._offsets(rng, ids.size)
            ids = ids if offsets is None else ids.ravel()
            weights = rng.random(ids.shape, np.float32) if self.weighted else None
            features.append(Feature(ids, offsets, weights))
        return features

    def _offsets(self, rng: np.random.Generator, total: int) -> NDArray[np.int32]:
        if self.lengths == "ragged":
            ends = np.append(np.sort(rng.integers(total + 1, size=self.bags - 1)), total)
        else:
            lengths = np.full(self.bags, 4)
            lengths[rng.integers(self.bags)] += total - lengths.sum()
            ends = np.cumsum(lengths)
        return np.append(0, ends).astype(np.int32)


# MLPerf's DLRM-DCNv2: each table's height, and its ids a bag.
_DLRM = (
    *((40_000_000, 3), (39060, 2), (17295, 1), (7424, 2), (20265, 6), (3, 1), (7122, 1), (1543, 1)),
    *((63, 1), (40_000_000, 7), (3067956, 3), (405282, 8), (10, 1), (2209, 6), (11938, 9)),
    *((155, 5), (4, 1), (976, 1), (14, 1), (40_000_000, 12), (40_000_000, 100), (40_000_000, 27)),
    *((590152, 10), (12973, 3), (108, 1), (36, 1)),
)

MAIN = (
    Workload(1_000_000, 64, 2048, 32),
    Workload(1_000_000, 128, 2048, 32, "zipf"),
    Workload(200_000, 96, 256, 200, "zipf"),
    Workload(262_144, 512, 1024, 32, weighted=True),
    Workload(10_000, 16, 4096, 4),
    Workload(500_000, 100, 2048, 32, "zipf", mode="mean", lengths="ragged"),
    Workload(1_000_000, 128, 2048, 32, dtype="bfloat16"),
    Workload(1_000_000, 128, 2048, 32, dtype="float16"),
    Workload(1_000_000, 64, 2048, 32, mode="max"),
    Workload(1_000_000, 64, 2048, 32, padded=True),
    Workload(1_000_000, 64, 1, 32),
    Workload(1_000_000, 64, 2048, 32, lengths="one huge"),
    Workload(
        rows=tuple(min(rows, 250_000) for rows, _ in _DLRM),
        width=128,
        bags=2048,
        bag_size=tuple(size for _, size in _DLRM),
        title="DLRM-DCNv2, 26 tables",
    ),
)


def _spread(low: int, high: int, count: int) -> tuple[int, ...]:
    """Numbers that rise by a constant ratio, shuffled."""
    numbers = np.random.default_rng(high).permutation(np.geomspace(low, high, count))
    return tuple(numbers.round().astype(int).tolist())


# Many tables. Their widths alternate, so neighbours in the joined result lie in different stacks.
MODELS = (
    Workload(
        rows=tuple(min(rows, 1_000_000) for rows, _ in _DLRM),
        width=16,
        bags=4096,
        bag_size=1,
        distribution="zipf",
        title="26 one-hot tables",
    ),
    Workload(
        rows=_spread(1000, 500_000, 30),
        width=((32, 64, 96, 128) * 8)[:30],
        bags=1024,
        bag_size=_spread(1, 20, 30),
        distribution="zipf",
        lengths="ragged",
        title="30 multi-hot tables",
    ),
    Workload(
        rows=_spread(50, 50_000, 180),
        width=(8, 16, 32) * 60,
        bags=512,
        bag_size=_spread(1, 10, 180),
        distribution="zipf",
        lengths="ragged",
        title="180 small ragged tables",
    ),
)

# Batches that keep a GPU busy for longer than it takes to dispatch them. The 16-bit table has no
# skewed ids, because the peers sum a hot row's gradient in 16 bits, and lose most of it.
LARGE = (
    Workload(2_000_000, 256, 32768, 32),
    Workload(1_000_000, 128, 32768, 32, "zipf"),
    Workload(1_000_000, 128, 32768, 32, dtype="bfloat16"),
)

LARGE_MODELS = (
    dataclasses.replace(MAIN[-1], bags=8192, title="DLRM-DCNv2, 26 tables, 8192 samples"),
)

# Bags of one id, and tables that stay in the cache, in batches that outlast their dispatch.
SHAPES = (
    Workload(1_000_000, 8, 65536, 1),
    Workload(1_000_000, 64, 16384, 1),
    Workload(1000, 64, 16384, 1),
    Workload(1000, 8, 8192, 32),
    Workload(1000, 32, 32768, 4),
    Workload(1000, 128, 4096, 32),
)

# Widths from 1 to 1024, every other one with ragged bags, in tables of at most 256 MB.
WIDTHS = tuple(
    Workload(min(1_000_000, 64_000_000 // width), width, 2048, 16, lengths=lengths)
    for width, lengths in zip(
        (1, 3, 8, 17, 33, 77, 200, 383, 1024), ("fixed", "ragged") * 5, strict=False
    )
)
