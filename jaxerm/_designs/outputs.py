"""One design that gives several scores for each row."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, matmul, norm
from jaxerm._core.module import static
from jaxerm._designs.base import Design
from jaxerm._designs.variables import Coefficients, Variables


def _split(x: Array, outputs: int, intercept: bool) -> Array:
    """Turn (θ₁, ..., θ_K, b₁, ..., b_K) into a row (θₖ, bₖ) for each output."""
    if not intercept:
        return x.reshape(outputs, -1)
    return jnp.concatenate([x[:-outputs].reshape(outputs, -1), x[-outputs:, None]], 1)


def _join(rows: Array, intercept: bool) -> Array:
    return jnp.concatenate([rows[:, :-1].ravel(), rows[:, -1]]) if intercept else rows.ravel()


class EachOutput(Variables):
    """The variables of `single` for each output. θ has shape (d, K), and the intercept (K,)."""

    single: Any
    outputs: int = static()

    @property
    def intercept(self) -> bool:
        return self.single.intercept

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        rows = jax.vmap(self.single.point)(theta.T, intercept, self._each(offset))
        return _join(rows, self.intercept)

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        theta, intercept = jax.vmap(self.single.coefficients)(self._rows(x), self._each(offset))
        return theta.T, intercept

    def sizes(self, scale: Array, x: Array, offset: Array) -> tuple[Array, Any]:
        each = jax.vmap(self.single.sizes)(self._rows(scale), self._rows(x), self._each(offset))
        return norm(each[0]), norm(each[1].astype(x.dtype))

    def centre_sizes(self, like: Array) -> Array:
        return _join(jax.vmap(self.single.centre_sizes)(self._rows(like)), self.intercept)

    def to_reduced(self, x: Array) -> Array:
        return _join(jax.vmap(self.single.to_reduced)(self._rows(x)), self.intercept)

    def from_reduced(self, x: Array) -> Array:
        return _join(jax.vmap(self.single.from_reduced)(self._rows(x)), self.intercept)

    def _rows(self, x: Array) -> Array:
        return _split(x, self.outputs, self.intercept)

    def _each(self, offset: Array) -> Array:
        return jnp.broadcast_to(offset.ravel(), self.outputs)


class Outputs(Design):
    """A copy of the `single` design for each of K outputs. Scores have shape (K, n).

    Points are flat: θ output by output, then the intercepts.
    """

    single: Design
    count: int = static()
    shares: Array | None = None
    """If given, each row's scores are measured from their mean under these shares."""

    @classmethod
    def of(cls, single: Design, count: int) -> Self:
        def tiled(columns: Any) -> Any:
            each = None if columns is None else jnp.broadcast_to(columns, (count, len(columns)))
            return None if each is None else _join(each, single.intercept)

        extremes = tiled(single.column_max), tiled(single.column_min)
        unreduced = single.unreduced and cls.of(single.unreduced, count)
        variables = EachOutput(single.variables, count)
        return cls(single.form, variables, *extremes, unreduced, single, count)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.single.shape[0], self.count * self.single.shape[1]

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.count,)

    def for_one_output(self) -> Design:
        return self.single

    def split(self, x: Array) -> Array:
        return _split(x, self.count, self.intercept)

    def join(self, rows: Array) -> Array:
        return _join(rows, self.intercept)

    def centred(self, weights: Array) -> Self:
        weights = self._each(weights)
        return self.replace(shares=divide(weights, weights.sum(0)))

    def accurate(self, to_last_digits: bool) -> Self:
        return self.replace(single=self.single.accurate(to_last_digits))

    def matvec(self, x: Array) -> Array:
        scores = jax.vmap(self.single.matvec)(self.split(x))
        return scores if self.shares is None else scores - jnp.sum(self.shares * scores, 0)

    def rmatvec(self, values: Array) -> Array:
        values = values if self.shares is None else values - self.shares * values.sum(0)
        return self.join(self.single.rmatmat(self._each(values)))

    def abs_matvec(self, x: Array) -> Array:
        return jax.vmap(self.single.abs_matvec)(self.split(x))

    def abs_rmatvec(self, values: Array) -> Array:
        return self.join(jax.vmap(self.single.abs_rmatvec)(self._each(values)))

    def column_norms(self, weights: Array) -> Array:
        if self.shares is not None:
            weights = weights * matmul(1 - jnp.eye(self.count, dtype=weights.dtype), self.shares)
        if weights.ndim == 2:
            return self.join(lax.map(self.single.column_norms, weights))
        return self.join(jnp.tile(self.single.column_norms(weights), (self.count, 1)))

    def gram(self, weights: Array) -> Array:
        identity = np.eye(self.count, dtype=weights.dtype)[:, :, None, None]
        if self.shares is None:
            each = lax.map(self.single.gram, weights) if weights.ndim == 2 else None
            return self._assembled(identity * (self.single.gram(weights) if each is None else each))
        # Each pair of outputs adds a term in the difference of their scores, so nothing cancels.
        pairs, weights, shares = np.triu_indices(self.count, 1), self._each(weights), self.shares
        indices = jnp.array(pairs, jnp.int32).T
        grams = lax.map(lambda pair: self.single.gram(weights[pair[0]] * shares[pair[1]]), indices)
        blocks = jnp.zeros((self.count, self.count, *grams.shape[1:]), grams.dtype)
        blocks = blocks.at[pairs].set(grams)
        blocks += blocks.swapaxes(0, 1)
        return self._assembled(identity * blocks.sum(0) - blocks)

    def kernel(self, row_factors: Array, column_factors: Array) -> Array:
        (K, n), ones = row_factors.shape, jnp.ones_like(row_factors[0])
        each = jax.vmap(self.single.kernel, (None, 0))(ones, self.split(column_factors))
        kernel = jnp.eye(K, dtype=each.dtype)[:, None, :, None] * each[:, :, None]
        if self.shares is not None:
            kernel -= jnp.sum(self.shares[:, :, None, None] * kernel, 0)
            kernel -= jnp.sum(self.shares * kernel, 2, keepdims=True)
        return (row_factors[:, :, None, None] * kernel * row_factors).reshape(K * n, K * n)

    def take_rows(self, chosen: Array) -> Self:
        return self.replace(single=self.single.take_rows(chosen))

    def on_columns(self, chosen: Array) -> Design:
        return self.of(self.single.on_columns(chosen), self.count)

    def _each(self, values: Array) -> Array:
        return jnp.broadcast_to(values, self.scores_shape)

    def _assembled(self, blocks: Array) -> Array:
        """Lay blocks of shape (K, K, size, size) out as a matrix over flat points."""
        half = jax.vmap(jax.vmap(self.join, 1), 0)(blocks)
        return jax.vmap(self.join, 2)(half)
