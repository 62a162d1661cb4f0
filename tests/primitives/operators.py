"""The one list of what the tests of transformations, handlers and CUDA lowering run through."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je

ROWS, WIDTH = 6, 3


@dataclasses.dataclass(frozen=True)
class Operator:
    function: Callable  # takes the floats, then the integers, and forward_mode if it has it
    floats: tuple[tuple, ...]  # their shapes, in which "n" is the batch
    integers: tuple[str, ...] = ()
    has_forward_mode: bool = True
    calls_kernels: bool = True

    def __call__(self, *args, forward_mode=False):
        return self.function(
            *args, **({"forward_mode": forward_mode} if self.has_forward_mode else {})
        )

    @property
    def trained(self):
        return tuple(range(len(self.floats)))

    def operands(self, seed=0, n=4, dtype="float32"):
        rng = np.random.default_rng(seed)
        shapes = [tuple(n if size == "n" else size for size in shape) for shape in self.floats]
        integers = {
            "ids": rng.integers(ROWS, size=n),
            "pairs": rng.integers(ROWS, size=(n, 2)),
            "padded": rng.integers(-1, ROWS + 1, (n, 2)),
            "offsets": np.append(0, np.sort(rng.integers(n + 1, size=3))),
        }
        return (
            *(jnp.asarray(rng.uniform(0.5, 2, shape), dtype) for shape in shapes),
            *(jnp.asarray(integers[kind], np.int32) for kind in self.integers),
        )

    def loss(self, *args, **options):
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(self(*args, **options)))

    def value_and_grad(self, *args):
        return jax.value_and_grad(self.loss, self.trained)(*args)


def _weighted(table, weights, ids, offsets, **options):
    return je.embedding_bag(table, je.Bags(ids, offsets, weights), **options)


def _ragged(table, ids, offsets, **options):
    return je.embedding_bag(table, ids, offsets, **options)


# The first and the last table share a stack, and the middle one's columns lie between theirs.
STACK = je.TableStack({x: je.TableSpec(ROWS, 2 if x == "b" else WIDTH) for x in "abc"})


def _stacked(wide, narrow):
    return STACK.stack({"a": wide[:ROWS], "b": narrow, "c": wide[:ROWS][::-1]})


def _in_stacks(wide, narrow, features, **options):
    return STACK.lookup(_stacked(wide, narrow), features, concatenate=True, **options)


def _keyed(wide, narrow, weights, ids, offsets, **options):
    bags = je.KeyedBags(["c", "a", "b"], je.Bags(ids, offsets, weights))
    return _in_stacks(wide, narrow, bags, **options)


# Every kind of table, for the features of one raw batch.
WITH_KEYS = je.TableStack(
    {
        "a": je.TableSpec(ROWS, WIDTH, keys=je.VocabularyKeys(oov_rows=2)),
        "b": je.TableSpec(ROWS, WIDTH, None, keys=je.HashedKeys(), max_length=2),
        "c": je.TableSpec(ROWS, WIDTH),
    }
)


def _with_keys(table, weights, ids, offsets, **options):
    words = jnp.stack([ids, jnp.zeros_like(ids)], -1).astype(np.uint32)
    raw = je.KeyedBags(["c", "a", "b"], je.Bags(je.RawIds(words), offsets, weights))
    vocabularies, _ = WITH_KEYS.insert(WITH_KEYS.vocabularies(), raw)
    params = WITH_KEYS.stack(dict.fromkeys("abc", table[:ROWS]))
    return WITH_KEYS.lookup(params, raw, vocabularies=vocabularies, concatenate=True, **options)


TABLE = (ROWS, WIDTH)
RAGGED = ("ids", "offsets")
STRAIGHT_THROUGH = {"max_norm": 2.0, "scale_grad_by_freq": True, "padding_idx": 1}

# Their gradients are the derivatives of their results.
SMOOTH = {
    "fixed mean": Operator(
        functools.partial(je.embedding_bag, out_of_range="skip"), (TABLE,), ("padded",)
    ),
    "weighted sqrtn": Operator(
        functools.partial(_weighted, mode="sqrtn", padding_idx=1), (TABLE, ("n",)), RAGGED
    ),
    "ragged max": Operator(functools.partial(_ragged, mode="max"), (TABLE,), RAGGED),
    "embedding": Operator(je.embedding, (TABLE,), ("pairs",)),
    "embedding_dot": Operator(
        lambda table, vectors, ids, **options: je.embedding_dot(table, ids, vectors, **options),
        (TABLE, ("n", WIDTH)),
        ("pairs",),
    ),
    "multi_embedding": Operator(
        lambda a, b, ids, **options: je.multi_embedding([a, b], ids, **options),
        (TABLE, (ROWS + 2, 2)),
        ("pairs",),
    ),
    "stacked, fixed": Operator(
        lambda *args, **options: _in_stacks(*args[:2], dict.fromkeys("abc", args[2]), **options),
        (TABLE, (ROWS, 2)),
        ("pairs",),
    ),
    "stacked, keyed": Operator(_keyed, (TABLE, (ROWS, 2), ("n",)), RAGGED),
    "stacked, with keys": Operator(_with_keys, (TABLE, ("n",)), RAGGED),
    "embedding of bags": Operator(
        lambda table, weights, *bags, **options: je.embedding(
            table, je.Bags(*bags, weights), **options
        ),
        (TABLE, ("n",)),
        RAGGED,
    ),
    "renorm_rows": Operator(
        lambda table, ids: je.renorm_rows(table, ids, 2.0), (TABLE,), ("ids",), False
    ),
    "multiply": Operator(je.multiply, (("n", 1), (WIDTH,)), (), False, False),
    "wngrad_update": Operator(
        lambda *args: je.optim.wngrad_update(*args, -0.5),
        (("n", 2), (), ("n", 2)),
        (),
        False,
        False,
    ),
    "sparse_wngrad_update": Operator(
        lambda param, b, grad, ids: je.optim.sparse_wngrad_update(param, b, ids, grad, -0.5),
        (TABLE, (), ("n", WIDTH)),
        ("ids",),
        False,
    ),
}
OPERATORS = SMOOTH | {
    "mean with options": Operator(
        functools.partial(_weighted, **STRAIGHT_THROUGH), (TABLE, ("n",)), RAGGED
    ),
    "embedding with options": Operator(
        functools.partial(je.embedding, **STRAIGHT_THROUGH), (TABLE,), ("pairs",)
    ),
}
LOOKUPS = {name: operator for name, operator in OPERATORS.items() if operator.has_forward_mode}
OPTIMIZERS = {
    "sgd": je.optim.sgd(0.1, weight_decay=0.1),
    "rowwise_adagrad": je.optim.rowwise_adagrad(0.1, 1.0),
    "adagrad": je.optim.adagrad(0.1),
    "adam": je.optim.adam(0.1, eps=1.0),
    "rowwise_adam": je.optim.rowwise_adam(0.1, eps=1.0),
    "ftrl": je.optim.ftrl(0.1, 0.01),
    "lazy": je.optim.lazy(optax.sgd(0.1, momentum=0.9)),
}


def step(tx, table, *rest):
    gradient = je.sparse_grad(OPERATORS["weighted sqrtn"].loss)(table, *rest)
    update, state = tx.update(gradient, tx.init(table), table)
    return table + update, jax.tree.leaves(state), gradient.rows()


def _doubled_update(table, *rest):
    gradient, tx = (
        je.sparse_grad(OPERATORS["weighted sqrtn"].loss)(table, *rest),
        OPTIMIZERS["rowwise_adagrad"],
    )
    update, _ = tx.update(gradient, tx.init(table))
    return table + (update + update)


def _in_vocabulary(_, ids):
    raw = je.RawIds(ids.astype(np.uint32))
    vocabulary, *results = je.Vocabulary.empty(3, min_count=2).insert(raw)
    return *results, vocabulary.lookup(raw)


def _in_quantized(table, vectors, ids):
    quantized = je.quantize(np.arange(ROWS * WIDTH).reshape(table.shape) / 4, 4, refine=False)
    maxima = je.embedding_bag(quantized, ids, mode="max", max_norm=3.0)
    return maxima, jax.value_and_grad(lambda v: je.embedding_dot(quantized, ids, v).sum())(vectors)


# Between them, these call every kernel. Each is a function, and the operator that has its operands.
PROGRAMS = {
    **{name: (operator.value_and_grad, operator) for name, operator in LOOKUPS.items()},
    **{
        name: (x.function, x)
        for name, x in OPERATORS.items()
        if x.calls_kernels and name not in LOOKUPS
    },
    **{
        name: (functools.partial(step, tx), OPERATORS["weighted sqrtn"])
        for name, tx in OPTIMIZERS.items()
    },
    "a short table": (
        lambda table, ids: je.sparse_grad(OPERATORS["embedding"].loss)(table, ids).rows(),
        OPERATORS["embedding"],
    ),
    "many ids": (
        lambda table, ids: je.sparse_grad(
            lambda t: je.embedding_bag(t, ids.repeat(2**12, 1)).sum()
        )(table).rows()[0],
        OPERATORS["embedding"],
    ),
    "a sum of updates": (_doubled_update, OPERATORS["weighted sqrtn"]),
    "stacked, with max_norm": (
        lambda *args: _in_stacks(*args[:2], dict.fromkeys("abc", args[2]), max_norm=2.0),
        OPERATORS["stacked, fixed"],
    ),
    "quantized": (_in_quantized, OPERATORS["embedding_dot"]),
    "vocabulary": (_in_vocabulary, OPERATORS["embedding"]),
    "stack": (lambda *args: _stacked(*args[:2]), OPERATORS["stacked, fixed"]),
}


def each(operators):
    return pytest.mark.parametrize("operator", operators.values(), ids=operators)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
