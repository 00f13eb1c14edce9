"""Derivatives of optimal values, without differentiating the search for them."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax


def with_slope_of(value: Array, surrogate: Array) -> Array:
    """Return `value` with the derivative of `surrogate`: the objective at a frozen optimum.

    This is Danskin's theorem. Second derivatives would need the optimum to move, so they raise.
    """
    change = jnp.where(jnp.isfinite(surrogate), surrogate - lax.stop_gradient(surrogate), 0)
    return lax.stop_gradient(value) + _once(change)


@jax.custom_jvp
def _once(value: Array) -> Array:
    return value


@_once.defjvp
def _first_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _never(*primals), *tangents


@jax.custom_jvp
def _never(value: Array) -> Array:
    return value


@_never.defjvp
def _second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "This supremum has first derivatives only. Take finite differences of its gradient."
    )
