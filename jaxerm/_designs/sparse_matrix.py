"""A sparse matrix as a pytree."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.arrays import is_sparse
from jaxerm._core.module import Module
from jaxerm._designs.pieces import Pieces, product


class SparseMatrix(Module):
    """A matrix of shape (n, d) that is stored by its nonzeros. `jaxerm.sparse` makes one.

    It passes through `jit`, `vmap` and `grad` as data, and multiplies arrays by `@` from either
    side. Its leaves are not part of the interface.
    """

    _rows: Pieces
    _columns: Pieces
    """The same entries again, so that both products gather."""
    _full: Array
    """The columns that are at least half full, as a dense block. The other two leave them out."""
    _places: Array
    """Which columns those are."""

    ndim = 2
    _runs_in_numpy = False
    __array_ufunc__ = None  # So NumPy leaves `array @ matrix` to this class.

    @property
    def shape(self) -> tuple[int, int]:
        """(n, d)."""
        return self._rows.count, self._columns.count

    @property
    def dtype(self) -> Any:
        """float32 or float64."""
        return self._full.dtype

    def __len__(self) -> int:
        return self._rows.count

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, dtype={getattr(self._full, 'dtype', None)})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("A SparseMatrix is not made dense unasked. Call its toarray().")

    def __matmul__(self, other: Any) -> Array:
        return _times(self, self._operand(other, 0, self.shape[1]))

    def __rmatmul__(self, other: Any) -> Array:
        return _combined(self._operand(other, -1, len(self)), self)

    def toarray(self) -> Array:
        """Return the dense matrix."""
        d = self.shape[1]
        return written_out(self._rows, self._full, self._places, jnp.arange(d), d)

    def _operand(self, other: Any, axis: int, size: int) -> Array:
        if is_sparse(other):
            raise ValueError("A SparseMatrix multiplies dense arrays only.")
        other = jnp.asarray(other)
        if not other.ndim or other.shape[axis] != size or (other.ndim > 2 and axis == 0):
            raise ValueError(
                f"An array of shape {other.shape} cannot multiply a matrix of shape {self.shape} "
                f"from the {'left' if axis else 'right'}."
            )
        return other

    def _map(self, function: Callable[[Array], Array]) -> Self:
        """Apply a function that keeps zeros to every entry."""
        rows, columns = self._rows.map(function), self._columns.map(function)
        return self.replace(_rows=rows, _columns=columns, _full=function(self._full))


Matrix = Array | SparseMatrix


def written_out(rows: Pieces, block: Array | None, places: Array, chosen: Array, d: int) -> Array:
    """Return distinct columns, out of d, of a matrix whose dense block lies at `places`."""
    size = len(chosen)
    slots = jnp.full(d, size, jnp.int32).at[chosen].set(jnp.arange(size, dtype=jnp.int32))
    columns = rows.dense(slots, size)
    return columns if block is None else columns.at[:, slots[places]].add(block, mode="drop")


def _promoted(X: SparseMatrix, other: Array) -> tuple[SparseMatrix, Array]:
    dtype = jnp.result_type(X.dtype, other.dtype)
    return X._map(lambda values: values.astype(dtype)), other.astype(dtype)


@jax.jit
def _times(X: SparseMatrix, x: Array) -> Array:
    X, x = _promoted(X, x)
    return product(X._rows, X._columns, x) + matmul(X._full, x[X._places])


@jax.jit
def _combined(values: Array, X: SparseMatrix) -> Array:
    X, values = _promoted(X, values)
    sums = jnp.moveaxis(product(X._columns, X._rows, jnp.moveaxis(values, -1, 0)), 0, -1)
    return sums.at[..., X._places].set(matmul(values, X._full))
