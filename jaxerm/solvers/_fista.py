"""One step of accelerated proximal gradient, for samples and for populations alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, epsilon
from jaxerm._core.control import select

ProximalStep = Callable[[Any, Array], tuple[Any, Array]]
"""From a point p and a step length, gives the new point q and (∇f(q) - ∇f(p))·(q - p)."""

_EASING, _LEAST_BACKTRACK, _MOST_BACKTRACK = 0.9, 2, 16


class Momentum(NamedTuple):
    """A point is an array, or a pytree of it and then its images under linear maps."""

    here: Any
    before: Any
    streak: Array
    """The steps since the last restart."""
    lipschitz: Array
    """The estimate of the gradient's Lipschitz constant, in the metric."""

    @classmethod
    def at(cls, point: Any, lipschitz: Array) -> Self:
        return cls(point, point, jnp.zeros_like(lipschitz), lipschitz)


def fista_step(last: Momentum, step: ProximalStep, metric: Any = 1) -> tuple[Momentum, Array]:
    """Step as Beck and Teboulle (2009), with the restarts of O'Donoghue and Candès (2015).

    A step that proves too long is dropped, so that a batch needs no inner loop. The test is on
    gradients, since values would cancel near the optimum. Also return the gradient mapping.
    """
    kept, lipschitz = last.streak / (last.streak + 1), last.lipschitz
    ahead = jax.tree.map(lambda a, b: a + kept * (a - b), last.here, last.before)
    new, secant = step(ahead, 1 / (lipschitz * metric))
    old, start, end = (jax.tree.leaves(point)[0] for point in (last.here, ahead, new))
    change = end - start
    met = divide(secant, jnp.sum(metric * change * change))
    is_finite, uphill = jnp.isfinite(secant), jnp.sum(metric * change * (old - end)) > 0
    eased = jnp.maximum(jnp.maximum(_EASING * lipschitz, met), epsilon(old) ** 2)
    raised = jnp.maximum(jnp.fmin(met, _MOST_BACKTRACK * lipschitz), _LEAST_BACKTRACK * lipschitz)
    taken = Momentum(new, last.here, jnp.where(uphill, 0, last.streak + 1), eased)
    # Momentum may have carried the point to where the function overflows.
    dropped = last._replace(streak=last.streak * is_finite, lipschitz=raised)
    return select(is_finite & (met <= lipschitz), taken, dropped), lipschitz * metric * change


def proximal_step(
    gradient: Callable[[Array], Array], prox: Callable[[Array, Array], Array]
) -> ProximalStep:
    """Make the step for points that are plain arrays."""

    def step(point: Array, length: Array) -> tuple[Array, Array]:
        here = gradient(point)
        new = prox(point - length * here, length)
        return new, jnp.sum((gradient(new) - here) * (new - point))

    return step
