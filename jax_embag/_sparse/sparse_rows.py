"""`SparseRows`, and the functions that build one or read its private fields.

No other module touches those fields.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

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
    Shape,
)
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.gradients import CooGrad, Gradient, SortedGrad
from jax_embag._primitives import run_kernels
from jax_embag._primitives.check_ids import reporting_bad_ids
from jax_embag._primitives.sort import sort
from jax_embag._primitives.step_entries import step_table
from jax_embag._primitives.step_kernel import Step
from jax_embag._primitives.step_rule import IDENTITY
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding
from jax_embag._sparse import advice, callers, coo, dense_leaf, touched_rows
from jax_embag._sparse.callers import Wants
from jax_embag._sparse.dense_leaf import OneLeaf
from jax_embag._sparse.recipe import Recipe
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_floats, as_integers, describe, is_traced
from jax_embag._validation.scalars import float_type, integer

_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("_key", "_gradient", "_seed")))
# What `tree_flatten` hands to `tree_unflatten`. It is the table's shape and type if the private
# leaves were given out, and the finished result if no leaf was.
_Static: TypeAlias = "tuple[Shape, DType] | OneLeaf | SparseRows"


@jax.tree_util.register_pytree_with_keys_class
class SparseRows(metaclass=advice.Advising):
    """An array that is zero outside the rows that it touches: a table's gradient, or its update.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. Other code that flattens it, such
    as `jax.tree.map`, gets `todense()` or an error. To keep it sparse, map over gradients with
    `jax_embag.tree.map`, and use its operators: `a + b`, `a - b`, `-a`, `scalar * a`, `a / scalar`,
    and `table + a`, which has the table's type and works in place if the table is donated. The
    operators do not broadcast. A `SparseRows` is not meant to be saved in a checkpoint.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> a = je.SparseRows.from_rows([2, 0, 2], [[1.0], [2.0], [3.0]], (4, 1))
        >>> print((jnp.ones((4, 1)) + 2 * a).ravel())
        [5. 1. 9. 1.]
    """

    __slots__ = ("_dtype", "_gradient", "_is_zero", "_key", "_recipe", "_seed", "_shape")
    __array_ufunc__ = None  # Makes NumPy hand `array + sparse` to `__radd__`.

    _key: Array  # Makes arithmetic on the leaves raise; see `advice.new_key`.
    _gradient: Gradient
    _seed: Array | None  # If set, `table + update` rounds stochastically with this seed.
    _shape: Shape
    _dtype: DType
    # Lets `table + update` take the optimizer's whole step in one kernel. It is not part of the
    # pytree, because a leaf that held the table or the state would make `jit` copy it.
    _recipe: Recipe | None
    _is_zero: bool  # Lets `table + update` skip a frozen table. It is not in the pytree either.

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("To make a SparseRows, use SparseRows.from_rows or sparse_grad.")

    @classmethod
    def from_rows(
        cls, indices: ArrayInput, values: ArrayInput, shape: Sequence[int]
    ) -> "SparseRows":
        """Makes zeros of `shape`, with `values[i]` added to row `indices[i]`.

        Args:
            indices: ids of any shape, which may repeat. The id `shape[0]` is padding, as in
                `rows()`. Any other id outside the table raises if it is known, and is printed on
                stderr and left out if it is traced.
            values: floats, `[*indices.shape, *shape[1:]]`.
            shape: the table's shape.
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
        """The table's shape, preceded by any axes along which `scan` or `vmap` stacked it."""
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
        """The table's type. The values are held in at least float32 until they are read."""
        return self._dtype

    def todense(self) -> Array:
        """Returns the dense array, which is as large as the table."""
        if self._stack_shape:
            return jax.vmap(SparseRows.todense)(meshes.replicate(self))
        runs, zeros = runs_of(self), jnp.zeros(self._shape, self._dtype)
        return run_kernels.add_runs(runs, runs.reshard(zeros))

    def rows(self) -> tuple[Array, Array]:
        """Returns the ids of the touched rows in ascending order, and each row's summed values.

        Both are padded to a length that follows from shapes alone: the ids with the table's height,
        and the values with zeros.
        """
        if self._stack_shape:
            return jax.vmap(SparseRows.rows)(meshes.replicate(self))
        runs = runs_sharded_as(self, None)
        values = run_kernels.run_sums(runs).reshape(runs.rows.size, *self._shape[1:])
        return touched_rows.ids(runs, self._shape[0]), values.astype(self._dtype)

    def astype(self, dtype: DTypeLike) -> "SparseRows":
        """Changes `dtype` to another float type. Values are rounded to it when they are read."""
        if self._stack_shape:
            return jax.vmap(functools.partial(SparseRows.astype, dtype=dtype))(self)
        return make(gradient_of(self), self._shape, float_type(dtype, "dtype"), self._seed)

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
        gradient = coo.sum_stacked(jax.vmap(coo_of)(stack))
        return make(gradient, self._shape, self._dtype, seed)

    def __add__(self, other: Any) -> Any:
        if type(other) is int and other == 0:  # Python's `sum` starts from 0.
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
        gradient = coo.sum_parts([coo_of(self), coo_of(other)])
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
        """Refuses `a == 0`, which would give a single False where the caller expects a mask."""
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
            case Wants.BRANCH if isinstance(self._key, Array):
                return _summed(self)._flatten(Wants.PRIVATE_LEAVES)
            case Wants.PRIVATE_LEAVES | Wants.BRANCH:
                return (self._key, self._read(), self._seed), (self._shape, self._dtype)
            case Wants.ZEROS:
                return (), _zeros_like(self)
            case Wants.FINITENESS:
                return [self.rows()[1]], OneLeaf()
            case Wants.STRUCTURE:
                return [0], OneLeaf()
            case Wants.REFUSED:
                advice.refuse()
            case Wants.PATHS:
                raise TypeError(
                    f"{self} has no leaf at its table's path. Use je.tree.map_with_path, or put "
                    "the optimizer inside je.optim.lazy."
                )
        if isinstance(self._key, jax.ShapeDtypeStruct):
            return [jax.ShapeDtypeStruct(self.shape, self._dtype)], OneLeaf()
        if not isinstance(self._key, Array):  # The leaves are placeholders, such as shardings.
            advice.refuse()
        _require_unrounded(self)
        return dense_leaf.flatten(self.todense(), repr(self), for_map=wanted is Wants.MAP)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[PyTree]) -> PyTree:
        if isinstance(static, SparseRows):
            return static
        if isinstance(static, OneLeaf):
            return static.unflatten(children[0])
        self = object.__new__(cls)
        self._key, self._gradient, self._seed = children
        self._shape, self._dtype = static
        self._recipe = None
        self._is_zero = False
        return self

    @property
    def _stack_shape(self) -> Shape:
        """The axes that `scan` or `vmap` have added, which come before the key's axis of 1."""
        shape: Shape = getattr(self._key, "shape", (1,))
        if shape[-1:] != (1,):
            raise ValueError(
                "vmap can stack a SparseRows only along leading axes. Leave out_axes at 0, or call "
                "todense() first."
            )
        return shape[:-1]

    def _added_to(self, table: Array) -> Array:
        if self._is_zero:
            return jnp.asarray(table)
        # Ask first, because the plain addition below is a read. The recipe then replaces just that.
        recipe = self._recipe if self._recipe and self._recipe.can_write(table) else None
        table = jnp.asarray(table)
        is_placed = self._gradient.sharding == TableSharding.of(table)
        gradient = self._read() if is_placed else runs_for(self, table)
        gradient = gradient.astype(accumulation_dtype(table.dtype))
        (result,) = step_table(gradient, Step(table=table, seed=self._seed), IDENTITY)
        if recipe:
            recipe.write(table, self._seed, result)
        return result

    def _read(self) -> Gradient:
        """Returns the entries. An update that is read is not fused with its addition to a table."""
        if self._recipe:
            self._recipe.call.keep()
        return self._gradient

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
        """Applies `change` to the scalar that multiplies all the values. No row is read."""

        assert self._gradient.scale is not None  # `make` gives every gradient a scale.
        gradient = self._gradient.replace(scale=change(self._gradient.scale))
        return _changed(
            self, _gradient=gradient, _recipe=self._recipe and self._recipe.scaled(change)
        )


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
    """Returns the same value, stored as one summed row for each run.

    The branches of a `cond` must return equal pytree structures, and every update has this form.
    """
    _require_unrounded(sparse)
    runs = runs_of(sparse)
    return as_update(with_gradient(sparse, runs.with_sums(run_kernels.run_sums(runs))))


