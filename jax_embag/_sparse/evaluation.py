"""Runs a backward pass, and collects the entries of chosen results beside it.

The dense results are computed too. Dead-code elimination then removes those that nothing needs.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jax_embag import _compat, _mesh
from jax_embag._backends.factors import Entries
from jax_embag._primitives import fields
from jax_embag._sparse import entries, lookups
from jax_embag._sparse.analysis import SUMS_OVER_DEVICES, Makeup, Program

Values = Sequence[Any]
# By result. The entries that a result takes over from the program's inputs are left out.
Found = dict[int, list[Entries]]


def evaluate(program: Program, wanted: Sequence[int], *inputs: Any) -> tuple[Values, Found]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    sites = collections.defaultdict(set)

    def need(makeup: Makeup) -> None:
        for equation, result in makeup.sites:
            sites[equation].add(result)
            if jaxpr.eqns[equation].primitive.name in SUMS_OVER_DEVICES:
                need(program.operand(equation, result))

    found: dict[int, Found] = {}

    def parts_of(makeup: Makeup) -> list[Entries]:
        return [
            part if times == 1 else part.scaled(times)
            for (equation, result), times in sorted(makeup.sites.items())
            for part in found[equation][result]
        ]

    for k in wanted:
        need(program.result(k))
    for i, eqn in enumerate(jaxpr.eqns):
        with _compat.context_of(eqn):
            if i in sites and eqn.primitive.name not in SUMS_OVER_DEVICES:
                rule = _RULES.get(eqn.primitive.name, _lookup)
                results, found[i] = rule(eqn, program.inner(i), sorted(sites[i]), read(eqn.invars))
            else:
                results = _compat.rebind(eqn, read(eqn.invars))
                found[i] = {
                    k: [_of_all_devices(parts_of(program.operand(i, k)), eqn.params["axes"])]
                    for k in sorted(sites.get(i, ()))
                }
        values.update(zip(eqn.outvars, results, strict=True))

    def on_mesh_of(k: int) -> Any:
        """Indexing with `out_sharding` runs on a twin of the mesh, whose axes are automatic."""
        mesh = _mesh.explicit_mesh([jaxpr.outvars[k].aval])
        return jax.tree.map(
            lambda x: x if jax.typeof(x).sharding.mesh.empty else _mesh.placed(x, mesh),
            parts_of(program.result(k)),
        )

    return read(jaxpr.outvars), {k: on_mesh_of(k) for k in wanted}


def _of_all_devices(parts: list[Entries], axes: Any) -> Entries:
    """Their sum over the devices along `axes`, which exchange ids and cotangents for it."""

    def gather(x: jax.Array) -> Any:
        x, _ = _compat.vary_together([x, jax.lax.axis_index(tuple(axes))])
        return jax.lax.all_gather(x, tuple(axes), to="invarying")

    return entries.unstack(jax.tree.map(gather, entries.join(parts)))


def _lookup(eqn: JaxprEqn, _: Any, wanted: list[int], operands: Values) -> tuple[Values, Found]:
    lookup = lookups.recognise(eqn)
    assert lookup is not None
    # Devices exchange ids and cotangents here. A dense operand is never read, and so not moved.
    parts = lookup.read(*_mesh.whole([*map(jnp.asarray, operands)]))
    if eqn.primitive is fields.take_transpose.primitive:
        # As one call, a single dense gradient would keep all of them alive.
        results = fields.transpose_each(*operands, **eqn.params)
    else:
        results = _compat.rebind(eqn, operands)
    return results, {k: [parts[k]] for k in wanted}


def _call(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Values) -> Any:
    # Without its barrier, XLA would merge what `remat` recomputes with the forward pass.
    if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
        operands = jax.lax.optimization_barrier(list(operands))
    return evaluate(inner[0], wanted, *operands)


def _scan(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Values) -> Any:
    num_consts, num_carry = _compat.scan_layout(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]

    def body(carry: Values, slices: Values) -> Any:
        results, found = evaluate(inner[0], wanted, *consts, *carry, *slices)
        return results[:num_carry], (results[num_carry:], found)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (stacked, found) = jax.lax.scan(body, rest[:num_carry], rest[num_carry:], **options)
    return [*carry, *stacked], {k: [*map(entries.unstack, parts)] for k, parts in found.items()}


def _cond(_: JaxprEqn, inner: list[Program], wanted: list[int], operands: Values) -> Any:
    index, *inputs = operands
    runs = [functools.partial(evaluate, branch, wanted, *inputs) for branch in inner]
    types = [jax.eval_shape(run)[1] for run in runs]

    def take(taken: int) -> Any:
        """Every branch gives entries for all the branches, with zeros for the others'."""
        results, own = runs[taken]()
        zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        return results, [own if i == taken else zeros(found) for i, found in enumerate(types)]

    results, found = jax.lax.switch(index, [functools.partial(take, i) for i in range(len(inner))])
    return results, {k: [part for branch in found for part in branch[k]] for k in wanted}


def _shard_map(eqn: JaxprEqn, inner: list[Program], wanted: list[int], operands: Values) -> Any:
    specs = eqn.params["out_specs"]

    def body(*shards: jax.Array) -> Any:
        results, found = evaluate(inner[0], wanted, *shards)
        for k in wanted:
            if axes := tuple(jax.tree.leaves(tuple(specs[k])[:1])):  # Each has some of the rows.
                moved = [entries.of_whole_table(x, axes, results[k].shape[0]) for x in found[k]]
                found[k] = [_of_all_devices(moved, axes)]
        return tuple(results), found

    return _compat.shard_map_like(eqn, body, (tuple(specs), jax.P()))(*operands)


_RULES = {"scan": _scan, "cond": _cond, "shard_map": _shard_map} | dict.fromkeys(
    _compat.CALLS, _call
)
