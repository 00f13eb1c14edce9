"""A workaround for how XLA's CPU backend fuses reductions, in jaxlib 0.10."""

import jax.numpy as jnp
from jax import Array, lax


def fusion_barrier(values: Array) -> Array:
    """Return the values, but keep a CPU's reductions from working them out again for themselves.

    The library that XLA hands reductions to takes in the arithmetic before them, and runs it one
    operation at a time, after any broadcast. A rounding that changes nothing stops it.
    """
    kind = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, kind.nexp, kind.nmant)
