"""Small training runs for what format 2 added: stacks, vocabularies, quantized tables, multi_steps.

The stored checkpoint belongs to these runs, so they must not change. A later format gets its own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import jax_embag as je

# The widths 1 and 10 sort one way in format 2's names, and the other way before a digest.
TABLES = {
    "items": je.TableSpec(7, 10, "mean", ["seen", "bought"]),
    "users": je.TableSpec(6, 10),
    "tags": je.TableSpec(6, 1, "max"),
}
LAYERS = {
    "separate": ("EmbeddingBagCollection", [TABLES], {}),
    "stacked": ("EmbeddingBagCollection", [TABLES], {"stacked": True}),
    "multi": ("MultiEmbedding", [[6, 8], 2], {"stacked": True}),
}
OPTIMIZERS = {
    "sgd": lambda: je.optim.sgd(0.1, 0.01),
    "adagrad": lambda: je.optim.adagrad(0.1),
    "rowwise_adagrad": lambda: je.optim.rowwise_adagrad(0.1),
    "adam": lambda: je.optim.adam(0.1, 0.5, 0.75, 1e-3, 0.01),
    "wngrad": lambda: je.optim.wngrad(0.1, 2.0),
    "lazy": lambda: je.optim.lazy(optax.adam(0.1)),
    "stochastic_rounding": lambda: optax.chain(je.optim.sgd(0.1), je.optim.stochastic_rounding(7)),
    # After two steps these hold two gradients: the first by id for a stack, the second by row.
    "multi_steps_by_id": lambda: je.optim.multi_steps(je.optim.adam(0.1), 3, max_ids=16),
    "multi_steps_by_row": lambda: je.optim.multi_steps(je.optim.adam(0.1), 3, max_ids=64),
}


def batch(step):
    return np.random.RandomState(step).randint(6, size=(3, 2))  # NumPy freezes this stream.


def features(ids):
    return {"seen": ids, "bought": ids[:, :1], "users": ids[:, 1:], "tags": ids}


def _table(rows, width, dtype=jnp.float32):
    return jnp.asarray(np.cos(np.arange(rows * width) + rows).reshape(rows, width), dtype)


def _loss_of_layers(layers, ids):
    pooled = [layers[name](features(ids), concatenate=True) for name in ("separate", "stacked")]
    return sum(jnp.sin(x).sum() for x in [*pooled, layers["multi"](ids)])


class _NnxModel(nnx.Module):
    def __init__(self, rngs):
        for name, (layer, sizes, options) in LAYERS.items():
            setattr(self, name, getattr(je.nnx, layer)(*sizes, **options, rngs=rngs))

    def __call__(self, ids):
        return _loss_of_layers({name: getattr(self, name) for name in LAYERS}, ids)


class _LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        layers = {
            name: getattr(je.linen, layer)(*sizes, **options, name=name)
            for name, (layer, sizes, options) in LAYERS.items()
        }
        return _loss_of_layers(layers, ids)


def _nnx_run(optimizer_name):
    model = _NnxModel(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZERS[optimizer_name](), wrt=nnx.Param)
    graph, start = nnx.split({"model": model, "optimizer": optimizer})

    def step(state, ids):
        run = nnx.merge(graph, state, copy=True)
        _, grads = je.nnx.sparse_value_and_grad(lambda model: model(ids))(run["model"])
        run["optimizer"].update(run["model"], grads)
        return nnx.state(run)

    return start, step


def optax_run(loss, params, tx):
    def step(run, ids):
        grads = je.sparse_grad(loss)(run["params"], ids)
        updates, state = tx.update(grads, run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    return {"params": params, "state": tx.init(params)}, step


def _linen_run():
    model = _LinenModel()
    return optax_run(model.apply, model.init(jax.random.key(0), batch(0)), OPTIMIZERS["adam"]())


def _optimizer_run(name, stacked):
    """The tables without Flax, beside a dense leaf."""
    dtype = jnp.bfloat16 if name == "stochastic_rounding" else jnp.float32
    tables = {k: _table(spec.num_embeddings, spec.features, dtype) for k, spec in TABLES.items()}
    stack = je.TableStack(TABLES)

    def pooled(params, ids):
        if stacked:
            return stack.lookup(params, features(ids), concatenate=True, out_dtype=jnp.float32)
        owners = {"seen": "items", "bought": "items", "users": "users", "tags": "tags"}
        return jnp.hstack(
            [
                je.embedding_bag(
                    params[owners[k]], x, mode=TABLES[owners[k]].mode, out_dtype=jnp.float32
                )
                for k, x in sorted(features(ids).items())
            ]
        )

    def loss(params, ids):
        return jnp.sin(pooled(params, ids) @ params["head"]).sum()

    params = (stack.stack(tables) if stacked else tables) | {"head": _table(1, 31)[0]}
    return optax_run(loss, params, OPTIMIZERS[name]())


def _vocabulary_run(**options):
    """Six keys compete for four rows."""
    tx, keys = OPTIMIZERS["rowwise_adagrad"](), je.raw_ids(["a", "b", "c", "d", "e", "f"])

    def loss(table, rows):
        return jnp.sin(je.embedding_bag(table, rows, out_of_range="skip")).sum()

    start, train = optax_run(loss, _table(4, 2), tx)

    def step(run, ids):
        raw = jax.tree.map(lambda words: jnp.asarray(words)[ids], keys)
        vocabulary, rows, new_rows = run["vocabulary"].insert(raw)
        table, state = je.optim.reset_rows(tx, run["params"], run["state"], new_rows, 0.5)
        return train({"params": table, "state": state}, rows) | {"vocabulary": vocabulary}

    return start | {"vocabulary": je.Vocabulary.empty(4, **options)}, step


def _quantized_run():
    """Nothing trains here, so a step only stores what the tables give for its batch."""
    graph, model = nnx.split(je.nnx.quantize_tables(_NnxModel(nnx.Rngs(0)), 4))
    tables = {f"bits_{bits}": je.quantize(_table(6, 5), bits) for bits in (8, 4, 2)}

    def step(run, ids):
        results = {name: je.embedding_bag(table, ids) for name, table in run["tables"].items()}
        return run | {"results": results | {"model": nnx.merge(graph, run["model"])(ids)}}

    return step({"model": model, "tables": tables}, batch(0)), step


# Each gives what is saved, as it is at the start, and a function that takes one step from it.
RUNS = {
    "nnx": functools.partial(_nnx_run, "rowwise_adagrad"),
    "nnx_multi_steps": functools.partial(_nnx_run, "multi_steps_by_id"),
    "linen": _linen_run,
    "vocabulary": _vocabulary_run,
    "counting_vocabulary": functools.partial(_vocabulary_run, min_count=2, evict=None),
    "quantized": _quantized_run,
    **{f"stacked_{name}": functools.partial(_optimizer_run, name, True) for name in OPTIMIZERS},
    **{f"separate_{name}": functools.partial(_optimizer_run, name, False) for name in OPTIMIZERS},
}
