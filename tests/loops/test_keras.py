"""The manual's recipe for Keras trains as Keras does, at the cost of a batch's rows."""

import types

import jax
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.pages import code_of
from tests.support import assert_equal, needs_kernels, temporary_bytes

X = np.random.default_rng(0).integers(30, size=(70, 5))
Y, WEIGHTS = (X % 2).mean(1), np.linspace(0.5, 2, 70)


@pytest.fixture(scope="module")
def page():
    pytest.importorskip("keras")
    exec(code_of("docs/keras.md"), names := {})
    return types.SimpleNamespace(**names)


def built(page, kind, optimizer, rows=40, table=None, **options):
    keras, layers = page.keras, page.keras.layers
    keras.utils.set_random_seed(0)
    ids = keras.Input((5,), dtype="int32")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(rows, 4, **table or {})(ids))
    hidden = layers.Dropout(0.2, seed=1)(layers.BatchNormalization()(pooled))
    model = kind(ids, layers.Dense(1, kernel_constraint="non_neg", kernel_regularizer="l2")(hidden))
    model.compile(optimizer, loss="mse", metrics=["mae"], **options)
    return model


def fit(model, **options):
    return model.fit(X, Y, sample_weight=WEIGHTS, shuffle=False, verbose=0, **options).history


@pytest.mark.filterwarnings("error::jax_embag.DenseGradientWarning")
@pytest.mark.parametrize("rate", ["callback", "schedule"])
def test_it_trains_as_keras_does(page, rate):
    keras, results = page.keras, []
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    first = schedule if rate == "schedule" else 0.1
    for kind, optimizer in (
        (keras.Model, keras.optimizers.Adagrad(first, 0.1, 1e-7)),
        (page.SparseModel, page.Optax(lambda x: je.optim.adagrad(x, 0.1, 1e-7), first)),
    ):
        model = built(page, kind, optimizer, table={"mask_zero": True}, steps_per_execution=2)
        halving = [keras.callbacks.LearningRateScheduler(lambda _, x: x / 2)] * (rate == "callback")
        history = fit(model, epochs=2, callbacks=halving, validation_data=(X, Y))
        results.append((history, model.get_weights(), int(optimizer.iterations)))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-6), *results)


def test_saved_weights_hold_the_optimizers_state(page, tmp_path):
    def model():
        optimizer = page.Optax(lambda rate: je.optim.lazy(optax.adamw(rate)), 0.1)
        made = built(page, page.SparseModel, optimizer)
        optimizer.build(made.trainable_variables)
        return made

    first, second = model(), model()
    fit(first)
    first.save_weights(tmp_path / "saved.weights.h5")
    second.load_weights(tmp_path / "saved.weights.h5")
    for x, y in zip(first.optimizer.variables, second.optimizer.variables, strict=True):
        assert_equal(x.numpy(), y.numpy())
    assert first.optimizer.variables[-1].numpy().any()


@needs_kernels
@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_step_holds_nothing_as_large_as_the_table(page, dtype):
    optimizer = page.Optax(je.optim.adam, 0.1)
    model = built(page, page.SparseModel, optimizer, 200_000, {"dtype": dtype})
    fit(model)
    groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([x.value for x in group] for group in (*groups, model.metrics_variables))
    assert temporary_bytes(model.train_step, state, (X, Y), donate_argnums=0) < 100_000


def test_what_the_page_says_of_regularizers_and_loss_scaling(page):
    table = {"embeddings_regularizer": "l2"}
    with pytest.warns(je.DenseGradientWarning, match="also used whole"):
        fit(built(page, page.SparseModel, page.Optax(je.optim.adam, 0.1), table=table))
    scaling = page.keras.optimizers.LossScaleOptimizer(page.Optax(je.optim.adam, 0.1))
    with pytest.raises(AttributeError, match="step"):
        fit(built(page, page.SparseModel, scaling))


def test_a_sequential_model_trains_and_needs_a_new_optimizer_once_a_layer_is_frozen(page):
    keras, layers = page.keras, page.keras.layers
    table = layers.Embedding(40, 4, embeddings_constraint="non_neg")
    plain = keras.Sequential(
        [keras.Input((5,), dtype="int32"), table, layers.Flatten(), layers.Dense(1)]
    )
    model, optimizer = (
        page.SparseModel(plain.inputs[0], plain.outputs[0]),
        page.Optax(je.optim.sgd, 0.1),
    )
    model.compile(optimizer, loss="mse")
    first, last = fit(model, epochs=2)["loss"]
    assert last < first
    table.trainable = False
    model.compile(optimizer, loss="mse")
    with pytest.raises(ValueError, match="shorter"):
        fit(model)
