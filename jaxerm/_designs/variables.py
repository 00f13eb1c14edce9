"""Changes of variables between a user's (θ, intercept) and the point x that solvers move."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import matmul, norm
from jaxerm._core.compensated import exact_dot
from jaxerm._core.module import Module

Coefficients = tuple[Array, Array]
"""θ and the intercept."""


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
        return x, jnp.zeros((), x.dtype)

    def sizes(self, scale: Array, x: Array, offset: Array) -> tuple[Array, Any]:
        """Bound the sum of a score's terms in root mean square, and the size of the intercept.

        `scale` is the root mean square of each column.
        """
        return jnp.sum(scale * jnp.abs(x)), 0

    def centre_sizes(self, like: Array) -> Array:
        """Bound what centring took off each column, in an array like x."""
        return jnp.zeros_like(like)

    def restricted(self, chosen: Array) -> "Variables":
        """Return the variables of some of the features."""
        return self

    def to_reduced(self, x: Array) -> Array:
        """Take a point in the user's features here, dropping any part that no row sees."""
        return x

    def from_reduced(self, x: Array) -> Array:
        return x


class Centered(Variables):
    """x = (θ, b + centre·θ) for the design [X - centre, 1], where no column offset cancels."""

    centre: Array

    @property
    def intercept(self) -> bool:
        return True

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        return jnp.append(theta, exact_dot(self.centre, theta, intercept, -offset))

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        return x[:-1], exact_dot(-self.centre, x[:-1], x[-1], offset)

    def sizes(self, scale: Array, x: Array, offset: Array) -> tuple[Array, Any]:
        intercept = jnp.sum(jnp.append(-self.centre, 1) * x) + offset
        return super().sizes(scale, x, offset)[0], jnp.abs(intercept)

    def centre_sizes(self, like: Array) -> Array:
        return jnp.append(jnp.abs(self.centre), 0)

    def restricted(self, chosen: Array) -> Variables:
        return Centered(self.centre[chosen])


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
        d = len(self.basis)
        return jnp.concatenate([matmul(x[:d], self.basis), x[d:]])

    def from_reduced(self, x: Array) -> Array:
        n = self.basis.shape[1]
        return jnp.concatenate([matmul(self.basis, x[:n]), x[n:]])

    def point(self, theta: Array, intercept: Array, offset: Array) -> Array:
        return self.to_reduced(self.outer.point(theta, intercept, offset))

    def coefficients(self, x: Array, offset: Array) -> Coefficients:
        return self.outer.coefficients(self.from_reduced(x), offset)

    def centre_sizes(self, like: Array) -> Array:
        length = norm(self.outer.centre_sizes(like))
        return jnp.zeros_like(like).at[: self.basis.shape[1]].set(length)

    def sizes(self, scale: Array, x: Array, offset: Array) -> tuple[Array, Any]:
        """The rounding is that of the user's features, so only lengths say anything of it."""
        n = self.basis.shape[1]
        length, level = norm(x[:n]), jnp.abs(x[n:]).sum()
        terms = norm(scale[:n]) * length + level
        if not isinstance(self.outer, Centered):
            return terms, 0
        return terms, norm(self.outer.centre) * length + level + jnp.abs(offset)
