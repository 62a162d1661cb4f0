"""The kernels that move an optimizer's state in the touched rows, in place when it is donated."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call, height_operand
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives import run_kernels
from jax_embag._primitives.example_inputs import Sample
from jax_embag._primitives.kernel import Examples, Kernel, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.automatic_axes import AutomaticLayout


class ElementwiseStep(run_kernels.RunKernel[Arrays]):
    """Applies `rule` to each element of the touched rows. It gives the new states, then the steps.

    `ffi/common/optimizer_rules.h` has the same rules, and the order of their constants.
    """

    multiple_results = True
    num_states: ClassVar[int]
    num_constants: ClassVar[int]

    def rule(self, gradient: Array, states: Arrays, constants: Array) -> tuple[Array, Arrays]:
        """The step and the new states. It also serves dense gradients."""
        raise NotImplementedError

    def result_types(self, runs: SortedGrad, states: Arrays, _: Array) -> list[Result]:
        return [*(Result(x.shape, x.dtype) for x in states), run_kernels.row_per_run(runs)]

    def reference(self, runs: SortedGrad, states: Arrays, constants: Array) -> Arrays:
        old = [run_kernels.gather_rows(state, runs) for state in states]
        steps, new = self.rule(run_kernels.scaled_sums(runs), old, constants)
        stored = [
            run_kernels.scatter_rows(x, runs, rows) for x, rows in zip(states, new, strict=True)
        ]
        return [*stored, jnp.where(runs.in_use()[:, None], steps, 0)]

    def examples(self, sample: Sample) -> Examples:
        states = [abs(sample.table.astype(sample.wide))] * self.num_states
        constants = jnp.linspace(0.5, 1, self.num_constants, dtype=sample.wide)
        return (((runs, states, constants), {}) for runs in sample.gradients)

    def apply(
        self, runs: SortedGrad, states: Arrays, constants: Array
    ) -> tuple[SortedGrad, Arrays]:
        """Gives the steps and the new states, for a table that may be sharded."""
        shards, ndims = [*map(runs.reshard, states)], [*(x.ndim for x in states), 2]
        *new_states, steps = runs.map_shards(self, (shards, constants), ndims)
        return runs.with_sums(steps), [*map(meshes.reshard_like, new_states, states)]


class _Adagrad(ElementwiseStep):
    num_states, num_constants = 1, 1

    def rule(self, gradient: Array, states: Arrays, constants: Array) -> tuple[Array, Arrays]:
        (eps,) = constants
        squares = states[0] + gradient * gradient
        return jnp.where(squares > 0, jax.lax.rsqrt(squares + eps), 0) * gradient, [squares]


class _Adam(ElementwiseStep):
    num_states, num_constants = 2, 7

    def rule(self, gradient: Array, states: Arrays, constants: Array) -> tuple[Array, Arrays]:
        b1, one_minus_b1, correction1, b2, one_minus_b2, correction2, eps = constants
        mu = b1 * states[0] + one_minus_b1 * gradient
        nu = b2 * states[1] + one_minus_b2 * (gradient * gradient)
        return mu * correction1 / (jnp.sqrt(nu * correction2) + eps), [mu, nu]


class _RowwiseAdagrad(Kernel[Arrays]):
    """Applies `rule` to the touched rows, given the norms of their gradients before `scale`.

    It gives the new totals, and then each run's factor.
    """

    multiple_results = True

    def rule(self, mean_squares: Array, totals: Array, eps: Array) -> tuple[Array, Array]:
        """The factors and the new totals. It also serves dense gradients."""
        totals += mean_squares
        # A row that has seen only zeros gets a factor of 0, where an eps of 0 would give NaN.
        divisors = jnp.sqrt(totals) + eps
        return jnp.where(divisors == 0, 0, 1 / jnp.where(divisors == 0, 1, divisors)), totals

    def result_types(self, norms: SortedGrad, _: Array, totals: Array, **__: int) -> list[Result]:
        return [Result(x.shape, x.dtype) for x in (totals, norms.values)]

    def reference(self, norms: SortedGrad, eps: Array, totals: Array, *, width: int) -> Arrays:
        runs = norms.replace(values=norms.values[:, None])
        mean_squares = run_kernels.scaled_sums(runs) ** 2 / jnp.asarray(width, totals.dtype)
        factors, new = self.rule(mean_squares, run_kernels.gather_rows(totals, runs), eps)
        return [
            run_kernels.scatter_rows(totals, runs, new),
            jnp.where(runs.in_use(), factors[:, 0], 0),
        ]

    def partition_automatic(
        self, run: Function, layout: AutomaticLayout, *operands: PyTree, width: int
    ) -> Arrays:
        def step(norms: SortedGrad, tables: Arrays, eps: Array) -> PyTree:
            return run(norms, eps, *tables, width=width)

        (norms, eps, totals), results = operands, self.result_types(*operands)
        return run_kernels.on_own_rows(
            layout.table(totals.shape), step, results, norms, [totals], eps
        )

    def native(
        self, call: Call, norms: SortedGrad, eps: Array, totals: Array, *, width: int
    ) -> Arrays:
        runs = norms.count, norms.rows, norms.scale
        return call(*runs, eps, height_operand(width), totals, norms.values, in_place=[5, 6])

    def examples(self, sample: Sample) -> Examples:
        runs, (values, totals) = (
            sample.gradients[0],
            abs(sample.floats(sample.wide, 2, sample.ROWS)),
        )
        norms = runs.with_sums(values).replace(scale=runs.scale)
        yield (norms, jnp.array(0.5, sample.wide), totals), {"width": 3}

    def apply(
        self, runs: SortedGrad, eps: Array, totals: Array, width: int
    ) -> tuple[SortedGrad, Array]:
        """Gives the steps and the new totals, for a table that may be sharded."""
        args, columns = (eps, runs.reshard(totals)), runs.sharding.columns if runs.sharding else ()
        totals, factors = runs.map_shards(self._step, args, [1, 1], width=width, columns=columns)
        return runs.replace(run_scales=factors), totals

    def _step(
        self, runs: SortedGrad, eps: Array, totals: Array, *, width: int, columns: meshes.Axes
    ) -> Arrays:
        norms, earlier = run_kernels.unscaled_norms(runs), runs.run_scales
        norms, scale = norms if earlier is None else norms * earlier, runs.scale
        if columns:  # Scaling first keeps the squares finite.
            squares = (norms if scale is None else norms * scale) ** 2
            norms, scale = jnp.sqrt(jax.lax.psum(squares, columns)), jnp.ones((), norms.dtype)
        totals, factors = self(runs.with_sums(norms).replace(scale=scale), eps, totals, width=width)
        return [totals, factors if earlier is None else factors * earlier]


adagrad = _Adagrad("adagrad")
adam = _Adam("adam")
rowwise_adagrad = _RowwiseAdagrad("rowwise_adagrad")
