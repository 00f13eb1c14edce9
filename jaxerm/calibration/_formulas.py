"""The calibration formulas on checked arguments: closed where known, and numerical otherwise."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxerm._core.arithmetic import divide, epsilon, safe_sqrt, times
from jaxerm._core.roots import FAR, bisect, nearest_minimizer, with_implicit_derivative
from jaxerm.calibration._closed_forms import CLOSED_FORMS, LINE
from jaxerm.losses import MarginLoss


def has_falling_tangent(loss: MarginLoss, dtype: DTypeLike) -> Array:
    """Test that phi'(0) exists and is negative. At a kink, the jump in slope does not shrink."""
    # Adding 0 * phi gives the points any batch axes that the loss's own numbers have.
    zero = 0 * loss.phi(jnp.zeros((), dtype))
    unit = epsilon(zero)
    left, right = loss.phi_prime(zero - 64 * unit), loss.phi_prime(zero + 64 * unit)
    wide = loss.phi_prime(zero + unit**0.5) - loss.phi_prime(zero - unit**0.5)
    kinked = (right - left > wide / 2) & (right - left > -16 * unit * left)
    return (right < 0) & ~kinked


def conditional_risk(loss: MarginLoss, eta: Array, score: Array) -> Array:
    """Weigh the two labels; one of probability zero costs nothing even at an infinite loss."""
    return times(loss(1, score), eta) + times(loss(-1, score), 1 - eta)


def optimal_score(loss: MarginLoss, eta: Array) -> Array:
    """Return the minimiser of the conditional risk."""
    score = _good_score(loss, eta)
    if type(loss) in CLOSED_FORMS or loss.lines():
        return score
    # The search also stops where a slope that never reaches zero underflows.
    faded = jnp.abs(_slope(loss, eta, 0.99 * score)) < jnp.finfo(eta.dtype).tiny ** 0.5
    endless = (jnp.abs(score) > math.sinh(FAR - 1)) | (
        faded & (score != 0) & (eta * (1 - eta) == 0)
    )
    return jnp.where(endless, jnp.copysign(jnp.inf, score), score)


def optimal_risk(loss: MarginLoss, eta: Array) -> Array:
    """Return the infimum of the conditional risk."""
    return conditional_risk(loss, eta, _good_score(loss, eta))


def conditional_excess(loss: MarginLoss, eta: Array, score: Array) -> Array:
    """Return what a score costs beyond the best one."""
    excess = conditional_risk(loss, eta, score) - optimal_risk(loss, eta)
    return jnp.where(excess < 0, 0, excess)


def plug_in_bound(_: MarginLoss, eta: Array, score: Array) -> Array:
    """Return the distance from the score to E[y | x]."""
    return jnp.abs(2 * eta - 1 - score)


def psi(loss: MarginLoss, t: Array) -> Array:
    """Return what the best score of the wrong sign costs at eta = (1 + t)/2."""
    if forms := CLOSED_FORMS.get(type(loss)):
        return forms.psi(loss, t)
    eta = (1 + t) / 2
    score = _good_score(loss, eta)
    # By convexity the best score of the wrong sign is 0, unless the best of all has that sign.
    cost = loss.phi(0 * eta) - conditional_risk(loss, eta, score)
    return jnp.where((score < 0) | (cost < 0), 0, cost)


def psi_inverse(loss: MarginLoss, s: Array) -> Array:
    """Return the largest t in [0, 1] with psi(t) <= s."""
    top = psi(loss, jnp.ones_like(s))
    saturated = s >= top
    s = jnp.where(saturated, top / 2, s)
    forms = CLOSED_FORMS.get(type(loss))
    if forms and forms.psi_inverse:
        return jnp.where(saturated, 1, forms.psi_inverse(loss, s))
    t = bisect(lambda t: psi(loss, t) > s, 0 * s, 0 * s + 1)
    t = with_implicit_derivative(lambda t: psi(loss, t) - s, t)
    return jnp.where(saturated, 1, jnp.where((s == 0) & has_falling_tangent(loss, s.dtype), 0, t))


def calibration_function(loss: MarginLoss, s: Array) -> Array:
    """Return the bound that smoothness gives, or the linear one of the hinge."""
    forms = CLOSED_FORMS.get(type(loss))
    if forms and forms.psi is LINE.psi:
        return s
    sharp, zero = psi_inverse(loss, s), jnp.zeros((), s.dtype)
    curvature, slope = loss.smoothness(zero + jnp.inf), -loss.phi_prime(zero)
    smooth = jnp.isfinite(curvature) & (slope > 0)
    rough = divide(safe_sqrt(2 * jnp.where(smooth, curvature, 1) * s), slope)
    # A user's curvature comes from a grid, and so may be short of the true one.
    return jnp.where(smooth & (rough >= sharp), rough, sharp)


def low_noise_bound(loss: MarginLoss, s: Array, h: Array) -> Array:
    """Return the lesser of the linear bound and the general one."""
    return jnp.minimum(divide(s * h, psi(loss, h), jnp.inf), psi_inverse(loss, s))


def _slope(loss: MarginLoss, eta: Array, score: Array) -> Array:
    return times(loss.phi_prime(score), eta) - times(loss.phi_prime(-score), 1 - eta)


def _good_score(loss: MarginLoss, eta: Array) -> Array:
    """Return the minimiser; if a search finds none, a far score that is as good up to rounding."""
    if forms := CLOSED_FORMS.get(type(loss)):
        return forms.score(loss, eta)
    if loss.lines():
        return _best_kink(loss, eta)
    eta = eta + 0 * loss.phi(0 * eta)  # The loss's own numbers may add batch axes.
    score = nearest_minimizer(lambda score: _slope(loss, eta, score), eta)
    return with_implicit_derivative(lambda score: _slope(loss, eta, score), score)


def _best_kink(loss: MarginLoss, eta: Array) -> Array:
    """Minimise a piecewise-linear risk among 0 and its kinks, preferring a score near 0."""
    kinks = loss.corners()
    scores = jnp.stack(jnp.broadcast_arrays(0 * eta, *kinks, *(-kink for kink in kinks)))
    risks = conditional_risk(loss, eta, scores)
    tied = risks <= risks.min(0) * (1 + 4 * epsilon(eta))
    chosen = lax.argmin(jnp.where(tied, jnp.abs(scores), jnp.inf), 0, jnp.int32)
    return jnp.take_along_axis(scores, chosen[None], 0)[0]
