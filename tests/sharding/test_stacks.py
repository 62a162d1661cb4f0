"""Stacks are sharded as single tables are."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.layers.models import loss_of
from tests.sharding.support import KINDS, LAYOUTS, Placement, exchanged, largest_buffer
from tests.sparse.support import make_step
from tests.support import assert_equal, assert_trees_close

pytestmark = pytest.mark.cpu_kernels
SPECS = {"a": je.TableSpec(1001, 4), "b": je.TableSpec(3001, 8), "c": je.TableSpec(2999, 4)}
STACK = je.TableStack(SPECS)
TX = je.optim.rowwise_adagrad(0.1, 0.1)
STEP = jax.jit(make_step(loss_of(STACK.lookup, concatenate=True, padding_idx=0), TX))


def draw_tables(rng):
    return {x: rng.standard_normal((y.num_embeddings, y.features), "f4") for x, y in SPECS.items()}


@pytest.mark.parametrize("form", ["fixed", "keyed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_matches_one_devices_and_moves_no_table(rng, layout, kind, form):
    placement, params = Placement(layout, kind), STACK.stack(draw_tables(rng))
    ids = {name: rng.integers(5, size=(8, 2), dtype="i4") * 250 for name in SPECS}
    features = ids if form == "fixed" else je.pack_features(ids)
    want = STEP(params, TX.init(params), features)
    with jax.set_mesh(placement.mesh):
        sharded = placement.table(params)
        args = sharded, TX.init(sharded), placement.batch(ids) if form == "fixed" else features
        program = STEP.lower(*args).compile()
        got = program(*args)
    assert_trees_close(got, want)
    for name, stack in got[0].items():
        assert stack.sharding.is_equivalent_to(sharded[name].sharding, 2)
    assert max(exchanged(program.as_text()), default=0) < 1000
    if placement.splits_table:
        assert largest_buffer(program.as_text()) < 3001 * 8


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_stack_converts_to_tables_of_any_height(rng, kind):
    placement, tables = Placement("rows", kind), draw_tables(rng)
    with jax.set_mesh(placement.mesh):
        jax.tree.map(assert_equal, STACK.unstack(placement.table(STACK.stack(tables))), tables)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [("x", None), (None, "x")], ids=["rows", "columns"])
def test_a_layer_makes_its_stacks_sharded(kind, spec):
    nnx, mesh = pytest.importorskip("flax.nnx"), Placement("rows", kind).mesh

    def stacks(init):
        layer = je.nnx.EmbeddingBagCollection(
            SPECS, stacked=True, embedding_init=init, rngs=nnx.Rngs(0)
        )
        return jax.tree.leaves(nnx.state(layer))

    normal = jax.nn.initializers.normal(1.0)
    with jax.set_mesh(mesh):
        sharded = stacks(nnx.with_partitioning(normal, spec))
    assert all(x.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 2) for x in sharded)
    assert_trees_close(sharded, stacks(normal))


def test_keyed_bags_for_each_device_in_shard_map(rng):
    mesh, params = Placement("batch", "auto").mesh, STACK.stack(draw_tables(rng))
    columns = [{name: [range(i), [i]] for name in SPECS} for i in range(4)]
    batches = jax.tree.map(lambda *xs: np.concatenate(xs), *map(je.pack_features, columns))

    def lookup(params, bags):
        return STACK.lookup(params, bags, concatenate=True)

    mapped = jax.shard_map(lookup, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    whole = je.pack_features({name: [y for x in columns for y in x[name]] for name in SPECS})
    got = jax.jit(jax.value_and_grad(loss_of(mapped)))(params, batches)
    assert_trees_close(got, jax.value_and_grad(loss_of(lookup))(params, whole))


def test_unstacked_tables_stay_split_where_their_heights_allow():
    stack = je.TableStack({"even": je.TableSpec(40, 2), "odd": je.TableSpec(7, 2)})
    placement = Placement("rows", "explicit")
    with jax.set_mesh(placement.mesh):
        tables = stack.unstack(placement.table({stack.locate("odd")[0]: np.ones((128, 2), "f4")}))
    assert [x.sharding.shard_shape(x.shape) for x in tables.values()] == [(10, 2), (7, 2)]
