"""Running a case, and judging each of its problems."""

import functools
from typing import Any

import jax
import numpy as np

import jaxerm as je
from hostile.cases import SWEEP_LENGTH, Case, Problems, draw, objectives
from hostile.witnesses import least_objectives

Verdicts = dict[str, np.ndarray]

_ROUNDING_UNITS = 4
"""The objective may be off by this many ε."""
_LARGE_SHARE = 2e-3
_ZERO_UNITS = 64
_FIRST_ORDER_STEPS = 2000
_STEPS = 1e-5, 1e-7
_AGREEMENT, _WRONG = 2e-3, 1e-2


def solved(case: Case, problems: Problems, **options: Any) -> je.Fit:
    """Fit the problems by the case's own call."""
    if case.call == "first order":
        options |= {"solver": je.solvers.ProjectedGradient(), "max_steps": _FIRST_ORDER_STEPS}
    fit = functools.partial(case.fit, **options)
    with jax.enable_x64(case.dtype == "float64"):
        if case.call != "sweep":
            return jax.device_get((jax.jit(fit) if case.call == "jit" else fit)(*problems))
        paths = [
            fit(*(part[k] for part in problems[:3]), problems.strengths[k : k + SWEEP_LENGTH])
            for k in range(0, len(problems.y), SWEEP_LENGTH)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *paths)


def judge_fits(case: Case, problems: Problems, fit: je.Fit, least: np.ndarray) -> Verdicts:
    """Compare the gaps with the objectives that other points have."""
    eps, reached = np.finfo(case.dtype).eps, objectives(case, problems, fit.theta, fit.intercept)
    highest = np.maximum(reached, fit.objective)
    false_gap = highest - least > fit.gap + _ROUNDING_UNITS * eps * highest + np.finfo("f4").tiny

    # What outlying targets add to the objective must not buy a looser fit.
    heeds_all = case.loss in ("square", "poisson", "gamma")
    ordinary = problems if heeds_all else problems._replace(y=problems.tamed().y)
    baseline = objectives(case, ordinary, 0 * fit.theta, 0 * fit.intercept)
    loose = np.maximum(reached - least, fit.gap) > _LARGE_SHARE * np.minimum(least, baseline)
    loose &= case.penalized | (reached > _ZERO_UNITS * eps * baseline)
    converged = fit.status == je.Status.CONVERGED
    return {
        "fits": np.ones_like(converged),
        "false gap": false_gap,
        "false convergence": converged & (false_gap | loose),
        "no minimiser": fit.status == je.Status.NO_MINIMIZER,
        "failed": ~converged & (fit.status != je.Status.NO_MINIMIZER),
    }


def try_fits(case: Case, count: int, seed: int) -> Verdicts:
    """Judge `count` fits, and see which of them float32 would not settle by itself."""
    families, problems = draw(case, count, seed)
    unaided = fit = solved(case, problems)
    if case.dtype == "float32" and case.call != "jit":
        unaided = solved(case, problems, float64=False)
    verdicts = judge_fits(case, problems, fit, least_objectives(case, problems))
    exempt = (families == "collinear") & _cancel_to_rounding(case, problems)
    verdicts |= {name: verdicts[name] & ~exempt for name in ("false gap", "false convergence")}
    verdicts["collinear to rounding"] = exempt
    return {"family": families, **verdicts, "needed float64": fit.converged & ~unaided.converged}


def _cancel_to_rounding(case: Case, problems: Problems) -> np.ndarray:
    """Mark the unpenalised designs that count as collinear, whose rounding a witness may fit."""
    X = problems.X.astype(float)
    least = np.linalg.svd(X / np.linalg.norm(X, axis=1, keepdims=True), compute_uv=False)[:, -1]
    return (case.regularizer == "none") & (least <= _ROUNDING_UNITS * np.finfo(case.dtype).eps)


def try_derivatives(case: Case, count: int, seed: int) -> Verdicts:
    """Differentiate a random function of θ along a random change of X and the strength.

    It is compared with central differences in float64, wherever two step sizes agree on them, and
    with the derivative in float64.
    """
    families, problems = draw(case, count, seed)
    random = np.random.default_rng(seed)
    spread = np.median(abs(problems.X - np.median(problems.X, 1, keepdims=True)), 1)
    change = random.normal(size=problems.X.shape) * spread[:, None]
    reading = (random.normal(size=spread.shape) * spread).astype(np.float32)

    def value(X: Any, strengths: Any, y: Any, weights: Any) -> Any:
        fit = case.fit(X, y, weights, strengths)
        theta = fit.theta[..., 0] if fit.outputs else fit.theta
        each = (theta * reading).sum(1)
        return each.sum(), (each, fit.status)

    gradient = jax.jit(jax.grad(value, (0, 1), has_aux=True))

    def at(step: float, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        X, y, weights, strengths = problems.astype(np.float64)
        arguments = X + step * change, strengths * (1 + step), y, weights
        with jax.enable_x64(dtype == "float64"):
            found = jax.device_get(gradient(*(part.astype(dtype) for part in arguments)))
        (in_X, in_strengths), (each, status) = found
        return (in_X * change).sum((1, 2)) + in_strengths * strengths, each, status

    def reached(step: float) -> np.ndarray:
        """A fit that ran out of steps is no minimiser, and so no witness."""
        _, each, status = at(step, "float64")
        return np.where(status == je.Status.MAX_STEPS, np.nan, each)

    (got, _, status), (precise, _, _) = at(0, case.dtype), at(0, "float64")
    coarse, fine = ((reached(h) - reached(-h)) / (2 * h) for h in _STEPS)
    exists = status != je.Status.NO_MINIMIZER
    smooth = exists & (abs(coarse - fine) < _AGREEMENT * abs(coarse))
    wrong = smooth & (abs(got - coarse) > _WRONG * abs(coarse))
    wrong |= exists & (abs(got - precise) > _WRONG * abs(precise) + 1e-9)
    return {
        "family": families,
        "derivatives": np.ones_like(exists),
        "with differences": smooth & np.isfinite(got),
        "wrong": wrong,
        "NaN": np.isnan(got),
        "unflagged NaN": np.isnan(got) & (status == je.Status.CONVERGED),
    }
