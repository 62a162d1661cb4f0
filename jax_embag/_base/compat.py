"""The parts of JAX that are private or that change between its releases."""

import functools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import jax
from jax.extend import backend
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType

from jax_embag._base.types import Arrays, ArrayType, Function, PyTree

# The primitives that only run their one inner program on their operands.
CALLS = ("call", "checkpoint", "closed_call", "eval_jaxpr", "jit", "remat2")
# The primitives that only place or name their operands, and give a result for each.
PLACEMENTS = ("device_put", "layout_constraint", "name", "reshard", "sharding_constraint")

# An operand or result of an equation.
Atom: TypeAlias = Var | Literal
# A jaxpr with or without its constants. Later releases have one class for both.
Program: TypeAlias = Jaxpr | ClosedJaxpr


class TreeDef(Protocol):
    """The methods of `jax.tree_util.PyTreeDef`, which ships without types."""

    def unflatten(self, leaves: Iterable[object], /) -> PyTree: ...
    def flatten_up_to(self, tree: PyTree, /) -> list[PyTree]: ...


def define_checkify_rule(primitive: Primitive, checks: Callable[..., None]) -> None:
    """Makes `checkify` run `checks` on the operands of a primitive that returns its first operand.

    The public way, `checkify.debug_check`, leaves an effect in the program, and `jit` dispatches a
    program with effects from Python: 50 to 70 microseconds a call instead of 4, on jax 0.10.2 and
    0.12.1. This way is private and may stop working, so the caller must try it first.
    """
    from jax._src.checkify import error_checks

    def rule(*args: Any, **params: object) -> tuple[object, Arrays]:
        # The arguments before the operands differ between releases, but the last is always the set
        # of enabled errors. They are passed on to checkify's own rule for `jit`.
        start = 1 + next(i for i, x in enumerate(args) if isinstance(x, Set))
        jitted = jax.jit(functools.partial(checks, **params))
        (call,) = jax.make_jaxpr(jitted)(*args[start:]).eqns
        error, _ = error_checks[call.primitive](*args, **call.params)
        return error, [args[start]]

    error_checks[primitive] = rule


def define_dce_rule(primitive: Primitive, rule: Function) -> None:
    """Sets `rule(used_results, eqn)`. From jax 0.12 on, JAX passes a third argument in between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


class ProgramInput(NamedTuple):
    """An argument of the program that is being lowered.

    Attributes:
        holds_ids: whether it has integers that could be ids.
        mesh: the automatic mesh that it is sharded on, if any.
        spec: the mesh axes of each of its axes, or None if they cannot be read.
    """

    shape: tuple[int, ...]
    holds_ids: bool
    mesh: AbstractMesh | None
    spec: tuple[tuple[str, ...], ...] | None


def program_inputs(context: mlir.LoweringRuleContext) -> list[ProgramInput]:
    """Reads the program's arguments from `main`, which JAX declares before it lowers the body."""
    module: Any = context.module_context.module
    main = next(op for op in module.body.operations if str(op.attributes["sym_name"]) == '"main"')
    types = main.type.inputs
    attributes = main.arg_attrs if "arg_attrs" in main.attributes else [{}] * len(types)
    pairs = zip(types, attributes, strict=True)
    return [_program_input(x, attrs) for x, attrs in pairs if isinstance(x, ir.RankedTensorType)]


def _program_input(tensor: Any, attributes: Any) -> ProgramInput:
    shape, element = tuple(tensor.shape), tensor.element_type
    holds_ids = isinstance(element, ir.IntegerType) and element.width > 8
    replicated = ProgramInput(shape, holds_ids, None, ((),) * len(shape))
    if "sdy.sharding" not in attributes:
        return replicated._replace(spec=None) if "mhlo.sharding" in attributes else replicated
    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    spec = tuple(tuple(sdy.AxisRefAttr(axis).name for axis in x.axes) for x in dimensions)
    if not any(spec):
        return replicated
    if isinstance(sharding.mesh_or_ref, ir.FlatSymbolRefAttr):
        return replicated._replace(spec=None)
    axes = [*map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)]
    sizes, names = tuple(x.size for x in axes), tuple(x.name for x in axes)
    mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(axes))
    return ProgramInput(shape, holds_ids, mesh, spec)


