"""Derivatives that are NaN where they are not known, and that a mask can still remove."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.namespace import numpy_version


@numpy_version(lambda arguments: 0)
def total(arguments: Any) -> Array:
    """Add up all floating-point numbers of a pytree, as a `source` that depends on each of them."""
    leaves = map(jnp.asarray, jax.tree.leaves(arguments))
    return jnp.asarray(sum(a.sum() for a in leaves if jnp.issubdtype(a.dtype, jnp.floating)))


@numpy_version(lambda known, value, source: np.where(known, value, np.nan))
def nan_unless(known: Array, value: Array, source: Array) -> Array:
    """Return `value` where `known`, and elsewhere a NaN whose derivative in `source` is NaN too.

    `jnp.where(known, value, nan)` would have the derivative 0 there.
    """
    return with_derivative(jnp.where(known, value, jnp.nan), value, known, source)


@jax.custom_jvp
def with_derivative(value: Array, moving: Array, known: Array, source: Array) -> Array:
    """Return `value`, with the derivative of `moving` where `known`, and NaN elsewhere.

    In reverse mode the NaN is sent to `source`, which broadcasts to `value` and whose own value is
    not used. On its way through `moving`, any `jnp.where` could turn it into 0.
    """
    return value


@with_derivative.defjvp
def _with_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, _, known, _ = primals

    def forward(_: Any, tangent: Array) -> Array:
        return jnp.where(known, jnp.zeros_like(tangent), jnp.nan)

    def backward(_: Any, cotangent: Array) -> Array:
        """A member that is masked out has a cotangent of zero, and must not spoil a shared one."""
        return jnp.where(known | (cotangent == 0), jnp.zeros_like(cotangent), jnp.nan)

    # A linear solve is the one operation of JAX that takes both a linear map and its transpose.
    source = jnp.broadcast_to(tangents[3].astype(value.dtype), value.shape)
    nans = lax.custom_linear_solve(lambda t: t, source, forward, backward)
    return with_derivative(*primals), jnp.where(known, tangents[1], 0) + nans


def with_nan_derivative(value: Array, inputs: Any) -> Array:
    """Return `value`, with a derivative of NaN in `inputs` wherever that derivative is used."""
    return with_derivative(value, value, jnp.bool_(False), total(inputs))
