"""The covariance of a fit's coefficients, and the cause when the data do not determine it."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, safe_sqrt
from jaxerm._core.namespace import numpy_version, xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._fitting import Data, DerivativePlan, Fit
from jaxerm._fitting.smooth import SmoothProblem
from jaxerm._runtime.formula import Formula
from jaxerm._runtime.linalg import eigh
from jaxerm._selection.likelihood import saturated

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
    deviance: Array | None
    log_likelihood: Array | None
    aic: Array | None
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
    plan: DerivativePlan,
    robust: bool,
    kind: str | None,
    data: Data,
    fit: Fit,
    weight: Any,
    clusters: Array | None,
) -> Estimate:
    """Return H⁻¹MH⁻¹. The weights are of this `kind`, and add up to `weight`.

    `clusters` numbers each row's cluster, from 0 and below n.
    """
    found = plan.call(functools.partial(_sandwich, robust, kind), data, fit, weight, clusters)
    known, source = found.determined & fit.converged, total((data, weight))
    numbers = jax.tree.map(lambda part: nan_unless(known, part, source), found[:-1])
    return Estimate._make([*numbers, found.determined])


def _sandwich(
    robust: bool, kind: str | None, data: Data, fit: Fit, weight: Array, clusters: Array | None
) -> Estimate:
    repeated = kind == "frequency"
    problem = SmoothProblem.of(data)
    u = problem.loss_inputs(problem.solution_near(fit))
    slopes = problem.slopes(u)
    curvature = problem.curvature(u) if robust else data.loss._information(problem.profile, u)

    information = problem.hessian(curvature)
    inverse, determined = problem.inverse(information)
    rows = weight if repeated else (xp.asarray(data.row_weights()) != 0).sum().astype(u.dtype)
    freedom = rows - (inverse * information).sum() / (1 if data.loss._multiclass else len(u))
    determined &= freedom > LEAST_FREEDOM

    statistics = _likelihood(kind, data, problem, u, weight, rows, freedom)

    if clusters is not None:

        def by_cluster(t: Array) -> Array:
            terms = problem.weights * (slopes * t).sum(-2, keepdims=True)
            return slopes * _cluster_sums(terms, clusters)[..., clusters]

        count = (_cluster_sums(problem.weights, clusters) > 0).sum().astype(u.dtype)
        middle = problem.gram(by_cluster) * divide(count * (rows - 1), (count - 1) * freedom)
        determined, freedom = determined & (count > 1), count - 1
    elif robust:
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
    errors, size = safe_sqrt(xp.maximum(xp.diagonal(covariance), 0)), fit.theta.size
    last = errors[size:] if data.intercept else xp.zeros_like(fit.intercept)
    stderr, last = errors[:size].reshape(fit.theta.shape), last.reshape(fit.intercept.shape)
    return Estimate(stderr, last, covariance, freedom, *statistics, determined)


def _sums_in_numpy(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    sums = [np.bincount(clusters, row, len(row)) for row in values.reshape(-1, len(clusters))]
    return np.reshape(sums, values.shape)


@numpy_version(_sums_in_numpy)
def _cluster_sums(values: Array, clusters: Array) -> Array:
    """Add up the last axis within each cluster. Unused numbers of clusters get zeros."""
    return xp.zeros_like(values).at[..., clusters].add(values)


def _likelihood(
    kind: str | None,
    data: Data,
    problem: SmoothProblem,
    u: Array,
    weight: Array,
    rows: Array,
    freedom: Array,
) -> tuple[Any, Any, Any]:
    """Return the deviance, the log-likelihood and the AIC, or None for what has no meaning."""
    loss, profile = data.loss, problem.profile
    if loss._dispersed is None:
        return None, None, None
    weights = problem.weights * (rows if kind == "sampling" else weight)
    losses = matmul(profile.phi(u), weights)[:, None]  # Half the deviance of each output.
    dispersion: Any = 1
    if loss.quadratic:  # Its maximum-likelihood estimate.
        dispersion = 2 * losses / rows
    elif loss._dispersed:
        pearson = divide(profile.phi_prime(u) ** 2, loss._information(profile, u))
        dispersion = divide(matmul(pearson, weights)[:, None], freedom)
    dispersion = xp.where(dispersion > 0, dispersion, np.nan).astype(u.dtype)
    present = weights > 0
    counts = weights if kind == "frequency" else present.astype(u.dtype)
    precisions = xp.where(present & (kind != "frequency"), weights, 1) / dispersion
    best = None if kind == "sampling" else saturated(loss, data.y, counts, precisions)
    if best is None:
        return 2 * losses.sum(), None, None
    log_likelihood = best.sum() - (losses / dispersion).sum()
    coefficients = (rows - freedom) * (1 if loss._multiclass else len(u))
    return 2 * losses.sum(), log_likelihood, 2 * (coefficients - log_likelihood)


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
