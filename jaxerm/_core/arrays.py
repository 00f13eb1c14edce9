"""Conversion of lists, pandas objects and SciPy sparse matrices to arrays."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm._core.names import Names, is_pandas
from jaxerm._core.tensors import from_tensors

DENSE_LIMIT = 2**31
"""Bytes that sparse data may take once dense, unless JAXERM_DENSE_LIMIT says otherwise."""
_FEW_ENTRIES = 2**20
"""So few cost little when dense, and then a new pattern of nonzeros needs no new program."""
_DENSE_SPEEDUP = 16
"""A dense product reads so many entries in the time that a sparse one takes for a nonzero."""
_RESOLUTION = 25
"""Variation is lost if a typical deviation is less than this many times the rounding error."""


def format_bytes(size: float) -> str:
    """Write a size as, for example, '1.5 GiB'."""
    power = min(int(math.log(max(size, 1), 1024)), 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def cheaper_dense(shape: tuple[int, ...], nonzeros: int) -> bool:
    """Tell whether a matrix is so small or so full that dense products are the better choice."""
    return math.prod(shape) <= max(_FEW_ENTRIES, _DENSE_SPEEDUP * nonzeros)


def dense_limit() -> float:
    return float(os.environ.get("JAXERM_DENSE_LIMIT", DENSE_LIMIT))


def check_dense_size(
    name: str, shape: tuple[int, ...], itemsize: int, limit: float | None = None
) -> None:
    """Refuse data whose dense form would take more than `limit` bytes."""
    limit = dense_limit() if limit is None else limit
    needed = math.prod(shape) * itemsize
    if needed > limit:
        raise ValueError(
            f"{name} has shape {shape} and would take {format_bytes(needed)} as a dense array, "
            f"above the limit of {format_bytes(limit)}. Select fewer rows or columns, or set the "
            f"environment variable JAXERM_DENSE_LIMIT to at least {needed}."
        )


def to_array(value: Any, name: str) -> Any:
    """Return a JAX array as it is, and anything else as a real NumPy array in a dtype JAX has."""
    array = to_exact_array(value, name)
    if isinstance(array, jax.Array):
        return array
    with np.errstate(over="ignore"):  # An overflow is reported as an infinite entry.
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def to_exact_array(value: Any, name: str) -> Any:
    """Convert as `to_array` does, but keep float64 even where JAX has it switched off."""
    value = from_tensors(value)
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if is_sparse(value):
        check_dense_size(name, value.shape, max(value.dtype.itemsize, 4))
        value = value.toarray() if hasattr(value, "toarray") else value.todense()
    if not isinstance(value, jax.Array):
        value = _to_numpy(value, name)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real, but has dtype {value.dtype}.")
    return value


def is_sparse(value: Any) -> bool:
    """Recognise SciPy's matrices, JAX's and this library's, without importing any of them."""
    return hasattr(type(value), "toarray") or hasattr(type(value), "todense")


def to_scipy(value: Any, name: str) -> Any:
    """Return a new CSR array with sorted indices, and no duplicate or stored zero."""
    import scipy.sparse

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise ValueError(
            f"{name} is being traced, and the places of its nonzeros must be known to lay them "
            f"out. Call jaxerm.sparse({name}) outside jit and vmap, and pass its result in."
        )
    value = value if is_sparse(value := from_tensors(value)) else to_exact_array(value, name)
    if value.ndim != 2:
        raise ValueError(f"{name} must have shape (n, d), but has shape {value.shape}.")
    if 0 in value.shape:
        raise ValueError(f"{name} is empty: it has shape {value.shape}.")
    if max(value.shape) >= 2**31 - 1:
        raise ValueError(f"{name} has shape {value.shape}, but a side must be below 2³¹ - 1.")
    if value.dtype.kind == "c":
        raise ValueError(f"{name} must be real, but has dtype {value.dtype}.")
    if hasattr(value, "nse"):
        value = scipy.sparse.coo_array(_coordinates(value), value.shape)
    elif not is_sparse(value):
        value = np.asarray(value, jnp.promote_types(value.dtype, np.float32))
    if hasattr(value, "check_format"):  # SciPy's routines would read past a bad index.
        (value := value.copy()).check_format()
    rows = scipy.sparse.csr_array(value)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows


