"""Changes of variables between a user's (θ, intercept) and the point x that solvers move."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.compensated import exact_dot
from jaxerm._core.module import Module


class Coefficients(NamedTuple):
    theta: Array
    intercept: Array
    rounding: Array
    """What rounding the intercept added to every score."""


class Variables(Module):
    """No change: x = θ, and there is no intercept.

    In both directions, `offset` is a constant that was taken off the targets.
    """

    @property
    def intercept(self) -> bool:
        return False

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        return theta

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        zero = jnp.zeros((), x.dtype)
        return Coefficients(x, zero, zero)


class Centered(Variables):
    """x = (θ, b + centre·θ) for the design [X - centre, 1], where no column offset cancels."""

    centre: Array

    @property
    def intercept(self) -> bool:
        return True

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        return jnp.append(theta, exact_dot(self.centre, theta, intercept, -offset)[0])

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        return Coefficients(x[:-1], *exact_dot(-self.centre, x[:-1], x[-1], offset))


class RowSpace(Variables):
    """The θ of `outer` in an orthonormal `basis` of the rows, of shape (d, n).

    A regularizer that depends on ‖θ‖₂ alone has a solution there.
    """

    basis: Array
    outer: Variables

    @property
    def intercept(self) -> bool:
        return self.outer.intercept

    def to_reduced(self, x: Array) -> Array:
        """Take a point of `outer` here, dropping the part of θ that no row sees."""
        d = len(self.basis)
        return jnp.concatenate([matmul(x[:d], self.basis), x[d:]])

    def from_reduced(self, x: Array) -> Array:
        n = self.basis.shape[1]
        return jnp.concatenate([matmul(self.basis, x[:n]), x[n:]])

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        return self.to_reduced(self.outer.point(theta, intercept, offset))

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        return self.outer.coefficients(self.from_reduced(x), offset)
