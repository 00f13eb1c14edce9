"""Approximate leave-one-out risk, from one fit."""

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import epsilon, matmul
from jaxerm._core.arrays import is_sparse, to_exact_array
from jaxerm._core.caller import warn
from jaxerm._core.checks import is_traced
from jaxerm._core.control import only_if
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._fitting import (
    ConvergenceWarning,
    Data,
    DerivativePlan,
    Fit,
    FitOptions,
    Solution,
    Traits,
    derivative_plans,
    read_call,
    takes_fit_options,
)
from jaxerm._fitting.smooth import SmoothProblem, row_shares
from jaxerm._fitting.task import Task
from jaxerm._fitting.xla.layout import LARGEST_FACTOR
from jaxerm._fitting.xla.solution import has_minimizer, restated
from jaxerm._problem.linear_solvers import Cholesky
from jaxerm._problem.problem import Problem
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.formula import Formula, numpy_serves
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._working_set import violation_by_column

_RESOLVED_UNITS = 1000
"""A leverage within this many ε of 1 cannot be told from it."""


@takes_fit_options
def leave_one_out(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    **options: Unpack[FitOptions],
) -> Array:
    """Estimate the mean loss of each row under the fit without it. Needs a smooth loss.

    Each refit is replaced by one Newton step on the active set (Rahnama Rad and Maleki, 2020).
    That is exact for ridge regression with equal weights. With unequal ones, a row is left out
    with all its weight and the losses are averaged with the weights; the refits then share one
    mean strength relative to the remaining weight, which is a further approximation.

    The estimate is differentiable. It and its derivative are NaN if there is no minimiser, or if
    some row's leverage is 1 up to rounding, as in wide data with next to no penalty. The options
    are those of `fit`; for many penalties use `jax.vmap`.
    A sparse X is made dense, or refused if that is too large.

    >>> X, y = jnp.ones((3, 1)), jnp.array([0.0, 0.0, 3.0])
    >>> round(float(je.leave_one_out(X, y, "square")), 6)
    2.25
    """
    X = to_exact_array(X, "X") if is_sparse(X) else X
    call = read_call("fit", X, y, loss, regularizer, **options)
    task = call.task
    data = task.data
    if not data.loss.smooth:
        raise ValueError(
            f"leave_one_out needs a smooth loss, and {type(data.loss).__name__} has a kink. "
            "Use cross_validate."
        )
    if data.outputs:
        raise ValueError("leave_one_out needs one score for each row. Use cross_validate.")
    if len(data.y) < 2:
        raise ValueError("leave_one_out needs at least two rows.")
    task = task.with_data(regularizer=_for_refits(data))
    fit = call._replace(task=task).fit()
    estimate = _estimate(task, fit)
    # It is concrete under an eager `grad` too.
    value = lax.stop_gradient(estimate) if is_traced(estimate) else estimate
    if not is_traced(value) and np.isnan(value) and has_minimizer(fit):
        warn(
            "leave_one_out is NaN: some row has a leverage of 1 up to rounding, so the fit says "
            "nothing of the fit without it. Regularise more, or use cross_validate.",
            ConvergenceWarning,
        )
    return _with_nan_derivative(estimate, data) if is_traced(estimate) else estimate


@Formula
def _for_refits(data: Data) -> Regularizer:
    """A refit averages over the other rows, which weighs the penalty less against their sum."""
    return data.regularizer._scaled(1 - (row_shares(data) ** 2).sum())


@Program
def _with_nan_derivative(estimate: Array, data: Data) -> Array:
    return nan_unless(~jnp.isnan(estimate), estimate, total(data))


def _estimate(task: Task, fit: Fit) -> Array:
    """Work on n or 2n columns of wide data where they are enough, and else on all."""
    data, traits = task.data, Traits.of(task)
    plan = derivative_plans(traits, task.machine)[-1]
    size = min(2 * traits.n, traits.d)
    if plan.reduced_solver is not None and not is_traced(data.X):  # QR has no derivative.
        return _run(plan, _in_row_space, (), data, fit)
    ridge = traits.has_terms and not (traits.kinked or traits.constrained)
    if ridge and traits.d < traits.n and plan.linear_solver.forms_gram and numpy_serves(data):
        estimate, regular = _by_inverse(plan, data, fit)
        if regular:
            return estimate
    if not traits.selects or plan.linear_solver.forms_gram or size > LARGEST_FACTOR:
        return _run(plan, _on_all_columns, (), data, fit)
    estimate, enough = _run(plan, _on_some_columns, (size,), data, fit)
    if not is_traced(enough) and enough:
        return estimate
    return only_if(~enough, lambda _: _run(plan, _on_all_columns, (), data, fit), estimate)


