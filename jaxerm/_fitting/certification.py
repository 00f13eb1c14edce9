"""The certificate of coefficients that came from anywhere."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arrays import to_array
from jaxerm._core.checks import cast, check_shape, finite, is_staged, is_traced, require
from jaxerm._core.nan_derivative import with_nan_derivative
from jaxerm._core.predictors import read_predictor, rows_for
from jaxerm._core.tolerances import FEASIBLE_UNITS, GRADIENT_UNITS, default_tol
from jaxerm._fitting.call import read_call
from jaxerm._fitting.driver import solve
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Data, Task
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.derivative_plan import DerivativePlan, derivative_plans
from jaxerm._fitting.xla.solution import shared_problem
from jaxerm._problem.certificate import Primal
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.precision import with_float64
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer


def duality_gap(
    theta: Any,
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    intercept: Any = None,
    weights: Any = None,
    *,
    offset: Any = None,
    lower: Any = None,
    upper: Any = None,
) -> Array:
    """Return a proved bound on objective - optimum, for coefficients from any source.

    It is their objective less a dual lower bound on the optimum, with rounding charged to both.
    The XLA engine finds the dual point by solving the problem, in float64 where the device has it.
    So the call costs a fit, and the bound is tight to that fit's gap wherever θ lies. It is
    infinite if θ breaks a constraint by more than rounding, and it has no derivative.

    Args:
        theta: The coefficients, of shape (d,) or (d, K), or a `Fit` of one problem.
        intercept: The value of b, or one for each output. None states the problem without an
            intercept. A `Fit` has its own.
        X, y, loss, regularizer, weights, offset, lower, upper: As in `fit`.

    >>> X, y = jnp.ones((2, 1)), jnp.array([1.0, 3.0])
    >>> round(float(je.duality_gap([1.0], X, y, "square")), 6)
    0.5
    """
    if isinstance(intercept, bool | np.bool_):
        raise ValueError(f"intercept must be its value, or None for no intercept, not {intercept}.")
    if isinstance(theta, Fit):
        if intercept is not None:
            raise ValueError("A Fit has its own intercept. To try another, pass fit.theta.")
        intercept = None if theta.through_origin else theta.intercept
    options: Any = {"weights": weights, "offset": offset, "lower": lower, "upper": upper}
    options |= {"intercept": intercept is not None, "engine": "xla"}
    task = read_call("fit", rows_for(theta, X), y, loss, regularizer, **options).task
    data, d = task.data, task.data.X.shape[1]
    outputs = (data.outputs,) if data.outputs else ()
    theta, _ = read_predictor(theta, d, vector=bool(outputs), offset=offset)
    intercept = to_array(np.zeros(outputs) if intercept is None else intercept, "intercept")
    if theta.ndim > 1 + len(outputs):
        raise ValueError(f"theta has shape {theta.shape}, which has a batch axis. Use jax.vmap.")
    check_shape(theta, "theta", (d, *outputs))
    check_shape(intercept, "intercept", outputs)
    require([finite("X", data.X), finite("theta", theta), finite("intercept", intercept)])

    arguments = jax.tree.map(
        lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, (task, theta, intercept)
    )
    if task.float64 is False or data.X.dtype == np.float64:
        gap = _gap(data.X.dtype, *arguments)
    elif is_staged(arguments):
        gap = with_float64(functools.partial(_gap, np.float64), *arguments)
    else:  # Only the stages that are needed get compiled.
        with jax.enable_x64(True):
            gap = _gap(np.float64, *arguments)
    inputs = data, theta, intercept
    return with_nan_derivative(gap, inputs) if is_traced(inputs) else gap


def _gap(working_dtype: Any, task: Task, theta: Any, intercept: Any) -> Array:
    dtype, floats = task.data.X.dtype, functools.partial(_with_floats, working_dtype)
    tol = cast(default_tol(task.data.loss.smooth, working_dtype == np.float64), working_dtype)
    task = task.replace(data=floats(task.data), stop=task.stop._replace(tol=tol))
    (plan,) = derivative_plans(Traits.of(task)._replace(float64=False), task.machine)
    coefficients = cast(theta, working_dtype), cast(intercept, working_dtype)
    return _above_dual_bound(plan, dtype, task.data, solve(task), *coefficients)


def _with_floats(dtype: Any, tree: Any) -> Any:
    """Cast the floating-point leaves. Concrete ones stay concrete, which shortens the plan."""
    return jax.tree.map(lambda a: cast(a, dtype) if a.dtype.kind == "f" else a, tree)


@functools.partial(Program, static=2)
def _above_dual_bound(
    plan: DerivativePlan, dtype: Any, data: Data, fit: Fit, theta: Array, intercept: Array
) -> Array:
    """A fit proves that the optimum is at least its objective less its gap."""
    problem, eps = shared_problem(plan, data), float(jnp.finfo(dtype).eps)
    primal = Primal.at(problem, theta, intercept)
    highest = primal.highest_objective(problem) + problem.constant
    rounding = GRADIENT_UNITS * problem.eps * (jnp.abs(highest) + jnp.abs(fit.objective))
    gap = highest - fit.objective + fit.gap + rounding + problem.constant_rounding

    outside = jnp.abs(problem.feasible(primal.x) - primal.x)
    feasible = jnp.all(outside <= FEASIBLE_UNITS * eps * jnp.abs(primal.x))
    feasible &= jnp.all(data.without_held(theta) == theta)
    gap = jnp.where(feasible & ~jnp.isnan(gap), jnp.maximum(gap, 0) * (1 + eps), jnp.inf)
    valid = require([finite("theta", theta), finite("intercept", intercept)])
    return jnp.where(valid & (fit.status != Status.INVALID_INPUT.value), gap, jnp.nan).astype(dtype)
