"""Where a lasso path begins."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.checks import finite, require
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._fitting.call import read_call
from jaxerm._fitting.driver import solve
from jaxerm._fitting.result import Fit
from jaxerm._fitting.smooth import SmoothProblem
from jaxerm._fitting.task import Data, Task
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.derivative_plan import DerivativePlan, derivative_plans
from jaxerm._fitting.xla.solution import exact_solution, shared_problem
from jaxerm._problem.problem import Problem
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.formula import Formula
from jaxerm.losses import Loss
from jaxerm.regularizers import GroupL1Penalty, L1Ball, L2Penalty
from jaxerm.regularizers._penalties import NoPenalty


def largest_l1_penalty(
    X: Any,
    y: Any,
    loss: str | Loss,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> Array:
    """Return the least lam for which θ = 0 minimises the objective under `L1Penalty(lam)`.

    It is the largest entry of the gradient at θ = 0 and the best intercept. Where rows lie on a
    kink there, it is the least such entry over all subgradients.

    >>> X = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    >>> round(float(je.largest_l1_penalty(X, X @ jnp.array([2.0, 0.25]), "square")), 6)
    2.0
    """
    task = read_call(
        "fit", X, y, loss, L1Ball(0.0), weights=weights, offset=offset, intercept=intercept
    ).task
    plan, data, valid = _at_zero(task)
    if not data.loss.smooth:
        return _largest_at_kinks(plan, data, valid)
    return _largest(data, _intercept_alone(task), valid)


def largest_group_penalty(
    X: Any,
    y: Any,
    loss: str | Loss,
    groups: Any = None,
    group_weights: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> Array:
    """Return the least lam at which `GroupL1Penalty(lam, groups, group_weights)` keeps no group.

    Groups of weight zero are always kept, and are fitted first.

    >>> X = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    >>> round(float(je.largest_group_penalty(X, X @ jnp.array([3.0, 4.0]), "square", [0, 0])), 5)
    5.0
    """
    penalty: Any = GroupL1Penalty(1.0, groups, group_weights)
    task = read_call(
        "fit", X, y, loss, penalty, weights=weights, offset=offset, intercept=intercept
    ).task.with_data(holds=False)
    penalty, d = task.data.regularizer, task.data.X.shape[1]
    if group_weights is None:
        held = task.with_data(regularizer=L1Ball(np.zeros((), task.data.X.dtype)))
    else:
        reach = jnp.where(jnp.broadcast_to(penalty.unrestrained(), d), jnp.inf, 0)
        reach = reach.astype(task.data.X.dtype)
        held = task.with_data(regularizer=NoPenalty(), bounds=(-reach, reach))
    plan, data, valid = _at_zero(held)
    return _largest_group(plan, data, valid, penalty._for_outputs(d, data.outputs or 1))


def _at_zero(task: Task) -> tuple[DerivativePlan, Data, Any]:
    valid = require([finite("X", task.data.X), *task.data.requirements()])
    (plan,) = derivative_plans(Traits.of(task)._replace(float64=False), task.machine)
    return plan, task.data, valid


def _without_features(data: Data) -> Data:
    """Replace X by a penalised column of zeros."""
    X = np.zeros((data.X.shape[0], 1), data.X.dtype)
    return data.replace(X=X, regularizer=L2Penalty(np.ones((), X.dtype)))


def _intercept_alone(task: Task) -> Fit | None:
    return solve(task.replace(data=_without_features(task.data))) if task.data.intercept else None


@Formula
def _largest(data: Data, fit: Fit | None, valid: Any) -> Array:
    alone = SmoothProblem.of(_without_features(data))
    x = xp.zeros_like(alone.ridge) if fit is None else alone.solution_near(fit)
    gradient = SmoothProblem.of(data).row_mean(alone.slopes(alone.loss_inputs(x)))
    return nan_unless(valid, norm(gradient[:, : data.X.shape[1]].ravel(), np.inf), total(data))


@functools.partial(Program, static=1)
def _largest_at_kinks(plan: DerivativePlan, data: Data, valid: Any) -> Array:
    problem, radius = _around_origin(shared_problem(plan, data))
    point = exact_solution(plan, problem, problem.origin, jnp.bool_(True)).point
    return nan_unless(valid, point.constraint_multipliers[0] / radius, total(data))


@functools.partial(Program, static=1)
def _largest_group(plan: DerivativePlan, data: Data, valid: Any, penalty: GroupL1Penalty) -> Array:
    lengths = penalty._norms(_gradient(plan, shared_problem(plan, data), data))
    return nan_unless(valid, divide(lengths, penalty._strengths).max(), total(data))


def _gradient(plan: DerivativePlan, problem: Problem, data: Data) -> Array:
    """Return the loss's gradient in θ, once all that is free has been fitted."""
    x = problem.origin
    if data.intercept or data.bounds is not None:
        x = exact_solution(plan, problem, x, jnp.bool_(True)).point.x
    return problem.theta(problem.loss_gradient(problem.loss.phi_prime(problem.loss_inputs(x))))


def _around_origin(problem: Problem) -> tuple[Problem, Array]:
    """State a problem whose l1 ball has the answer as its multiplier, and give the radius.

    Rows off a kink move to the middle of their line, so that none can reach one within the ball.
    """
    fixed = lax.stop_gradient(problem)
    u, corners = fixed.loss_inputs(fixed.origin), jnp.array(fixed.loss.corners(), fixed.scale.dtype)
    lengths = jnp.diff(corners)
    room = jnp.min(jnp.where(lengths > 0, lengths / 2, 1), initial=1)
    nearest = corners[jnp.argmin(jnp.abs(u[:, None] - corners), axis=1)]
    level = fixed.sign * fixed.design.matvec(fixed.origin)
    rounding = fixed.eps * (8 * jnp.abs(level) + 8 * jnp.abs(nearest) + jnp.abs(u).max() / 32)
    side = jnp.where(jnp.abs(u - nearest) <= rounding, 0, jnp.sign(u - nearest))
    moved = nearest + side * room
    radius = room / (4 * fixed.theta(fixed.design.column_max).max())
    local = problem.replace(
        shift=-moved,
        regularizer=L1Ball(radius),
        origin=0 * fixed.origin,
        baseline=fixed.mean(fixed.loss.phi(moved)),
    )
    return local, radius
