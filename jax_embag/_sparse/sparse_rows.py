"""`SparseRows`, and what the optimizers may do with its inside."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _compat, _mesh, _values
from jax_embag._arrays import as_floats, as_integers, describe, is_traced
from jax_embag._backends.factors import Entries, Runs
from jax_embag._backends.matrix import kernel_ids
from jax_embag._backends.split import Split
from jax_embag._limits import check_limits
from jax_embag._primitives import runs as kernels
from jax_embag._promotion import canonical, common_type, is_real, sum_type
from jax_embag._scalars import integer
from jax_embag._sparse import entries, touched
from jax_embag._sparse.tripwire import Tripwire
from jax_embag._types import ArrayInput, DType

Form = Entries | Runs


class _Decayed(NamedTuple):
    """The same value as `runs` plus `rate` times the touched rows of `table`."""

    runs: Runs
    rate: jax.Array
    table: Any


@jax.tree_util.register_pytree_with_keys_class
class SparseRows:
    """An array that is zero outside the rows that it touches: a table's gradient, or its update.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`, but its leaves are private, and
    arithmetic mapped over them raises. Use its operators: `a + b`, `a - b`, `-a`, `scalar * a`,
    `a / scalar`, and `table + a`, which has the table's type and works in place if that is donated.

    Example:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> a = je.SparseRows.from_rows([2, 0, 2], [[1.0], [2.0], [3.0]], (4, 1))
        >>> print((jnp.ones((4, 1)) + 2 * a).ravel())
        [5. 1. 9. 1.]
    """

    __slots__ = ("_decayed", "_dtype", "_form", "_seed", "_shape", "_tripwire")
    __array_ufunc__ = None  # so that NumPy leaves `array + a` to this class

    _tripwire: Tripwire
    _form: Form
    _seed: jax.Array | None  # for stochastic rounding
    _shape: tuple[int, ...]
    _dtype: DType
    # A cheaper way to add this to one particular table. It is no part of the pytree, because a leaf
    # that held the table would make `jit` copy it.
    _decayed: _Decayed | None

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("To make a SparseRows, use SparseRows.from_rows or sparse_grad.")

    @classmethod
    def from_rows(
        cls, indices: ArrayInput, values: ArrayInput, shape: Sequence[int]
    ) -> "SparseRows":
        """Zeros of `shape`, with `values[i]` added to row `indices[i]`.

        Args:
            indices: ids of any shape, which may repeat. The id `shape[0]` is padding, as in
                `rows()`. Any other id outside the table raises if known, and is dropped if traced.
            values: floats, `[*indices.shape, *shape[1:]]`.
            shape: the table's.
        """
        if not isinstance(shape, Sequence) or not shape:
            raise TypeError(f"shape must be a tuple that starts with the rows, but got {shape!r}.")
        shape = tuple(integer(size, f"shape[{i}]", least=0) for i, size in enumerate(shape))
        ids, rows = as_integers(indices, "indices"), as_floats(values, "values")
        if rows.shape != ids.shape + shape[1:]:
            raise ValueError(
                f"values has shape {rows.shape}, but must be {ids.shape + shape[1:]}: a row for "
                "each id."
            )
        check_limits(num_rows=shape[0], width=math.prod(shape[1:]), num_ids=ids.size)
        if (known := _values.known(ids)) is not None:
            _values.check_in_table_or_at_end(known, shape[0])
        narrow = kernel_ids(jnp.asarray(ids), shape[0])
        form = entries.of_rows(
            narrow, (narrow >= 0) & (narrow < shape[0]), jnp.asarray(rows), shape
        )
        return make(form, shape, canonical(rows.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's, after the leading axes of a stack from `scan` or `vmap`."""
        return (*self._stack, *self._shape)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The table's type. Inside, sums stay in at least float32 until they are read."""
        return self._dtype

    def todense(self) -> jax.Array:
        """The array that this stands for."""
        if self._stack:
            return jax.vmap(SparseRows.todense)(_mesh.whole(self))
        runs, zeros = runs_of(self), jnp.zeros(self._shape, self._dtype)
        return kernels.add_runs(runs, runs.split.placed(zeros) if runs.split else zeros)

    def rows(self) -> tuple[jax.Array, jax.Array]:
        """The touched rows' ids, rising, and their summed values.

        Both are padded to a length that follows from shapes alone: the ids with the table's height,
        and the values with zeros.
        """
        if self._stack:
            return jax.vmap(SparseRows.rows)(_mesh.whole(self))
        runs = _runs_split(self, None)
        values = kernels.run_sums(runs).reshape(runs.rows.size, *self._shape[1:])
        return touched.ids(runs, self._shape[0]), values.astype(self._dtype)

    def sum(self, axis: int) -> "SparseRows":
        """Adds up gradients that `scan` or `vmap` stacked. `axis` must be 0."""
        if integer(axis, "axis") != 0 or not self._stack:
            raise ValueError(
                f"{self} can be summed only over a first axis that scan or vmap added, but axis "
                f"is {axis}. For other sums, use rows() or todense()."
            )
        stack = _mesh.whole(self)
        if len(self._stack) > 1:
            return jax.vmap(functools.partial(SparseRows.sum, axis=0), in_axes=1)(stack)
        seed = None if self._seed is None else self._seed.sum(dtype=np.uint32)
        form = entries.unstack(jax.vmap(_entries_of)(stack))
        return make(form, self._shape, self._dtype, seed)

    def __add__(self, other: Any) -> Any:
        if type(other) is int and other == 0:  # where Python's `sum` starts
            return self
        if not isinstance(other, SparseRows):
            other = as_floats(other, "what is added to a SparseRows")
        if other.shape != self.shape:
            raise ValueError(
                f"Cannot add {self} and {describe(other)}: their shapes must be equal, since a "
                "SparseRows does not broadcast. To get an array, use todense()."
            )
        if self._stack:
            return jax.vmap(SparseRows.__add__)(self, other)
        if not isinstance(other, SparseRows):
            return self._added_to(other)
        form = entries.join([_entries_of(self), _entries_of(other)])
        seed = other._seed if self._seed is None else self._seed
        return make(form, self._shape, common_type([self._dtype, other._dtype]), seed)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __mul__(self, scalar: Any) -> "SparseRows":
        factor = self._as_scalar(scalar)
        return self._with_scales(lambda scales: scales * factor)

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "SparseRows":
        divisor = self._as_scalar(scalar)
        return self._with_scales(lambda scales: scales / divisor)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} is not an array. To get one, use todense().")

    def __repr__(self) -> str:
        return f"SparseRows({describe(self)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = ("_tripwire", "_form", "_seed")
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, (self._shape, self._dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "SparseRows":
        self = object.__new__(cls)
        self._tripwire, self._form, self._seed = children
        self._shape, self._dtype = static
        self._decayed = None
        return self

    @property
    def _stack(self) -> tuple[int, ...]:
        return getattr(self._tripwire.marker, "shape", ())

    def _added_to(self, table: Any) -> jax.Array:
        if self._decayed is not None and self._decayed.table is table:
            runs, rate, _ = self._decayed
        else:
            runs, rate = runs_for(self, table), None
        table = jnp.asarray(table)
        wide = sum_type(table.dtype)
        rate = None if rate is None else rate.astype(wide)

        def add(table: jax.Array) -> jax.Array:
            return kernels.add_runs(runs.astype(wide), table, rate, self._seed)

        if not is_traced(self._tripwire.marker):
            return add(table)
        # `optax.set_to_zero` also clears what orders the write after the reads, and XLA would copy
        # the table. Within one program it knows the marker, and keeps just one branch.
        table = _compat.vary_together([table, *jax.tree.leaves(runs)])[0]
        result: jax.Array = jax.lax.cond(self._tripwire.marker == 0, lambda x: x, add, table)
        return result

    def _as_scalar(self, value: Any) -> jax.Array:
        dtype = getattr(value, "dtype", None)
        real = dtype is not None and is_real(dtype)
        if not (isinstance(value, int | float) or (real and value.shape == ())):
            got = describe(value) if real else type(value).__name__
            raise TypeError(
                f"{self} can be multiplied or divided only by a real scalar, but got {got}. For "
                "anything else, use rows() or todense()."
            )
        return jnp.asarray(value, sum_type(self._dtype))

    def _with_scales(self, change: Callable[[Any], jax.Array]) -> "SparseRows":
        result = _changed(self, _form=self._form.replace(scales=change(self._form.scales)))
        if self._decayed is not None:
            runs, rate, table = self._decayed
            result._decayed = _Decayed(
                runs.replace(scales=change(runs.scales)), change(rate), table
            )
        return result


def _changed(sparse: SparseRows, **fields: Any) -> SparseRows:
    result = object.__new__(SparseRows)
    for name in SparseRows.__slots__:
        setattr(result, name, fields.get(name, getattr(sparse, name)))
    return result


def _checked_form(sparse: SparseRows) -> Form:
    require_single(sparse)
    # The stored rows now have a reader, which only their use in the sum orders before its write.
    sparse._decayed = None
    factor = sparse._tripwire.verdict()
    return sparse._form if factor is None else sparse._form.scaled(factor)


def _entries_of(sparse: SparseRows) -> Entries:
    form = _checked_form(sparse)
    return form if isinstance(form, Entries) else entries.of_runs(form, sparse._shape[0])


def make(
    form: Form, shape: tuple[int, ...], dtype: DType, seed: jax.Array | None = None
) -> SparseRows:
    form = form.astype(sum_type(dtype))
    form = form.scaled(1) if form.scales is None else form
    return SparseRows.tree_unflatten((shape, dtype), (Tripwire.new(), form, seed))


def require_single(sparse: SparseRows) -> None:
    if sparse._stack:
        raise ValueError(
            f"{sparse} is a stack of gradients from vmap or scan. Add them up with sum(0), or use "
            "them inside vmap."
        )


def runs_of(sparse: SparseRows) -> Runs:
    """Sorts the entries, unless that has been done."""
    form = _checked_form(sparse)
    return form if isinstance(form, Runs) else kernels.sort(form, sparse._shape[0])


def runs_for(sparse: SparseRows, table: Any) -> Runs:
    """The runs, split as this table or state is. A vector says nothing of the columns."""
    own, split = sparse._form.split, Split.of(table)
    if own and jnp.ndim(table) < len(sparse._shape) and own.rows == (split.rows if split else ()):
        split = own
    return _runs_split(sparse, split)


def _runs_split(sparse: SparseRows, split: Split | None) -> Runs:
    if sparse._form.split == split:
        return runs_of(sparse)
    return kernels.sort(_entries_of(sparse).replace(split=split), sparse._shape[0])


def with_runs(sparse: SparseRows, runs: Runs) -> SparseRows:
    return make(runs, sparse._shape, sparse._dtype, sparse._seed)


def in_order(sparse: SparseRows) -> SparseRows:
    """The same value, sorted, so that its later users need not sort it again."""
    return _changed(sparse, _form=runs_of(sparse))


def with_seed(sparse: SparseRows, seed: jax.Array) -> SparseRows:
    require_single(sparse)
    return _changed(sparse, _seed=seed)


def with_decay(sparse: SparseRows, table: Any, rate: Any) -> SparseRows:
    """Adds `rate` times the table's touched rows.

    The result holds a row for each run. If its only use is to be added to that same table, the
    cheaper way is taken instead, and `jit` never computes those rows.
    """
    runs = runs_for(sparse, table)
    rate = jnp.asarray(rate, runs.values.dtype)
    values = kernels.run_sums(runs) + rate * touched.get(runs, table, runs.values.dtype)
    result = with_runs(sparse, runs.holding(values))
    result._decayed = _Decayed(runs, rate, table)
    return result
