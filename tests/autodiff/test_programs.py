"""Generated programs: the gradient always equals the dense one, and is sparse when it can be."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import checked_gradient, is_sparse

ROWS, WIDTH, IDS = 11, 3, 4
NAMES = ("a", "b", "c")

# Each takes a table and `[IDS]` ids, and gives `[WIDTH]`.
LOOKUPS = [
    lambda t, i: t[i].sum(0),
    lambda t, i: t[i[0]],
    lambda t, i: jnp.take(t, i.reshape(2, 2) - 3, axis=0, mode="clip").mean((0, 1)),
    lambda t, i: je.embedding(t, i, padding_idx=2)[1:].sum(0),
    lambda t, i: je.embedding_bag(t, i, mode="max"),
    lambda t, i: je.embedding_bag(t, i, per_sample_weights=1.0 + i),
    lambda t, i: je.embedding_bag(t, i, [0, 1, 3], include_last_offset=True, mode="sqrtn").sum(0),
    lambda t, i: je.multi_embedding([t, t], i.reshape(2, 2)).reshape(-1, WIDTH).sum(0),
]
WHOLE_USES = [
    lambda t, i: t.mean(0),
    lambda t, i: t.T @ (t @ t[i[0]]) / 9,
    lambda t, i: jnp.tanh(t)[i[1]],
    lambda t, i: t[2:4].sum(0) * t[i[0]],
]


class Generator:
    """Builds functions of (tables, ids), and records how each table is read."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.looked_up, self.whole, self.uncertain = set(), set(), set()

    def leaf(self, batched_branch):
        name = self.random.choice(NAMES)
        whole = self.random.random() < 0.08
        use = self.random.choice(WHOLE_USES if whole else LOOKUPS)
        # vmap turns a branch on batched ids into a selection between whole tables.
        (self.whole if whole else self.uncertain if batched_branch else self.looked_up).add(name)
        return lambda tables, ids: use(tables[name], ids)

    def program(self, depth, batched=False, batched_branch=False):
        if depth == 0:
            return self.leaf(batched_branch)
        kind = self.random.choice(["product", "ids", "jit", "remat", "scan", "cond", "vmap"])
        context = batched or kind == "vmap", batched_branch or (batched and kind == "cond")
        f = self.program(depth - 1, *context)
        if kind in ("product", "ids", "cond"):
            g = self.program(self.random.randrange(depth), *context)
        steps = np.arange(2)[:, None]

        def scan(tables, ids):
            def body(carry, ids):
                return jnp.tanh(carry + f(tables, ids)), carry

            last, each = jax.lax.scan(body, jnp.zeros(WIDTH), (ids + steps) % ROWS)
            return last + each.sum(0)

        def computed_ids(tables, ids):
            first = f(tables, ids)
            return first + g(tables, (ids + jnp.argmax(first)) % ROWS)

        return {
            "product": lambda t, i: jnp.sin(f(t, i)) * g(t, i[::-1]),
            "ids": computed_ids,
            "jit": jax.jit(f),
            "remat": jax.checkpoint(lambda t, i: jnp.sin(f(t, i))),
            "scan": scan,
            "cond": lambda t, i: jax.lax.cond(i[0] % 2 == 0, f, g, t, i),
            "vmap": lambda t, i: jax.vmap(f, (None, 0))(t, (i * (steps + 2)) % ROWS).mean(0),
        }[kind]


@pytest.mark.parametrize("seed", range(24))
def test_generated_program(seed):
    generator, rng = Generator(seed), np.random.default_rng(seed)
    model = generator.program(depth=2 + seed % 3)
    tables = {name: rng.standard_normal((ROWS, WIDTH), np.float32) for name in NAMES}
    ids = rng.integers(ROWS, size=IDS, dtype=np.int32)

    gradient, messages = checked_gradient(lambda t, i: jnp.sin(model(t, i)).sum(), tables, ids)

    sparse = {name for name in NAMES if is_sparse(gradient[name])}
    assert (
        sparse - generator.uncertain == generator.looked_up - generator.whole - generator.uncertain
    )
    for name in NAMES:
        warned = sum(f"['{name}']" in message for message in messages)
        assert warned <= (name not in sparse)
        assert warned >= (name in generator.looked_up & generator.whole)


def scanning(table, ids, factor):
    return jax.lax.scan(lambda total, row: (total + factor * table[row].sum(), None), 0.0, ids)[0]


def branching(table, ids, factor):
    return jax.lax.cond(ids[0, 0], lambda: factor * je.embedding(table, ids).sum(), lambda: 0.0)


@pytest.mark.parametrize(
    "loss",
    [scanning, branching, jax.jit(scanning), jax.checkpoint(branching)],
    ids=["scan", "cond", "scan in jit", "cond in remat"],
)
def test_outside_jit_control_flow_compiles_once(loss, caplog):
    def gradient(ids, factor):
        return je.sparse_grad(functools.partial(loss, factor=factor))(
            jnp.ones((3, 1)), np.array(ids)
        )

    gradient([[1, 2]], 1.0)
    with jax.log_compiles():
        again = gradient([[1, 1]], 1.0)
    assert "Compiling" not in caplog.text
    assert again.todense().ravel().tolist() == [0, 2, 0]
    # A constant inside the loop is part of what it is known by.
    assert gradient([[1, 0]], 3.0).todense().ravel().tolist() == [3, 3, 0]


def test_outside_jit_a_loss_with_a_loop_may_still_branch_on_values():
    def loss(table):
        total = scanning(table, np.array([[0]]), 1.0)
        return total if total > 0 else -total

    for sign in 1.0, -1.0, 1.0:
        assert je.sparse_grad(loss)(jnp.full((2, 1), sign)).todense()[0, 0] == sign


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_loss_with_a_loop_runs_once(transform):
    calls = []

    def loss(table):
        calls.append(len(calls))
        return scanning(table, np.array([[0]]), 1.0)

    transform(je.sparse_grad(loss))(jnp.ones((2, 1)))
    assert calls == [0]
