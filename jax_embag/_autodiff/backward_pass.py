"""Runs a backward pass, and collects the entries of the gradients that stay sparse.

The dense results are computed too. Dead-code elimination then removes those that nothing needs.
"""

import collections
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_embag._autodiff import transposed_lookups
from jax_embag._autodiff.gradient_terms import SUMS_OVER_DEVICES, Site, Terms
from jax_embag._base import compat, jaxprs, traversal
from jax_embag._base.compat import Program
from jax_embag._base.traversal import Flow, Nested
from jax_embag._base.types import Array, Arrays
from jax_embag._formats.gradients import CooGrad
from jax_embag._primitives.multi_take import multi_take_transpose
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import coo

# Maps the position of a program's or an equation's result to the entries that add up to it.
Entries = dict[int, list[CooGrad]]


def run(program: Program, inputs: Arrays, wanted: Mapping[int, Terms]) -> tuple[Arrays, Entries]:
    """Returns the program's results, and the entries of those whose positions are in `wanted`.

    Terms that are inputs of the program are left out, since the caller has their entries.
    """
    sites: dict[int, dict[int, Site]] = collections.defaultdict(dict)  # by equation and result
    found: dict[Site, list[CooGrad]] = {}

    def need(terms: Terms) -> None:
        for site in terms.sites:
            sites[id(site.eqn)][site.position] = site
            if site.eqn.primitive.name in SUMS_OVER_DEVICES:
                need(site.inner[0])

    def entries_of(terms: Terms) -> list[CooGrad]:
        ordered = sorted(terms.sites.items(), key=lambda item: item[0].order)
        return [
            x if times == 1 else x.scaled(times) for site, times in ordered for x in found[site]
        ]

    def step(eqn: JaxprEqn, operands: Arrays) -> Arrays:
        if not (needed := sites.get(id(eqn))):
            return jaxprs.rebind(eqn, operands)
        if nested := traversal.nested(eqn):
            results, entries = _enter(nested, operands, needed)
        elif eqn.primitive.name in SUMS_OVER_DEVICES:
            results, axes = jaxprs.rebind(eqn, operands), eqn.params["axes"]
            entries = {k: _of_all_devices(entries_of(x.inner[0]), axes) for k, x in needed.items()}
        else:
            results, entries = _lookup(eqn, operands)
        found.update((site, entries[k]) for k, site in needed.items())
        return results

    for terms in wanted.values():
        need(terms)
    results = traversal.interpret(program, inputs, step)
    types = [*map(compat.type_of_atom, compat.open_jaxpr(program)[0].outvars)]
    return results, {k: _on_mesh_of(types[k], entries_of(terms)) for k, terms in wanted.items()}


def _lookup(eqn: JaxprEqn, operands: Arrays) -> tuple[Arrays, Entries]:
    lookup = transposed_lookups.recognise(eqn)
    assert lookup is not None
    entries = {k: [x] for k, x in enumerate(lookup.read(*map(jnp.asarray, operands)))}
    if eqn.primitive is multi_take_transpose.primitive:
        # The fused kernel would compute every table's dense gradient even if only one were used.
        return multi_take_transpose.reference(*operands, shapes=eqn.params["shapes"]), entries
    return jaxprs.rebind(eqn, operands), entries


def _enter(nested: Nested, operands: Arrays, sites: Mapping[int, Site]) -> tuple[Arrays, Entries]:
    def run_body(body: Program, inputs: Arrays) -> tuple[Arrays, Entries]:
        branch = [*map(id, nested.bodies)].index(id(body))
        results, entries = run(body, inputs, {k: x.inner[branch] for k, x in sites.items()})
        for k in entries:
            if nested.result_flows[k] is Flow.SHARDED and (axes := _row_axes(nested.eqn, k)):
                moved = [coo.from_shard(x, axes, len(results[k])) for x in entries[k]]
                entries[k] = _of_all_devices(moved, axes)
        return results, entries

    results, of_bodies = nested.run(operands, run_body)
    entries = {k: [x for of_body in of_bodies for x in of_body[k]] for k in sites}
    if isinstance(nested, traversal.Scan):
        entries = {k: [*map(coo.sum_stacked, stacked)] for k, stacked in entries.items()}
    return results, entries


def _row_axes(shard_map: JaxprEqn, k: int) -> meshes.Axes:
    """The mesh axes that shard the rows of result k."""
    return tuple(jax.tree.leaves(tuple(shard_map.params["out_specs"][k])[:1]))


def _of_all_devices(parts: list[CooGrad], axes: meshes.Axes) -> list[CooGrad]:
    return [coo.sum_over_devices(coo.sum_parts(parts), axes)]


def _on_mesh_of(result: jax.core.ShapedArray, parts: list[CooGrad]) -> list[CooGrad]:
    """Moves entries to the result's mesh. Indexing with `out_sharding` puts them on a copy."""
    mesh = meshes.explicit_mesh([result])

    def move(x: Array) -> Array:
        is_placed = not jax.typeof(x).sharding.mesh.empty
        return meshes.reshard(x, mesh, meshes.spec_of(x)) if is_placed else x

    return [jax.tree.map(move, part) for part in parts]
