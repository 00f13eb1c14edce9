"""The constants of Propositions 4 and 5 for a population, and the bounds that follow."""

import math
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from jaxerm import bounds
from jaxerm._core.arithmetic import safe_sqrt, times
from jaxerm._runtime.compilation import Unoptimised
from jaxerm.distributions import Distribution
from jaxerm.losses import Loss
from jaxerm.regularizers import Ball, L2Ball, Regularizer
from jaxerm.regularizers._base import is_constraint, terms_of
from jaxerm.regularizers._terms import Terms


class Constants(NamedTuple):
    """G, R, the l2 radius D that holds every exact minimiser, and the strong convexity lam."""

    G: Array
    R: Array
    D: Array
    lam: Array


@Unoptimised
def constants_of(
    distribution: Distribution, loss: Loss, regularizer: Regularizer, intercept: Any = False
) -> Constants:
    """Derive the constants from the population, never from a sample."""
    R, targets = distribution._feature_scale(), distribution._target_bound()
    _, l2, limits = terms_of(regularizer) or Terms()
    if limits:
        d = distribution.dimension * loss._scores
        D = jnp.min(jnp.array([radius * d ** max(0, 1 / 2 - 1 / p) for p, radius in limits]))
        largest_score = jnp.where(intercept, jnp.inf, times(distribution._feature_bound(), D))
        G = loss.lipschitz(largest_score, targets)
        return Constants(G, R, D, jnp.zeros_like(R))
    lam = jnp.zeros_like(R) if l2 is None else l2.min()
    G = loss.lipschitz(jnp.full_like(R, jnp.inf), targets)
    # The loss at θ = 0 bounds the penalty at the minimiser, whatever the sample.
    at_zero = loss._at_zero(targets)
    D = bounds.penalized_norm(loss_at_zero=at_zero, lam=lam)
    return Constants(G, R, jnp.where((lam > 0) & jnp.isfinite(at_zero), D, jnp.inf), lam)


def enclosing_ball(regularizer: Regularizer, constants: Constants) -> Ball:
    """Return a ball that holds the exact minimiser of every sample."""
    return cast(Ball, regularizer) if is_constraint(regularizer) else L2Ball(constants.D)


def applies(constants: Constants) -> Array:
    """Tell whether the regularizer is one that either proposition speaks of."""
    return jnp.isfinite(constants.D) | (constants.lam > 0)


def guarantees(
    constants: Constants, is_ball: bool, outputs: int, n: Array, rademacher: Array, epsilon: Array
) -> dict[str, Array]:
    """Return the bounds of a `Study`, given the measured complexity and optimisation error."""
    G, R, D, lam = constants
    if is_ball:
        problem: dict[str, Any] = {"G": G, "R": R, "D": D, "n": n, "outputs": outputs}
        published = bounds.constrained_excess_risk(**problem)
        sharp = on_objective = bounds.constrained_excess_risk(**problem, epsilon=epsilon)
        inexact = epsilon
    else:
        problem = {"G": G, "R": R, "lam": lam, "n": n}
        published = bounds.penalized_excess_risk(**problem)
        problem["outputs"] = outputs
        sharp = bounds.penalized_excess_risk_sharp(**problem, epsilon=epsilon)
        on_objective = bounds.penalized_objective_excess(**problem, epsilon=epsilon)
        # An inexact fit may leave the ball, but stays within √(2 epsilon/lam) of the exact one.
        inexact = G * R * safe_sqrt(2 * epsilon / lam)
    rademacher *= math.sqrt(min(outputs, 2))  # The price of contracting vectors.
    measured = bounds.rademacher_excess_risk(rademacher=rademacher, G=G, epsilon=inexact)
    holds = applies(constants) & jnp.isfinite(G)
    return {
        "bound": jnp.where(holds, published, jnp.inf),
        "sharp_bound": jnp.where(holds, sharp, jnp.inf),
        "objective_bound": jnp.where(holds, on_objective, jnp.inf),
        "rademacher_bound": jnp.where(holds & jnp.isfinite(D), measured, jnp.inf),
    }