def _zeros_like(sparse: SparseRows) -> SparseRows:
    """Returns zeros with the pytree structure of `sparse`, so that a `cond` may return either.

    A traced scale is kept, because it makes the write into the table wait for the table's reads.
    Without that order, XLA would copy the table.
    """
    zeros = jax.tree.map(jnp.zeros_like, sparse)
    if is_traced(scale := sparse._gradient.scale):
        zeros._gradient = zeros._gradient.replace(scale=scale)
    return _changed(zeros, _is_zero=True)


def make(gradient: Gradient, shape: Shape, dtype: DType, seed: Array | None = None) -> SparseRows:
    gradient = gradient.astype(accumulation_dtype(dtype))
    if gradient.scale is None:
        gradient = gradient.scaled(1)
    children = advice.new_key(), gradient, seed
    sparse: SparseRows = SparseRows.tree_unflatten((shape, dtype), children)
    return sparse


def of_rows(ids: Array, rows: Array, shape: Shape) -> SparseRows:
    """`from_rows` without its checks. Any id outside the table is padding."""
    return make(coo.of_rows(ids, (ids >= 0) & (ids < shape[0]), rows, shape), shape, rows.dtype)


def _require_single(sparse: SparseRows) -> None:
    if sparse._stack_shape:
        raise ValueError(
            f"{sparse} is a stack of gradients from vmap or scan. Add them up with sum(0), or use "
            "them inside vmap."
        )


