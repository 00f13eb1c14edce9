"""The trust-region problem, which gives exact suprema for the square loss."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import divide, matmul, norm
from jaxerm._core.danskin import with_slope_of
from jaxerm._core.module import Requirement
from jaxerm._core.roots import bisect
from jaxerm._runtime.linalg import eigh
from jaxerm.bounds._hypotheses import MATRIX, Range, hypotheses


def _shapes(A: Array, b: Array, **_: Array) -> list[Requirement]:
    if A.shape[-2:] != 2 * b.shape[-1:]:
        raise ValueError(f"A must be (d, d) and b (d,), but they are {A.shape} and {b.shape}.")
    return []


@hypotheses(_shapes, A=MATRIX, b=Range(-math.inf, ends="()", axes=1))
def ball_quadratic_max(A: Array, b: Array, *, D: Array) -> Array:
    """Return the maximum of θᵀAθ - 2b·θ over ‖θ‖ <= D, for any A, definite or not.

    With A and b the population moments E xxᵀ and E yx less the empirical ones, this is the
    uniform deviation of the square loss, up to a constant (Bach 2020, section 4.2). The value
    comes from the dual problem, which has no gap. It has first derivatives only.

    >>> print(je.bounds.ball_quadratic_max([[2, 0], [0, -1]], [0, 1], D=1))
    2.333...
    """
    on_unit_ball = jnp.vectorize(_unit_ball_max, signature="(d,d),(d)->()")
    return D * on_unit_ball(D[..., None, None] * A, b)


def _unit_ball_max(A: Array, b: Array) -> Array:
    eigenvalues, basis = eigh(lax.stop_gradient(A + A.T) / 2)
    slopes = matmul(lax.stop_gradient(b), basis)
    floor = jnp.maximum(eigenvalues[-1], 0)

    def point(lift: Array) -> Array:
        """Maximise the Lagrangian whose multiplier is floor + lift."""
        return -divide(slopes, floor - eigenvalues + lift)

    lift = bisect(lambda lift: norm(point(lift)) <= 1, 0 * floor, norm(slopes))
    best = point(lift)
    value = floor + lift - jnp.sum(slopes * best)
    # If A curves up, the maximiser is on the sphere even when b has no part along the top axis.
    rest = jnp.sqrt(jnp.maximum(1 - jnp.square(best[:-1]).sum(), 0))
    best = best.at[-1].set(jnp.where(floor > 0, jnp.copysign(rest, best[-1]), best[-1]))
    theta = matmul(basis, best)
    return with_slope_of(value, matmul(matmul(A, theta) - 2 * b, theta))
