"""A design whose entries are all stored."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import matmul, safe_sqrt
from jaxerm._core.module import static
from jaxerm._designs.base import Design, usable_sizes
from jaxerm._designs.form import Form, Summation
from jaxerm._designs.variables import Variables
from jaxerm._runtime.fusion import fusion_barrier, over_row_blocks, reduce_columns, reduce_rows

Term = Callable[[Array, Array, Array], Array]

_TREE_WIDTH = 32


class Dense(Design):
    """A dense matrix, which is read in blocks of rows wherever a copy would be large."""

    stored: Array
    """The matrix if the form is row-major, and otherwise its transpose."""
    summation: Summation = static(default=Summation.PRODUCT)

    @classmethod
    def of(cls, matrix: Array, weights: Array, variables: Variables, form: Form) -> Self:
        """Store a matrix, and find its columns' sizes on the rows of positive weight."""
        counted = jnp.broadcast_to(weights > 0, len(matrix))[:, None].astype(matrix.dtype)
        rows = lax.stop_gradient(matrix), counted
        largest = usable_sizes(reduce_columns(jnp.maximum, lambda a, on: jnp.abs(a) * on, *rows))
        return cls(form, variables, largest, None, None, matrix if form.row_major else matrix.T)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape if self.form.row_major else self.stored.shape[::-1]

    def accurate(self, to_last_digits: bool) -> Self:
        by_tree = to_last_digits and self.form.drifts
        return self.replace(summation=Summation.TREE if by_tree else self.form.summation)

    def matvec(self, x: Array) -> Array:
        return matmul(self.stored, x) if self.form.row_major else matmul(x, self.stored)

    def reversible_matvec(self, x: Array) -> Array:
        return jnp.sum(self.stored * x, 1) if self._sums_in_runs else self.matvec(x)

    def rmatvec(self, values: Array) -> Array:
        if self.summation is Summation.BY_PLATFORM:
            return self._by_platform(Dense.rmatvec, values)
        if self.summation is Summation.TREE:
            return self._rmatvec_by_tree(values)
        if not self._sums_in_runs:
            return (
                matmul(values, self.stored) if self.form.row_major else matmul(self.stored, values)
            )
        return jnp.sum(self.stored * fusion_barrier(values)[:, None], 0)

    def rmatmat(self, values: Array) -> Array:
        if self.summation is Summation.BY_PLATFORM:
            return self._by_platform(Dense.rmatmat, values)
        if self.summation is not Summation.PRODUCT:
            return super().rmatmat(values)
        return matmul(values, self._matrix)  # Under `vmap`, XLA would copy the values transposed.

    def abs_matvec(self, x: Array) -> Array:
        return reduce_rows(lambda rows: jnp.sum(jnp.abs(rows * x), 1), self._matrix)

    def abs_rmatvec(self, values: Array) -> Array:
        def product(entries: Array, _: Array, own: Array) -> Array:
            if self.form.row_major:
                return matmul(own.ravel(), jnp.abs(entries))
            return matmul(jnp.abs(entries), own.ravel())

        return self._sum_over_blocks(product, jnp.abs(values))

    def column_norms(self, weights: Array) -> Array:
        def squares(entries: Array, largest: Array, own: Array) -> Array:
            if weights.ndim:  # Rows of weight zero may exceed the others by far.
                return jnp.square(jnp.clip(entries / largest, -1, 1)) * own
            return jnp.square(entries / largest) * own

        return self.column_max * safe_sqrt(self._column_sums(squares, weights))

    def gram(self, weights: Array) -> Array:
        def product(entries: Array, largest: Array, own: Array) -> Array:
            scaled = entries * jnp.sqrt(own) / largest
            return matmul(scaled.T, scaled) if self.form.row_major else matmul(scaled, scaled.T)

        return self._sum_over_blocks(product, weights)

    def kernel(self, row_factors: Array, column_factors: Array) -> Array:
        scaled = self._matrix * row_factors[:, None] * column_factors
        return matmul(scaled, scaled.T)

    def take_rows(self, chosen: Array) -> Self:
        stored = self.stored[chosen] if self.form.row_major else self.stored[:, chosen]
        return self.replace(stored=stored)

    def on_columns(self, chosen: Array) -> Design:
        return dense_part(self, chosen)

    def take_columns(self, chosen: Array) -> Array:
        return self.stored[:, chosen] if self.form.row_major else self.stored[chosen].T

    @property
    def _matrix(self) -> Array:
        return self.stored if self.form.row_major else self.stored.T

    @property
    def _row_axis(self) -> int:
        return 0 if self.form.row_major else 1

    @property
    def _sums_in_runs(self) -> bool:
        """Tell whether to scale all the rows and add them up, which XLA does in short runs."""
        return self.summation is Summation.RUNS

    def _by_platform(self, product: Callable[[Self, Array], Array], values: Array) -> Array:
        return lax.platform_dependent(
            cpu=lambda: product(self.replace(summation=Summation.TREE), values),
            default=lambda: product(self.replace(summation=Summation.PRODUCT), values),
        )

    def _rmatvec_by_tree(self, values: Array) -> Array:
        axis = self._row_axis
        window = (1, _TREE_WIDTH) if axis else (_TREE_WIDTH, 1)

        def term(entries: Array, _: Array, own: Array) -> Array:
            terms = entries * fusion_barrier(own)
            while terms.shape[axis] > _TREE_WIDTH:
                terms = lax.reduce_window(terms, 0.0, lax.add, window, window, "SAME")
            return terms.sum(axis)

        return self._sum_over_blocks(term, values, self.form.rows_per_block)

    def _column_sums(self, entry: Term, weights: Array) -> Array:
        return self._sum_over_blocks(lambda *parts: entry(*parts).sum(self._row_axis), weights)

    def _sum_over_blocks(self, term: Term, weights: Array, longest: int | None = None) -> Array:
        """Add up term(entries, column_max, weights), whose arguments are laid out like `stored`."""
        axis, largest = self._row_axis, jnp.expand_dims(self.column_max, self._row_axis)
        weights = jnp.expand_dims(jnp.broadcast_to(weights, self.shape[0]), 1 - axis)

        def part(is_new: Any, entries: Array, own: Array) -> Array:
            return term(entries, largest, own if is_new is True else jnp.where(is_new, own, 0))

        longest = longest or self.form.rows_in_cache(*self.shape)
        return over_row_blocks(jnp.add, part, (self.stored, weights), longest, axis)


def dense_part(design: Design, chosen: Array) -> Dense:
    """Copy some features' columns, and any intercept's, out of a design of one output."""
    form, variables = design.form, design.variables.restricted(chosen)
    if design.intercept:
        chosen = jnp.append(chosen, jnp.int32(design.shape[1] - 1))
    form = form._replace(row_major=not form.machine.sequential_sums, summation=Summation.PRODUCT)
    matrix = design.take_columns(chosen)
    stored = matrix if form.row_major else matrix.T
    return Dense(form, variables, design.column_max[chosen], None, None, stored)
