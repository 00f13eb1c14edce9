"""Workarounds for how XLA fuses operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.compensated import add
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


def sum_of_costly(terms: Array) -> Array:
    """Add up terms that take logarithms or series to work out.

    With `CPU_OPTIONS`, jaxlib 0.10 runs a loop one number at a time if XLA lets it overwrite one of
    its inputs, which is ten times as slow. Terms in reverse order cannot be written in place.
    Those that may be divided among devices keep their order.
    """
    machine = machine_of()
    return jnp.sum(jnp.flip(terms, -1) if machine.slow_in_place and machine.devices == 1 else terms)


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
    if (longest := _block_length(X)) >= len(X):
        return function(X)
    shards = _shard_count(len(X))
    in_blocks = functools.partial(map_parts, function, longest=max(longest // shards, 1))
    return jax.vmap(in_blocks)(X.reshape(shards, -1, *X.shape[1:])).ravel()


def reduce_columns(combine: Any, term: Callable[..., Array], X: Array, *beside: Array) -> Array:
    """Reduce term(X, *beside) >= 0 down the columns by a ufunc, with no temporary of that size.

    The arrays `beside` have the rows of X, and `term` treats each row by itself.
    """

    def part(is_new: Any, *rows: Array) -> Array:
        return combine.reduce(jnp.where(is_new, term(*rows), 0), 0)

    return over_row_blocks(combine, part, (X, *beside), _block_length(X))


def over_row_blocks(
    combine: Any, term: Callable[..., Array], arrays: tuple[Array, ...], longest: int, axis: int = 0
) -> Array:
    """Combine term(is_new, *blocks) by a ufunc, over blocks of at most `longest` rows in all.

    The arrays are matrices with their rows along `axis`. The last block overlaps its neighbour, and
    `is_new` marks the rows that it must count. Sums are compensated, so that they do not drift.
    """
    if longest >= (n := arrays[0].shape[axis]):
        return term(True, *arrays)
    shards = _shard_count(n)
    starts, length = equal_parts(n // shards, max(longest // shards, 1))

    def in_shard(*arrays: Array) -> Array:
        def part(index: Any) -> Array:
            start = jnp.minimum(index * length, n // shards - length)
            is_new = jnp.expand_dims(start + jnp.arange(length) >= index * length, 1 - axis)
            return term(is_new, *(lax.dynamic_slice_in_dim(a, start, length, axis) for a in arrays))

        def accumulate(index: Array, total: tuple[Array, Array]) -> tuple[Array, Array]:
            if combine is jnp.add:
                return add(total, (part(index), 0))
            return combine(total[0], part(index)), total[1]

        zero = vary_together(jnp.zeros_like(jax.eval_shape(part, 0)), arrays)
        return jnp.add(*lax.fori_loop(0, len(starts), accumulate, (zero, zero)))

    if shards == 1:
        return in_shard(*arrays)
    split = (a.reshape(*a.shape[:axis], shards, -1, *a.shape[axis + 1 :]) for a in arrays)
    return combine.reduce(jax.vmap(in_shard, axis)(*split), 0)


def _shard_count(n: int) -> int:
    """Count the parts into which n rows may be sharded. A slice across them would gather them."""
    devices = machine_of().devices
    return 1 if n % devices or jax.sharding.get_abstract_mesh().manual_axes else devices


def _block_length(X: Array) -> int:
    machine, size = machine_of(), X.size * X.dtype.itemsize
    if not machine.stores_summands or size <= (machine.cache or size):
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
