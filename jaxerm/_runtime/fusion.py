"""Workarounds for how XLA fuses operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.control import any_member, loop, vary_together
from jaxerm._core.namespace import numpy_version
from jaxerm._runtime.chunks import equal_parts, map_parts
from jaxerm._runtime.machine import machine_of

_BLOCK_BYTES = 2**18


@numpy_version(lambda values: values)
def fusion_barrier(values: Array) -> Array:
    """Return the values, but keep a CPU's reductions from working them out again for themselves.

    The library that XLA hands reductions to takes in the arithmetic before them, and runs it one
    operation at a time, after any broadcast. A rounding that changes nothing stops it.
    """
    kind = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, kind.nexp, kind.nmant)


def folded(combine: Any, values: Array) -> Array:
    """Reduce a short first axis by a ufunc, in halves, which a CPU does several times faster.

    The last step is a true reduction, or each reader of the result would work it out again.
    """
    odd: list[Array] = []
    while (half := len(values) // 2) > 1:
        odd += [values[-1:]] if len(values) % 2 else []
        values = combine(values[:half], values[half : 2 * half])
    first = functools.reduce(combine, odd, values[:1])
    return combine.reduce(jnp.concatenate([first, values[1:]]), 0)


def reduce_rows(function: Callable[[Array], Array], X: Array) -> Array:
    """Apply a function that reduces each row by itself, with no temporary of the size of X."""
    return map_parts(function, X, _block_length(X))


def reduce_columns(combine: Any, term: Callable[..., Array], X: Array, *beside: Array) -> Array:
    """Reduce term(X, *beside) >= 0 down the columns by a ufunc, with no temporary of that size.

    The arrays `beside` have the rows of X, and `term` treats each row by itself.
    """
    starts, length = equal_parts(len(X), _block_length(X))
    if len(starts) == 1:
        return combine.reduce(term(X, *beside), 0)

    def add(index: Array, total: Array) -> Array:
        start = jnp.minimum(index * length, len(X) - length)
        is_new = start + jnp.arange(length) >= index * length
        terms = term(*(lax.dynamic_slice_in_dim(a, start, length) for a in (X, *beside)))
        return combine(total, combine.reduce(jnp.where(is_new[:, None], terms, 0), 0))

    return lax.fori_loop(0, len(starts), add, vary_together(jnp.zeros_like(X[0]), X, beside))


def _block_length(X: Array) -> int:
    machine, size = machine_of(), X.size * X.dtype.itemsize
    # On several devices the rows may be sharded, and slicing them would gather them.
    if not machine.stores_summands or machine.devices > 1 or size <= (machine.cache or size):
        return len(X)
    return max(_BLOCK_BYTES * len(X) // size, 1)


def stored(values: Array) -> Array:
    """Return the values as one array in memory, so that all who read them see the same bits.

    XLA may work a value out anew for each reader, with or without a fused multiply-add. A CPU
    ignores `optimization_barrier`, but nothing is fused across a loop, even one that does not run.
    """

    def touch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(jnp.isnan(state[0]), jnp.nan, state[0]), jnp.zeros_like(state[1])

    return loop(lambda state: any_member(state[1]), touch, (values, jnp.isnan(values).any()))[0]
