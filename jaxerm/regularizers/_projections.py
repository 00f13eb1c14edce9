"""Euclidean projections of a vector on lp balls."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import norm, soft_threshold
from jaxerm._core.roots import falling_root


def shrink_into(v: Array, p: float, radius: Any) -> Array:
    """Scale v, or for p = inf clip it, into the ball. For p = 2 and inf this is the projection."""
    if p == math.inf:
        return jnp.clip(v, -radius, radius)
    length = norm(v, p)
    outside = length > radius
    return v / jnp.where(outside, length, 1) * jnp.where(outside, radius, 1)


def project_lp(v: Array, p: float, radius: Any) -> Array:
    """Return the point nearest to v with ‖θ‖_p <= radius."""
    if p in (2, math.inf):
        return shrink_into(v, p, radius)
    outside = (norm(v, p) > radius) & (radius > 0)
    finite_radius = jnp.where(outside, radius, 1).astype(v.dtype)
    nearest = _onto_l1(v, finite_radius) if p == 1 else _onto_sphere(v, p, finite_radius)
    return shrink_into(jnp.where(outside, nearest, v), p, radius)


def _onto_l1(v: Array, radius: Array) -> Array:
    totals = jnp.cumsum(jnp.sort(jnp.abs(v), descending=True))
    return soft_threshold(v, jnp.max((totals - radius) / jnp.arange(1, v.size + 1, dtype=v.dtype)))


def _onto_sphere(v: Array, p: float, radius: Array) -> Array:
    """Solve x + m x^(p-1) = |v|/radius in logarithms, for the multiplier m that gives norm 1."""
    target = jnp.log(jnp.maximum(jnp.abs(v) / radius, jnp.finfo(v.dtype).tiny ** 0.5))

    def magnitudes(log_multiplier: Array) -> Array:
        # The left side is convex in log x, so Newton's method descends from this upper bound.
        def newton(_: Array, log_x: Array) -> Array:
            total = jnp.logaddexp(log_x, log_multiplier + (p - 1) * log_x)
            share = jnp.exp(log_x - total)
            return log_x - (total - target) / (share + (p - 1) * (1 - share))

        start = jnp.minimum(target, (target - log_multiplier) / (p - 1))
        return jnp.exp(lax.fori_loop(0, 12, newton, start))

    top = jnp.max(target) + math.log(v.size) + 1
    log_multiplier = falling_root(lambda m: norm(magnitudes(m), p) - 1, top - 80, top)
    return jnp.sign(v) * radius * magnitudes(log_multiplier)
