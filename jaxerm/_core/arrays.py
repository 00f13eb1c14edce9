"""Conversion of lists, pandas objects and SciPy sparse matrices to arrays."""

import math
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DENSE_LIMIT = 2**31
"""Bytes that sparse data may take once dense, unless JAXERM_DENSE_LIMIT says otherwise."""


def format_bytes(size: float) -> str:
    """Write a size as, for example, '1.5 GiB'."""
    power = min(int(math.log(max(size, 1), 1024)), 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def check_dense_size(
    name: str, shape: tuple[int, ...], itemsize: int, limit: float | None = None
) -> None:
    """Refuse data whose dense form would take more than `limit` bytes."""
    if limit is None:
        limit = float(os.environ.get("JAXERM_DENSE_LIMIT", DENSE_LIMIT))
    needed = math.prod(shape) * itemsize
    if needed > limit:
        raise ValueError(
            f"{name} has shape {shape} and would take {format_bytes(needed)} as a dense array, "
            f"above the limit of {format_bytes(limit)}. Select fewer rows or columns, or set the "
            f"environment variable JAXERM_DENSE_LIMIT to at least {needed}."
        )


def to_array(value: Any, name: str) -> Any:
    """Return a JAX array as it is, and anything else as a real NumPy array in a dtype JAX has."""
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        value = _to_numpy(value, name)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real, but has dtype {value.dtype}.")
    return value


def _to_numpy(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "toarray"):
        check_dense_size(name, value.shape, max(value.dtype.itemsize, 4))
        value = value.toarray()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Drop them or fill them in.")
    try:
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            raise TypeError("it holds dates or durations")
        # Integers beyond 32 bits would wrap around when JAX runs without float64.
        if array.dtype.kind not in "fcb":
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers ({error}). Encode text as numbers "
            "and fill in missing values."
        ) from None
    with np.errstate(over="ignore"):  # An overflow is reported as an infinite entry.
        rounded = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if name == "X" and rounded is not array and array.ndim == 2 and array.size:
        _warn_of_lost_columns(array, rounded)
    return rounded


def _warn_of_lost_columns(exact: np.ndarray, rounded: np.ndarray) -> None:
    """Spot, from a few rows, a column whose offset leaves float32 no digits for its spread."""
    exact, rounded = (a[:: max(len(a) // 64, 1)] for a in (exact, rounded))
    with np.errstate(all="ignore"):
        spread, error = np.ptp(exact, axis=0), np.abs(rounded - exact).max(0)
        lost = (error > spread / 100) & (spread > 1e-12 * np.abs(exact[0])) & np.isfinite(error)
    if lost.any():
        warnings.warn(
            f"Rounding X to float32 wipes out the variation in column {lost.argmax()}. Subtract "
            "its offset or rescale it first, or set JAX_ENABLE_X64=1.",
            stacklevel=2,
        )
