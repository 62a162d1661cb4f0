"""Walks a jaxpr and the programs nested in it. Every pass over a jaxpr builds on this.

`interpret` runs a program on values of any kind: arrays, or facts about them. `nested` describes an
equation that has inner programs, its *bodies*, and can run it with those interpreted. It is the
one place that rebuilds a `jit`, `remat`, `cond`, `scan`, `while` or `shard_map`.
"""

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad
from jax.sharding import NamedSharding

from jax_embag._base import compat, jaxprs
from jax_embag._base.compat import Atom, Program
from jax_embag._base.types import Array, Arrays, PyTree

Value = TypeVar("Value")
Values: TypeAlias = Sequence[PyTree]
# Runs a body on its inputs. It returns the results, and a pytree of *extra* arrays to pass out.
RunBody: TypeAlias = Callable[[Program, Values], tuple[Values, PyTree]]
# An equation's results, and the extra arrays of each of its bodies.
Outcome: TypeAlias = tuple[Values, list[PyTree]]


def interpret(
    program: Program,
    inputs: Sequence[Value],
    step: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[PyTree], Value] = lambda x: x,
) -> list[Value]:
    """Runs the program: `step` computes each equation, and `constant` wraps each constant."""
    jaxpr, consts = compat.open_jaxpr(program)
    initial = [*map(constant, consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], initial, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [constant(x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        with jaxprs.context_of(eqn):
            values.update(zip(eqn.outvars, step(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def contains(primitive: Primitive, params: Mapping[str, object], names: Collection[str]) -> bool:
    """Whether the operation, or one at any depth inside it, has a primitive of these names."""
    inner = (x for jaxpr in compat.inner_jaxprs(params) for x in compat.open_jaxpr(jaxpr)[0].eqns)
    return primitive.name in names or any(contains(x.primitive, x.params, names) for x in inner)


class Flow(enum.Enum):
    """How an operand gets into a body, or how a result gets out of it."""

    PLAIN = enum.auto()  # as it is
    CHOSEN = enum.auto()  # a `cond`'s index, and the results of the branch that it picks
    CARRIED = enum.auto()  # from each iteration of a loop to the next
    STACKED = enum.auto()  # a slice for each iteration
    SHARDED = enum.auto()  # a shard for each device


class Nested:
    """An equation that runs inner programs.

    Attributes:
        bodies: the programs that give its results: one, or a `cond`'s branches.
        first_input: the position of the first operand that the bodies get.
        operand_flows: a `Flow` for each operand.
        result_flows: one for each result. Carried results come first, in their operands' order.
    """

    def __init__(self, eqn: JaxprEqn, flow: Flow = Flow.PLAIN) -> None:
        self.eqn, self.bodies, self.first_input = eqn, compat.inner_jaxprs(eqn.params), 0
        self.operand_flows = [flow] * len(eqn.invars)
        self.result_flows = [flow] * len(eqn.outvars)

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        """Runs the equation, with `run_body` in the place of each inner program.

        A loop's or a `cond`'s `PLAIN` operand may be any object. Others must be pytrees of arrays.
        """
        raise NotImplementedError


class Call(Nested):
    """`jit`, `remat` and other plain calls. The body is inlined, with its shardings and barrier."""

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        params = self.eqn.params
        # Without its barrier, XLA would merge what `remat` recomputes with the forward pass.
        if params.get("differentiated") and params.get("prevent_cse"):
            operands = jax.lax.optimization_barrier(list(operands))
        results, extra = run_body(self.bodies[0], _placed(operands, params.get("in_shardings")))
        return _placed(results, params.get("out_shardings")), [extra]


def _placed(arrays: Arrays, shardings: Sequence[object] | None) -> Arrays:
    """Applies a `jit`'s shardings on automatic axes. Those on explicit axes are in the types."""
    return [
        jax.lax.with_sharding_constraint(x, sharding)
        if isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
        else x
        for x, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]


class Cond(Nested):
    """A `cond`. A branch that is not taken gives zeros for its extra arrays."""

    def __init__(self, eqn: JaxprEqn) -> None:
        super().__init__(eqn, Flow.CHOSEN)
        self.first_input = 1
        self.operand_flows[1:] = [Flow.PLAIN] * (len(eqn.invars) - 1)

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        index, *inputs = operands
        programs, trees, extra_types = [], [], []
        for body in self.bodies:
            function = functools.partial(run_body, body, inputs)
            program, shapes = jax.make_jaxpr(function, return_shape=True)()
            programs.append(program)
            trees.append(compat.flatten(shapes)[1])
            extra_types.append(trees[-1].unflatten(program.out_avals)[1])

        def take(taken: int) -> Outcome:
            extras = jax.tree.map(lambda aval: ad.instantiate_zeros(ad.Zero(aval)), extra_types)
            results, extras[taken] = trees[taken].unflatten(jaxprs.evaluate(programs[taken]))
            return results, extras

        branches = [functools.partial(take, i) for i in range(len(programs))]
        outcome: Outcome
        if platforms := self.eqn.params.get("branches_platforms"):
            pairs = zip(platforms, branches, strict=True)
            by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
            outcome = jax.lax.platform_dependent(**by_name)
        else:
            outcome = jax.lax.switch(index, branches)
        return outcome


class Scan(Nested):
    """A `scan`. The extra arrays of its iterations are stacked."""

    def __init__(self, eqn: JaxprEqn) -> None:
        super().__init__(eqn, Flow.STACKED)
        self.num_consts, self.num_carry = compat.scan_layout(eqn)
        flows = [Flow.PLAIN] * self.num_consts + [Flow.CARRIED] * self.num_carry
        self.operand_flows[: len(flows)] = flows
        self.result_flows[: self.num_carry] = flows[self.num_consts :]

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        consts, others = operands[: self.num_consts], list(operands[self.num_consts :])

        def turn(carry: Values, slices: Values) -> PyTree:
            results, extra = run_body(self.bodies[0], [*consts, *carry, *slices])
            return list(results[: self.num_carry]), (results[self.num_carry :], extra)

        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        first, sliced = others[: self.num_carry], others[self.num_carry :]
        last, (stacked, extra) = jax.lax.scan(turn, first, sliced, **options)
        return [*last, *stacked], [extra]


class While(Nested):
    """A `while`. `run_body` runs the predicate too, and each extra array keeps its maximum."""

    def __init__(self, eqn: JaxprEqn) -> None:
        super().__init__(eqn, Flow.CARRIED)
        self.bodies, self.first_input = [eqn.params["body_jaxpr"]], eqn.params["cond_nconsts"]
        self.num_consts = self.first_input + eqn.params["body_nconsts"]
        self.operand_flows[: self.num_consts] = [Flow.PLAIN] * self.num_consts

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        def decide(carry: Values) -> tuple[Values, PyTree]:
            return run_body(self.eqn.params["cond_jaxpr"], [*operands[: self.first_input], *carry])

        def turn(state: PyTree) -> PyTree:
            goes_on, old, extra = state
            consts = operands[self.first_input : self.num_consts]
            new, of_body = run_body(self.bodies[0], [*consts, *old])
            if goes_on.ndim:  # Under `vmap`, the elements that have finished stay as they are.
                new = jax.tree.map(functools.partial(_select_leading, goes_on), list(new), old)
            (goes_on,), of_predicate = decide(new)
            for more in of_body, of_predicate:
                extra = jax.tree.map(jnp.maximum, extra, more)
            return goes_on, list(new), extra

        first = list(operands[self.num_consts :])
        (goes_on,), extra = decide(first)
        _, last, extra = jax.lax.while_loop(lambda x: jnp.any(x[0]), turn, (goes_on, first, extra))
        return last, [extra]


def _select_leading(mask: Array, new: Array, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, new.ndim)), new, old)


class ShardMap(Nested):
    """A `shard_map`. The extra arrays must be the same on all the devices along `axes`."""

    def __init__(self, eqn: JaxprEqn) -> None:
        super().__init__(eqn, Flow.SHARDED)
        self.axes = compat.manual_axes_of(eqn)

    def run(self, operands: Values, run_body: RunBody) -> Outcome:
        params = self.eqn.params

        def on_device(*shards: Array) -> Outcome:
            results, extra = run_body(self.bodies[0], shards)
            return list(results), [extra]

        outcome: Outcome = jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), jax.P()),
            axis_names=frozenset(self.axes),
            check_vma=params["check_vma"],
        )(*operands)
        return outcome


_KINDS: dict[str, Callable[[JaxprEqn], Nested]] = {
    **dict.fromkeys(compat.CALLS, Call),
    "cond": Cond,
    "scan": Scan,
    "shard_map": ShardMap,
    "while": While,
}


def nested(eqn: JaxprEqn) -> Nested | None:
    """Describes the equation. None if it has no body, or must not be opened, like `custom_vjp`."""
    kind = _KINDS.get(eqn.primitive.name)
    return kind(eqn) if kind else None


def body_of_opaque_call(eqn: JaxprEqn) -> Program | None:
    """For an equation that is not `nested`: a program that it runs on its operands, if any."""
    programs, count = compat.inner_jaxprs(eqn.params), len(eqn.invars)
    return next((x for x in programs if len(compat.open_jaxpr(x)[0].invars) == count), None)
