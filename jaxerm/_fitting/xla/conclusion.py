"""The one place where a gap is made: from a point and dual variables to the user's numbers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.control import only_if
from jaxerm._core.tolerances import ROUNDING_SHARE
from jaxerm._designs.variables import Coefficients
from jaxerm._fitting.xla.plan import Checks
from jaxerm._problem.certificate import Dual, Primal, bound_by_entries, bound_by_norms
from jaxerm._problem.convergence import allowance, fine_allowance, fits_exactly, proved_allowance
from jaxerm._problem.correction import corrected_bound
from jaxerm._problem.gap import measure
from jaxerm._problem.problem import Problem
from jaxerm._runtime.fusion import stored

_STRETCHES = (0, 4, 32, 256, 2048)
"""By how many ε a classifier's margins may be widened, so that rounding leaves them past a kink."""
_STRETCH_GAIN = ROUNDING_SHARE / 64
"""The share of the objective that this must gain."""


class Conclusion(NamedTuple):
    theta: Array
    intercept: Array
    objective: Array
    gap: Array
    meets_tol: Array
    """Whether the gap meets `tol` before rounding is charged to it."""
    solved: Array
    """Whether it does, and the charge would be small enough had θ not been rounded."""
    converged: Array


def certify(
    problem: Problem, x: Array, duals: Array | None, tol: Array, dtype: Any, checks: Checks | None
) -> Conclusion:
    """Round x to `dtype` in the user's variables, and bound its excess over the optimum.

    Any dual variables give a true bound, so no solver can make it false. None stands for phi'(u).
    Only with `checks` can an optimum be accepted as zero, or the dual point be corrected.
    """
    eps, (whole, whole_x) = float(jnp.finfo(dtype).eps), problem.unreduced(x)
    theta, intercept = _rounded(whole, whole_x, dtype)
    measured = measure(problem, x, u := problem.loss_inputs(x), duals)
    objective, duals = measured.objective, measured.dual.values
    meets_tol = measured.gap <= allowance(problem, objective, tol)
    if problem.entrywise:
        primal = Primal.at(whole, theta, intercept)
        if problem.loss._classifies and not problem.loss.smooth:
            (theta, intercept), primal = only_if(
                _pays_at_kinks(whole, primal, objective),
                lambda _: _stretched(whole, whole_x, dtype),
                ((theta, intercept), primal),
            )
        objective = whole.objective(primal.x, primal.u)
        gap = bound_by_entries(whole, primal, Dual.of(whole, duals))
    else:
        gap = bound_by_norms(problem, x, u, measured)

    rise = jnp.maximum(objective - measured.objective, 0)
    fine = fine_allowance(problem, objective, tol, eps)
    allowed = proved_allowance(problem, objective, tol, eps)
    is_zero = checks is not None and fits_exactly(whole, primal.x, intercept, gap, eps)
    if checks and checks.corrector:
        solving = whole.replace(linear_solver=checks.corrector)
        gap = only_if(
            (gap > jnp.minimum(measured.gap + rise + fine, allowed)) & ~is_zero,
            lambda gap: corrected_bound(solving, primal, duals, gap, allowed),
            gap,
        )
        meets_tol |= gap <= allowance(problem, objective, tol)

    # Float64 may hold an objective that the caller's dtype does not.
    objective, is_finite = objective + problem.constant, jnp.isfinite(objective)
    meets_tol &= is_finite & (jnp.abs(objective) <= jnp.finfo(dtype).max)
    solved = is_zero | (meets_tol & (gap - rise <= allowed))
    converged = is_zero | (meets_tol & (gap <= allowed) & (rise <= fine))
    gap += problem.constant_rounding
    return Conclusion(theta, intercept, objective, gap, meets_tol, solved, converged)


def _pays_at_kinks(problem: Problem, primal: Primal, unrounded: Array) -> Array:
    """Tell whether scaling θ up could lower the bound on the objective.

    The losses at the two ends of a margin's rounding interval average to its loss, unless a kink
    lies between them.
    """
    low, high = (problem.objective(primal.x, end) for end in primal.ends)
    return low + high > (2 + _STRETCH_GAIN) * unrounded


def _stretched(problem: Problem, x: Array, dtype: Any) -> tuple[Coefficients, Primal]:
    def attempt(stretch: Array) -> tuple[Any, Array]:
        coefficients = _rounded(problem, (1 + stretch) * x, dtype)
        primal = Primal.at(problem, *coefficients)
        return (coefficients, primal), primal.highest_objective(problem)

    stretches = jnp.array(_STRETCHES, x.dtype) * float(jnp.finfo(dtype).eps)
    choices, costs = jax.vmap(attempt)(stretches)
    chosen = jnp.argmax(costs <= (1 + _STRETCH_GAIN) * costs.min())
    return jax.tree.map(lambda each: each[chosen], choices)


def _rounded(problem: Problem, x: Array, dtype: Any) -> Coefficients:
    """The intercept comes second, and makes up for what rounding θ does to the columns' offsets."""

    def rounded(values: Array) -> Array:
        kind = jnp.finfo(dtype)
        return values if dtype == x.dtype else lax.reduce_precision(values, kind.nexp, kind.nmant)

    x = problem.canonical(x)
    x = problem.with_theta(x, rounded(problem.regularizer.retract(problem.theta(x))))
    theta, intercept = problem.coefficients(stored(x) if problem.design.intercept else x)
    centred = problem.design.intercept and problem.loss._shift_invariant
    return theta, rounded(stored(intercept) if centred else intercept)
