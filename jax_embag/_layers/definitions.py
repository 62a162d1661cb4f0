"""The four layers, independent of NNX and Linen: what tables they have, and what a call does.

A framework's layer holds the options as attributes and supplies `_table` and `_held_names`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast, overload

from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, DTypeLike
from jax_embag._formats.bags import Bags
from jax_embag._formats.stack_names import without_digest
from jax_embag._formats.table_input import TableInput, as_any_table, as_looked_up
from jax_embag._layers import collection, initializers, specs
from jax_embag._layers.collection import Vocabularies
from jax_embag._layers.initializers import Initializer
from jax_embag._layers.key_specs import hashed_rows
from jax_embag._layers.specs import (
    COMMON_OPTIONS,
    ROW_OPTIONS,
    SINGLE,
    Shape,
    TableSpec,
    parameter_name,
)
from jax_embag._layers.stack_layout import OTHER_TABLES, Stacks
from jax_embag._ops.embedding import embedding
from jax_embag._ops.embedding_bag import embedding_bag
from jax_embag._ops.embedding_dot import dot_with_every_row
from jax_embag._ops.feature_lookup import Features, Place, Pooled
from jax_embag._ops.multi_embedding import look_up_fields
from jax_embag._raw.vocabulary import Vocabulary
from jax_embag._validation.arrays import as_tables
from jax_embag._validation.options import check_options
from jax_embag._validation.scalars import flag, float_type

Keywords = dict[str, Any]


class Layer:
    _OPTIONS: ClassVar[tuple[str, ...]]  # the options that are passed on to the lookup
    dtype: DTypeLike | None
    out_dtype: DTypeLike | None
    param_dtype: DTypeLike

    if TYPE_CHECKING:  # At run time, it would become the default of the collection's field.

        @property
        def tables(self) -> Mapping[str, TableSpec]: ...

    def _table(self, name: str) -> Array:
        raise NotImplementedError

    def _held_names(self) -> Iterable[str]:
        """The names of the layer's parameters, with any that restoring a checkpoint has added."""
        raise NotImplementedError

    def _separate_name(self, table: str) -> str:
        """The parameter that holds this table if it is not stacked."""
        return parameter_name(table)

    def _used_names(self) -> list[str]:
        """The parameters that hold the tables. It refuses restored tables that would go unused."""
        stacks, apart = self._stacks(), [*map(self._separate_name, self.tables)]
        used = [*stacks.shapes] if stacks else apart
        others = set(self._held_names()).difference(used)
        if strays := sorted(x for x in others if x in apart or without_digest(x)):
            raise ValueError(
                f"The layer holds {strays}, but its tables are in {sorted(used)}. {OTHER_TABLES}"
            )
        return used

    def _stacks(self) -> Stacks | None:
        """The layout of the stacks, or None if each table is a separate parameter."""
        return None

    @classmethod
    def _from_tables(
        cls, arrays: Mapping[str, AnyArray], *sizes: object, **options: object
    ) -> Self:
        construct: Any = cls
        layer: Self = construct(*sizes, **initializers.pretrained_arguments(arrays, options))
        return layer

    def _options(self) -> Keywords:
        if self.dtype is not None and self.out_dtype is not None:
            raise ValueError("dtype and out_dtype both set the result's type. Give only one.")
        dtype = self.out_dtype if self.dtype is None else float_type(self.dtype, "dtype")
        return {name: getattr(self, name) for name in self._OPTIONS} | {"out_dtype": dtype}

    def _parameters(
        self, embedding_init: Initializer
    ) -> dict[str, tuple[Initializer, Shape, DType]]:
        """Checks the options, and gives each parameter's initializer, shape and type."""
        dtype = float_type(self.param_dtype, "param_dtype")
        specs.check_padding(self.tables, self._options().get("padding_idx"))
        tables = {}
        for name, spec in self.tables.items():
            options: Keywords = {**self._options(), "mode": spec.mode or "sum"}
            padding = check_options(spec.num_embeddings, **options).padding
            tables[name] = initializers.Table(name, (spec.num_embeddings, spec.features), padding)
        if stacks := self._stacks():
            members, shapes = stacks.members, stacks.shapes
        else:
            members = {self._separate_name(name): [name] for name in tables}
            shapes = {self._separate_name(name): table.shape for name, table in tables.items()}
            for name, spec in self.tables.items():
                if hashed_rows(spec.keys, spec.num_embeddings):
                    specs.HASHING_PARAMETERS.add((self._separate_name(name), spec.num_embeddings))
        return {
            name: (
                initializers.initializer_of(embedding_init, [tables[x] for x in names]),
                shapes[name],
                dtype,
            )
            for name, names in members.items()
        }