def may_call_back(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program can call Python. That needs JAX's CPU back end, and does not export."""
    platforms = jax.config.values["jax_platforms"]
    has_cpu = not platforms or "cpu" in platforms.split(",")
    return has_cpu and not context.module_context.lowering_parameters.for_export


def cuda_devices_in_use() -> list[jax.Device]:
    """This process's CUDA devices, or none if JAX has not started.

    Starting JAX here would make a later `jax.distributed.initialize` fail.
    """
    from jax._src.xla_bridge import backends_are_initialized

    if not backends_are_initialized() or "cuda" not in backend.backends():
        return []
    return list(jax.local_devices(backend="cuda"))


def flatten(
    tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> tuple[list[PyTree], TreeDef]:
    """`jax.tree.flatten`, with a tree definition whose methods the type checker can see."""
    leaves, definition = jax.tree.flatten(tree, is_leaf)
    return leaves, cast(TreeDef, definition)


def broadcast_prefix(
    prefix: PyTree, tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> list[PyTree]:
    """Repeats each leaf of `prefix`, None included, for each leaf of `tree` that lies under it."""
    values, layout = flatten(prefix, is_leaf=lambda node: node is None)
    below = zip(values, layout.flatten_up_to(tree), strict=True)
    return [value for value, subtree in below for _ in jax.tree.leaves(subtree, is_leaf)]


def open_jaxpr(jaxpr: Program) -> tuple[Jaxpr, Arrays]:
    """The jaxpr without its constants, and the constants."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), getattr(jaxpr, "consts", ())


def _body_of_upcoming_call(params: Mapping[str, Any]) -> Program | None:
    """JAX is moving `custom_jvp`, `custom_vjp` and `remat` to objects that share one primitive."""
    call: Any = params.get("_prim")
    if type(call).__name__ not in ("CustomJVPTraced", "CustomVJPTraced", "RematTraced"):
        return None
    return cast(Program, getattr(call, "traced", call).jaxpr)


def inner_jaxprs(params: Mapping[str, Any]) -> list[Program]:
    """The programs that an equation runs, from its parameters. A scatter's combiner is not one."""
    if (body := _body_of_upcoming_call(params)) is not None:
        return [body]
    values = [value for name, value in params.items() if name != "update_jaxpr"]
    flat = [x for value in values for x in (value if isinstance(value, tuple) else [value])]
    return [x for x in flat if isinstance(x, Jaxpr | ClosedJaxpr)]


def is_call(eqn: JaxprEqn) -> bool:
    """Whether the equation only runs its inner program. It may have a derivative of its own."""
    is_upcoming = _body_of_upcoming_call(eqn.params) is not None
    return is_upcoming or eqn.primitive.name in (*CALLS, "custom_jvp_call", "custom_vjp_call")


def type_of_atom(atom: Atom) -> ArrayType:
    return cast(ArrayType, atom.aval)


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes_of(shard_map: JaxprEqn) -> tuple[str, ...]:
    """The mesh axes that the equation maps over, in the mesh's order."""
    axes = shard_map.params.get("newly_manual_axes") or shard_map.params["manual_axes"]
    return tuple(name for name in shard_map.params["mesh"].axis_names if name in axes)


def is_staging() -> bool:
    """Whether operations are being recorded for `jit`, and not run."""
    x: PyTree = jax.lax.iota("int32", 2)
    # The tracers of `vmap` and of differentiation hold an array, or `jit`'s tracer.
    while isinstance(x, jax.core.Tracer) and not hasattr(x, "parent"):
        x = getattr(x, "primal", getattr(x, "val", None))
    return getattr(x, "parent", None) is not None
