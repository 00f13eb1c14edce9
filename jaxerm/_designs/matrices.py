"""What code outside a fit asks of an X that may be dense or sparse. `matmul` takes either."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, norm, safe_sqrt
from jaxerm._core.arrays import check_dense_size
from jaxerm._core.namespace import xp
from jaxerm._designs.compressed import Compressed
from jaxerm._designs.pieces import Pieces
from jaxerm._designs.sparse_matrix import Matrix, SparseMatrix


def stored_entries(X: Matrix) -> int:
    """Count the numbers that a product with one matrix reads."""
    if isinstance(X, Compressed):
        return X.entries.size
    if not isinstance(X, SparseMatrix):
        return X.shape[-2] * X.shape[-1]
    return max(X._rows.values.size, X._columns.values.size) + X._full.size


def partial_sums(X: Matrix | None) -> int:
    """Count the numbers that a product with one vector holds beside its result."""
    return max(len(X._rows.values), len(X._columns.values)) if isinstance(X, SparseMatrix) else 0


def row_norms(X: Matrix) -> Array:
    if not isinstance(X, SparseMatrix):
        return norm(X)
    return norm(jnp.column_stack([_lengths(X._rows, X.shape[1]), X._full]))


def column_norms(X: Matrix) -> Array:
    if not isinstance(X, SparseMatrix):
        return norm(X, axis=0)
    return _lengths(X._columns, len(X)).at[X._places].set(norm(X._full, axis=0))


def _lengths(lines: Pieces, size: int) -> Array:
    largest = lax.stop_gradient(lines).largest()
    squares = lines.map(lambda values, unit: jnp.square(divide(values, unit)), largest)
    return largest * safe_sqrt(squares.times(jnp.ones(size, largest.dtype)))


def with_ones(X: Matrix) -> Any:
    """Append a column of ones."""
    if not isinstance(X, SparseMatrix):
        return xp.pad(X, ((0, 0), (0, 1)), constant_values=1)
    d = X.shape[1]  # The pieces that only fill up now add their zeros to this column.
    columns, places = X._columns.replace(count=d + 1), jnp.append(X._places, jnp.int32(d))
    return X.replace(_columns=columns, _full=with_ones(X._full), _places=places)


def take_rows(X: Matrix, chosen: Array) -> Array:
    """Return some rows, which may repeat, as a dense array."""
    if not isinstance(X, SparseMatrix):
        return X[chosen]
    size = len(chosen)
    check_dense_size("A sample of the sparse X", (size, X.shape[1]), X.dtype.itemsize)
    slots = jnp.full(len(X), size, jnp.int32).at[chosen].set(jnp.arange(size, dtype=jnp.int32))
    return X._columns.dense(slots, size).T[slots[chosen]].at[:, X._places].set(X._full[chosen])


def equal_rows(X: Matrix) -> np.ndarray:
    """Give equal rows of a concrete X the same number, which is less than n."""
    if isinstance(X, SparseMatrix):
        values, indices, lines = map(np.asarray, (X._rows.values, X._rows.indices, X._rows.lines))
        pieces, ends = np.hstack([values, indices]), np.searchsorted(lines, np.arange(len(X)) + 1)
        numbers: dict[bytes, int] = {}
        rest = [numbers.setdefault(a.tobytes(), len(numbers)) for a in np.split(pieces, ends)[:-1]]
        X = np.column_stack([X._full, rest])  # type: ignore[assignment]
    rows = np.ascontiguousarray(np.asarray(X) + 0)  # The sum turns -0.0 into 0.0.
    return np.unique(rows.view(f"V{rows[0].nbytes}"), return_inverse=True)[1].ravel()


def zero_columns(X: Matrix, held: Any) -> Matrix:
    """Multiply the marked columns by zero. An entry that is not finite stays so."""
    kept = xp.logical_not(held).astype(X.dtype)
    if not isinstance(X, SparseMatrix):
        return X * kept
    rows = X._rows.replace(values=X._rows.values * kept[X._rows.indices])
    columns = X._columns.map(xp.multiply, kept)
    return X.replace(_rows=rows, _columns=columns, _full=X._full * kept[X._places])
