"""What a study sets beside its measurements, from the population: predictions and fast bounds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm import bounds, calibration
from jaxerm._core.checks import cast, is_traced
from jaxerm._core.nan_derivative import with_nan_derivative
from jaxerm._runtime.compilation import Unoptimised
from jaxerm._studies import _prediction
from jaxerm._studies._failures import failed_fits, missing_optimum
from jaxerm._studies._result import Study
from jaxerm._studies._sandwich import Sandwich
from jaxerm._studies._setting import Setting
from jaxerm.distributions import Distribution, Optimum
from jaxerm.distributions._sampled import Estimated
from jaxerm.losses import Loss
from jaxerm.regularizers._base import is_constraint

_AFFORDABLE = 2**32
"""The most operations in one pass over a population for which a study predicts unasked."""
_CLEAR_MARGIN = 6
"""In standard errors."""
_ZERO_ONE_FIELDS = "zero_one_risk", "zero_one_excess", "replicate_zero_one_risk"


def with_theory(
    study: Study,
    source: Distribution,
    setting: Setting,
    sizes: list[int],
    predict: bool | None = None,
    best: Optimum | None = None,
) -> Study:
    """Add the predictions and the fast and calibration bounds, and notes on what is missing."""
    fields, notes = _predictions(study, setting, sizes, predict, best)
    least_risk = _bayes_risk(source, setting, setting.loss)
    if least_risk is not None and isinstance(setting.distribution, Estimated):
        stated, least_risk = least_risk, _unless_beaten(least_risk, study)
        if not is_traced(least_risk) and np.isnan(least_risk):
            notes.append(
                f"The excess over the Bayes risk is NaN, because linear predictors beat the "
                f"sampler's bayes_risk of {stated:.4g}. Give it in the study's own loss: for the "
                "square loss, half the variance of the noise."
            )
    fields["bayes_risk"] = least_risk
    least_error = _bayes_risk(source, setting, "zero_one") if setting.loss._classifies else None
    if least_risk is not None and least_error is not None:
        risks = study.risk, study.zero_one_risk, least_error, least_risk
        fields |= _calibrated(setting.loss, *risks)
    if isinstance(population := setting.distribution, Estimated):
        notes.append(
            f"Risks, moments and so the bounds are estimated on {population._count():,} rows. "
            "stderr includes that error for the excess, and risk_stderr for bayes_excess."
        )
    notes = [*failed_fits(study), *missing_optimum(study), *notes]
    study = study.replace(**fields, notes=tuple(notes))
    if isinstance(population, Estimated) and is_traced(study.risk):
        # On fixed rows the 0-1 risk is a step function, whose derivative of 0 is not the law's.
        steps = {name: getattr(study, name) for name in _ZERO_ONE_FIELDS}
        steps = jax.tree.map(lambda field: with_nan_derivative(field, study.risk), steps)
        return study.replace(**steps)
    return study


def _predictions(
    study: Study, setting: Setting, sizes: list[int], predict: bool | None, best: Optimum | None
) -> tuple[dict[str, Any], list[str]]:
    reason = "the theory has no intercept" if study.intercept else _prediction.obstacle(setting)
    p = setting.distribution.dimension * setting.loss._scores
    if reason is None and predict is None:
        if (setting.distribution._node_count() + 10 * p) * p * p > _AFFORDABLE:
            reason = f"{p:,} coefficients make it slow (predict=True, in Python, waits for it)"
    elif reason is None and not predict:
        reason = "predict is False"
    if reason is not None:
        blank = np.full(len(sizes), np.nan, setting.distribution._dtype)
        absent = {
            "predicted": blank,
            "asymptotic": blank,
            "fast_bound": np.full_like(blank, np.inf),
        }
        bound = "bound" if study.intercept else "fast bound"
        return absent, [f"No prediction or {bound}, because {reason}."]
    prediction, limit, notes = _prediction.predict(setting, sizes, best)
    fields = {
        "predicted": prediction.objective_excess,
        "asymptotic": prediction.asymptotic_objective_excess,
        "fast_bound": _fast_bound(setting, limit, prediction.optimum, study),
    }
    if prediction.method == "sandwich":
        notes.append(
            "With many classes the prediction is asymptotic, and may be far off at small n."
        )
    if not is_traced(fields) and np.isinf(fields["fast_bound"]).all():
        notes.append(
            "No fast bound, which needs a loss of bounded curvature, and a ball that binds or a "
            "penalty on every feature."
        )
    return fields, notes


@Unoptimised
def _fast_bound(setting: Setting, limit: Sandwich, optimum: Array, study: Study) -> Array:
    """Return the least of the fast and the slow bound, or infinity if the first does not apply."""
    n = study.sizes.astype(limit.risk.dtype)
    if is_constraint(setting.regularizer):
        strengths = jnp.full_like(limit.theta, limit.multiplier)
        formula = functools.partial(bounds.constrained_excess_risk_fast, nu=1)
    else:
        l2 = setting.regularizer.terms().l2
        strengths = jnp.full(setting.distribution.dimension, 0 if l2 is None else l2, n.dtype)
        strengths = jnp.repeat(strengths, setting.loss._scores)
        formula = functools.partial(bounds.penalized_objective_excess_fast, lam=1)
    holds = (strengths > 0).all() & jnp.isfinite(limit.M).all() & jnp.isfinite(optimum)
    # In these coordinates every strength is 1.
    root = jnp.sqrt(jnp.where(holds, strengths, 1))
    M, S = (jnp.where(holds, A, 0) / jnp.outer(root, root) for A in (limit.M, limit.S))
    fast = formula(M=M, S=S, n=n, epsilon=study.optimization_error)
    return jnp.where(holds & ~jnp.isnan(fast), jnp.minimum(fast, study.objective_bound), jnp.inf)


def _bayes_risk(source: Distribution, setting: Setting, loss: str | Loss) -> Array | None:
    """Return the least risk of any function of x, if the population knows it."""
    law = source if isinstance(setting.distribution, Estimated) else setting.distribution
    try:
        return cast(law.bayes_risk(loss), setting.distribution._dtype)
    except (NotImplementedError, ValueError):
        return None


@Unoptimised
def _unless_beaten(least: Array, study: Study) -> Array:
    """Give NaN for a sampler's stated Bayes risk, if the population's optimum is clearly lower."""
    margin = _CLEAR_MARGIN * jnp.nanmin(jnp.asarray(study.risk_stderr))
    reached = jnp.fmin(study.optimum, jnp.nanmin(study.risk))
    return jnp.where(reached + margin < least, jnp.nan, least)


@Unoptimised
def _calibrated(
    loss: Loss, risk: Array, error: Array | None, least_error: Array, least_risk: Array
) -> dict[str, Any]:
    """ψ⁻¹ is concave, so the bound for each predictor holds for the means too."""
    bound = calibration.psi_inverse(loss, jnp.maximum(risk - least_risk, 0).astype(risk.dtype))
    excess = None if error is None else (error - least_error).astype(risk.dtype)
    return {"zero_one_excess": excess, "zero_one_bound": bound}
