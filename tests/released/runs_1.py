"""Small training runs that cover every layer and optimizer, through the public interface alone.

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

TABLES = {
    "items": je.TableSpec(7, 2, "mean", ["seen", "bought"]),
    "tags": je.TableSpec(6, 3, "max"),
}
LAYERS = {
    "bag": ("EmbeddingBag", 6, 3),
    "single": ("Embedding", 6, 2),
    "multi": ("MultiEmbedding", [6, 8], [1, 2]),
    "collection": ("EmbeddingBagCollection", TABLES),
}


def _lazy_adam(learning_rate):
    return je.optim.lazy(optax.adam(learning_rate))


# Each optimizer's constructor and arguments.
OPTIMIZERS = {
    "sgd": (je.optim.sgd, 0.1, 0.01),
    "adagrad": (je.optim.adagrad, 0.1),
    "rowwise_adagrad": (je.optim.rowwise_adagrad, 0.1),
    "adam": (je.optim.adam, 0.1, 0.5, 0.75, 1e-3, 0.01),
    "wngrad": (je.optim.wngrad, 0.1, 2.0),
    "scale_by_wngrad": (je.optim.scale_by_wngrad, 20.0),
    "clip_by_global_norm": (je.optim.clip_by_global_norm, 0.5),
    "stochastic_rounding": (je.optim.stochastic_rounding, 7),
    "lazy": (_lazy_adam, 0.1),
}


def batch(step):
    return np.random.RandomState(step).randint(6, size=(3, 2))  # NumPy freezes this stream.


def _loss_of_layers(layers, ids):
    results = [layers[name](ids) for name in ("bag", "single", "multi")]
    results += layers["collection"]({"seen": ids, "bought": ids[:, :1], "tags": ids}).values()
    return sum(jnp.sin(x).sum() for x in results)


class _NnxModel(nnx.Module):
    def __init__(self, rngs):
        for name, (layer, *sizes) in LAYERS.items():
            setattr(self, name, getattr(je.nnx, layer)(*sizes, rngs=rngs))

    def __call__(self, ids):
        return _loss_of_layers({name: getattr(self, name) for name in LAYERS}, ids)


class _LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        layers = {
            k: getattr(je.linen, layer)(*sizes, name=k) for k, (layer, *sizes) in LAYERS.items()
        }
        return _loss_of_layers(layers, ids)


def _nnx_run():
    model = _NnxModel(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, je.optim.rowwise_adagrad(0.1), wrt=nnx.Param)
    graph, start = nnx.split({"model": model, "optimizer": optimizer})

    def step(state, ids):
        run = nnx.merge(graph, state, copy=True)
        _, grads = je.nnx.sparse_value_and_grad(lambda model: model(ids))(run["model"])
        run["optimizer"].update(run["model"], grads)
        return nnx.state(run)

    return start, step


def _optax_run(loss, params, tx):
    def step(run, ids):
        grads = je.sparse_grad(loss)(run["params"], ids)
        updates, state = tx.update(grads, run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    return {"params": params, "state": tx.init(params)}, step


def _linen_run():
    model = _LinenModel()
    return _optax_run(model.apply, model.init(jax.random.key(0), batch(0)), je.optim.wngrad(1.0))


def _optimizer_run(make, *arguments):
    """A dense leaf, a float32 table and a bfloat16 one."""
    values = np.cos(np.arange(12.0)).reshape(6, 2)
    params = {
        "head": jnp.asarray(values[1], jnp.float32),
        "narrow": jnp.asarray(values, jnp.bfloat16),
        "table": jnp.asarray(values[::-1], jnp.float32),
    }

    def loss(params, ids):
        narrow = je.embedding_bag(params["narrow"], ids, out_dtype=jnp.float32)
        return jnp.sin((je.embedding_bag(params["table"], ids) + narrow) @ params["head"]).sum()

    return _optax_run(loss, params, make(*arguments))


# Each gives what is saved, as it is at the start, and a function that takes one step from it.
RUNS = {
    "nnx": _nnx_run,
    "linen": _linen_run,
    "scheduled": functools.partial(_optimizer_run, je.optim.adam, optax.linear_schedule(1, 0, 9)),
    **{name: functools.partial(_optimizer_run, *spec) for name, spec in OPTIMIZERS.items()},
    **{
        f"injected_{name}": functools.partial(_optimizer_run, optax.inject_hyperparams(make), *rest)
        for name, (make, *rest) in OPTIMIZERS.items()
    },
}
