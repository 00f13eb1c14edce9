"""The excess risk to expect, computed from the population with no simulation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.caller import warn
from jaxerm._core.checks import cast, is_staged, is_traced, require, within
from jaxerm._core.module import static
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._core.result import Result
from jaxerm._fitting import ConvergenceWarning, Status
from jaxerm._runtime.compilation import Unoptimised
from jaxerm._studies import _chi_squares
from jaxerm._studies._fixed_point import Excess, fixed_point
from jaxerm._studies._grid import over_grid
from jaxerm._studies._sandwich import MOST_COEFFICIENTS, Sandwich, Setup, sandwich
from jaxerm._studies._setting import Setting, as_sizes, read_population, read_setting
from jaxerm.distributions import Distribution, Optimum
from jaxerm.distributions._base import blank_unless
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import terms_of

_RAREST = 1e-5


class Prediction(Result):
    """The result of `predict_excess_risk`. None of it is a bound.

    Write L for the risk and F for L plus the penalty.

    Attributes, with one entry per size:
        sizes: The sample sizes n.
        objective_excess: The predicted mean of F(θ̂) - inf F, by the heuristic `method`.
        excess: Likewise that of L(θ̂) - inf F, which `Study.excess` measures.
        risk: Likewise that of L(θ̂).
        asymptotic_objective_excess: The term in 1/n of `objective_excess`, by the sandwich formula.
        asymptotic_excess: `excess` up to its term in 1/n.
        converged: Whether the formulas apply and were solved. Where not, they give NaN.

    Attributes shared by all sizes:
        optimum: inf F.
        weights: The wⱼ of the limit Σ wⱼχ²₁/2 of n(F(θ̂) - inf F).
        method: "fixed point", or for the softmax "sandwich", with no correction for small n.
        grid: For a grid, each member's radius or strength.
    """

    sizes: Array
    objective_excess: Array
    excess: Array
    risk: Array
    asymptotic_objective_excess: Array
    asymptotic_excess: Array
    converged: Array
    optimum: Array
    weights: Array
    method: str = static()
    grid: Array | None = None

    def quantile(self, q: Any) -> Array:
        """Return quantiles of F(θ̂) - inf F under its asymptotic law, with q's axes first."""
        q = cast(q, self.weights.dtype)
        valid = require([within("q", q, _RAREST, 1 - _RAREST, "[]")])
        levels = q.reshape(q.shape + (1,) * (self.weights.ndim - 1))
        weights = self.weights.reshape((1,) * q.ndim + self.weights.shape)
        found = _chi_squares.quantile(weights, levels)
        limit = nan_unless(valid, found, total((weights, q)))[..., None]
        return limit / (
            2 * self.sizes.astype(limit.dtype).reshape((1,) * q.ndim + self.sizes.shape)
        )

    def heading(self) -> str:
        kind = "heuristic" if self.method == "fixed point" else "asymptotic"
        return f"Prediction by the {self.method} ({kind}; not a bound)"

    def columns(self) -> dict[str, Any]:
        names = "objective_excess", "asymptotic_objective_excess", "excess", "risk", "converged"
        grid = {} if self.grid is None else {"grid": np.asarray(self.grid)[..., None]}
        return grid | {"n": self.sizes} | {name: getattr(self, name) for name in names}


def predict_excess_risk(
    distribution: Distribution, loss: str | Loss, regularizer: Regularizer | None, sizes: Any
) -> Prediction:
    """Predict what `excess_risk` would measure, from the population's moments alone.

    The sandwich formula gives the limit as n grows, and a leave-one-out fixed point, which is a
    heuristic, corrects it for small n. Both work under `jit`, `vmap` and differentiation.
    `ValueError` is raised for a problem that they do not cover: a kinked loss on a finite
    population, an l1 or group term, a ball other than l2, or more than 4,096 coefficients.

    Args:
        distribution: The population, from `jaxerm.distributions`.
        loss: A convex loss or its name.
        regularizer: An `L2Penalty`, an `L2Ball` or None, or a grid of them as for `excess_risk`.
        sizes: The sample sizes, as concrete integers.

    >>> noisy = je.distributions.GaussianRegression([1.0, 0.0], noise=2.0)
    >>> prediction = je.predict_excess_risk(noisy, "square", None, [100, 1000])
    >>> print(prediction.asymptotic_objective_excess.round(6))  # noise² d/(2n)
    [0.04  0.004]
    """
    population, sizes = read_population(distribution), as_sizes(sizes)
    notes: list[str] = []

    def at(regularizer: Regularizer | None) -> Prediction:
        setting = read_setting(population, loss, regularizer)
        if reason := obstacle(setting):
            raise ValueError(f"There is no prediction, because {reason}. excess_risk measures it.")
        prediction, _, own = predict(setting, sizes)
        notes.extend(own)
        return prediction

    prediction = over_grid(at, regularizer, population)
    if notes:
        warn("\n".join(dict.fromkeys(notes)), ConvergenceWarning)
    return prediction


