"""The choice among minimisers that differ along directions which no row sees."""

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, norm
from jaxerm._core.control import only_if, select
from jaxerm._problem.convergence import allowance
from jaxerm._problem.null_space import RANK_UNITS, null_space
from jaxerm._problem.problem import Problem
from jaxerm._runtime.linalg import eigh
from jaxerm.solvers._base import Incumbent, Stop

_UNSEEN_UNITS = 64
"""A step that moves the scores by this many ε times their size is in the null space."""
_FAINT_UNITS = 64
"""A ridge this many ε of a column's own curvature is too faint for Newton's steps to follow."""


def may_be_nonunique(problem: Problem) -> Array:
    """Tell whether the regularizer leaves room for several minimisers."""
    return _loose(problem).any()


def shortest(problem: Problem, stop: Stop, start: Incumbent) -> Incumbent:
    """Move to the shortest point with the same scores, which no gap can tell from the others."""
    basis = null_space(problem, problem.weights, problem.pad(_loose(problem), True))
    # A metric shared with other members may have moved a feature that is zero in all of these rows.
    is_empty = problem.pad(problem.model.loose(problem.theta(problem.scale)), False)
    is_empty &= problem.scale == 0

    def shorten(best: Incumbent) -> Incumbent:
        theta = problem.theta(best.x)
        ridge = problem.model.curvature(theta, 0 * problem.model.multipliers(theta))
        ridge *= _loose(problem)
        lengths = problem.pad(jnp.sqrt(divide(ridge, ridge.max(), 1)))
        step = jnp.where(is_empty, best.x, _nearest_in_span(problem, basis, lengths, best.x))
        moves = problem.linearized(problem.weights).input_step(step)
        seen = jnp.sqrt(problem.mean(jnp.square(moves)))
        unseen = seen <= _UNSEEN_UNITS * problem.eps * norm(problem.scale * best.x)
        shorter = best.moved_to(problem, best.x - step)
        harmless = shorter.gap <= best.gap + allowance(problem, best.objective, 0)
        harmless |= stop.met(problem, shorter)
        return select(unseen & harmless, shorter, best)

    return only_if(basis.any() | jnp.any(is_empty & (start.x != 0)), shorten, start)


def _loose(problem: Problem) -> Array:
    """Mark the features that nothing restrains, or only a ridge that is lost in rounding."""
    scale = problem.theta(problem.scale)
    return problem.model.loose(_FAINT_UNITS * problem.eps * jnp.square(scale)) & (scale > 0)


def _nearest_in_span(problem: Problem, basis: Array, lengths: Array, x: Array) -> Array:
    """Minimise ‖lengths * (x - step)‖ over the steps that the columns of `basis` span.

    An accelerator batches `eigh` but not `lstsq`. The normal equations alone would square the
    condition number, so a first decomposition makes the columns nearly orthonormal.
    """

    def decompose(basis: Array) -> tuple[Array, Array]:
        weighed = lengths[:, None] * basis
        values, vectors = eigh(matmul(weighed.T, weighed), problem.design.form.machine)
        return values, matmul(basis, vectors)

    _, basis = decompose(divide(basis, jnp.abs(basis).max()))
    sizes = norm(lengths[:, None] * basis, axis=0)
    counted = sizes > len(x) * problem.eps * sizes.max()
    values, basis = decompose(jnp.where(counted, divide(basis, sizes), 0))
    shares = divide(matmul(lengths * lengths * x, basis), values)
    return matmul(basis, jnp.where(values > RANK_UNITS * problem.eps * values[-1], shares, 0))
