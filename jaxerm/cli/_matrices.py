"""Small operations on the commands' X, which is a NumPy array or a SciPy CSR array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxerm._core.arrays import is_sparse


def on_host(X: Any) -> Any:
    """Turn what a feature map returns into one of those two."""
    return X if is_sparse(X) else np.asarray(X)


def wording(X: Any) -> str:
    return "columns standardised" + " (sparse ones not centred)" * is_sparse(X)


def stacked(blocks: Sequence[Any], axis: int) -> Any:
    """Join blocks, of which the first tells whether the result is sparse."""
    if not is_sparse(blocks[0]):
        return np.concatenate(blocks, axis)
    import scipy.sparse

    join = scipy.sparse.hstack if axis else scipy.sparse.vstack
    return join([scipy.sparse.csr_array(block) for block in blocks], format="csr")


def with_constant(X: Any) -> Any:
    return stacked([X, np.ones((X.shape[0], 1))], 1)
