"""`SparseRows`, and the functions through which the optimizers reach its private parts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import accumulation_dtype, common_type, is_real
from jax_embag._base.types import (
    Array,
    ArrayInput,
    ArrayLike,
    DType,
    DTypeLike,
    PyTree,
    Scalar,
    Shape,
)
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.gradients import CooGrad, Form, SortedGrad
from jax_embag._primitives import run_kernels
from jax_embag._primitives.check_ids import reporting_bad_ids
from jax_embag._primitives.read_barrier import wait_if_used
from jax_embag._primitives.sort import sort
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding
from jax_embag._sparse import advice, callers, coo, touched_rows
from jax_embag._sparse.callers import Wants
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_floats, as_integers, describe, is_traced
from jax_embag._validation.scalars import float_type, integer

Gradient = CooGrad | SortedGrad
_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("_key", "_gradient", "_seed")))
# From this many elements on, making a gradient dense for a caller gives a warning.
_LARGE = 100_000


@dataclasses.dataclass(frozen=True)
class _OneLeaf:
    """Stands for the dense array, and unflattens to whatever has replaced that leaf."""

    warning: Warning | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return advice.ADVICE


# What `tree_flatten` leaves for `tree_unflatten`: the table's type, or the result if it is known.
_Static: TypeAlias = "tuple[Shape, DType] | _OneLeaf | SparseRows"


class _FusedDecay(NamedTuple):
    """An update with weight decay, as `runs` plus `rate` times the touched rows of `table`."""

    runs: SortedGrad
    rate: Array
    table: Array


@jax.tree_util.register_pytree_with_keys_class
class SparseRows(metaclass=advice.Advising):
    """An array that is zero outside the rows that it touches: a table's gradient, or its update.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. Other code that flattens it, such
    as `jax.tree.map`, gets `todense()` or an error. To keep it sparse, map over gradients with
    `jax_embag.tree.map`, and use its operators: `a + b`, `a - b`, `-a`, `scalar * a`, `a / scalar`,
    and `table + a`, which has the table's type and works in place if that is donated. Nothing
    broadcasts. It is not meant for checkpoints.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> a = je.SparseRows.from_rows([2, 0, 2], [[1.0], [2.0], [3.0]], (4, 1))
        >>> print((jnp.ones((4, 1)) + 2 * a).ravel())
        [5. 1. 9. 1.]
    """

    __slots__ = ("_dtype", "_fused_decay", "_gradient", "_is_zero", "_key", "_seed", "_shape")
    __array_ufunc__ = None  # so that NumPy leaves `array + a` to this class

    _key: Array  # from `advice.new_key`
    _gradient: Gradient
    _seed: Array | None  # for stochastic rounding
    _shape: Shape
    _dtype: DType
    # Lets `table + update` apply weight decay in the same kernel. It is not part of the pytree,
    # because a leaf that held the table would make `jit` copy it.
    _fused_decay: _FusedDecay | None
    _is_zero: bool  # Lets `table + update` skip a frozen table. Flattening drops it too.

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("To make a SparseRows, use SparseRows.from_rows or sparse_grad.")

    @classmethod
    def from_rows(
        cls, indices: ArrayInput, values: ArrayInput, shape: Sequence[int]
    ) -> "SparseRows":
        """Zeros of `shape`, with `values[i]` added to row `indices[i]`.

        Args:
            indices: ids of any shape, which may repeat. The id `shape[0]` is padding, as in
                `rows()`. Any other id outside the table raises if it is known, and is printed on
                stderr and left out if it is traced.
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
        if (known := known_values.on_host(ids)) is not None:
            known_values.check_in_table_or_at_end(known, shape[0])
        narrow = kernel_ids(jnp.asarray(ids), shape[0])
        if known is None:
            narrow = reporting_bad_ids(narrow, shape[0], is_padding=narrow == shape[0])
        return of_rows(narrow, jnp.asarray(rows), shape)

    @property
    def shape(self) -> Shape:
        """The table's, after the leading axes of a stack from `scan` or `vmap`."""
        return (*self._stack_shape, *self._shape)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The product of `shape`, and not the number of stored elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """The table's type. Inside, sums stay in at least float32 until they are read."""
        return self._dtype

    def todense(self) -> Array:
        """The array that this stands for."""
        if self._stack_shape:
            return jax.vmap(SparseRows.todense)(meshes.replicate(self))
        runs, zeros = runs_of(self), jnp.zeros(self._shape, self._dtype)
        return run_kernels.add_runs(runs, runs.reshard(zeros))

    def rows(self) -> tuple[Array, Array]:
        """The touched rows' ids, rising, and their summed values.

        Both are padded to a length that follows from shapes alone: the ids with the table's height,
        and the values with zeros.
        """
        if self._stack_shape:
            return jax.vmap(SparseRows.rows)(meshes.replicate(self))
        return rows_of(self, None)

    def astype(self, dtype: DTypeLike) -> "SparseRows":
        """The same for a table of another float type. Sums are rounded only when they are read."""
        if self._stack_shape:
            return jax.vmap(functools.partial(SparseRows.astype, dtype=dtype))(self)
        return make(_checked_gradient(self), self._shape, float_type(dtype, "dtype"), self._seed)

    def sum(self, axis: int | None = None) -> "SparseRows":
        """Adds up gradients that `scan` or `vmap` stacked. `axis` must be 0."""
        if axis is None or integer(axis, "axis") != 0 or not self._stack_shape:
            raise ValueError(
                f"{self} can be summed only over a first axis that scan or vmap added, but axis "
                f"is {axis}. For other sums, use rows() or todense()."
            )
        stack = meshes.gather_leading(self, len(self._stack_shape))
        if len(self._stack_shape) > 1:
            return jax.vmap(functools.partial(SparseRows.sum, axis=0), in_axes=1)(stack)
        seed = None if self._seed is None else self._seed.sum(dtype=np.uint32)
        gradient = coo.sum_stacked(jax.vmap(_coo_of)(stack))
        return make(gradient, self._shape, self._dtype, seed)

    def __add__(self, other: Any) -> Any:
        if type(other) is int and other == 0:  # where Python's `sum` starts
            return self
        if not isinstance(other, SparseRows):
            other = float(other) if type(other) is int else other
            other = as_floats(other, "what is added to a SparseRows")
        if other.shape != self.shape:
            raise ValueError(
                f"Cannot add {self} and {describe(other)}: their shapes must be equal, since a "
                "SparseRows does not broadcast. To get an array, use todense()."
            )
        if self._stack_shape:
            return jax.vmap(SparseRows.__add__)(self, other)
        if not isinstance(other, SparseRows):
            return self._added_to(other)
        gradient = coo.sum_parts([_coo_of(self), _coo_of(other)])
        seed = other._seed if self._seed is None else self._seed
        return make(gradient, self._shape, common_type([self._dtype, other._dtype]), seed)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __mul__(self, scalar: ArrayLike) -> "SparseRows":
        factor = self._as_scalar(scalar)
        return self._with_scale(lambda scale: scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SparseRows":
        divisor = self._as_scalar(scalar)
        return self._with_scale(lambda scale: scale / divisor)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} is not an array. To get one, use todense().")

    def __eq__(self, other: object) -> bool:
        """Without the refusal, `a == 0` would be one False where an array gives a mask."""
        if isinstance(other, int | float | np.generic | np.ndarray | Array):
            advice.refuse()
        return self is other

    __hash__ = object.__hash__
    __abs__ = __pow__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = advice.refuse

    def __repr__(self) -> str:
        return f"SparseRows({describe(self)})"

    def tree_flatten(self) -> tuple[Sequence[PyTree], _Static]:
        return self._flatten(callers.wants())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], _Static]:
        children, static = self._flatten(callers.wants())
        return list(zip(_KEYS, children, strict=True)), static

    def _flatten(self, wanted: Wants) -> tuple[Sequence[PyTree], _Static]:
        match wanted:
            case Wants.PRIVATE_LEAVES | Wants.BRANCH:
                is_result = wanted is Wants.BRANCH and isinstance(self._key, Array)
                own = _summed(self) if is_result else self
                return (own._key, own._gradient, own._seed), (own._shape, own._dtype)
            case Wants.ZEROS:
                return (), _zeros_like(self)
            case Wants.FINITENESS:
                return [self.rows()[1]], _OneLeaf()
            case Wants.STRUCTURE:
                return [0], _OneLeaf()
            case Wants.REFUSED:
                advice.refuse()
            case Wants.PATHS:
                raise TypeError(
                    f"{self} has no leaf at its table's path. Use je.tree.map_with_path, or put "
                    "the optimizer inside je.optim.lazy."
                )
        dense = self._as_one_leaf()
        warning = None if isinstance(dense, jax.ShapeDtypeStruct) else self._warning()
        if wanted is Wants.MAP and is_traced(dense):  # A map to labels leaves it as dead code.
            return [dense], _OneLeaf(warning)
        if warning:
            callers.warn(warning)
        return [dense], _OneLeaf()

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[PyTree]) -> PyTree:
        if isinstance(static, SparseRows):
            return static
        if isinstance(static, _OneLeaf):
            if static.warning and not isinstance(children[0], str | int):
                callers.warn(static.warning)
            return children[0]
        self = object.__new__(cls)
        self._key, self._gradient, self._seed = children
        self._shape, self._dtype = static
        self._fused_decay, self._is_zero = None, False
        return self

    @property
    def _stack_shape(self) -> Shape:
        shape: Shape = getattr(self._key, "shape", (1,))
        if shape[-1:] != (1,):
            raise ValueError(
                "vmap can stack a SparseRows only along leading axes. Leave out_axes at 0, or call "
                "todense() first."
            )
        return shape[:-1]

    def _as_one_leaf(self) -> Array | jax.ShapeDtypeStruct:
        if isinstance(self._key, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(self.shape, self._dtype)
        if not isinstance(self._key, Array):  # It holds shardings, say, or other placeholders.
            advice.refuse()
        _require_unrounded(self)
        return self.todense()

    def _warning(self) -> Warning | None:
        if isinstance(self.size, int) and self.size < _LARGE:
            return None
        return advice.DenseGradientWarning(
            f"{self} was made dense for code that takes its leaves for arrays. The result is "
            f"correct, but costs the whole table. A {advice.ADVICE}."
        )

    def _added_to(self, table: Array) -> Array:
        if self._is_zero:
            return jnp.asarray(table)
        if self._fused_decay is not None and self._fused_decay.table is table:
            runs, rate, _ = self._fused_decay
        else:
            runs, rate = runs_for(self, table), None
        table = jnp.asarray(table)
        wide = accumulation_dtype(table.dtype)
        rate = None if rate is None else rate.astype(wide)
        return run_kernels.add_runs(runs.astype(wide), table, rate, self._seed)

    def _as_scalar(self, value: Any) -> Array:
        dtype = getattr(value, "dtype", None)
        real = dtype is not None and is_real(dtype)
        if not (isinstance(value, int | float) or (real and value.shape == ())):
            got = describe(value) if real else type(value).__name__
            raise TypeError(
                f"{self} can be multiplied or divided only by a real scalar, but got {got}. A "
                f"{advice.ADVICE}."
            )
        return jnp.asarray(value, accumulation_dtype(self._dtype))

    def _with_scale(self, change: Callable[[Array], Array]) -> "SparseRows":
        def changed(gradient: Form) -> Form:
            assert gradient.scale is not None  # `make` sees to that.
            return gradient.replace(scale=change(gradient.scale))

        if (fused := self._fused_decay) is not None:
            fused = _FusedDecay(changed(fused.runs), change(fused.rate), fused.table)
        return _changed(self, _gradient=changed(self._gradient), _fused_decay=fused)


def _changed(sparse: SparseRows, **fields: object) -> SparseRows:
    result = object.__new__(SparseRows)
    for name in SparseRows.__slots__:
        setattr(result, name, fields.get(name, getattr(sparse, name)))
    return result


def _require_unrounded(sparse: SparseRows) -> None:
    if sparse._seed is not None:
        raise ValueError(
            f"{sparse} has been through stochastic_rounding, which this code would undo. Put "
            "stochastic_rounding last, outside any wrapper, and map with je.tree.map."
        )


def _summed(sparse: SparseRows) -> SparseRows:
    """The same value with a stored row for each run: one structure for every optimizer's update."""
    _require_unrounded(sparse)
    runs = runs_of(sparse)
    return as_update(with_runs(sparse, runs.with_sums(run_kernels.run_sums(runs))))


def _zeros_like(sparse: SparseRows) -> SparseRows:
    """Touches no row, and has the same structure, so that a `cond` may return either.

    A traced scale stays. It makes a write wait for the table's reads, or XLA would copy the table.
    """
    zeros = jax.tree.map(jnp.zeros_like, sparse)
    if is_traced(scale := sparse._gradient.scale):
        zeros._gradient = zeros._gradient.replace(scale=scale)
    return _changed(zeros, _is_zero=True)


def _checked_gradient(sparse: SparseRows) -> Gradient:
    require_single(sparse)
    return sparse._gradient


def _coo_of(sparse: SparseRows) -> CooGrad:
    gradient = _checked_gradient(sparse)
    return gradient if isinstance(gradient, CooGrad) else coo.of_runs(gradient, sparse._shape[0])


def make(gradient: Gradient, shape: Shape, dtype: DType, seed: Array | None = None) -> SparseRows:
    gradient = gradient.astype(accumulation_dtype(dtype))
    gradient = gradient.scaled(1) if gradient.scale is None else gradient
    sparse = object.__new__(SparseRows)
    sparse._key, sparse._is_zero = advice.new_key(), False
    sparse._gradient, sparse._seed, sparse._fused_decay = gradient, seed, None
    sparse._shape, sparse._dtype = shape, dtype
    return sparse


def of_rows(ids: Array, rows: Array, shape: Shape) -> SparseRows:
    """`from_rows` without its checks. Any id outside the table is padding."""
    return make(coo.of_rows(ids, (ids >= 0) & (ids < shape[0]), rows, shape), shape, rows.dtype)


def require_single(sparse: SparseRows) -> None:
    if sparse._stack_shape:
        raise ValueError(
            f"{sparse} is a stack of gradients from vmap or scan. Add them up with sum(0), or use "
            "them inside vmap."
        )


def runs_of(sparse: SparseRows) -> SortedGrad:
    """Sorts the entries, unless that has been done."""
    gradient = _checked_gradient(sparse)
    return gradient if isinstance(gradient, SortedGrad) else sort(gradient, sparse._shape[0])


def runs_for(sparse: SparseRows, table: Array) -> SortedGrad:
    """The runs, sharded like this table or state.

    A state with one number for each row has no columns, so the gradient's column sharding is kept.
    """
    current, sharding = sparse._gradient.sharding, TableSharding.of(table)
    if (
        current
        and jnp.ndim(table) < len(sparse._shape)
        and current.rows == (sharding.rows if sharding else ())
    ):
        sharding = current
    return _runs_sharded_as(sparse, sharding)


def _runs_sharded_as(sparse: SparseRows, sharding: TableSharding | None) -> SortedGrad:
    if sparse._gradient.sharding == sharding:
        return runs_of(sparse)
    return sort(_coo_of(sparse).sharded_as(sharding), sparse._shape[0])


def rows_of(sparse: SparseRows, sharding: TableSharding | None) -> tuple[Array, Array]:
    """`sparse.rows()`. The values keep the columns of `sharding`, which must not split rows."""
    runs = _runs_sharded_as(sparse, sharding)
    values = run_kernels.run_sums(runs).reshape(runs.rows.size, *sparse._shape[1:])
    return touched_rows.ids(runs, sparse._shape[0]), values.astype(sparse._dtype)


def with_runs(sparse: SparseRows, runs: SortedGrad) -> SparseRows:
    return make(runs, sparse._shape, sparse._dtype, sparse._seed)


def with_read_barrier(sparse: SparseRows, barrier: Array) -> SparseRows:
    """The same value, whose addition to a table waits for a `read_barrier`."""
    return make(
        _checked_gradient(sparse).scaled(barrier), sparse._shape, sparse._dtype, sparse._seed
    )


def sum_over_devices(sparse: SparseRows, axes: meshes.Axes) -> SparseRows:
    return make(
        coo.sum_over_devices(_coo_of(sparse), axes), sparse._shape, sparse._dtype, sparse._seed
    )


def presorted(sparse: SparseRows) -> SparseRows:
    """The same value, sorted, so that its later users need not sort it again."""
    return _changed(sparse, _gradient=runs_of(sparse))


def as_update(sparse: SparseRows) -> SparseRows:
    """The same value, read as float32 if it was float16, which has no steps below 3e-8."""
    return _changed(sparse, _dtype=np.dtype(np.float32)) if sparse._dtype == np.float16 else sparse


def with_seed(sparse: SparseRows, seed: Array) -> SparseRows:
    require_single(sparse)
    return _changed(sparse, _seed=seed)


def with_decay(sparse: SparseRows, table: Array, rate: Scalar) -> SparseRows:
    """Adds `rate` times the table's touched rows.

    The result stores a row for each run. Adding it to that same table takes the fused path instead,
    so `jit` computes those rows only if something else reads them. They come from the old table,
    and the fused write must then wait for them.
    """
    runs = runs_for(sparse, table)
    rate = jnp.asarray(rate, runs.values.dtype)
    sums = run_kernels.run_sums(runs) + rate * touched_rows.get(runs, table, runs.values.dtype)
    rate, sums = wait_if_used(rate, sums)
    stored = with_runs(sparse, runs.with_sums(sums))
    return _changed(stored, _fused_decay=_FusedDecay(runs, rate, table))
