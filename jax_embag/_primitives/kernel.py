"""`Kernel`, the one way to declare a kernel. It makes the JAX primitive and registers its rules."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from jax_embag._base import compat
from jax_embag._base.compat import TreeDef
from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, Arrays, ArrayType, DType, Function, PyTree, Shape, Shaped
from jax_embag._ffi import selection
from jax_embag._ffi.platforms import Call
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import (
    Layout,
    UnknownShardingError,
    is_partitioned_by_xla,
    squeezed_shapes,
    warn_of_automatic_mesh,
)

Output = TypeVar("Output", bound=Array | Arrays)
Operand: TypeAlias = Array | None
Operands: TypeAlias = Sequence[PyTree]
Context: TypeAlias = mlir.LoweringRuleContext

KERNELS: "list[Kernel[Any]]" = []


class Result(NamedTuple):
    """The type of one of a kernel's results."""

    shape: Shape
    dtype: DType
    spec: meshes.Spec = ()
    mesh: AbstractMesh | None = None  # by default the first operand's

    @classmethod
    def like(cls, x: Shaped) -> "Result":
        return cls(x.shape, x.dtype, meshes.spec_of(x))


class Kernel(Generic[Output]):
    """A primitive that is called as `kernel(*operands, **params)`.

    Operands are pytrees of arrays, and params are static. A subclass must define `result_types` and
    `reference`. Its derivatives and its `vmap` rule come from the reference by default.

    Attributes:
        handler: the name of the C++ and CUDA handlers; by default the kernel's name.
        has_native: whether there are such handlers.
        cpu_only: whether only the CPU has a handler. A GPU then runs the reference.
        native_on_automatic_mesh: False if XLA shards the reference well by itself.
        calls_back: whether the reference calls Python. It does so only if given `may_call_back`.
        multiple_results: whether a call gives a list of arrays, and not one array.
        num_constant_operands: how many of the first operands are never differentiated.
    """

    has_native: ClassVar[bool] = True
    cpu_only: ClassVar[bool] = False
    native_on_automatic_mesh: ClassVar[bool] = True
    calls_back: ClassVar[bool] = False
    multiple_results: ClassVar[bool] = False
    num_constant_operands: ClassVar[int] = 0

    def __init__(self, name: str, handler: str | None = None) -> None:
        self.name, self.handler = name, handler or name
        self.primitive = primitive = Primitive(f"jax_embag_{name}")
        primitive.multiple_results = True
        primitive.def_impl(
            lambda *xs, **params: _run_eagerly(primitive, tuple(params.items()), *xs)
        )
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        for platform in (None, "cpu", "cuda", "rocm"):
            rule = functools.partial(self._lower, platform)
            mlir.register_lowering(primitive, rule, platform, cacheable=not self.calls_back)
        KERNELS.append(self)

    def __call__(self, *operands: PyTree, **params: Any) -> Output:
        leaves, tree = compat.flatten(self.prepare(operands))
        return self.as_output(self.primitive.bind(*leaves, tree=tree, **params))

    def as_output(self, arrays: Arrays) -> Output:
        return cast(Output, list(arrays) if self.multiple_results else arrays[0])

    def with_custom_vjp(self, backward: Function, forward: Function | None = None) -> Self:
        """Returns a *twin* of the kernel, which becomes a `jax.custom_vjp` when differentiated.

        `backward(saved, cotangent)` gives the cotangents of all the operands but the first.
        `forward(*operands, **params)` gives the result and `saved`, which defaults to the operands.

        A plain `custom_vjp` would have its backward pass batched, so `grad(vmap(f))` would build a
        shared table's gradient for each element. The twin's `vmap` rule merges the elements first.
        """
        saving = forward or (lambda *operands, **params: (self(*operands, **params), operands))

        def jvp(primals: Operands, tangents: Operands, **params: object) -> PyTree:
            if not twin.uses_custom_vjp(tangents):
                return Kernel.jvp(twin, primals, tangents, **params)
            function = jax.custom_vjp(lambda *operands: self(*operands, **params))
            function.defvjp(
                functools.partial(saving, **params), lambda *args: (None, *backward(*args))
            )
            return _jvp_of_nonzero(
                functools.partial(function, primals[0]), primals[1:], tangents[1:]
            )

        twin = type(self)(f"{self.name}_with_vjp", self.handler)
        vars(twin)["jvp"] = jvp
        return twin

    # What a subclass defines, in the order in which JAX uses it.

    def prepare(self, operands: Operands) -> Operands:
        """Changes the operands before they are bound."""
        leaves, tree = compat.flatten(tuple(operands))
        return cast(Operands, tree.unflatten(meshes.vary_together(leaves)))

    def result_types(self, *operands: Any, **params: Any) -> list[Result]:
        """The type of each result. The operands may be abstract types in place of arrays."""
        raise NotImplementedError

    def reference(self, *operands: Any, **params: Any) -> Output:
        """The kernel in pure JAX. It defines the result, and serves platforms without kernels."""
        raise NotImplementedError

    def jvp(self, primals: Operands, tangents: Operands, /, *_: Any, **params: Any) -> PyTree:
        """Gives the results and their tangents. None, or a missing tangent, stands for zeros."""
        return _jvp_of_nonzero(functools.partial(self._in_pure_jax, **params), primals, tangents)

    def uses_custom_vjp(self, tangents: Operands) -> bool:
        """Whether, for these tangents, the twin from `with_custom_vjp` uses its `backward`."""
        return True

    def transpose(self, cotangent: Output, /, *operands: Any, **params: Any) -> Arrays:
        """Gives the cotangents of the operands that are `ad.UndefinedPrimal`, in their order."""
        leaves, tree = compat.flatten(operands, ad.is_undefined_primal)
        unknown = [x.aval if ad.is_undefined_primal(x) else None for x in leaves]
        linear = _on_leaves(functools.partial(self._in_pure_jax, **params), leaves, tree)
        return jax.tree.leaves(jax.linear_transpose(linear, *unknown)(cotangent))

    def batch(self, operands: Operands, axes: Operands, /, *_: Any, **params: Any) -> PyTree:
        """The `vmap` rule. It gives the results, and the axis along which they are batched."""
        return jax.vmap(functools.partial(self._in_pure_jax, **params), axes)(*operands), 0

    def partition(self, run: Function, layout: Layout, /, *operands: Any, **params: Any) -> Output:
        """Splits the call over the layout's mesh. `run` is the kernel for one device.

        This runs during lowering, so differentiation, `vmap` and `sparse_grad` see one primitive on
        unsplit arrays. By default the operands are replicated, and each device makes the same call.
        """
        # On explicit axes the types already say "replicated". On automatic ones, XLA must be told.
        mesh = layout.mesh if layout.is_guessed else None
        specs = [()] * len(operands), [()] * len(self.result_types(*operands, **params))
        on_device = functools.partial(run, **params)
        return self.as_output(meshes.map_shards(on_device, mesh, operands, *specs))

    def native(self, call: Call, /, *operands: Any, **params: Any) -> Arrays:
        """Calls the handler. By default it gets the operands as they are, and no attributes."""
        return call(*operands)

    # JAX's rules, which see the operands as a flat list of arrays and the parameter `tree`.

    def _in_pure_jax(self, *operands: PyTree, **params: object) -> Output:
        return self.partition(self.reference, Layout.of(operands), *operands, **params)

    def _abstract_eval(self, *types: ArrayType, tree: TreeDef, **params: object) -> list[ArrayType]:
        results = self.result_types(*tree.unflatten(types), **params)
        return [meshes.result_type(types[0], *result) for result in results]

    def _jvp(self, leaves: Arrays, dots: Operands, *, tree: TreeDef, **params: object) -> PyTree:
        primals = tree.unflatten(leaves)
        tangents = tree.unflatten(None if type(dot) is ad.Zero else dot for dot in dots)
        if jax.tree.leaves(tangents[self.num_constant_operands :]):
            output, output_dots = self.jvp(primals, tangents, **params)
        else:
            output, output_dots = self(*primals, **params), None
        results = jax.tree.leaves(output)
        pairs = itertools.zip_longest(results, jax.tree.leaves(output_dots, lambda x: x is None))
        return results, [_zero_tangent(x) if dot is None else dot for x, dot in pairs]

    def _transpose(self, cts: Operands, *leaves: object, tree: TreeDef, **params: object) -> PyTree:
        if all(type(x) is ad.Zero for x in cts):
            return [None] * len(leaves)
        cotangent = self.as_output([*map(ad.instantiate_zeros, cts)])
        found = iter(self.transpose(cotangent, *tree.unflatten(leaves), **params))
        return [next(found) if ad.is_undefined_primal(x) else None for x in leaves]

    def _batch(
        self, _: object, leaves: Arrays, axes: Operands, *, tree: TreeDef, **params: object
    ) -> PyTree:
        if all(axis is None for axis in axes):
            output, axis = self.primitive.bind(*leaves, tree=tree, **params), None
        else:
            output, axis = self.batch(tree.unflatten(leaves), tree.unflatten(axes), **params)
        results = jax.tree.leaves(output)
        return results, [axis] * len(results)

    def _lower(
        self, name: str | None, context: Context, *values: PyTree, tree: TreeDef, **params: object
    ) -> PyTree:
        if self.calls_back:
            params["may_call_back"] = compat.may_call_back(context)
        automatic = is_partitioned_by_xla(context)
        use_native = self.has_native and (self.native_on_automatic_mesh or not automatic)
        platform = selection.kernels_for(name) if use_native else None
        if platform and self.cpu_only and self.handler not in platform.handlers:
            platform = None

        def run(*operands: PyTree, **params: object) -> Output:
            if platform is None:
                return self.reference(*operands, **params)
            results = self.result_types(*operands, **params)
            call = Call(platform, self.handler, results, squeezed_shapes(context))
            return self.as_output(self.native(call, *operands, **params))

        def split(*operands: PyTree) -> Output:
            try:
                layout = Layout.guess(context) if automatic and platform else Layout.of(operands)
                return self.partition(run, layout, *operands, **params)
            except UnknownShardingError as error:
                # XLA cannot shard a custom call, and would gather a sharded table for it.
                warn_of_automatic_mesh(str(error))
                return self._in_pure_jax(*operands, **params)

        def flat(*leaves: Array) -> Arrays:
            return jax.tree.leaves(split(*tree.unflatten(leaves)))

        # Lowering may come after the end of the `jax.enable_x64` block that the call was made in.
        types = cast(list[ArrayType], [*context.avals_in, *context.avals_out])
        wide = any(x.dtype.itemsize == 8 for x in types)
        with jax.enable_x64(True) if wide else contextlib.nullcontext():
            return mlir.lower_fun(flat, multiple_results=True)(context, *values)


