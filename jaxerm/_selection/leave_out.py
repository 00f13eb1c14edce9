"""The score and the loss of each row under the fit without it, from one fit."""

import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm import losses
from jaxerm._core.arithmetic import epsilon, matmul
from jaxerm._core.caller import warn
from jaxerm._core.checks import as_flag, is_traced
from jaxerm._core.control import only_if
from jaxerm._core.namespace import sequentially, stop_gradient, xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._fitting import (
    Call,
    ConvergenceWarning,
    Data,
    DerivativePlan,
    Fit,
    FitOptions,
    Solution,
    Traits,
    derivative_plans,
    linear_scores,
    read_call,
    takes_fit_options,
)
from jaxerm._fitting.smooth import SmoothProblem, row_shares
from jaxerm._fitting.task import Task
from jaxerm._fitting.xla.layout import LARGEST_FACTOR
from jaxerm._fitting.xla.solution import has_minimizer, restated
from jaxerm._fitting.xla.targets import are_independent
from jaxerm._problem.linear_solvers import Cholesky
from jaxerm._problem.problem import Problem
from jaxerm._runtime.chunks import map_chunks
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.formula import Formula, numpy_serves
from jaxerm._selection.refits import dense, refits_without_each
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._working_set import violation_by_column

_RESOLVED_UNITS = 1000
"""A leverage within this many ε of 1 cannot be told from it."""
_TARGETS_AT_ONCE = 32


