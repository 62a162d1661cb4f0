"""What the rewrites of a differentiated program share: how it uses its tables, and running it."""

import collections
import functools
from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_embag._base import compat, jaxprs
from jax_embag._base.compat import Atom, type_of_atom
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._primitives.bag_kernel import BagKernel
from jax_embag._primitives.kernel import KERNELS
from jax_embag._primitives.multi_take import multi_take
from jax_embag._sharding.table_sharding import Role

GATHERS = ("dynamic_slice", "gather")
VIEWS = ("broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient")


class Rewrite:
    """A jaxpr in which a table that is only looked up may arrive with another type than it had.

    A subclass defines `rewrites` and `step`.
    """

    def __init__(self, program: Jaxpr | ClosedJaxpr) -> None:
        self._program, self.jaxpr = program, compat.open_jaxpr(program)[0]
        self.inner = {
            id(eqn): [*map(type(self), compat.inner_jaxprs(eqn))]
            for eqn in self.jaxpr.eqns
            if eqn.primitive.name in ("cond", "scan", *compat.CALLS)
        }

    def rewrites(self, eqn: JaxprEqn) -> bool:
        """Whether the equation changes, even if its operands have the types that they had."""
        raise NotImplementedError

    def step(self, eqn: JaxprEqn, operands: list[Array]) -> Arrays:
        raise NotImplementedError

    @functools.cached_property
    def changes(self) -> bool:
        return any(self.rewrites(eqn) or self._changes_inside(eqn) for eqn in self.jaxpr.eqns)

    def run(self, *inputs: Array) -> Arrays:
        return jaxprs.interpret(self._program, inputs, self.step)

    def rebind(self, eqn: JaxprEqn, operands: Arrays) -> Arrays:
        """Runs an equation. Its inner programs are traced again if they or their inputs changed."""
        inner = self.inner.get(id(eqn))
        if not inner or not (self._changes_inside(eqn) or any(map(differs, eqn.invars, operands))):
            return jaxprs.rebind(eqn, operands)
        if eqn.primitive.name == "cond":
            branches = tuple(x._retraced(eqn.invars[1:], operands[1:]) for x in inner)
            return jaxprs.rebind(eqn, operands, branches=branches)
        name = "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"
        return jaxprs.rebind(eqn, operands, **{name: inner[0]._retraced(eqn.invars, operands)})

    def is_only_looked_up(self, table: Var, scans: int = 0) -> bool:
        """Whether only rows of the table are read, after this many scans have each sliced it."""
        returned = any(table is result for result in self.jaxpr.outvars)
        return not returned and all(self._is_lookup(*use, scans) for use in self._uses[table])

    @functools.cached_property
    def _uses(self) -> dict[Var, list[tuple[JaxprEqn, int]]]:
        uses = collections.defaultdict(list)
        for eqn in self.jaxpr.eqns:
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Var):
                    uses[atom].append((eqn, position))
        return uses

    def _is_lookup(self, eqn: JaxprEqn, position: int, scans: int) -> bool:
        name = eqn.primitive.name
        if name == "optimization_barrier":
            return self.is_only_looked_up(eqn.outvars[position], scans)
        if inner := self.inner.get(id(eqn)):
            position -= name == "cond"
            if name == "scan" and position >= compat.scan_layout(eqn)[0]:
                if not scans or position < sum(compat.scan_layout(eqn)):
                    return False
                scans -= 1
            return all(x.is_only_looked_up(x.jaxpr.invars[position], scans) for x in inner)
        if scans:
            return False
        if is_view(eqn):
            return self.is_only_looked_up(eqn.outvars[0])
        if bag_kernel(eqn):
            table = eqn.params["tree"].unflatten(range(len(eqn.invars)))[1]
            return position in jax.tree.leaves(table)
        if eqn.primitive is multi_take.primitive:
            return position > 0
        return name in GATHERS and position == 0

    def _changes_inside(self, eqn: JaxprEqn) -> bool:
        return any(program.changes for program in self.inner.get(id(eqn), ()))

    def _retraced(self, atoms: Sequence[Atom], operands: Arrays) -> Jaxpr | ClosedJaxpr:
        types = [
            jax.typeof(given) if differs(atom, given) else type_of_atom(inside)
            for atom, given, inside in zip(atoms, operands, self.jaxpr.invars, strict=True)
        ]
        traced = jax.make_jaxpr(self.run)(*types)
        return traced if isinstance(self._program, ClosedJaxpr) else compat.open_jaxpr(traced)[0]


def differs(atom: Atom, given: Array) -> bool:
    """Whether an operand has another shape or element type than it was traced with."""
    traced, now = type_of_atom(atom), jax.typeof(given)
    return (traced.shape, traced.dtype) != (now.shape, now.dtype)


def is_view(eqn: JaxprEqn) -> bool:
    """Whether the result holds the first operand's elements, each once."""
    return eqn.primitive.name in VIEWS and bool(
        type_of_atom(eqn.invars[0]).size == type_of_atom(eqn.outvars[0]).size
    )


def bag_kernel(eqn: JaxprEqn) -> BagKernel[PyTree] | None:
    """The equation's kernel, if it is one on bags that reads a table."""
    kernel = next((x for x in KERNELS if x.primitive is eqn.primitive), None)
    return kernel if isinstance(kernel, BagKernel) and Role.TABLE in kernel.operand_roles else None
