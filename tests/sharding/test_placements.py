"""A table stays sparse behind the calls that only place it or name it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.sharding.support import Placement
from tests.sparse.support import checked_gradient, densified, is_sparse, make_step
from tests.support import assert_trees_close, needs_kernels, temporary_bytes

TOKENS = np.array([[1, 4, 1], [7, 4, 2]] * 2, np.int32)


def in_place(function):
    """Places the table by columns and the head on every device, in one call."""

    def placed(params, mesh):
        specs = {"table": P(None, "x"), "head": P()}
        return function(params, {name: NamedSharding(mesh, x) for name, x in specs.items()})

    return placed


# The kind of mesh, and what is done to the parameters.
PLACEMENTS = {
    "with_sharding_constraint": ("auto", in_place(jax.lax.with_sharding_constraint)),
    "device_put": ("auto", in_place(jax.device_put)),
    "reshard": ("explicit", in_place(jax.sharding.reshard)),
    "checkpoint_name": ("auto", lambda params, _: checkpoint_name(params, "kept")),
    "optimization_barrier": ("auto", lambda params, _: jax.lax.optimization_barrier(params)),
}
LOOKUPS = {"indexing": lambda table, ids: table[ids], "embedding": je.embedding}


def model(name, lookup, rows, dtype="float32"):
    """Hashed bigrams inside `remat` inside `scan`."""
    kind, place = PLACEMENTS[name]
    placement = Placement("columns", kind)
    policy = jax.checkpoint_policies.save_only_these_names("kept")

    def loss(params, tokens):
        def layer(total, number):
            placed = place(jax.tree.map(lambda x: x.astype(dtype), params), placement.mesh)
            ids = je.hash_ids((tokens[:, :-1], tokens[:, 1:], number), rows)
            rows_read = LOOKUPS[lookup](placed["table"], ids) * placed["head"]
            return total + jnp.sin(rows_read).sum(dtype="float32"), None

        return jax.lax.scan(jax.checkpoint(layer, policy=policy), 0.0, jnp.arange(3))[0]

    return placement, loss


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("name", PLACEMENTS)
def test_the_gradient_is_sparse_in_scan_and_remat(name, lookup, rng):
    placement, loss = model(name, lookup, 50)
    params = {"table": placement.table(rng.normal(size=(50, 4)).astype("f4")), "head": jnp.ones(4)}
    with jax.set_mesh(placement.mesh):
        gradient, warnings = checked_gradient(loss, params, TOKENS)
    assert is_sparse(gradient["table"])
    assert not is_sparse(gradient["head"])
    assert not warnings


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PLACEMENTS)
def test_it_is_sparse_outside_jit(name):
    kind, place = PLACEMENTS[name]
    placement = Placement("columns", kind)
    params = {"table": placement.table(jnp.ones((9, 4))), "head": jnp.ones(4)}

    def loss(params):
        placed = place(params, placement.mesh)
        return je.embedding(placed["table"], TOKENS).sum() * placed["head"].sum()

    with jax.set_mesh(placement.mesh):
        gradient = je.sparse_grad(loss)(params)
        assert is_sparse(gradient["table"])
        assert_trees_close(densified(gradient), jax.grad(loss)(params))


@needs_kernels
@pytest.mark.cpu_kernels
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lookup", "dtype"), [("indexing", "float32"), ("embedding", "bfloat16")])
@pytest.mark.parametrize("name", PLACEMENTS)
def test_a_step_holds_nothing_as_large_as_the_table(name, lookup, dtype):
    (placement, loss), tx = model(name, lookup, 200_000, dtype), je.optim.rowwise_adam(0.1)
    params = {"table": placement.table(jnp.zeros((200_000, 4))), "head": jnp.ones(4)}
    with jax.set_mesh(placement.mesh):
        arguments = params, tx.init(params), TOKENS
        assert temporary_bytes(make_step(loss, tx), *arguments, donate_argnums=(0, 1)) < 100_000
