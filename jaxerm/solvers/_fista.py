"""One step of accelerated proximal gradient, for samples and for populations alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import epsilon
from jaxerm._core.control import loop

Linearize = Callable[[Array], tuple[Array, Callable[[Array], Array]]]
"""Gives the gradient at a point, and a function from a step to step·(change in gradient)."""

_EASING, _BACKTRACK = 0.9, 2


class Momentum(NamedTuple):
    ahead: Array
    """The extrapolated point, from which the next step starts."""
    streak: Array
    """The steps since the last restart."""
    stiffness: Array
    """The multiple of the metric that bounded the curvature along the last step."""

    @classmethod
    def at(cls, x: Array) -> Self:
        return cls(x, jnp.zeros((), x.dtype), jnp.ones((), x.dtype))


class _Trial(NamedTuple):
    stiffness: Array
    point: Array
    too_long: Array


def fista_step(
    x: Array,
    momentum: Momentum,
    linearize: Linearize,
    prox: Callable[[Array, Array], Array],
    metric: Any = 1,
) -> tuple[Array, Momentum]:
    """Step as Beck and Teboulle (2009), with the restarts of O'Donoghue and Candès (2015).

    The step length is tested on gradients, since values would cancel near the optimum.
    """
    gradient, bend_along = linearize(momentum.ahead)

    def attempt(last: _Trial) -> _Trial:
        stiffness = _BACKTRACK * last.stiffness
        rate = 1 / (stiffness * metric)
        point = prox(momentum.ahead - rate * gradient, rate)
        step = point - momentum.ahead
        too_long = ~(bend_along(step) <= stiffness * jnp.sum(metric * step * step))
        return _Trial(stiffness, point, too_long & jnp.isfinite(stiffness))

    least = jnp.maximum(_EASING / _BACKTRACK * momentum.stiffness, epsilon(x) ** 2)
    stiffness, new, _ = loop(lambda last: last.too_long, attempt, _Trial(least, x, jnp.bool_(True)))
    uphill = jnp.sum(metric * (momentum.ahead - new) * (new - x)) > 0
    streak = jnp.where(uphill, 0, momentum.streak + 1)
    return new, Momentum(new + streak / (streak + 3) * (new - x), streak, stiffness)
