"""Classes whose supremum is a function of Xᵀσ."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm import bounds
from jaxerm._core.arithmetic import divide, matmul, norm, safe_sqrt, times
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import as_count, within
from jaxerm._core.module import Requirement, static
from jaxerm._core.namespace import numpy_version, stop_gradient, xp
from jaxerm._designs import Matrix, SparseMatrix
from jaxerm._designs.matrices import column_norms
from jaxerm._runtime.fusion import reduce_columns
from jaxerm._runtime.linalg import eigh
from jaxerm.classes._base import Extent, SupportClass, ball_requirements, single_numbers
from jaxerm.classes._heavy import longest
from jaxerm.regularizers import Ball, L1L2Ball

SMALL_GRAM = 2**24
"""Up to this many multiplications, an operator norm costs about as little as the draws."""


class Linear(SupportClass):
    """The functions θ·x with θ in a norm ball. The supremum is the dual norm of Xᵀσ.

    >>> X = jnp.array([[3.0, 0.0], [0.0, 4.0]])
    >>> float(je.rademacher(jax.random.key(0), je.classes.Linear(je.L2Ball(2.0)), X).value)
    5.0
    """

    ball: Ball
    symmetric: ClassVar[bool] = True
    _takes_sparse: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        return ball_requirements(self.ball)

    def support(self, v: Array) -> Array:
        return self.ball.support(v)

    def extent(self, X: Array, y: Any) -> Extent:
        return linear_extent(self, self.ball, X, _column_lengths(X))

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        return longest(prepared[0], count)


class Sparse(SupportClass):
    """The functions θ·x with ‖θ‖₂ <= radius and at most s non-zero coefficients.

    The supremum is the radius times the norm of the s largest entries of Xᵀσ. The convex
    relaxation `Linear(L1L2Ball(radius √s, radius))` is at most √2 times as complex
    (Krishnamurthy 2017, Example 1). s is static: a new s recompiles.

    >>> X = jnp.array([[3.0, 0.0], [0.0, 4.0]])
    >>> float(je.rademacher(jax.random.key(0), je.classes.Sparse(1, 2.0), X).value)
    4.0
    """

    s: int = static()
    radius: Any
    symmetric: ClassVar[bool] = True
    _takes_sparse: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        as_count("s", self.s)
        return [*single_numbers(self), within("radius", self.radius, 0, ends="[]")]

    def support(self, v: Array) -> Array:
        return times(self.radius, norm(lax.top_k(jnp.abs(v), min(self.s, v.shape[-1]))[0]))

    def extent(self, X: Array, y: Any) -> Extent:
        hull = L1L2Ball(self.radius * math.sqrt(self.s), self.radius)
        return linear_extent(self, hull, X, _column_lengths(X))

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        return longest(prepared[0], count)


class Finite(SupportClass):
    """Finitely many functions, or their convex hull: column j of X holds the values of the j-th.

    >>> X = jnp.array([[1.0, -1.0], [1.0, -1.0]])
    >>> float(je.rademacher(jax.random.key(0), je.classes.Finite(), X).value)
    0.5
    """

    def support(self, v: Array) -> Array:
        # Taking the mean function off keeps the complexity, and removes noise that all share.
        return jnp.max(v - v.mean())

    def extent(self, X: Array, y: Any) -> Extent:
        centered = X - X.mean(-1, keepdims=True)
        centers = jnp.stack([X.mean(-1), (X.max(-1) + X.min(-1)) / 2, 0 * X[:, 0]])
        return Extent(
            norm=norm(centered, axis=0).max(),
            envelope=norm(norm(centered, math.inf)),
            ceiling=len(X) * bounds.massart(X, center=centers).min(),
        )


def _column_lengths(X: Matrix) -> Array:
    if isinstance(X, SparseMatrix):
        return column_norms(X)
    # One pass and no rescaling. Squares that underflow are made up for; overflow only loosens.
    # Halving sets these squares apart from those in `longest`, or XLA would write them all out.
    quarters = reduce_columns(jnp.add, lambda part: jnp.square(part / 2), X)
    return 2 * jnp.sqrt(quarters + len(X) * jnp.finfo(X.dtype).tiny)


_lp_rademacher = numpy_version(inspect.unwrap(bounds.lp_rademacher))(bounds.lp_rademacher)


@numpy_version(lambda function, X: function(X))
def _of_rows(function: Callable[[Array], Array], X: Array) -> Array:
    return jax.vmap(function)(X)


def linear_extent(function_class: SupportClass, ball: Ball, X: Any, lengths: Any) -> Extent:
    """Bound a class of θ·x that lies in `ball` and is closed under changes of sign of any θⱼ.

    `lengths` bounds the norms of the columns of X.
    """
    n, d = X.shape
    overflowed = ~xp.isfinite(lengths).all()
    lengths = xp.where(overflowed, 1, lengths)
    limits = ball.terms().limits
    ceilings = [radius * _lp_rademacher(p=p, scales=lengths, D=1, n=1) for p, radius in limits]
    extent = Extent(function_class.support(lengths), math.inf, xp.stack(ceilings).min())
    if n * d * min(n, d) <= SMALL_GRAM:
        X = xp.where(overflowed, 0, to_array(X, "X"))
        longest = xp.stack([radius * d ** max(0.5 - 1 / p, 0) for p, radius in limits]).min()
        extent = extent._replace(
            norm=xp.minimum(extent.norm, times(longest, operator_norm(X))),
            envelope=norm(_of_rows(function_class.support, X)),
        )
    return Extent(*(xp.where(overflowed | xp.isnan(size), xp.inf, size) for size in extent))


def operator_norm(X: Array) -> Array:
    unit = stop_gradient(xp.abs(X).max())
    tall = divide(X if len(X) >= X.shape[1] else X.T, unit)
    return unit * safe_sqrt(eigh(matmul(tall.T, tall))[0][-1])