class _LeftOut(NamedTuple):
    """The mean loss of the rows that are left out, and their scores with the rows last."""

    risk: Array
    scores: Array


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
    are those of `fit`; for many penalties use `jax.vmap`. The losses of many targets are added up.
    A sparse X is made dense, or refused if that is too large.

    >>> X, y = jnp.ones((3, 1)), jnp.array([0.0, 0.0, 3.0])
    >>> round(float(je.leave_one_out(X, y, "square")), 6)
    2.25
    """
    call = read_call("fit", dense(X), y, loss, regularizer, **options)
    if not (loss := call.task.data.loss).smooth:
        raise ValueError(
            f"leave_one_out needs a smooth loss, and {type(loss).__name__} has a kink. Use "
            "cross_validate, or leave_one_out_scores, which refits."
        )
    return _approximated(call, "leave_one_out").risk


@takes_fit_options
def leave_one_out_scores(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    exact: bool = False,
    **options: Unpack[FitOptions],
) -> Array:
    """Return each row's score under the fit without it, of shape (n,), or (n, K) for K outputs.

    A score includes any offset. For a smooth loss it comes from one fit, as in `leave_one_out`,
    which is exact for ridge regression and close for other losses while n is well above the number
    of coefficients. With `exact=True`, and for a loss with kinks, all n refits are solved as a
    batch. The score of a refit that failed is NaN.

    >>> X, y = jnp.ones((3, 1)), jnp.array([0.0, 0.0, 3.0])
    >>> je.leave_one_out_scores(X, y, "square").round(6).tolist()
    [1.5, 1.5, 0.0]
    """
    refits = as_flag("exact", exact) or not losses.get(loss).smooth
    call = read_call("fit", X if refits else dense(X), y, loss, regularizer, **options)
    if not refits:
        return _approximated(call, "leave_one_out_scores").scores
    fits, scores = refits_without_each(call)
    call.warn_of_failures(fits)
    return _where_solved(fits.converged, scores)


@Formula
def _where_solved(solved: Array, scores: Array) -> Array:
    return nan_unless(solved, scores.T, scores.T).T


def _approximated(call: Call, name: str) -> _LeftOut:
    data = call.task.data
    (n, d), together = data.X.shape, 1 if are_independent(data) else data.outputs or 1
    if n < 2:
        raise ValueError(f"{name} needs at least two rows.")
    if together > 1 and together * (d + data.intercept) > LARGEST_FACTOR:
        raise ValueError(
            f"{name} inverts the Hessian of all {together} outputs, and takes up to "
            f"{LARGEST_FACTOR:,} coefficients. Use cross_validate."
        )
    task = call.task.with_data(regularizer=_for_refits(data))
    fit = call._replace(task=task).fit()
    found = _with_rows_first(data, fit, _estimate(task, fit))
    # It is concrete under an eager `grad` too.
    value = lax.stop_gradient(found.risk) if is_traced(found) else found.risk
    if not is_traced(value) and np.isnan(value) and has_minimizer(fit):
        warn(
            f"{name} is NaN: some row has a leverage of 1 up to rounding, so the fit says "
            "nothing of the fit without it. Regularise more, or use cross_validate.",
            ConvergenceWarning,
        )
    return _with_nan_derivative(found, data) if is_traced(found) else found


@Formula
def _with_rows_first(data: Data, fit: Fit, found: _LeftOut) -> _LeftOut:
    """Put the scores on the fit's own scale. A row of weight zero keeps the fit's score."""
    own = linear_scores(bool(data.outputs), fit.theta, fit.intercept, data.X, data.offset).T
    scores = found.scores.reshape(own.shape)
    if data.loss._multiclass:  # The loss leaves open what a row's scores have in common.
        scores = scores + (own - scores).mean(0)
    scores = xp.where(data.row_weights() > 0, scores, own)
    return _LeftOut(risk := found.risk.sum(), xp.where(xp.isnan(risk), np.nan, scores).T)


@Formula
def _for_refits(data: Data) -> Regularizer:
    """A refit averages over the other rows, which weighs the penalty less against their sum."""
    return data.regularizer._scaled(1 - (row_shares(data) ** 2).sum())


@Program
def _with_nan_derivative(found: _LeftOut, data: Data) -> _LeftOut:
    return jax.tree.map(lambda part: nan_unless(~jnp.isnan(found.risk), part, total(data)), found)


def _estimate(task: Task, fit: Fit) -> _LeftOut:
    """Work on n or 2n columns of wide data where they are enough, and else on all."""
    data, traits = task.data, Traits.of(task)
    traits = traits._replace(outputs=1) if are_independent(data) else traits
    plan = derivative_plans(traits, task.machine)[-1]
    size = min(2 * traits.n, traits.d)
    if plan.reduced_solver is not None and not is_traced(data.X):  # QR has no derivative.
        return _run(plan, _in_row_space, (), data, fit)
    ridge = traits.has_terms and not (traits.kinked or traits.constrained)
    is_tall = traits.d < traits.n and (plan.linear_solver.forms_gram or traits.outputs > 1)
    if ridge and is_tall and numpy_serves(data):
        estimate, regular = (_by_inverses if data.has_columns else _by_inverse)(plan, data, fit)
        if np.all(jax.device_get(regular)):
            return estimate
    is_narrow = plan.linear_solver.forms_gram or traits.outputs > 1
    if not traits.selects or is_narrow or size > LARGEST_FACTOR:
        return _run(plan, _on_all_columns, (), data, fit)
    estimate, enough = _run(plan, _on_some_columns, (size,), data, fit)
    if not is_traced(enough) and np.all(enough):
        return estimate
    return only_if(~enough.all(), lambda _: _run(plan, _on_all_columns, (), data, fit), estimate)


def _by_target(function: Any, data: Data, fit: Fit) -> Any:
    """Call a function of one problem on each target, if nothing ties the targets together."""
    if not are_independent(data):
        return function(data, fit)

    def one(target: tuple[Array, ...]) -> Any:
        y, offset, theta, intercept = target
        own = data.replace(y=y, offset=offset, outputs=None)
        return function(own, fit.replace(theta=theta, intercept=intercept))

    return map_chunks(one, (data.y, data.offset, fit.theta.T, fit.intercept), _TARGETS_AT_ONCE)


@functools.partial(Program, static=3)
def _run(plan: DerivativePlan, way: Any, settings: tuple, data: Data, fit: Fit) -> Any:
    def one(data: Data, fit: Fit) -> Any:
        return way(plan, data, *restated(plan, data, fit), *settings)

    return plan.call(functools.partial(_by_target, one), data, fit)


@functools.partial(Formula, static=1)
def _by_inverse(plan: DerivativePlan, data: Data, fit: Fit) -> tuple[_LeftOut, Array]:
    return plan.call(_with_no_active_set, data, fit)


@functools.partial(Program, static=1)
def _by_inverses(plan: DerivativePlan, data: Data, fit: Fit) -> tuple[_LeftOut, Array]:
    """Under `vmap` the targets of the square loss share one Hessian."""
    return plan.call(functools.partial(_by_target, _with_no_active_set), data, fit)


def _with_no_active_set(data: Data, fit: Fit) -> tuple[_LeftOut, Array]:
    """Invert the Hessian. Also tell whether it has an inverse."""
    problem = SmoothProblem.of(data)
    u = problem.loss_inputs(problem.solution_near(fit))
    inverse, regular = problem.inverse(problem.hessian(problem.curvature(u)))
    leverage = problem.weights * _row_blocks(problem.A, inverse)
    u, resolved = _left_out_inputs(problem.profile, problem.sign, u, leverage)
    risk = matmul(problem.profile.phi(u).sum(0), problem.weights)
    return _LeftOut(xp.where(resolved, risk, np.nan), _as_scores(data, u)), regular & fit.converged


def _on_all_columns(plan: DerivativePlan, *stated: Any) -> _LeftOut:
    return _by_newton_steps(plan, *stated)[0]


def _in_row_space(
    plan: DerivativePlan, data: Data, whole: Problem, x: Array, exists: Array
) -> _LeftOut:
    problem = whole.in_row_space(Cholesky())
    x = problem.design.variables.to_reduced(x)
    return _on_all_columns(plan._replace(reduced_solver=None), data, problem, x, exists)


def _on_some_columns(
    plan: DerivativePlan, data: Data, whole: Problem, x: Array, exists: Array, size: int
) -> tuple[_LeftOut, Array]:
    """Also tell whether the solution leaves all other columns at zero."""
    chosen = lax.top_k(_kkt_violation(whole, x), size)[1]
    problem, places = whole.replace(linear_solver=Cholesky()).on_columns(chosen)
    estimate, solved = _by_newton_steps(plan, data, problem, x[places], exists)
    left = _kkt_violation(whole, jnp.zeros_like(x).at[places].set(solved)).at[chosen].set(0)
    return estimate, (left.max() < 1) | ~exists


def _kkt_violation(problem: Problem, x: Array) -> Array:
    problem, x = lax.stop_gradient((problem, x))
    v = -problem.loss_gradient(problem.loss.phi_prime(problem.loss_inputs(x)))
    return violation_by_column(problem, x, problem.theta(v))


def _by_newton_steps(
    plan: DerivativePlan, data: Data, problem: Problem, x: Array, exists: Array
) -> tuple[_LeftOut, Array]:
    """Return the estimate, and the exact solution near x."""
    solution = Solution.at(plan, problem, x, exists)
    exact, design = solution.exact, problem.design
    zero, free = jax.tree.map(jnp.zeros_like, exact.point), ~exact.active.features.fixed
    free = problem.pad(free, True)

    def divide(rhs: Array) -> Array:
        return free * solution.divide(plan, zero._replace(x=free * rhs)).x

    single: Any = getattr(design, "single", design)
    rows, units = single.take_columns(jnp.arange(single.shape[1])), jnp.eye(len(x), dtype=x.dtype)
    if design.outputs:
        by_output: Any = design
        units = jax.vmap(by_output.join)(units.reshape(len(x), *design.outputs, -1))
        leverage = _row_blocks(rows, matmul(jax.vmap(divide)(units), units.T))
    elif len(x) > problem.n:
        leverage = jnp.sum(rows * jax.vmap(divide)(rows), axis=1)[None, None]
    else:
        leverage = _row_blocks(rows, jax.vmap(divide)(units))
    u, sign = problem.loss_inputs(exact.point.x), data.loss.chart(data.y)[0]
    u, resolved = _left_out_inputs(
        problem.loss, sign, jnp.atleast_2d(u), problem.weights * leverage
    )
    risk = problem.mean(problem.loss.phi(u.reshape(design.scores_shape))) + problem.constant
    known = exists & exact.identified & resolved
    return _LeftOut(jnp.where(known, risk, jnp.nan), _as_scores(data, u)), exact.point.x


def _row_blocks(A: Any, inverse: Array) -> Array:
    """Return aᵢᵀ M aᵢ for each row aᵢ of A and each block M of the inverse, of shape (K, K, n)."""
    (_, p), K = A.shape, len(inverse) // A.shape[1]
    blocks = inverse.reshape(K, p, K, p).swapaxes(1, 2).reshape(-1, p, p)
    return sequentially(lambda M: (matmul(A, M) * A).sum(1), blocks).reshape(K, K, -1)


def _left_out_inputs(loss: Loss, sign: Any, u: Array, leverage: Array) -> tuple[Array, Array]:
    """Move each row's inputs u, of shape (K, n), by its Newton step (I - LW)⁻¹Lφ'(u).

    L is the row's `leverage`, and W its Hessian. Also tell whether rounding leaves all known.
    """
    K, curvature, sign = len(u), loss.phi_second(u), sign * xp.ones_like(u)
    leverage = leverage * sign * sign[:, None]
    drift = (leverage * loss.phi_prime(u)).sum(1)
    coupled = curvature * sequentially(lambda row: loss._centred_step(curvature, row), leverage)
    identity = xp.eye(K, dtype=u.dtype)
    unexplained = identity - coupled.transpose(2, 0, 1)
    # Its eigenvalues lie in [0, 1], so the trace of its inverse shows one that is near zero.
    trace = xp.trace(_inverted(stop_gradient(unexplained)), axis1=1, axis2=2)
    resolved = ((trace > 0) & (trace * _RESOLVED_UNITS * epsilon(u) < 1)).all()
    step = (_inverted(xp.where(resolved, unexplained, identity)) * drift.T[:, None]).sum(-1).T
    return loss._normalized(u + step), resolved


def _inverted(matrices: Array) -> Array:
    """Invert a batch of small matrices with positive pivots, by Gauss and Jordan's elimination."""
    for k in range(matrices.shape[-1]):
        is_pivot = np.arange(matrices.shape[-1]) == k
        column, row = matrices[:, :, k, None], xp.where(is_pivot, 1, matrices[:, k, None])
        row = row / matrices[:, k, k, None, None]
        matrices = xp.where(is_pivot[:, None], row, xp.where(is_pivot, 0, matrices) - column * row)
    return matrices


def _as_scores(data: Data, u: Array) -> Array:
    sign, shift = data.loss.chart(data.y)
    return sign * (u + shift)
