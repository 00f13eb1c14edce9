"""The split of one predictor's excess risk into three errors."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm._core.predictors import rows_for
from jaxerm._core.result import Result
from jaxerm._designs import as_matrix
from jaxerm._fitting import fit
from jaxerm._studies._setting import require_distribution
from jaxerm.distributions import Distribution
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer


class Decomposition(Result):
    """excess = approximation + estimation + optimization, all in population risk L.

    Here θ is the predictor, θ̂ the minimiser on the sample, θ° the minimiser on the population,
    and L* the least risk over all functions. If θ̂ or θ° does not exist or was not found, the
    errors that involve it are NaN.

    Attributes:
        excess: L(θ) - L*.
        approximation: L(θ°) - L*, the price of the linear class and its regularizer.
        estimation: L(θ̂) - L(θ°), the price of a finite sample. With a penalty it can be negative.
        optimization: L(θ) - L(θ̂), the price of stopping early. It can be negative.
        bayes_risk: L*.
    """

    excess: Array
    approximation: Array
    estimation: Array
    optimization: Array
    bayes_risk: Array

    def columns(self) -> dict[str, Any]:
        names = "excess", "approximation", "estimation", "optimization", "bayes_risk"
        return {name: getattr(self, name) for name in names}


def decompose_risk(
    theta: Any,
    X: Any,
    y: Any,
    distribution: Distribution,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    intercept: bool = False,
) -> Decomposition:
    """Split a predictor's excess over the Bayes risk, as in Bach (2020), section 2.

    Args:
        theta: A `Fit` or coefficients, or a batch of either, such as the iterates of a solver.
        X: The sample it was trained on. The sample's minimiser is found afresh by `fit`.
        y: The sample's targets.
        distribution: The population that the sample came from.
        loss: The loss it was trained with.
        regularizer: The regularizer it was trained with.
        intercept: Whether the class has an intercept.

    >>> coin = je.distributions.BiasedCoin(0.5)
    >>> split = je.decompose_risk([0.25], [[1.0]], [1], coin, "hinge", je.L2Ball(0.5))
    >>> [round(float(error), 6) for error in (split.approximation, split.optimization)]
    [0.25, 0.125]
    """
    require_distribution(distribution)
    X = rows_for(theta, X)
    if (width := as_matrix(X).shape[1]) != distribution.dimension:
        raise ValueError(
            f"X has {width} columns, but the distribution has {distribution.dimension}."
        )
    risk = distribution.risk(theta, loss)
    on_sample = fit(X, y, loss, regularizer, intercept=intercept)
    on_population = distribution.minimizer(loss, regularizer, intercept=intercept)
    sample_best = distribution.risk(on_sample, loss) + jnp.where(on_sample.converged, 0, jnp.nan)
    class_best = on_population.risk + jnp.where(on_population.converged, 0, jnp.nan)
    bayes = distribution.bayes_risk(loss)
    errors = risk - bayes, class_best - bayes, sample_best - class_best, risk - sample_best, bayes
    return Decomposition(*(jnp.broadcast_to(e, risk.shape).astype(risk.dtype) for e in errors))
