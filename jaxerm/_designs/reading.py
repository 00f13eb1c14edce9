"""From a user's X, dense or sparse, to an array or a `SparseMatrix`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxerm._core.arrays import cheaper_dense, check_rounding, dense_limit, is_sparse, to_scipy
from jaxerm._core.checks import as_design, cast, design_dtype, sparse_finite
from jaxerm._core.named import Named
from jaxerm._core.names import names_of
from jaxerm._core.tensors import from_tensors
from jaxerm._designs.compressed import Compressed
from jaxerm._designs.pieces import Pieces
from jaxerm._designs.sparse_matrix import Matrix, SparseMatrix
from jaxerm._runtime.machine import machine_of, refuse_oversized

_COPIES = 8
"""The budget must hold the dense array so many times, since a fit copies it and may widen it."""
_LINE_BYTES = 32
"""What laying a sparse matrix out takes for each row and column, even an empty one."""


def sparse(X: Any) -> SparseMatrix:
    """Turn a SciPy sparse matrix or array, a BCOO or a dense array into a `SparseMatrix`.

    Calls take SciPy's and JAX's matrices as they are. This is for passing one through `jit`, for
    converting it only once, and for keeping it sparse where dense products would be chosen.
    Duplicate entries are added up, and X is not changed.

    >>> X = je.sparse(np.diag([1.0, 2.0, 0.0]))
    >>> jax.jit(lambda X: X @ jnp.ones(3))(X).tolist()
    [1.0, 2.0, 0.0]
    """
    if isinstance(X, SparseMatrix):
        return (
            X if X.dtype == (dtype := design_dtype(X.dtype)) else X._map(lambda a: cast(a, dtype))
        )
    if names_of(X) and not isinstance(X, Named):
        raise ValueError(
            "A SparseMatrix has no column names, so fits could not match this frame's columns. "
            "Pass X.to_numpy() or X.sparse.to_coo(), with the columns in the order that you need."
        )
    _refuse_many_lines(X)
    exact = to_scipy(X, "X")
    (n, d), dtype = exact.shape, design_dtype(exact.dtype)
    with np.errstate(over="ignore"):  # An overflow is reported as an infinite entry.
        rows = exact.astype(dtype, copy=False)
    sparse_finite(rows)
    is_full = 2 * np.bincount(rows.indices, minlength=d) >= n
    places = np.flatnonzero(is_full).astype(np.int32)
    full = rows[:, places].toarray()
    if places.size:
        check_rounding("X", exact[:, places].toarray(), full, -2, tuple(places.tolist()))
        rows.data[is_full[rows.indices]] = 0
    del exact
    rows.eliminate_zeros()
    with jax.ensure_compile_time_eval():
        by_rows = jax.device_put(Pieces.of(rows))
        rows = rows.tocsc()
        return SparseMatrix(by_rows, *jax.device_put((Pieces.of(rows), full, places)))


def compressed(X: Any) -> Compressed:
    """Take a SciPy CSR or CSC matrix in canonical form with no copy, and convert any other."""
    _refuse_many_lines(X)
    is_plain = X.format in ("csr", "csc") and X.dtype.kind != "c" and min(X.shape) > 0
    if is_plain := is_plain and max(X.shape) < 2**31 - 1:
        # The check may rebind the arrays, so it gets a matrix of its own around them.
        (X := type(X)((X.data, X.indices, X.indptr), X.shape)).check_format()
    X = X if is_plain and X.has_canonical_format else to_scipy(X, "X")
    dtype = design_dtype(X.dtype)
    entries = X.data.astype(dtype if np.can_cast(X.dtype, dtype) else np.float64, copy=False)
    if X.nnz and not max(entries.max(), -entries.min()) <= np.finfo(dtype).max:
        with np.errstate(over="ignore"):
            sparse_finite(X.tocsr().astype(dtype))
    rest = np.empty((X.shape[0], 0), entries.dtype), np.empty(0, np.int32)
    return Compressed(entries, X.indices, X.indptr, *rest, X.shape, dtype, X.format == "csr")


def _refuse_many_lines(X: Any) -> None:
    refuse_oversized(
        f"The rows and columns of an X of shape {np.shape(X)}",
        _LINE_BYTES * sum(np.shape(X)),
        "Drop the empty ones, as by numbering the columns that occur from 0.",
    )


def on_host(X: Any) -> Any:
    """Turn tensors and sparse matrices into NumPy's or SciPy's, for scikit-learn."""
    if not isinstance(X := from_tensors(X), SparseMatrix):
        return to_scipy(X, "X") if is_sparse(X) and not hasattr(X, "tocsr") else X
    from scipy.sparse import coo_array

    pieces, full, places = jax.device_get((X._rows, X._full, X._places))
    with jax.ensure_compile_time_eval():
        lines = np.asarray(X._rows.lines)
    real, block = pieces.values != 0, coo_array(full)
    rows = np.append(lines[real.nonzero()[0]], block.row)
    columns = np.append(pieces.indices[real], places[block.col])
    return coo_array((np.append(pieces.values[real], block.data), (rows, columns)), X.shape).tocsr()


def as_matrix(
    X: Any,
    ndim: int | tuple[int, ...] | None = 2,
    *,
    memory: Any = None,
    longest_side: int = 0,
    to_score: bool = False,
    keep: Callable[[Any], Any] = sparse,
) -> Matrix:
    """Read X as `as_design` does, but leave a sparse one sparse unless a dense one is cheaper.

    It also counts as cheaper if it has at most `longest_side` rows or columns. `keep` makes the
    sparse form from a SciPy matrix.
    """
    if isinstance(X := from_tensors(X), SparseMatrix):
        return sparse(X)
    if isinstance(X, list | tuple) and any(map(is_sparse, X)):
        raise ValueError("A sparse X must be one matrix, which all members of a batch share.")
    if not is_sparse(X) or X.ndim != 2:
        return as_design(X, ndim=ndim, to_score=to_score)
    X = on_host(X)
    cheaper = cheaper_dense(X.shape, X.nnz) or min(X.shape) <= longest_side
    room = min(dense_limit(), machine_of().budget(memory) / _COPIES)
    fits = math.prod(X.shape) * max(X.dtype.itemsize, 4) <= room
    return as_design(X, ndim=ndim, to_score=to_score) if cheaper and fits else keep(X)
