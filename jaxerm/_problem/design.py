"""The design matrix, behind the few products that solvers need."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._batching import on_one_cpu
from jaxerm._linalg import qr
from jaxerm._module import Module, static
from jaxerm._numerics import computed, matmul, only_if, safe_sqrt, vary_together
from jaxerm._problem.compensated import add

Term = Callable[[Array, Array, Array], Array]

_CACHED = 2**21
"""On a CPU, a copy of more entries than this is better made in blocks that stay in cache."""
LONG_SUM = 2**14
"""A CPU's matrix-vector product adds in sequence. Beyond this many rows, float32 then drifts."""


class Design(Module):
    """The matrix that turns a point x into scores.

    With an intercept it is [X - centre, 1] and x = (θ, b + centre·θ), a change of variables that
    keeps large column offsets from cancelling in the scores. Without one it is X, and x = θ.
    """

    stored: Array
    """The matrix or, if `block` is None, its transpose: products run faster along long columns."""
    unit: Array
    """Each column's largest size, which is divided out before anything is squared."""
    uneven: Array
    """Whether some column's largest entry dwarfs a quarter of its nonzero ones."""
    centre: Array | None
    basis: Array | None = None
    """For a narrowed design, the orthonormal columns in which θ is written."""
    block: int | None = static(default=None)
    """How many rows to copy at a time, up to all; None if X is copied whole and transposed."""
    careful: bool = static(default=False)
    """Whether long sums over the rows are kept from drifting, which is slow for a batch of them."""
    last_digits: Any = None
    """If given and true, careful sums also avoid the few roundings that short runs gather."""

    @classmethod
    def build(cls, X: Array, weights: Array, intercept: bool, block: int | None) -> Self:
        """Prepare X. The weights sum to one, and need only resemble those of the problem."""
        centre = None
        if intercept:
            centre = trimmed_centre(lax.stop_gradient(X), weights)
            X = jnp.concatenate([X - centre, jnp.ones_like(X[:, :1])], axis=1)
        return cls(X, X[0], jnp.bool_(False), centre, block=block).holding(X, weights)

    def holding(self, matrix: Array, weights: Array) -> Self:
        """Store a matrix, and survey its rows of positive weight. A NaN in it reaches `unit`."""
        X, counts = lax.stop_gradient(matrix), (weights > 0).astype(matrix.dtype)
        largest = jnp.max(jnp.abs(X) * counts[..., None], axis=0)
        unit = jnp.where(largest < jnp.finfo(X.dtype).tiny * 2**30, 1, largest)
        design = self.replace(stored=matrix if self.block else matrix.T, unit=unit)

        def votes(entries: Array, unit: Array, counts: Array) -> Array:
            dwarfed = jnp.abs(entries) < unit / 256
            return jnp.where(entries == 0, 0, jnp.where(dwarfed, 3 * counts, -counts))

        def count_all(_: Array) -> Array:
            return lax.stop_gradient(design)._column_sums(votes, counts)

        # A few rows are enough to clear a dense column.
        few = slice(None, None, max(len(X) // 24, 1))
        sampled = votes(X[few], unit, jnp.broadcast_to(counts, len(X))[few, None]).sum(0)
        return design.replace(
            uneven=jnp.any(only_if(jnp.any(sampled > -8), count_all, sampled) > 0)
        )

    def rows(self, chosen: Array) -> Self:
        """Return the design on some of its rows."""
        return self.replace(stored=self.stored[chosen] if self.block else self.stored[:, chosen])

    @property
    def matrix(self) -> Array:
        return self.stored if self.block else self.stored.T

    def narrowed(self) -> Self:
        """Write θ in a basis of the row space, which has n dimensions rather than d.

        A regularizer that depends on ‖θ‖₂ alone has a solution there.
        """
        features = self.matrix[:, : self.shape[1] - self.intercept]
        # Householder QR keeps the digits of small columns only if the large ones come first.
        order = jnp.argsort(-self.unit[: features.shape[1]])
        basis, triangle = qr(features[:, order].T)
        matrix = jnp.concatenate([triangle.T, self.matrix[:, features.shape[1] :]], axis=1)
        narrow = self.replace(basis=basis[jnp.argsort(order)])
        return narrow.holding(matrix, jnp.ones_like(matrix[0, 0]))

    def widen(self, x: Array) -> Array:
        """Take a point of a narrowed design back to the original features."""
        if self.basis is None:
            return x
        return jnp.concatenate([matmul(self.basis, x[: self.shape[0]]), x[self.shape[0] :]])

    def narrow(self, x: Array) -> Array:
        """Undo `widen`, dropping the part of θ that no row sees."""
        if self.basis is None:
            return x
        d = self.basis.shape[0]
        return jnp.concatenate([matmul(x[:d], self.basis), x[d:]])

    @property
    def intercept(self) -> bool:
        return self.centre is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape if self.block else self.stored.shape[::-1]

    def scores(self, x: Array) -> Array:
        """Return Xx."""
        return matmul(self.stored, x) if self.block else matmul(x, self.stored)

    def reversible_scores(self, x: Array) -> Array:
        """Return Xx, in a form whose reverse derivative does not drift on a careful design."""
        return jnp.sum(self.stored * x, 1) if self._adds_rows else self.scores(x)

    def adjoint(self, values: Array) -> Array:
        """Return Xᵀ values."""

        def by_tree(_: Any = None) -> Array:
            def term(entries: Array, _: Array, own: Array) -> Array:
                return _sum_by_tree(entries * computed(own), self._row_axis)

            return self._sum_over_blocks(term, values, copies=False)

        drifts = self.careful and self.shape[0] > LONG_SUM and self.unit.dtype == jnp.float32
        if self._adds_rows:
            total = jnp.sum(self.stored * computed(values)[:, None], 0)
            refines = drifts and self.last_digits is not None
            return only_if(self.last_digits, by_tree, total) if refines else total
        if drifts:
            return by_tree()
        return matmul(values, self.stored) if self.block else matmul(self.stored, values)

    @property
    def _adds_rows(self) -> bool:
        """Tell whether to scale all the rows and add them up, which XLA does in short runs."""
        return self.careful and self.block == self.shape[0]

    def score_sizes(self, x: Array) -> Array:
        """Return |X||x|, to which the rounding of `scores` is proportional."""
        return jnp.sum(jnp.abs(self.matrix * x), 1)

    def adjoint_sizes(self, values: Array) -> Array:
        """Return |X|ᵀ|values|, to which the rounding of `adjoint` is proportional."""

        def product(entries: Array, _: Array, own: Array) -> Array:
            return matmul(own.ravel(), jnp.abs(entries if self.block else entries.T))

        return self._sum_over_blocks(product, jnp.abs(values))

    def column_norms(self, weights: Array) -> Array:
        """Return the square root of the diagonal of Xᵀ diag(weights) X."""

        def squares(entries: Array, unit: Array, own: Array) -> Array:
            if weights.ndim:  # Rows of weight zero may exceed the unit by far.
                return jnp.square(jnp.clip(entries / unit, -1, 1)) * own
            return jnp.square(entries / unit) * own

        return self.unit * safe_sqrt(self._column_sums(squares, weights))

    def gram(self, weights: Array) -> Array:
        """Return Xᵀ diag(weights) X, for columns divided by `unit`."""

        def product(entries: Array, unit: Array, own: Array) -> Array:
            scaled = entries * jnp.sqrt(own) / unit
            return matmul(scaled.T, scaled) if self.block else matmul(scaled, scaled.T)

        return self._sum_over_blocks(product, weights)

    def kernel(self, row_factors: Array, column_factors: Array) -> Array:
        """Return AAᵀ for A = diag(row_factors) X diag(column_factors)."""
        scaled = self.matrix * row_factors[:, None] * column_factors
        return matmul(scaled, scaled.T)

    @property
    def _row_axis(self) -> int:
        return 0 if self.block else 1

    def _column_sums(self, entry: Term, weights: Array) -> Array:
        return self._sum_over_blocks(lambda *parts: entry(*parts).sum(self._row_axis), weights)

    def _sum_over_blocks(self, term: Term, weights: Array, copies: bool = True) -> Array:
        """Add up term(entries, unit, weights), whose arguments are laid out like `stored`.

        `copies` says that the term writes out a copy of its entries, which should stay in cache.
        """
        axis = self._row_axis
        unit = jnp.expand_dims(self.unit, axis)
        n, size = self.shape
        weights = jnp.broadcast_to(weights, n)
        length = self.block or n
        # On several devices the rows may be sharded, and slicing them would gather them.
        if copies and on_one_cpu() and n * size > _CACHED:
            length = min(length, max(_CACHED // (4 * size), 4 * size))
        if n <= length:
            return term(self.stored, unit, jnp.expand_dims(weights, 1 - axis))
        count = math.ceil(n / length)
        length = math.ceil(n / count)

        def part(index: Array) -> Array:
            start = jnp.minimum(index * length, n - length)
            rows = lax.dynamic_slice_in_dim(self.stored, start, length, axis)
            own = lax.dynamic_slice_in_dim(weights, start, length)
            own = jnp.where(start + jnp.arange(length) < index * length, 0, own)
            return term(rows, unit, jnp.expand_dims(own, 1 - axis))

        zero = vary_together(jnp.zeros(jax.eval_shape(part, 0).shape, weights.dtype), self, weights)
        high, low = lax.fori_loop(0, count, lambda i, total: add(total, (part(i), 0)), (zero, zero))
        return high + low


def _sum_by_tree(terms: Array, axis: int) -> Array:
    window = (1, 32) if axis else (32, 1)
    while terms.shape[axis] > 32:
        terms = lax.reduce_window(terms, 0.0, lax.add, window, window, "SAME")
    return terms.sum(axis)


def trimmed_centre(values: Array, weights: Array) -> Array:
    """Average over the rows, leaving out far outliers: their mean would round the others away.

    The second pass removes a constant exactly. Any point amid the data serves as a centre, so a
    few thousand rows are enough if all count alike.
    """
    if weights.ndim == 0 and len(values) >= 4096:
        values = values[:: len(values) // 2048]
        weights = jnp.full_like(weights, 1 / len(values))
    weights = jnp.broadcast_to(lax.stop_gradient(weights), values.shape[0])
    rough = matmul(weights, values)
    weights = weights.reshape(-1, *(1,) * rough.ndim)
    distance = jnp.abs(values - rough)
    kept = jnp.where(distance > 16 * jnp.sum(weights * distance, 0), 0, weights)
    return rough + jnp.sum(kept * (values - rough), 0) / jnp.sum(kept, 0)
