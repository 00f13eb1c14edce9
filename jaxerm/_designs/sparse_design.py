"""A design that is stored by its nonzeros."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import safe_sqrt
from jaxerm._designs.base import Design, usable_sizes
from jaxerm._designs.dense import Dense, dense_part
from jaxerm._designs.form import Form
from jaxerm._designs.pieces import Pieces, product
from jaxerm._designs.sparse_matrix import written_out
from jaxerm._designs.variables import Variables

PRODUCTS_AT_ONCE = 16
"""So many columns of a Gram matrix or kernel are formed together."""


class Sparse(Design):
    """Sparse columns, beside a dense block of those that are at least half full.

    Only the block is centred, and it holds the intercept's column. The mean of any other column is
    smaller than its spread, so no offset cancels there.
    """

    rows: Pieces
    columns: Pieces
    full: Dense | None
    places: Array
    """The entries of x that go with the block."""

    @classmethod
    def of(
        cls,
        rows: Pieces,
        columns: Pieces,
        full: Dense | None,
        places: Array,
        weights: Array,
        variables: Variables,
        form: Form,
    ) -> Self:
        """Join the parts, and find the columns' sizes on the rows of positive weight."""
        fixed, counted = lax.stop_gradient(columns), weights > 0 if weights.ndim else None
        draft = cls(form, variables, weights, None, None, rows, columns, full, places)
        largest = draft._joined(usable_sizes(fixed.largest(counted)), lambda full: full.column_max)
        if rows.values.dtype != jnp.float64:
            return draft.replace(column_max=largest)
        smallest = draft._joined(fixed.smallest(counted), lambda full: full.column_min)
        return draft.replace(column_max=largest, column_min=smallest)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.count, self.columns.count + self.intercept

    def accurate(self, to_last_digits: bool) -> Self:
        return self.replace(full=self.full and self.full.accurate(to_last_digits))

    def matvec(self, x: Array) -> Array:
        scores = product(self.rows, self.columns, x[: self.columns.count])
        return scores + self.full.matvec(x[self.places]) if self.full else scores

    def rmatvec(self, values: Array) -> Array:
        values = jnp.broadcast_to(values, self.rows.count)
        sums = product(self.columns, self.rows, values)
        return self._joined(sums, lambda full: full.rmatvec(values))

    def abs_matvec(self, x: Array) -> Array:
        sizes = product(*self._sizes(), jnp.abs(x[: self.columns.count]))
        return sizes + self.full.abs_matvec(x[self.places]) if self.full else sizes

    def abs_rmatvec(self, values: Array) -> Array:
        sums = product(*self._sizes()[::-1], jnp.broadcast_to(jnp.abs(values), self.rows.count))
        return self._joined(sums, lambda full: full.abs_rmatvec(values))

    def column_norms(self, weights: Array) -> Array:
        def squares(values: Array, largest: Array) -> Array:
            # Rows of weight zero may exceed the others by far.
            return jnp.where(
                jnp.isinf(values), jnp.nan, jnp.square(jnp.clip(values / largest, -1, 1))
            )

        largest = self.column_max[: self.columns.count]
        by_rows = self.rows.replace(values=squares(self.rows.values, largest[self.rows.indices]))
        each = jnp.broadcast_to(weights, self.rows.count)
        sums = product(self.columns.map(squares, largest), by_rows, each)
        return self._joined(largest * safe_sqrt(sums), lambda full: full.column_norms(weights))

    def gram(self, weights: Array) -> Array:
        def times(x: Array) -> Array:
            scores = jnp.clip(self.matvec(x / self.column_max), -1, 1)
            return self.rmatvec(weights * scores) / self.column_max

        return self._symmetric_matrix(times, self.shape[1])

    def kernel(self, row_factors: Array, column_factors: Array) -> Array:
        def times(values: Array) -> Array:
            x = column_factors * (column_factors * self.rmatvec(row_factors * values))
            return row_factors * self.matvec(x)

        return self._symmetric_matrix(times, self.shape[0])

    def take_rows(self, chosen: Array) -> Design:
        return SomeRows(self.form, self.variables, self.column_max, None, None, self, chosen)

    def on_columns(self, chosen: Array) -> Design:
        return dense_part(self, chosen)

    def take_columns(self, chosen: Array) -> Array:
        block = self.full.take_columns(jnp.arange(len(self.places))) if self.full else None
        return written_out(self.rows, block, self.places, chosen, self.shape[1])

    def _sizes(self) -> tuple[Pieces, Pieces]:
        return self.rows.map(jnp.abs), self.columns.map(jnp.abs)

    def _joined(self, of_columns: Array, of_block: Callable[[Dense], Any]) -> Array:
        """Complete numbers for the sparse columns by those for the block."""
        if self.full is None:
            return of_columns
        whole = jnp.pad(of_columns, (0, int(self.intercept)))
        return whole.at[self.places].set(of_block(self.full), unique_indices=True)

    def _symmetric_matrix(self, times: Callable[[Array], Array], size: int) -> Array:
        def column(index: Array) -> Array:
            return times((jnp.arange(size) == index).astype(self.column_max.dtype))

        matrix = lax.map(column, jnp.arange(size), batch_size=PRODUCTS_AT_ONCE)
        return (matrix + matrix.T) / 2


class SomeRows(Design):
    """The products with some rows of a design, at the cost of those with all of them."""

    whole: Design
    chosen: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.chosen), self.whole.shape[1]

    def matvec(self, x: Array) -> Array:
        return self.whole.matvec(x)[self.chosen]

    def rmatvec(self, values: Array) -> Array:
        zeros = jnp.zeros(self.whole.shape[0], values.dtype)
        return self.whole.rmatvec(zeros.at[self.chosen].add(values))