class _SingleTable(Layer):
    num_embeddings: int
    features: int

    @classmethod
    def from_pretrained(cls, embeddings: TableInput, **options: object) -> Self:
        """A layer that starts from a copy of an array or a PyTorch tensor, padding row included.

        It may be a `QuantizedTable`. `options` are the constructor's.
        `param_dtype` is the array's type by default.
        """
        table = as_any_table(embeddings, "embeddings")
        return cls._from_tables({SINGLE: table}, *table.shape, **options)

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        """`{"embedding": TableSpec}`, as `migrate_tables` takes it."""
        return {SINGLE: TableSpec(self.num_embeddings, self.features, getattr(self, "mode", "sum"))}

    def _separate_name(self, table: str) -> str:
        return SINGLE


class EmbeddingBagLayer(_SingleTable):
    _OPTIONS = ("mode", *ROW_OPTIONS, *COMMON_OPTIONS)
    include_last_offset: bool

    def __call__(
        self,
        indices: ArrayInput | Bags,
        offsets: ArrayInput | None = None,
        per_sample_weights: ArrayInput | None = None,
    ) -> Array:
        """Pools the bags, which may come in any form that `jax_embag.embedding_bag` takes."""
        return embedding_bag(
            self._table(SINGLE),
            indices,
            offsets,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            **self._options(),
        )

    def _options(self) -> Keywords:
        flag(self.include_last_offset, "include_last_offset")
        return super()._options()


class EmbeddingLayer(_SingleTable):
    _OPTIONS = (*ROW_OPTIONS, *COMMON_OPTIONS)

    def __call__(self, indices: ArrayInput | Bags) -> Array:
        """The row of each id: `[*indices.shape, features]`, or `[N, features]` for `Bags`."""
        return embedding(self._table(SINGLE), indices, **self._options())

    def attend(self, query: ArrayInput) -> Array:
        """The dot of `query [..., features]` with every row: `[..., num_embeddings]`.

        It reads the whole table, so the table's gradient is dense. To score only some rows, use
        `jax_embag.embedding_dot`.
        """
        return dot_with_every_row(self._table(SINGLE), query, **self._options())


class _ManyTables(Layer):
    stacked: bool

    def _stacks(self) -> Stacks | None:
        return Stacks(self.tables) if flag(self.stacked, "stacked") else None

    def _places(self) -> tuple[dict[str, AnyArray], dict[str, Place]]:
        """The checked parameters, and each table's place. A separate table may have grown."""
        stored = {name: self._table(name) for name in self._used_names()}
        if stacks := self._stacks():
            return stacks.checked(stored), stacks.places
        params = {name: as_looked_up(table, name) for name, table in stored.items()}
        places = (Place(name, 0, table.shape[0]) for name, table in params.items())
        return params, dict(zip(self.tables, places, strict=True))

    def _tables(self) -> dict[str, Array]:
        stored = {name: self._table(name) for name in self._used_names()}
        if stacks := self._stacks():
            return stacks.unstack(stored)
        return dict(zip(self.tables, stored.values(), strict=True))


