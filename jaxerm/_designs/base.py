"""What solvers, gaps and derivatives may ask of a design matrix."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.module import Module, static
from jaxerm._designs.form import Form
from jaxerm._designs.variables import Variables

_HEADROOM = 2**30
"""Dividing by a size nearer than this to the least normal number might overflow."""


def usable_sizes(largest: Array) -> Array:
    """Turn the columns' largest sizes into `column_max`."""
    return jnp.where(largest < jnp.finfo(largest.dtype).tiny * _HEADROOM, 1, largest)


class Design(Module):
    """The matrix A of shape (n, size) that turns a point x into scores.

    Points and columns have shape (size,). Values and weights have the `scores_shape`, or one that
    broadcasts to it.
    """

    form: Form = static()
    variables: Variables
    """How x stands for θ and the intercept."""
    column_max: Array
    """Each column's largest size, or 1 if it is zero. A NaN in the column reaches it."""
    column_min: Array | None
    """The least nonzero size in each column of the user's X. It is kept in float64 alone."""
    unreduced: "Design | None"
    """The design in the user's features, if this one is in a basis of the rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def intercept(self) -> bool:
        """Whether each output has an intercept. Their columns come last."""
        return self.variables.intercept

    @property
    def outputs(self) -> tuple[int, ...]:
        """(K,) if each row has K scores, and otherwise ()."""
        return ()

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.outputs, self.shape[0]

    def for_one_output(self) -> "Design":
        return self

    def split(self, x: Array) -> Array:
        """Give each output its own part of a point, along a first axis if there are several."""
        return x

    def join(self, rows: Array) -> Array:
        """Undo `split`."""
        return rows

    def centred(self, weights: Array) -> Self:
        """Measure each row's scores from their weighted mean, as a loss of their differences does.

        The Gram matrix and the column norms of the result are for these weights alone.
        """
        raise NotImplementedError

    def matvec(self, x: Array) -> Array:
        """Return Ax."""
        raise NotImplementedError

    def rmatvec(self, values: Array) -> Array:
        """Return Aᵀ values."""
        raise NotImplementedError

    def rmatmat(self, values: Array) -> Array:
        """Apply `rmatvec` to each row of the values."""
        return jax.vmap(self.rmatvec)(values)

    def abs_matvec(self, x: Array) -> Array:
        """Return |A||x|, to which the rounding of `matvec` is proportional."""
        raise NotImplementedError

    def abs_rmatvec(self, values: Array) -> Array:
        """Return |A|ᵀ|values|, to which the rounding of `rmatvec` is proportional."""
        raise NotImplementedError

    def column_norms(self, weights: Array) -> Array:
        """Return the square root of the diagonal of Aᵀ diag(weights) A."""
        raise NotImplementedError

    def gram(self, weights: Array) -> Array:
        """Return Aᵀ diag(weights) A for columns divided by `column_max`, which cannot overflow."""
        raise NotImplementedError

    def kernel(self, row_factors: Array, column_factors: Array) -> Array:
        """Return BBᵀ for B = diag(row_factors) A diag(column_factors)."""
        raise NotImplementedError

    def take_rows(self, chosen: Array) -> "Design":
        """Return the design on some of its rows."""
        raise NotImplementedError

    def on_columns(self, chosen: Array) -> "Design":
        """Return a dense design on some distinct features, and any intercept."""
        raise NotImplementedError

    def take_columns(self, chosen: Array) -> Array:
        """Return some distinct columns, as a dense array of n rows."""
        raise NotImplementedError

    def accurate(self, to_last_digits: bool) -> Self:
        """Return the design with sums over the rows that do not drift, at a cost for a batch.

        With `to_last_digits` they take a slower way that loses none.
        """
        return self

    def reversible_matvec(self, x: Array) -> Array:
        """Return Ax, in a form whose reverse derivative is as accurate as `rmatvec`."""
        return self.matvec(x)