@always_jit(0, 1)
def _run_eagerly(primitive: Primitive, params: PyTree, *leaves: Array) -> Arrays:
    return cast(Arrays, primitive.bind(*leaves, **dict(params)))


def _zero_tangent(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _on_leaves(function: Function, leaves: Arrays, tree: TreeDef) -> Function:
    """`function` on flat arguments. An argument of None stands for the leaf at its position."""

    def call(*arguments: Array | None) -> PyTree:
        pairs = zip(leaves, arguments, strict=True)
        return function(*tree.unflatten(leaf if x is None else x for leaf, x in pairs))

    return call


def _jvp_of_nonzero(function: Function, primals: Operands, tangents: Operands) -> PyTree:
    """`jax.jvp`, with None for a tangent of zeros, so that no table of zeros is ever built."""
    leaves, tree = compat.flatten(tuple(primals))
    dots = tree.flatten_up_to(tuple(tangents))
    perturbed = [None if dot is None else x for x, dot in zip(leaves, dots, strict=True)]
    return jax.jvp(_on_leaves(function, leaves, tree), perturbed, dots)


def batch_to_front(operands: Operands, axes: Operands) -> Operands:
    """Moves each array's batch axis to the front, or adds one there."""
    sizes = jax.tree.map(lambda x, axis: None if axis is None else x.shape[axis], operands, axes)
    size = jax.tree.leaves(sizes)[0]

    def move(x: Array, axis: int | None) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    return cast(Operands, jax.tree.map(move, operands, axes))
