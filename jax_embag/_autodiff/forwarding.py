"""Makes lookups read the table itself, where differentiation has them read a copy.

The gradient of trained weights needs the table, so JAX makes it a result of the `cond` that looks
it up, and stacks that result in a `scan`. XLA copies the table for both. Here the lookups read the
operand that such a result came from, which leaves the result to dead-code elimination.
"""

import functools
from typing import NamedTuple, Self, cast

import jax
from jax.extend.core import JaxprEqn, Var

from jax_embag._autodiff.rewriting import Rewrite, differs, is_view
from jax_embag._base import compat, jaxprs
from jax_embag._base.compat import Atom
from jax_embag._base.types import Array, Arrays, PyTree


class _Copy(NamedTuple):
    """How a value is made from one input of a program, or from one operand of an equation.

    Attributes:
        position: that of the input or operand.
        steps: the views and changes of type that are applied to it.
        scans: how many scans then stack it, once for each iteration.
    """

    position: int
    steps: tuple[JaxprEqn, ...] = ()
    scans: int = 0

    def is_like(self, other: Self) -> bool:
        def described(copy: _Copy) -> object:
            return copy.position, copy.scans, [(x.primitive, x.params) for x in copy.steps]

        return described(self) == described(other)


class Forwarding(Rewrite):
    """A stacked copy is replaced by the one table, so it arrives without its leading axes."""

    def rewrites(self, eqn: JaxprEqn) -> bool:
        return bool(self._forwarded(eqn))

    def step(self, eqn: JaxprEqn, operands: list[Array]) -> Arrays:
        if eqn.primitive.name == "scan" and any(map(differs, eqn.invars, operands)):
            results = self._scan(eqn, operands)
        else:
            results = [*self.rebind(eqn, operands)]
        for k, copy in self._forwarded(eqn).items():
            results[k] = operands[copy.position]
            for step in copy.steps:
                with jaxprs.context_of(step):
                    (results[k],) = jaxprs.rebind(step, [results[k]])
        return results

    def _scan(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        """A scan that gives each iteration the whole of an operand that is no longer stacked."""
        (program,), (num_consts, num_carry) = self.inner[id(eqn)], compat.scan_layout(eqn)
        consts, first = operands[:num_consts], num_consts + num_carry
        pairs = zip(eqn.invars[first:], operands[first:], strict=True)
        stacked = [None if differs(atom, x) else x for atom, x in pairs]

        def body(carry: Arrays, slices: list[Array | None]) -> PyTree:
            rest = [x if y is None else y for x, y in zip(operands[first:], slices, strict=True)]
            results = program.run(*consts, *carry, *rest)
            return results[:num_carry], results[num_carry:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, results = jax.lax.scan(body, operands[num_consts:first], stacked, **options)
        return [*carry, *results]

    def _forwarded(self, eqn: JaxprEqn) -> dict[int, _Copy]:
        """The results that copy an operand and are only looked up, by their positions."""
        results = eqn.outvars if id(eqn) in self.inner else []
        copies = {k: self._copy_of_operand(eqn, k) for k in range(len(results))}
        return {
            k: x for k, x in copies.items() if x and self.is_only_looked_up(results[k], x.scans)
        }

    @functools.cached_property
    def _producers(self) -> dict[Var, tuple[JaxprEqn, int]]:
        return {var: (eqn, k) for eqn in self.jaxpr.eqns for k, var in enumerate(eqn.outvars)}

    def _copy_of_operand(self, eqn: JaxprEqn, k: int) -> _Copy | None:
        name = eqn.primitive.name
        if is_view(eqn) or name in ("convert_element_type", "pvary"):
            return _Copy(0, (eqn,)) if len(eqn.invars) == 1 else None
        inner = cast(list[Forwarding], self.inner.get(id(eqn), []))
        copies = [x._copy_of_input(x.jaxpr.outvars[k]) for x in inner if not x._is_unset(k)]
        if not (copies and (copy := copies[0]) and all(x and x.is_like(copy) for x in copies)):
            return None
        if name == "scan":
            num_consts, num_carry = compat.scan_layout(eqn)
            stacks_a_constant = k >= num_carry and copy.position < num_consts
            return copy._replace(scans=copy.scans + 1) if stacks_a_constant else None
        return copy._replace(position=copy.position + (name == "cond"))

    def _copy_of_input(self, atom: Atom) -> _Copy | None:
        if not isinstance(atom, Var):
            return None
        if atom not in self._producers:
            return _Copy(self.jaxpr.invars.index(atom)) if atom in self.jaxpr.invars else None
        eqn, k = self._producers[atom]
        last = self._copy_of_operand(eqn, k)
        first = last and self._copy_of_input(eqn.invars[last.position])
        if not (first and last) or (first.scans and last.steps):
            return None
        return _Copy(first.position, first.steps + last.steps, first.scans + last.scans)

    def _is_unset(self, k: int) -> bool:
        """Whether result k is the filler that a branch gives for what another branch saves."""
        atom = self.jaxpr.outvars[k]
        while isinstance(atom, Var) and atom in self._producers:
            eqn, _ = self._producers[atom]
            if eqn.primitive.name not in ("broadcast_in_dim", "pvary"):
                return eqn.primitive.name == "empty2"
            atom = eqn.invars[0]
        return False
