"""Directions that the regularizer leaves free: along them, minimisers may be many, or none."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._linalg import eigh, serial
from jaxerm._numerics import divide, loop, matmul, norm, only_if, select
from jaxerm._problem.limits import Limits
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import conjugate_gradients, method
from jaxerm.losses import Loss, MarginLoss
from jaxerm.solvers._base import Progress, Stop


def settle(problem: Problem, progress: Progress, stop: Stop) -> tuple[Progress, Array]:
    """Prefer the shortest of equally good points, and tell whether there is no minimiser."""
    loose = loose_features(problem)

    def examine(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, escapes = state
        if (endless := never_levels_off(problem.loss, problem.baseline)) is not False:
            free = problem.pad(problem.regularizer.unrestrained(), True)
            escapes |= endless & _separates(problem, progress.x, free)
        if method(*problem.design.shape) == "columns":
            shorter = progress.moved_to(problem, _shortest(problem, progress.x, loose))
            progress = select(stop.met(problem, shorter), shorter, progress)
        return progress, escapes

    return only_if(loose.any() & (stop.max_steps > 0), examine, (progress, lacks_a_class(problem)))


def loose_features(problem: Problem) -> Array:
    """Mark the features that nothing restrains, or only a ridge that is lost in rounding."""
    scale = problem.theta(problem.scale)
    limits = Limits.of(problem.regularizer, scale)
    faint = (limits.l1 == 0) & (limits.l2 <= 16 * problem.eps * jnp.square(scale))
    loose = faint if problem.regularizer.separable else problem.regularizer.unrestrained()
    return loose & (scale > 0)


def lacks_a_class(problem: Problem) -> Array:
    """Tell whether the intercept alone can lower the loss for ever."""
    if not problem.design.intercept:
        return jnp.bool_(False)
    one_class = problem.mean(problem.sign > 0) * problem.mean(problem.sign < 0) == 0
    return never_levels_off(problem.loss, problem.baseline) & one_class


def never_levels_off(loss: Loss, like: Array) -> Any:
    """Tell whether a larger margin always lowers the loss, as far as the dtype of `like` shows."""
    smooth_margin = isinstance(loss, MarginLoss) and loss.smooth and not loss.quadratic
    return smooth_margin and loss.phi_prime(jnp.full_like(like, 40)) < 0


def _null_space(problem: Problem, rows: Array, columns: Array) -> Array:
    """Span the steps on `columns` that these rows do not see, padding with zero vectors.

    The basis is orthonormal once multiplied by the columns' scales.
    """
    inverse = jnp.where(columns, divide(1, problem.scale), 0)
    ratio = problem.design.unit * inverse
    gram = problem.design.gram(rows) * ratio * ratio[:, None]
    values, vectors = eigh(gram + jnp.diag(inverse == 0))
    return inverse[:, None] * vectors * (values <= 16 * problem.eps * values[-1])


def _unseen_part(problem: Problem, x: Array, rows: Array, columns: Array) -> Array:
    """Project x on the steps that `_null_space` spans."""
    if method(*problem.design.shape) == "columns":
        basis = _null_space(problem, rows, columns)
        return matmul(basis, matmul(problem.scale * x, problem.scale[:, None] * basis))
    inverse = jnp.where(columns, divide(1, problem.scale), 0)

    def seen(z: Array) -> Array:
        return inverse * problem.design.adjoint(rows * problem.design.scores(inverse * z))

    z = problem.scale * x
    return inverse * (z - conjugate_gradients(seen, seen(z), 16 * problem.eps, 500))


def _shortest(problem: Problem, x: Array, loose: Array) -> Array:
    """Remove what rounding left in the null space of X, which no gap can detect."""
    basis = _null_space(problem, problem.weights, problem.pad(loose, True))
    ridge = Limits.of(problem.regularizer, problem.theta(x)).l2
    pattern = problem.pad(jnp.sqrt(divide(ridge, ridge.max(), 1)))
    step = matmul(basis, serial(jnp.linalg.lstsq)(pattern[:, None] * basis, pattern * x)[0])
    seen = jnp.sqrt(problem.mean(jnp.square(problem.push(step))))
    return jnp.where(seen <= 64 * problem.eps * norm(problem.scale * x), x - step, x)


class _Search(NamedTuple):
    pinned: Array
    found: Array
    more: Array


def _separates(problem: Problem, x: Array, free: Array) -> Array:
    """Look for a free direction that raises some margin and lowers none.

    A solver runs along such a direction, so it is what remains of x once the margins that stayed
    small are pinned. Rows that the candidate harms are pinned in turn.
    """
    noise = 256 * problem.eps * norm(problem.scale * x)

    def attempt(search: _Search) -> _Search:
        move = problem.push(_unseen_part(problem, x, problem.weights * search.pinned, free))
        harmed, raised = move < -noise, move.max() > jnp.maximum(16 * noise, 0.5)
        more = raised & (jnp.where(search.pinned, 0, move).min() < -noise)
        return _Search(search.pinned | harmed, raised & (move.min() >= -noise), more)

    start = _Search(problem.arguments(x) < 2, jnp.bool_(False), free.any())
    return loop(lambda search: search.more, attempt, start).found
