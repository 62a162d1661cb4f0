"""`StepKernel`: turns an optimizer's rule into a step, for an array or for the touched rows."""

from typing import ClassVar

import jax.numpy as jnp

from jax_embag._base.types import Array, Arrays
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives import run_kernels
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse.sparse_rows import SparseRows, runs_for, with_gradient
from jax_embag.optim._leaves import Leaf


class StepKernel(run_kernels.RunKernel[Arrays]):
    """An optimizer whose state has a number for each element of a parameter.

    A subclass defines `rule`. The native kernel of the same name applies its C++ counterpart, from
    `ffi/common/optimizer_rules.h`, to the touched rows, and updates their states in place.
    """

    multiple_results = True
    num_states: ClassVar[int]
    num_constants: ClassVar[int]

    def rule(self, gradient: Array, states: Arrays, constants: Array) -> tuple[Array, Arrays]:
        """Returns the step and the new states. `constants` has the C++ rule's fields, in order."""
        raise NotImplementedError

    def step(self, gradient: Leaf, states: Arrays, constants: Array) -> tuple[Leaf, ...]:
        """One parameter's step, followed by its new states."""
        if not isinstance(gradient, SparseRows):
            step, states = self.rule(gradient.astype(constants.dtype), states, constants)
            return step, *states
        runs = runs_for(gradient, max(states, key=meshes.spec_of)).astype(constants.dtype)
        *states, steps = self(runs, states, constants, None)
        return with_gradient(gradient, runs.with_sums(steps)), *states

    def reference(self, runs: SortedGrad, states: Arrays, constants: Array, _: None) -> Arrays:
        old = [run_kernels.gather_rows(state, runs) for state in states]
        steps, new = self.rule(self._input_of_rule(runs), old, constants)
        pairs = zip(states, new, strict=True)
        stored = [run_kernels.scatter_rows(state, runs, rows) for state, rows in pairs]
        return [*stored, jnp.where(runs.in_use()[:, None], steps, 0)]

    def _input_of_rule(self, runs: SortedGrad) -> Array:
        return run_kernels.scaled_sums(runs)


class RowStepKernel(StepKernel):
    """An optimizer whose state has one number for each row.

    Its `rule` takes the sum of a row's squared gradients, and gives the factor that turns that
    row's gradient into its step. The kernel reads only the norms, so no row is stored for a run.
    """

    def step(self, gradient: Leaf, states: Arrays, constants: Array) -> tuple[Leaf, ...]:
        if not isinstance(gradient, SparseRows):
            gradient, columns = gradient.astype(constants.dtype), tuple(range(1, gradient.ndim))
            factors, states = self.rule(jnp.sum(gradient**2, axis=columns), states, constants)
            return gradient * jnp.expand_dims(factors, columns), *states
        runs = runs_for(gradient, max(states, key=meshes.spec_of)).astype(constants.dtype)
        *states, factors = self(_norms_of(runs), states, constants, None)
        factors = factors[:, 0] if runs.run_scales is None else factors[:, 0] * runs.run_scales
        return with_gradient(gradient, runs.replace(run_scales=factors)), *states

    def _input_of_rule(self, runs: SortedGrad) -> Array:
        return run_kernels.scaled_sums(runs) ** 2


def _norms_of(runs: SortedGrad) -> SortedGrad:
    """A gradient of width 1 that holds the norm of each touched row, up to its sign."""
    norms = run_kernels.unscaled_norms(runs)
    if runs.run_scales is not None:
        norms *= runs.run_scales[:, None]
    if runs.sharding and runs.sharding.columns:
        # Scaling first keeps the squares finite.
        squares = (norms if runs.scale is None else norms * runs.scale) ** 2
        return runs.with_row_values(jnp.sqrt(squares.sum(1, keepdims=True)))
    return runs.with_row_values(norms).replace(scale=runs.scale)