class MultiEmbeddingLayer(_ManyTables):
    _OPTIONS = COMMON_OPTIONS
    embedding_sizes: Sequence[int]
    embedding_dims: Sequence[int] | int

    def __call__(self, indices: ArrayInput) -> Array:
        """The rows that `indices [..., F]` name, side by side: `[..., sum(embedding_dims)]`."""
        (params, places), options = self._places(), check_options(0, **self._options())
        return look_up_fields(params, [places[name] for name in sorted(places)], indices, options)

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        """`{"0000": TableSpec, "0001": ...}` for the fields, as `migrate_tables` takes it."""
        shapes = zip(self.embedding_sizes, cast(Sequence[int], self.embedding_dims), strict=True)
        names = specs.field_names(len(self.embedding_sizes))
        return {name: TableSpec(*shape) for name, shape in zip(names, shapes, strict=True)}

    @classmethod
    def from_pretrained(cls, embeddings: Sequence[TableInput], **options: object) -> Self:
        """A layer that starts from copies of a list of arrays or PyTorch tensors."""
        arrays = as_tables(embeddings, "embeddings", as_any_table)
        sizes = zip(*(x.shape for x in arrays), strict=True)
        named = dict(zip(specs.field_names(len(arrays)), arrays, strict=True))
        return cls._from_tables(named, *sizes, **options)

    @classmethod
    def from_packed(
        cls,
        packed: ArrayInput,
        embedding_sizes: Sequence[int],
        embedding_dims: Sequence[int] | int,
        **options: object,
    ) -> Self:
        """A layer that starts from one `[max(sizes), sum(dims)]` matrix.

        Each field owns a block of columns, in order, and as many of the first rows as it has.
        """
        return cls.from_pretrained(
            initializers.unpack(packed, embedding_sizes, embedding_dims), **options
        )

    def to_packed(self) -> Array:
        """The matrix that `from_packed` reads, with zeros below the shorter tables."""
        return initializers.pack([*self._tables().values()])

    def _separate_name(self, table: str) -> str:
        return parameter_name(int(table))


class CollectionLayer(_ManyTables):
    _OPTIONS = (*ROW_OPTIONS, *COMMON_OPTIONS)
    tables: Mapping[str, TableSpec]

    @overload
    def __call__(
        self, features: Features, *, concatenate: Literal[False] = False
    ) -> dict[str, Array]: ...

    @overload
    def __call__(self, features: Features, *, concatenate: Literal[True]) -> Array: ...

    def __call__(self, features: Features, *, concatenate: bool = False) -> Pooled:
        """Pools each given feature: `{feature: Bags or ids [B, L]}`, or a `KeyedBags`.

        It gives `{feature: [B, D]}`, or with `concatenate` one `[B, sum of the widths]` array with
        the features in sorted order. A feature that is not pooled gives `[B, L, D]`, or L · D of
        those columns. The ids of a table with keys are raw ids, and those of the others may be.
        """
        options = self._options() | {"concatenate": concatenate, "stacked": self.stacked}
        (params, places), vocabularies = self._places(), self._vocabularies()
        return collection.look_up(params, places, self.tables, vocabularies, features, **options)

    def insert(
        self, vocabularies: Vocabularies, raw: Features
    ) -> tuple[dict[str, Vocabulary], dict[str, Array]]:
        """`TableStack.insert`, with this layer's parameters as the names of the new rows.

        It neither reads nor changes the layer's variables, so in Linen it needs no `apply`.
        """
        return collection.insert(self._layout(), self.tables, vocabularies, raw)

    def _vocabularies(self) -> Vocabularies:
        raise NotImplementedError

    def _layout(self) -> Mapping[str, Place]:
        """Each table's place, as its spec describes it."""
        if stacks := self._stacks():
            return stacks.places
        heights = {name: spec.num_embeddings for name, spec in self.tables.items()}
        return {name: Place(parameter_name(name), 0, height) for name, height in heights.items()}

    def to_tables(self) -> dict[str, Array]:
        """`{table name: [V, D]}`, however they are stored. Stacked tables are copied."""
        return self._tables()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Mapping[str, TableInput],
        tables: Mapping[str, TableSpec] | None = None,
        **options: object,
    ) -> Self:
        """A layer that starts from copies of `{name: array or PyTorch tensor}`.

        Without `tables`, each table sums one feature of its own name.
        """
        arrays, table_specs = initializers.specs_of_pretrained(embeddings, tables)
        return cls._from_tables(arrays, table_specs, **options)