@functools.partial(Program, static=3)
def _run(plan: DerivativePlan, way: Any, settings: tuple, data: Data, fit: Fit) -> Any:
    return plan.call(lambda *given: way(plan, *restated(plan, *given), *settings), data, fit)


@functools.partial(Formula, static=1)
def _by_inverse(plan: DerivativePlan, data: Data, fit: Fit) -> tuple[Array, Array]:
    """With no active set, invert the Hessian. Also tell whether it has an inverse."""

    def estimate(data: Data, fit: Fit) -> tuple[Array, Array]:
        problem = SmoothProblem.of(data)
        u = problem.loss_inputs(problem.solution_near(fit))
        inverse, regular = problem.inverse(problem.hessian(problem.curvature(u)))
        leverage = problem.weights * xp.vecdot(matmul(problem.A, inverse), problem.A)
        losses, resolved = _left_out_losses(problem.profile, u[0], leverage)
        mean = matmul(problem.weights, losses)
        return xp.where(resolved, mean, np.nan), regular & fit.converged

    return plan.call(estimate, data, fit)


def _on_all_columns(plan: DerivativePlan, problem: Problem, x: Array, exists: Array) -> Array:
    return _by_newton_steps(plan, problem, x, exists)[0]


def _in_row_space(plan: DerivativePlan, whole: Problem, x: Array, exists: Array) -> Array:
    problem = whole.in_row_space(Cholesky())
    x = problem.design.variables.to_reduced(x)
    return _on_all_columns(plan._replace(reduced_solver=None), problem, x, exists)


def _on_some_columns(
    plan: DerivativePlan, whole: Problem, x: Array, exists: Array, size: int
) -> tuple[Array, Array]:
    """Also tell whether the solution leaves all other columns at zero."""
    chosen = lax.top_k(_kkt_violation(whole, x), size)[1]
    problem, places = whole.replace(linear_solver=Cholesky()).on_columns(chosen)
    estimate, solved = _by_newton_steps(plan, problem, x[places], exists)
    left = _kkt_violation(whole, jnp.zeros_like(x).at[places].set(solved)).at[chosen].set(0)
    return estimate, (left.max() < 1) | ~exists


def _kkt_violation(problem: Problem, x: Array) -> Array:
    problem, x = lax.stop_gradient((problem, x))
    v = -problem.loss_gradient(problem.loss.phi_prime(problem.loss_inputs(x)))
    return violation_by_column(problem, x, problem.theta(v))


def _by_newton_steps(
    plan: DerivativePlan, problem: Problem, x: Array, exists: Array
) -> tuple[Array, Array]:
    """Return the estimate, and the exact solution near x."""
    solution = Solution.at(plan, problem, x, exists)
    exact = solution.exact
    zero = jax.tree.map(jnp.zeros_like, exact.point)

    def divide(rhs: Array) -> Array:
        return solution.divide(plan, zero._replace(x=rhs)).x

    rows = problem.design.take_columns(jnp.arange(len(x)))
    rows *= problem.pad(~exact.active.features.fixed, True)
    if rows.shape[1] > problem.n:
        solved = jax.vmap(divide)(rows)
    else:
        solved = matmul(rows, jax.vmap(divide)(jnp.eye(rows.shape[1], dtype=rows.dtype)))
    leverage = problem.weights * jnp.sum(rows * solved, axis=1)
    losses, resolved = _left_out_losses(problem.loss, problem.loss_inputs(exact.point.x), leverage)
    estimate = problem.mean(losses) + problem.constant
    return jnp.where(exists & exact.identified & resolved, estimate, jnp.nan), exact.point.x


def _left_out_losses(loss: Loss, u: Array, leverage: Array) -> tuple[Array, Array]:
    """Move each row's input u by its Newton step. Also tell whether rounding leaves all known."""
    unexplained = 1 - loss.phi_second(u) * leverage
    resolved = unexplained.min() > _RESOLVED_UNITS * epsilon(u)
    return loss.phi(u + loss.phi_prime(u) * leverage / xp.where(resolved, unexplained, 1)), resolved
