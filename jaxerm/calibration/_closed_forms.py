"""ψ, its inverse and the best score of each built-in loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm import losses
from jaxerm._core.arithmetic import divide, safe_sqrt


class Forms(NamedTuple):
    """Closed forms, as functions of the loss and of t, s or eta."""

    psi: Callable[[Any, Array], Array]
    psi_inverse: Callable[[Any, Array], Array] | None
    score: Callable[[Any, Array], Array]


def _logistic_psi(_: Any, t: Array) -> Array:
    """Evaluate ((1 + t) log(1 + t) + (1 - t) log(1 - t))/2 with no cancellation at either end."""
    inner = jnp.where(t < 1, t, 0)
    small = inner * jnp.arctanh(inner) + jnp.log1p(-inner * inner) / 2
    large = ((1 + t) * jnp.log1p(t) + (1 - t) * jnp.log1p(-inner)) / 2
    return jnp.where(t < 0.5, small, large)


def _smoothed_hinge_inverse(loss: Any, s: Array) -> Array:
    b = 1 - loss.gamma - s
    root = safe_sqrt(b * b + 4 * s)
    return jnp.where(b > 0, divide(2 * s, root + b), (root - b) / 2)


def _smoothed_hinge_score(loss: Any, eta: Array) -> Array:
    odds_against = jnp.minimum(eta, 1 - eta) / jnp.maximum(eta, 1 - eta)
    return jnp.sign(2 * eta - 1) * (1 - loss.gamma * odds_against)


def _log_odds(eta: Array) -> Array:
    certain = (eta == 0) | (eta == 1)
    inner = jnp.where(certain, 0.5, eta)
    return jnp.where(certain, jnp.copysign(jnp.inf, eta - 0.5), jnp.log(inner) - jnp.log1p(-inner))


_SQUARE = Forms(lambda _, t: t * t, lambda _, s: safe_sqrt(s), lambda _, eta: 2 * eta - 1)
LINE = Forms(lambda _, t: t, lambda _, s: s, lambda _, eta: jnp.sign(2 * eta - 1))
CLOSED_FORMS: dict[type, Forms] = {
    losses.Quadratic: _SQUARE,
    losses.SquaredHinge: _SQUARE,
    losses.ModifiedHuber: _SQUARE,
    losses.Hinge: LINE,
    losses.ZeroOne: LINE,
    losses.Ramp: LINE._replace(
        score=lambda loss, eta: jnp.where(eta < 0.5, -loss.gamma, loss.gamma)
    ),
    losses.Logistic: Forms(_logistic_psi, None, lambda _, eta: _log_odds(eta)),
    losses.Exponential: Forms(
        lambda _, t: t * t / (1 + safe_sqrt((1 - t) * (1 + t))),
        lambda _, s: safe_sqrt(s * (2 - s)),
        lambda _, eta: _log_odds(eta) / 2,
    ),
    losses.SmoothedHinge: Forms(
        lambda loss, t: t * (1 - loss.gamma + t) / (1 + t),
        _smoothed_hinge_inverse,
        _smoothed_hinge_score,
    ),
}
