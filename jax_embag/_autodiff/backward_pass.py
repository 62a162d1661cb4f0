"""Runs a backward pass, and collects the sparse terms of the wanted results beside it.

The dense results are computed too. Dead-code elimination then removes those that nothing needs.
"""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jax_embag._autodiff import transposed_lookups
from jax_embag._autodiff.gradient_terms import SUMS_OVER_DEVICES, GradientTerms, Program
from jax_embag._base import compat, jaxprs
from jax_embag._base.compat import Atom
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._formats.gradients import CooGrad
from jax_embag._primitives.multi_take import multi_take_transpose
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import coo

# The sparse terms of each wanted result. Terms that are the program's inputs are left out.
Found = dict[int, list[CooGrad]]
Outcome = tuple[Arrays, Found]


def evaluate(program: Program, wanted: Sequence[int], *inputs: Array) -> Outcome:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atoms: Sequence[Atom]) -> list[Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    sites = collections.defaultdict(set)

    def need(terms: GradientTerms) -> None:
        for equation, result in terms.sites:
            sites[equation].add(result)
            if jaxpr.eqns[equation].primitive.name in SUMS_OVER_DEVICES:
                need(program.operand(equation, result))

    found: dict[int, Found] = {}

    def parts_of(terms: GradientTerms) -> list[CooGrad]:
        return [
            part if times == 1 else part.scaled(times)
            for (equation, result), times in sorted(terms.sites.items())
            for part in found[equation][result]
        ]

    for k in wanted:
        need(program.result(k))
    for i, eqn in enumerate(jaxpr.eqns):
        with jaxprs.context_of(eqn):
            own, operands = sorted(sites.get(i, ())), read(eqn.invars)
            if eqn.primitive.name in SUMS_OVER_DEVICES:
                results = jaxprs.rebind(eqn, operands)
                found[i] = {
                    k: [_of_all_devices(parts_of(program.operand(i, k)), eqn.params["axes"])]
                    for k in own
                }
            elif own:
                rule = _RULES.get(eqn.primitive.name, _lookup)
                results, found[i] = rule(eqn, program.inner(i), own, operands)
            else:
                results = jaxprs.rebind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))

    def on_mesh_of(k: int) -> PyTree:
        """Result k's terms. Indexing with `out_sharding` leaves them on a copy of its mesh."""
        mesh = meshes.explicit_mesh([compat.type_of_atom(jaxpr.outvars[k])])

        def move(x: Array) -> Array:
            placed = not jax.typeof(x).sharding.mesh.empty
            return meshes.reshard(x, mesh, meshes.spec_of(x)) if placed else x

        return jax.tree.map(move, parts_of(program.result(k)))

    return read(jaxpr.outvars), {k: on_mesh_of(k) for k in wanted}


def _of_all_devices(parts: list[CooGrad], axes: meshes.Axes) -> CooGrad:
    return coo.sum_over_devices(coo.sum_parts(parts), axes)


def _lookup(eqn: JaxprEqn, _: list[Program], wanted: list[int], operands: Arrays) -> Outcome:
    lookup = transposed_lookups.recognise(eqn)
    assert lookup is not None
    parts = lookup.read(*map(jnp.asarray, operands))
    if eqn.primitive is multi_take_transpose.primitive:
        # With one call for all the tables, one dense gradient in use would keep the others alive.
        results = multi_take_transpose.reference(*operands, shapes=eqn.params["shapes"])
    else:
        results = jaxprs.rebind(eqn, operands)
    return results, {k: [parts[k]] for k in wanted}


def _call(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Arrays) -> Outcome:
    # Without its barrier, XLA would merge what `remat` recomputes with the forward pass.
    if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
        operands = jax.lax.optimization_barrier(list(operands))
    return evaluate(inner[0], wanted, *operands)


def _scan(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Arrays) -> Outcome:
    results, found = jaxprs.scan_like(eqn, lambda xs: evaluate(inner[0], wanted, *xs), operands)
    return results, {k: [*map(coo.sum_stacked, parts)] for k, parts in found.items()}


def _cond(_: JaxprEqn, inner: list[Program], wanted: list[int], operands: Arrays) -> Outcome:
    index, *inputs = operands
    runs = [functools.partial(evaluate, branch, wanted, *inputs) for branch in inner]
    types = [jax.eval_shape(run)[1] for run in runs]

    def take(taken: int) -> PyTree:
        """Branches must have equal types, so each also gives zeros for the others' entries."""
        results, own = runs[taken]()
        zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        return results, [own if i == taken else zeros(found) for i, found in enumerate(types)]

    results, found = jax.lax.switch(index, [functools.partial(take, i) for i in range(len(inner))])
    return results, {k: [part for branch in found for part in branch[k]] for k in wanted}


def _shard_map(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Arrays) -> Outcome:
    specs = eqn.params["out_specs"]

    def body(*shards: Array) -> PyTree:
        results, found = evaluate(inner[0], wanted, *shards)
        for k in wanted:
            if axes := tuple(jax.tree.leaves(tuple(specs[k])[:1])):  # Each has some of the rows.
                moved = [coo.from_shard(x, axes, results[k].shape[0]) for x in found[k]]
                found[k] = [_of_all_devices(moved, axes)]
        return tuple(results), found

    outcome: Outcome = compat.shard_map_like(eqn, body, (tuple(specs), jax.P()))(*operands)
    return outcome


_RULES = {"scan": _scan, "cond": _cond, "shard_map": _shard_map} | dict.fromkeys(
    compat.CALLS, _call
)
