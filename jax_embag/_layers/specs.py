"""The sizes of a layer's tables, and the names of their parameters.

Checkpoints hold these names, so they must never change.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from jax_embag._base.limits import MAX_IDS, check_limits
from jax_embag._layers.key_specs import Keys, check_keys
from jax_embag._validation.options import MODES
from jax_embag._validation.scalars import choice, integer

Shape = tuple[int, int]
SINGLE = "embedding"

ROW_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq")
COMMON_OPTIONS = ("out_of_range", "forward_mode")
LOOKUP_OPTIONS = (*ROW_OPTIONS, *COMMON_OPTIONS, "out_dtype")


# The name and height of each separate table that a layer has made to hash keys into. That name does
# not show the keys, as a stack's does, and `migrate_tables` must not grow such a table unawares.
HASHING_PARAMETERS: set[tuple[str, int]] = set()


def parameter_name(table: int | str) -> str:
    """The parameter that holds one of several separate tables."""
    return f"{SINGLE}_{table}"


def field_names(count: int) -> list[str]:
    """The names of a `MultiEmbedding`'s tables: "0000", "0001", ..., which sort in field order."""
    digits = max(4, len(str(count - 1)))
    return [f"{field:0{digits}}" for field in range(count)]


def table_shape(
    rows: int, width: int, names: tuple[str, str] = ("num_embeddings", "features")
) -> Shape:
    shape = integer(rows, names[0], least=1), integer(width, names[1], least=0)
    check_limits(num_rows=shape[0], width=shape[1])
    return shape


def field_shapes(
    embedding_sizes: Sequence[int], embedding_dims: Sequence[int] | int
) -> list[Shape]:
    """Checks a `MultiEmbedding`'s sizes, and returns each table's shape."""
    if not _is_list(embedding_sizes):
        raise TypeError(
            f"embedding_sizes must list each table's rows, but got {embedding_sizes!r}."
        )
    for given in (embedding_sizes, embedding_dims):
        if _is_list(given) and isinstance(given, Sized):
            check_limits(num_ids=len(given), context=" in a sample, one for each table")
    sizes = list(embedding_sizes)
    widths: Any = embedding_dims if _is_list(embedding_dims) else [embedding_dims] * len(sizes)
    dims = list(widths)
    if not sizes or len(sizes) != len(dims):
        raise ValueError(
            f"embedding_sizes has {len(sizes)} entries and embedding_dims {len(dims)}, but each "
            "needs one for every table, and there must be a table."
        )
    shapes = [
        table_shape(rows, width, (f"embedding_sizes[{f}]", f"embedding_dims[{f}]"))
        for f, (rows, width) in enumerate(zip(sizes, dims, strict=True))
    ]
    check_limits(width=sum(width for _, width in shapes), context=", the sum of embedding_dims")
    return shapes


def field_sizes(
    embedding_sizes: Sequence[int], embedding_dims: Sequence[int] | int
) -> tuple[tuple[int, ...], ...]:
    """Checks a `MultiEmbedding`'s sizes, and returns a tuple of heights and a tuple of widths."""
    return tuple(zip(*field_shapes(embedding_sizes, embedding_dims), strict=True))


def _is_list(value: object) -> bool:
    iterable = isinstance(value, Iterable) and not isinstance(value, str)
    return iterable and getattr(value, "ndim", 1) == 1


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """One table of an `EmbeddingBagCollection`.

    Attributes:
        num_embeddings: its rows.
        features: its width.
        mode: "sum", "mean", "sqrtn" or "max". With None the rows are not pooled, so a feature gives
            `[B, L, D]`.
        feature_names: the features that are looked up in it. By default there is one, which has
            the table's name.
        keys: `HashedKeys` or `VocabularyKeys`, for a table that takes raw ids. Its features share
            those keys. By default it takes row numbers.
        max_length: with `mode=None`, the L for ragged bags. A shorter bag is followed by zeros, and
            a longer one keeps its first L ids. Ids `[B, L]` keep the length that they have.

    Examples:
        >>> import jax_embag as je
        >>> je.TableSpec(1000, 16, feature_names=["seen", "bought"]).feature_names
        ('seen', 'bought')
    """

    num_embeddings: int
    features: int
    mode: str | None = "sum"
    feature_names: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    keys: Keys = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        rows, width = table_shape(self.num_embeddings, self.features)
        check_keys(self.keys, rows)
        length = self.max_length
        if self.mode is not None:
            choice(self.mode, "mode", MODES)
            if length is not None:
                raise ValueError(
                    f"max_length is for mode=None, but the mode is {self.mode!r}. To cut the bags "
                    "that are pooled, pass max_length to pack_features."
                )
        elif length is not None:
            length = integer(length, "max_length", least=1, most=MAX_IDS)
        names = self.feature_names
        if names is not None:
            names = tuple(names) if _is_list(names) else ()
            if not names or not all(isinstance(name, str) for name in names):
                raise TypeError(
                    "feature_names must be a list of one or more strings, or None, but got "
                    f"{self.feature_names!r}."
                )
        vars(self).update(
            num_embeddings=rows, features=width, feature_names=names, max_length=length
        )


def shapes_of(tables: Mapping[str, TableSpec]) -> dict[str, Shape]:
    return {name: (spec.num_embeddings, spec.features) for name, spec in tables.items()}


def check_padding(tables: Mapping[str, TableSpec], padding_idx: int | None) -> None:
    keyed = (name for name, spec in tables.items() if spec.keys is not None)
    if padding_idx is not None and (name := next(keyed, None)) is not None:
        raise ValueError(
            f"padding_idx names a row of every table, but the table {name!r} has keys, and any of "
            "them may get that row. Pad with nulls, which pack_features leaves out."
        )


def tables_of_features(tables: Mapping[str, TableSpec]) -> dict[str, str]:
    """Checks a collection's `{name: TableSpec}`, and gives the table that serves each feature."""
    if not isinstance(tables, Mapping):
        raise TypeError(f"tables must be a dict of TableSpec, but got {type(tables).__name__}.")
    if not tables:
        raise ValueError("tables is empty, but needs at least one TableSpec.")
    owners: dict[str, str] = {}
    for name, spec in tables.items():
        if not isinstance(name, str) or not isinstance(spec, TableSpec):
            raise TypeError(f"tables must map strings to TableSpec, but maps {name!r} to {spec!r}.")
        if "/" in name or name == "init":
            raise ValueError(
                f"The table name {name!r} holds a slash, which splits checkpoint paths, or would "
                "give a parameter the name of the option embedding_init. Choose another."
            )
        for feature in spec.feature_names or (name,):
            if feature in owners:
                raise ValueError(
                    f"The feature {feature!r} is listed for the tables {owners[feature]!r} and "
                    f"{name!r}. Give each feature to one table, once."
                )
            owners[feature] = name
    return owners