def gradient_of(sparse: SparseRows) -> Gradient:
    """Returns the entries. Like all that builds on it, this counts as a read: see `recipe.py`."""
    _require_single(sparse)
    return sparse._read()


def coo_of(sparse: SparseRows) -> CooGrad:
    gradient = gradient_of(sparse)
    return gradient if isinstance(gradient, CooGrad) else coo.of_runs(gradient, sparse._shape[0])


def runs_of(sparse: SparseRows) -> SortedGrad:
    """Returns the entries sorted by row. It sorts them only if they are not sorted yet."""
    gradient = gradient_of(sparse)
    return gradient if isinstance(gradient, SortedGrad) else sort(gradient, sparse._shape[0])


def runs_for(sparse: SparseRows, table: Array) -> SortedGrad:
    """Returns the runs, sharded like `table`, which is a parameter or its optimizer state.

    A state with one number for each row has no columns, so the gradient's column sharding is kept.
    """
    current, wanted = sparse._gradient.sharding, TableSharding.of(table)
    has_no_columns = jnp.ndim(table) < len(sparse._shape)
    if current and has_no_columns and current.rows == (wanted.rows if wanted else ()):
        return runs_of(sparse)
    return runs_sharded_as(sparse, wanted)


def runs_sharded_as(sparse: SparseRows, sharding: TableSharding | None) -> SortedGrad:
    if sparse._gradient.sharding == sharding:
        return runs_of(sparse)
    return sort(coo_of(sparse).sharded_as(sharding), sparse._shape[0])


def with_gradient(sparse: SparseRows, runs: Gradient) -> SparseRows:
    """Returns a `SparseRows` for the same table that holds other entries, sorted or not."""
    return make(runs, sparse._shape, sparse._dtype, sparse._seed)


def presorted(sparse: SparseRows) -> SparseRows:
    """Returns the same value with its entries sorted, so that later readers share one sort."""
    return _changed(sparse, _gradient=runs_of(sparse), _recipe=None)


def as_update(sparse: SparseRows) -> SparseRows:
    """Changes a `dtype` of float16 to float32, because float16 rounds steps below 3e-8 to zero."""
    return _changed(sparse, _dtype=np.dtype(np.float32)) if sparse._dtype == np.float16 else sparse


def with_seed(sparse: SparseRows, seed: Array) -> SparseRows:
    """Returns the same value, which rounds stochastically when it is added to a 16-bit table."""
    _require_single(sparse)
    return _changed(sparse, _seed=seed)


def with_recipe(sparse: SparseRows, recipe: Recipe | None) -> SparseRows:
    """Returns the same value with another account of how it was made, or with none."""
    return _changed(sparse, _recipe=recipe)


def source_of(sparse: SparseRows) -> Gradient | None:
    """The gradient whose rows an update touches, or None for zeros. This is not a read of it."""
    if sparse._is_zero:
        return None
    return sparse._recipe.call.gradient if sparse._recipe else sparse._gradient


def recipe_of(sparse: SparseRows) -> Recipe | None:
    return sparse._recipe
