"""Plain gradient descent."""

import optax

from jax_embag.optim._building_blocks import add_decay, in_float32_or_wider, scale_by_rate


def sgd(
    learning_rate: optax.ScalarOrSchedule, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """Gradient descent. For momentum, use `lazy(optax.sgd(learning_rate, momentum))`.

        update = -learning_rate * (g + weight_decay * parameter)

    Args:
        learning_rate: a number or a schedule.
        weight_decay: with a `SparseRows` gradient, only the touched rows decay.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table, tx = jnp.full(3, 8.0), je.optim.sgd(0.5, weight_decay=0.5)
        >>> gradient = je.SparseRows.from_rows([1], [2.0], (3,))
        >>> update, _ = tx.update(gradient, tx.init(table), table)
        >>> print(table + update)
        [8. 5. 8.]
    """
    return in_float32_or_wider(add_decay(weight_decay), scale_by_rate(learning_rate))