def _coordinates(matrix: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """List the entries of one of JAX's matrices, which pads them with places out of bounds."""
    with jax.ensure_compile_time_eval():
        matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        if not hasattr(matrix, "update_layout"):
            raise ValueError(
                f"Of JAX's sparse matrices pass BCOO or BCSR, not {type(matrix).__name__}."
            )
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    values, places = np.asarray(matrix.data), np.asarray(matrix.indices)
    inside = np.all(places < matrix.shape, axis=1)
    values = values[inside].astype(jnp.promote_types(values.dtype, np.float32))
    return values, tuple(places[inside].T)


def _to_numpy(value: Any, name: str) -> np.ndarray:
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
        fault = _first_fault(value, name) or f" ({error}). Encode text and dates as numbers."
        raise ValueError(f"{name} must be a rectangular array of numbers{fault}") from None
    return array


def _first_fault(value: Any, name: str) -> str | None:
    """Name the first cell that is not a number, and the remedy."""
    try:
        cells = np.asarray(value, object)
    except ValueError:
        return None
    for place, cell in np.ndenumerate(cells):
        try:
            np.float64(cell)
        except (TypeError, ValueError, OverflowError):
            entry = f"{name}[{', '.join(map(str, place))}]" if place else "it"
            if is_pandas(value):
                axes = zip(("row", "column"), value.axes, place, strict=False)
                entry += f" ({', '.join(f'{a} {index.tolist()[k]!r}' for a, index, k in axes)})"
            remedy = "Convert it to a number."
            if isinstance(cell, str):
                remedy = "Encode text as numbers, as by je.features.encode."
                if name == "y":
                    remedy = "Text labels need a loss for classes, and to score them a Fit."
            elif repr(cell) in ("<NA>", "NaT"):
                remedy = "Drop or fill in missing values, as by .dropna() or .fillna()."
            return f", but {entry} is {cell!r}. {remedy}"
    return None


def check_rounding(name: str, exact: Any, rounded: Any, axis: int, names: Names | None) -> None:
    """Refuse data whose offset leaves float32 no digits for the variation along the rows' `axis`.

    `axis` is -1 for targets, and -2 for a design, whose columns may have `names`.
    """
    narrowed = rounded.dtype == np.float32 != exact.dtype and exact.dtype.itemsize >= 4
    if not narrowed or isinstance(rounded, jax.core.Tracer):
        return
    exact, rounded = (np.moveaxis(np.atleast_2d(a), axis, 0) for a in (exact, rounded))
    if not (lost := _lost_variation(exact, rounded)).any():
        return
    place = np.argwhere(lost)[0, -1]
    column = "" if axis == -1 else f" in column {names[place] if names else int(place)!r}"
    remedy = "make X float64" if jax.config.values["jax_enable_x64"] else "set JAX_ENABLE_X64=1"
    raise ValueError(
        f"Rounding {name} to float32 wipes out the variation{column}. Subtract its offset first, "
        f"or {remedy}."
    )


@np.errstate(all="ignore")
def _lost_variation(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Mark the vectors along the first axis whose variation is lost, whatever their outliers."""
    # A few rows clear nearly all columns, and only the others are read in full.
    few = np.sort(exact[:: max(len(exact) // 8, 1)], axis=0).astype(np.float64)
    low, high = few[len(few) // 4], few[3 * len(few) // 4]
    lost = high - low < 8 * _RESOLUTION * np.finfo(np.float32).eps * np.abs(high)
    lost[lost] = np.any(exact[:, lost] != rounded[:, lost], axis=0)
    if not lost.any():
        return lost
    exact, rounded = exact[:, lost].astype(np.float64), rounded[:, lost]
    centre = np.median(exact, axis=0)
    deviations = np.abs(exact - centre)
    varies = deviations > 1e-12 * np.abs(centre)  # Anything less is float64's own noise.
    near = deviations < np.abs(centre)
    error = np.abs(rounded - exact).max(0, where=near & np.isfinite(rounded), initial=0)
    lost[lost] = 2 * np.sum(varies & (deviations < _RESOLUTION * error), 0) > varies.sum(0)
    return lost
