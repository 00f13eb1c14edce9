"""The best linear predictor for a population, and the best score at a single point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import epsilon, norm
from jaxerm._core.caller import warn
from jaxerm._core.checks import is_traced
from jaxerm._core.control import loop
from jaxerm._core.result import Result
from jaxerm._core.roots import nearest_minimizer
from jaxerm._fitting import ConvergenceWarning, Status
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._fista import Momentum, fista_step, proximal_step

_MAX_STEPS = 20_000


class Optimum(Result):
    """The minimiser of a population's risk plus a regularizer.

    If there is none, as for separable classes with no regularizer, its numbers are NaN.

    Attributes:
        theta: The coefficients.
        intercept: The intercept, or 0.
        risk: The population risk there.
        objective: The risk plus the penalty.
        gap: A duality gap: the true infimum is at least `objective - gap`. A continuous
            population with no regularizer has no dual bound, so there it is the objective itself.
        converged: Whether the gap is within tolerance or, where there is no dual bound, whether
            the gradient vanished to rounding.
        status: A `Status` value, which says why it did not converge.
    """

    theta: Array
    intercept: Array
    risk: Array
    objective: Array
    gap: Array
    converged: Array
    status: Any = None

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("risk", "objective", "gap", "converged")}


def has_no_solution(status: Array) -> Array:
    """Mark the fits whose θ approximates nothing, and depends only on where the solver stopped."""
    return (status == Status.NO_MINIMIZER.value) | (status == Status.INVALID_INPUT.value)


def blank_if_absent(best: Optimum, valid: Any) -> Optimum:
    """Turn the numbers into NaN if there is no minimiser, or a traced input was not `valid`."""
    status = jnp.where(valid, best.status, Status.INVALID_INPUT.value)
    blank = jnp.where(absent := has_no_solution(status), jnp.nan, jnp.zeros_like(best.risk))
    numbers = best.theta, best.intercept, best.risk, best.objective, best.gap
    theta, intercept, risk, objective, gap = (number + blank for number in numbers)
    return Optimum(theta, intercept, risk, objective, gap, best.converged & ~absent, status)


def warn_unless_found(best: Optimum) -> None:
    """Warn of a concrete population optimum that did not converge."""
    if is_traced(best.status, best.converged) or best.converged:
        return
    if best.status == Status.NO_MINIMIZER:
        cause = (
            "does not exist, because the risk keeps falling along a direction that nothing "
            "penalises. It is reported as NaN. Use a ball, or a penalty on every feature."
        )
    else:
        gap = "" if is_traced(best.gap) else f", only a point within {best.gap:.3g} of it"
        cause = f"was not found{gap}. Use features of like scale, or regularize more."
    warn(f"The population's optimum {cause}", ConvergenceWarning)


def best_constant(total: Callable[[Array], Array], like: Array, unit: Any = 1) -> Array:
    """Minimise a sum of convex functions, one of each entry of an array shaped as `like`.

    The search covers sizes from 1e-9 to 1e9 times `unit`.
    """
    unit = jax.lax.stop_gradient(jnp.where(unit > 0, unit, 1))
    return unit * nearest_minimizer(lambda level: jax.grad(total)(unit * level), like)


class _State(NamedTuple):
    """Points hold θ and then the intercept."""

    momentum: Momentum
    gap: Array
    done: Array
    tries: Array


def minimize_smooth(
    risk_at: Callable[[Array, Array], Array],
    regularizer: Regularizer,
    zero: Array,
    intercept: bool,
    whiten: Callable[[Array], Array],
) -> Optimum:
    """Minimise a differentiable convex risk by accelerated proximal gradient, with restarts.

    `whiten` takes a gradient to coordinates in which the features have unit covariance.
    """
    origin = jnp.zeros((), zero.dtype)
    evaluate = jax.value_and_grad(lambda x: risk_at(x[:-1], x[-1] if intercept else origin))
    tolerance = epsilon(zero) ** 0.75
    at_zero, regularizer = _without_derivative((risk_at(zero, origin), regularizer))
    rounding = 8 * epsilon(zero) * at_zero
    free = regularizer.unrestrained()
    steepness = norm(whiten(evaluate(jnp.append(zero, origin))[1][:-1]))

    def gap_at(point: Array, risk: Array, slope: Array) -> Array:
        # The risk is non-negative, so its tangent plane times any share in [0, 1] lies below it.
        gap, share = regularizer.fenchel_gap(point[:-1], -slope[:-1])
        return jnp.maximum(gap + (1 - share) * risk, 0)

    def prox(point: Array, step: Array) -> Array:
        return point.at[:-1].set(regularizer.prox(point[:-1], step))

    def advance(state: _State) -> _State:
        momentum, mapping = fista_step(
            state.momentum, proximal_step(lambda x: evaluate(x)[1], prox)
        )
        risk, slope = evaluate(point := momentum.here)
        gap = gap_at(point, risk, slope)
        wanted = tolerance * (risk + regularizer.penalty(point[:-1])) + rounding
        flat = norm(mapping) * norm(point) <= wanted
        # Along a feature of small scale the gradient is small however far the optimum is.
        flat &= norm(whiten(mapping[:-1])) <= epsilon(zero) ** 0.5 * steepness + wanted
        done = ((gap <= wanted) | (jnp.any(free) & flat)) & (jnp.abs(slope[-1]) <= wanted)
        return _State(momentum, gap, done, state.tries + 1)

    first = jnp.append(zero, origin)
    start = _State(Momentum.at(first, origin + 1), origin + jnp.inf, origin > 0, jnp.int32(0))
    end = loop(lambda state: ~state.done & (state.tries < _MAX_STEPS), advance, start)
    point, gap = end.momentum.here, end.gap
    theta = point[:-1]
    if intercept:  # The gap is a proof only at the best intercept.
        point = point.at[-1].set(best_constant(lambda b: risk_at(theta, b), origin))
        gap = gap_at(point, *evaluate(point))
    risk = risk_at(theta, point[-1])
    status = jnp.where(end.done, Status.CONVERGED.value, Status.MAX_STEPS.value).astype(jnp.int32)
    return Optimum(theta, point[-1], risk, risk + regularizer.penalty(theta), gap, end.done, status)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "The minimizer of a continuous distribution has no derivative rule. Differentiate "
        "`risk` at a fixed theta, or use an Empirical distribution."
    )
