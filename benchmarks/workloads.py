"""The tables and batches that the benchmark runs on."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

# Calls cycle through this many batches, so that one call's rows are not cached for the next.
BATCHES = 8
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


def _short(count: int) -> str:
    if count >= 10**6:
        return f"{count // 10**6}M"
    return f"{count // 1000}k" if count >= 1000 else str(count)


@dataclasses.dataclass(frozen=True)
class Data:
    table: NDArray[np.float32] | list[NDArray[np.float32]]
    ids: NDArray[np.int32]  # a leading axis of BATCHES
    cotangent: NDArray[np.float32]


@dataclasses.dataclass(frozen=True)
class BagWorkload:
    rows: int
    width: int
    bags: int
    bag_size: int
    distribution: str = "uniform"

    def __str__(self) -> str:
        return (
            f"{_short(self.rows)} x {self.width}, {self.bags} x {self.bag_size} {self.distribution}"
        )

    def data(self) -> Data:
        rng = np.random.default_rng(0)
        return Data(
            table=rng.standard_normal((self.rows, self.width), np.float32),
            ids=draw_ids(rng, self.rows, (BATCHES, self.bags, self.bag_size), self.distribution),
            cotangent=rng.standard_normal((self.bags, self.width), np.float32),
        )


@dataclasses.dataclass(frozen=True)
class LookupWorkload:
    rows: int
    width: int
    distribution: str = "uniform"
    num_ids: int = 16384

    def __str__(self) -> str:
        return f"{_short(self.rows)} x {self.width}, {self.distribution}"

    def data(self) -> Data:
        bags = BagWorkload(self.rows, self.width, self.num_ids, 1, self.distribution).data()
        return dataclasses.replace(bags, ids=bags.ids[..., 0])


@dataclasses.dataclass(frozen=True)
class MultiWorkload:
    """Heights rise from 3 to `tallest` by a constant ratio, and widths from 1 to `widest`."""

    tables: int
    tallest: int
    widest: int
    samples: int

    def __str__(self) -> str:
        return (
            f"{self.tables} tables up to {_short(self.tallest)} x {self.widest}, "
            f"{self.samples} samples"
        )

    def data(self) -> Data:
        rng = np.random.default_rng(0)
        heights = np.geomspace(3, self.tallest, self.tables).round().astype(int)
        widths = np.geomspace(1, self.widest, self.tables).round().astype(int)
        ids = [draw_ids(rng, rows, (BATCHES, self.samples), "zipf") for rows in heights]
        return Data(
            table=[rng.standard_normal(s, np.float32) for s in zip(heights, widths, strict=True)],
            ids=np.stack(ids, axis=-1),
            cotangent=rng.standard_normal((self.samples, widths.sum()), np.float32),
        )


BAG_WORKLOADS = (
    BagWorkload(1_000_000, 64, 2048, 32),
    BagWorkload(1_000_000, 128, 2048, 32, "zipf"),
    BagWorkload(200_000, 96, 256, 200, "zipf"),
    BagWorkload(262_144, 512, 1024, 32),
    BagWorkload(10_000, 16, 4096, 4),
)

LOOKUP_WORKLOADS = tuple(
    LookupWorkload(rows, width) for rows in (10, 1000, 30_000, 1_000_000) for width in (8, 64, 256)
)

MULTI_WORKLOADS = tuple(
    MultiWorkload(tables, tallest, 32, samples)
    for tables, tallest in ((10, 1000), (20, 100_000))
    for samples in (256, 4096)
)
