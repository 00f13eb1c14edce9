"""A sparse matrix as the CPU kernels read it."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxerm._core.checks import is_traced, namespace
from jaxerm._core.module import Module, static
from jaxerm._designs.sparse_matrix import SparseMatrix


class Compressed(Module):
    """The arrays of a CSR or CSC matrix, and a dense block of further columns at `places`.

    A call that only fits keeps SciPy's own arrays in this form, and so does not pay for laying out
    a `SparseMatrix`. The entries may then be finer than `dtype`, which is that of the results.
    """

    entries: Any
    indices: Any
    starts: Any
    block: Any
    places: Any
    shape: tuple[int, int] = static()
    dtype: np.dtype = static()
    by_rows: bool = static()

    ndim = 2

    @classmethod
    def of(cls, X: "SparseMatrix | Self") -> Self:
        """View a matrix's pieces as compressed columns, in which their filling is stored zeros."""
        if not isinstance(X, SparseMatrix):
            return X
        pieces, xp = X._columns, namespace(X)
        starts = xp.arange(X.shape[1] + 1, dtype=np.int32)
        sizes = *map(len, pieces.owners[1:]), X.shape[1]
        for owners, size in zip(pieces.owners[::-1], sizes[::-1], strict=True):
            starts = _counts_below(owners, starts, size)
        lines = pieces.values.ravel(), pieces.indices.ravel(), starts * pieces.values.shape[1]
        return cls(*lines, X._full, X._places, X.shape, X.dtype, by_rows=False)

    def to_scipy(self) -> Any:
        """Give back the SciPy matrix that this was made from."""
        from scipy.sparse import csc_array, csr_array

        kind = csr_array if self.by_rows else csc_array
        return kind((self.entries, self.indices, self.starts), self.shape)


def _counts_below(owners: Any, limits: Any, size: int) -> Any:
    """Count the sorted owners below each limit, none of which is above `size`."""
    if not is_traced(owners, limits):
        return np.searchsorted(owners, limits)
    # The newest JAX cannot lower `searchsorted` inside `on_cpu_or_else`.
    return jnp.zeros(size + 1, np.int32).at[owners + 1].add(1, mode="drop").cumsum()[limits]
