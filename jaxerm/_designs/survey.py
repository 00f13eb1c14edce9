"""The sizes of a dense matrix's columns, on the rows that count."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxerm._core.control import only_if
from jaxerm._core.tolerances import OUTLIER_RATIO, OUTLIER_SHARE

_SAMPLED_ROWS = 24
_CLEARING_VOTES = 8
"""A column with this many more votes against outliers than for them, in the sample, is cleared."""
_FEW_ENTRIES = 2**17
"""Up to this size, reading all rows costs less than compiling the sample."""


def column_max(matrix: Array, counted: Array) -> Array:
    """Return each column's largest size, or 1 where dividing by it would overflow."""
    largest = jnp.max(jnp.abs(matrix) * counted[..., None].astype(matrix.dtype), axis=0)
    return jnp.where(largest < jnp.finfo(matrix.dtype).tiny * 2**30, 1, largest)


def has_outliers(
    matrix: Array, largest: Array, counted: Array, column_sums: Callable[..., Array]
) -> Array:
    """Let the entries vote on whether their column has outliers; tell whether any column does."""
    counts = counted.astype(matrix.dtype)
    if matrix.size <= _FEW_ENTRIES:
        return jnp.any(column_sums(_votes, counts) > 0)
    few = slice(None, None, max(len(matrix) // _SAMPLED_ROWS, 1))
    sampled = _votes(matrix[few], largest, jnp.broadcast_to(counts, len(matrix))[few, None]).sum(0)
    doubt = jnp.any(sampled > -_CLEARING_VOTES)
    return jnp.any(only_if(doubt, lambda _: column_sums(_votes, counts), sampled) > 0)


def _votes(entries: Array, largest: Array, counts: Array) -> Array:
    dwarfed = jnp.abs(entries) < largest / OUTLIER_RATIO
    return jnp.where(entries == 0, 0, jnp.where(dwarfed, (1 / OUTLIER_SHARE - 1) * counts, -counts))
