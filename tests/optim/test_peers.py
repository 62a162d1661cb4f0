"""Whole training runs beside FBGEMM's and PyTorch's."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import train
from tests.support import assert_close, ragged_offsets

torch = pytest.importorskip("torch")
ROWS, WIDTH, BAGS, IDS = 50, 24, 8, 40


@pytest.fixture
def problem(rng):
    batches = [
        (
            je.Bags(rng.integers(ROWS, size=IDS), ragged_offsets(rng, BAGS, IDS), rng.random(IDS)),
            rng.standard_normal((BAGS, WIDTH), np.float32),
        )
        for _ in range(5)
    ]
    return rng.standard_normal((ROWS, WIDTH), np.float32), batches


def loss(table, batch):
    return jnp.sum((je.embedding_bag(table, batch[0], mode="sum") - batch[1]) ** 2)


def backward(layer, bags, target):
    weights = torch.tensor(bags.weights, dtype=torch.float32)
    pooled = layer(torch.tensor(bags.indices), torch.tensor(bags.offsets), weights)
    ((pooled - torch.tensor(target)) ** 2).sum().backward()


def test_rowwise_adagrad_is_fbgemms(problem, path):
    ops = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    table, batches = problem
    layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        eps=0.01,
    )
    layer.split_embedding_weights()[0].copy_(torch.tensor(table))
    for batch in batches:
        backward(layer, *batch)

    got, state = train(loss, je.optim.rowwise_adagrad(0.1, eps=0.01), table, batches)
    assert_close(got, layer.split_embedding_weights()[0].numpy())
    assert_close(state[0].m, layer.split_optimizer_states()[0][0].numpy())


def test_adam_is_sparse_adam(problem, path):
    table, batches = problem
    layer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table), freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = torch.optim.SparseAdam(layer.parameters(), 0.1, betas=(0.8, 0.9))
    for step, batch in enumerate(batches, 1):
        # PyTorch adds eps before it corrects the second moment's bias, and optax after.
        optimizer.param_groups[0]["eps"] = 0.01 * (1 - 0.9**step) ** 0.5
        optimizer.zero_grad()
        backward(layer, *batch)
        optimizer.step()

    got, state = train(loss, je.optim.adam(0.1, 0.8, 0.9, 0.01), table, batches)
    assert_close(got, layer.weight.detach().numpy())
    assert_close(state[0].mu, optimizer.state[layer.weight]["exp_avg"].numpy())
    assert_close(state[0].nu, optimizer.state[layer.weight]["exp_avg_sq"].numpy())


def test_adagrad_is_pytorchs_once_its_eps_is_squared(rng):
    """The gradients are from 1e-6 to 1, so the root is at least 10,000 times PyTorch's `eps`."""
    gradients = (rng.uniform(1, 2, (5, 7, 1)) * np.logspace(-6, 0, 7)[:, None]).astype("f4")
    table = torch.zeros(7, 1, requires_grad=True)
    optimizer = torch.optim.Adagrad([table], 0.1)
    for gradient in gradients:
        table.grad = torch.tensor(gradient)
        optimizer.step()

    def trained(eps):
        tx = je.optim.adagrad(0.1, initial_accumulator_value=0, eps=eps)
        return train(
            lambda x, g: (je.embedding(x, np.arange(7)) * g).sum(), tx, jnp.zeros((7, 1)), gradients
        )[0]

    np.testing.assert_allclose(trained(1e-20), table.detach().numpy(), rtol=2e-4)
    assert trained(1e-10)[0, 0] / table[0, 0].item() < 0.5
