"""The covariance of a fit's coefficients, and the cause when the data do not determine it."""

import functools
from typing import Any, NamedTuple

from jax import Array

from jaxerm._core.arithmetic import divide, matmul, safe_sqrt
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._fitting import Data, DerivativePlan, Fit
from jaxerm._fitting.smooth import SmoothProblem
from jaxerm._runtime.formula import Formula
from jaxerm._runtime.linalg import eigh

LEAST_FREEDOM = 1 / 2
"""Residual degrees of freedom up to this count as none. Under a penalty they are fractional."""
_INVOLVED = 1e-3
"""The least share of a collinear combination for which a standardised column is named."""


class Estimate(NamedTuple):
    """The fields of `StandardErrors`, which are NaN unless the fit converged and is determined."""

    stderr: Array
    intercept_stderr: Array
    covariance: Array
    degrees_of_freedom: Array
    determined: Array


class Dependence(NamedTuple):
    """The linear dependence among the columns that no penalty resolves."""

    features: Array
    """Which of the d features take part in it."""
    intercept: Array
    """Whether the intercept does."""
    coefficients: Array
    """The effective number of coefficients for each output: the rank, if there is no penalty."""


@functools.partial(Formula, static=3)
def estimate(
    plan: DerivativePlan, robust: bool, repeated: bool, data: Data, fit: Fit, weight: Any
) -> Estimate:
    """Return H⁻¹MH⁻¹. The weights add up to `weight`, and count rows if they are `repeated`."""
    found = plan.call(functools.partial(_sandwich, robust, repeated), data, fit, weight)
    known, source = found.determined & fit.converged, total((data, weight))
    numbers = (nan_unless(known, part, source) for part in found[:-1])
    return Estimate._make([*numbers, found.determined])


def _sandwich(robust: bool, repeated: bool, data: Data, fit: Fit, weight: Array) -> Estimate:
    problem = SmoothProblem.of(data)
    u = problem.loss_inputs(problem.solution_near(fit))
    slopes = problem.slopes(u)
    curvature = problem.curvature(u) if robust else data.loss._information(problem.profile, u)

    information = problem.hessian(curvature)
    inverse, determined = problem.inverse(information)
    rows = weight if repeated else (xp.asarray(data.row_weights()) != 0).sum().astype(u.dtype)
    freedom = rows - (inverse * information).sum() / (1 if data.loss._coupled else len(u))
    determined &= freedom > LEAST_FREEDOM

    if robust:
        # The variance of Σ pᵢgᵢ is Σ pᵢ²gᵢgᵢᵀ, or Σ pᵢgᵢgᵢᵀ/n if row i stands for npᵢ rows.
        share = divide(1, weight) if repeated else problem.weights
        middle = problem.gram(lambda t: share * slopes * (slopes * t).sum(-2, keepdims=True))
    elif data.loss._dispersed:
        spread = safe_sqrt(curvature)
        pearson = divide(slopes, spread)
        dispersion = divide(matmul(problem.weights * pearson, pearson.T), freedom)
        middle = problem.gram(lambda t: spread * matmul(dispersion, spread * t))
    else:
        middle = divide(information, weight)

    response = matmul(problem.coefficients(problem.basis()).T, inverse)
    covariance = matmul(matmul(response, middle), response.T)
    covariance = (covariance + covariance.T) / 2
    errors, count = safe_sqrt(xp.maximum(xp.diagonal(covariance), 0)), fit.theta.size
    last = errors[count:] if data.intercept else xp.zeros_like(fit.intercept)
    stderr, last = errors[:count].reshape(fit.theta.shape), last.reshape(fit.intercept.shape)
    return Estimate(stderr, last, covariance, freedom, determined)


@functools.partial(Formula, static=1)
def dependence(plan: DerivativePlan, data: Data) -> Dependence:
    """Find the null space of the Gram matrix plus the penalty's curvature."""
    return plan.call(_null_space, data)


def _null_space(data: Data) -> Dependence:
    problem, outputs, d = SmoothProblem.of(data), data.outputs or 1, data.X.shape[1]
    gram = problem.gram(lambda scores: scores)
    matrix = gram + xp.diag(problem.ridge.ravel())
    scale = 1 / xp.sqrt(xp.where(xp.diagonal(matrix) > 0, xp.diagonal(matrix), 1))
    values, vectors = eigh(matrix * scale * scale[:, None])
    null = values < len(values) * problem.least_eigenvalue
    directions = scale[:, None] * vectors

    # The columns are centred, so the intercept's part shows only in the user's variables.
    intercepts = problem.coefficients(problem.basis())[:, outputs * d :].T
    shares = xp.linalg.norm(null * vectors, axis=1).reshape(outputs, -1)[:, :d]
    explained = (directions * matmul(gram, directions)).sum(0) / values
    return Dependence(
        shares.max(0) > _INVOLVED,
        xp.linalg.norm(null * matmul(intercepts, directions)) > _INVOLVED,
        xp.where(null, 0, explained).sum() / outputs,
    )