def obstacle(setting: Setting) -> str | None:
    """Say why the formulas do not cover a problem, if that shows without solving it."""
    distribution, loss, terms = setting.distribution, setting.loss, terms_of(setting.regularizer)
    if terms is None or terms.l1 is not None or any(p != 2 for p, _ in terms.limits):
        name = type(setting.regularizer).__name__
        return f"the formulas need an l2 penalty or an l2 ball, and {name} is neither"
    if not (loss.smooth or distribution._continuous):
        return (
            f"the {type(loss).__name__} loss has a kink, so its risk on a finite set of rows has "
            "no Hessian"
        )
    if (count := distribution.dimension * loss._scores) > MOST_COEFFICIENTS:
        return f"the formulas take at most {MOST_COEFFICIENTS:,} coefficients, not {count:,}"
    return None


def _failure(
    prediction: Prediction, limit: Sandwich, solved: Excess | None, best: Optimum
) -> str | None:
    """Say why concrete predictions are NaN, and what to do."""
    if is_traced(prediction.converged, best.converged) or np.all(prediction.converged):
        return None
    if best.status == Status.NO_MINIMIZER:
        return "the population's problem has no minimiser. Use a ball or a penalty on every feature"
    if best.converged and not limit.nonsingular:
        return "the Hessian at the population's optimum is singular. Add an l2 penalty"
    if not (best.converged and limit.stationary):
        return "the population's optimum was not found. Use features of like scale"
    if not limit.strictly_complementary:
        return "the unconstrained optimum lies just on the sphere. Change the radius slightly"
    if solved is not None and np.any(solved.has_erratic_leverage):
        largest = np.asarray(prediction.sizes)[np.asarray(solved.has_erratic_leverage)].max()
        return (
            f"a sample of {largest:,} rows often leaves some direction of θ almost "
            "undetermined. The mean excess then comes from rare samples, and can be far above "
            "the heuristic's. Use larger sizes, or regularize more"
        )
    return (
        "the fixed point was not found, as happens where most samples have no minimiser. Use "
        "larger sizes, or regularize more"
    )


def predict(
    setting: Setting, sizes: list[int], best: Optimum | None = None
) -> tuple[Prediction, Sandwich, list[str]]:
    """Apply the formulas to a problem that has no `obstacle`, given its optimum if it is known.

    Also return a note on why predictions are NaN, if any are.
    """
    distribution, loss, *_ = setting
    if best is None:
        fixed = jax.tree.map(lambda a: lax.stop_gradient(a) if is_traced(a) else a, setting)
        best = fixed.distribution._best(fixed.loss, fixed.regularizer, fixed.valid)
    setup = _setup(setting)
    limit = sandwich(setup, best.theta)
    counts = np.array(sizes, distribution._dtype)
    if loss._multiclass:
        solved = None
    elif is_staged(setup, limit):
        solved = lax.map(functools.partial(fixed_point, setup, limit), counts)
    else:
        each = [fixed_point(setup, limit, n) for n in counts]
        solved = jax.tree.map(lambda *values: np.stack(values), *each)
    found = _assemble(limit, solved, np.array(sizes, np.int32), setting, best.converged)
    cause = _failure(found, limit, solved, best)
    return found, limit, [f"Some predictions are NaN, because {cause}."] if cause else []


@Unoptimised
def _setup(setting: Setting) -> Setup:
    distribution, loss, regularizer, _ = setting
    (_, l2, limits), dtype = regularizer.terms(), distribution._dtype
    lam = jnp.full(distribution.dimension, 0 if l2 is None else l2, dtype)
    radius = jnp.asarray(limits[0][1] if limits else jnp.inf, dtype)
    is_ball = jnp.isfinite(radius)
    radius = jnp.where(is_ball, radius, 1)
    return Setup(distribution, loss, jnp.repeat(lam, loss._scores), radius, is_ball)


@Unoptimised
def _assemble(
    limit: Sandwich, solved: Excess | None, sizes: Array, setting: Setting, found: Array
) -> Prediction:
    n, holds = sizes.astype(limit.risk.dtype), setting.valid & found
    holds &= limit.stationary & limit.nonsingular & limit.strictly_complementary
    asymptotic = Excess(limit.objective_constant / n, limit.risk_constant / n, sizes > 0)
    best = asymptotic if solved is None else solved
    trusted = jnp.logical_not(best.has_erratic_leverage)
    objective, risk = (nan_unless(trusted, a, total(setting)) for a in (best.objective, best.risk))
    penalty = limit.optimum - limit.risk
    prediction = Prediction(
        sizes=sizes,
        objective_excess=objective,
        excess=risk - penalty,
        risk=limit.risk + risk,
        asymptotic_objective_excess=asymptotic.objective,
        asymptotic_excess=asymptotic.risk - penalty,
        converged=best.converged & trusted,
        optimum=limit.optimum,
        weights=limit.weights,
        method="sandwich" if solved is None else "fixed point",
    )
    return blank_unless(holds, prediction, setting)
