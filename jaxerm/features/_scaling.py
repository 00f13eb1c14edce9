"""Maps that rescale columns or rows.

Arrays on the host are scaled by NumPy in float64, and rounded afterwards, so that a column with a
large mean keeps its variation in float32. A SciPy sparse matrix stays sparse.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.arrays import check_dense_size, to_scipy
from jaxerm._core.checks import (
    as_exact_design,
    cast,
    design_dtype,
    finite,
    is_traced,
    require,
    sparse_finite,
)
from jaxerm._core.module import static
from jaxerm._core.names import Names, names_of
from jaxerm._core.namespace import using_numpy, xp
from jaxerm._core.tensors import from_tensors
from jaxerm.features._base import FeatureMap, require_width


class _Scaling(FeatureMap):
    """A map with one feature for each column, which keeps the column's name."""

    def _output_names(self, input_names: Names | None) -> Names | None:
        return input_names

    def _transform(self, X: Any) -> Any:
        X = _checked(X)
        if isinstance(X, Array) or is_traced(self):
            return super()._transform(X)
        on_host, dtype = jax.device_get(self), design_dtype(X.dtype)
        if not isinstance(X, np.ndarray):
            return on_host._apply_sparse(X.astype(np.float64)).astype(dtype)
        with using_numpy():
            return jax.device_put(cast(on_host._apply(np.asarray(X, np.float64)), dtype))

    def _apply_sparse(self, X: Any) -> Any:
        raise NotImplementedError


class Standardize(_Scaling):
    """(x - mean)/scale. See `standardize`."""

    mean: Any
    scale: Any
    feature_names: Names | None = static(default=None)

    def _apply(self, X: Any) -> Array:
        require_width(X, len(self.mean))
        return (X - self.mean[None]) / self.scale[None]

    def _apply_sparse(self, X: Any) -> Any:
        require_width(X, len(self.mean))
        means, ones = type(X)(self.mean[None]), type(X)(np.ones((X.shape[0], 1)))
        check_dense_size("The part of X that is centred", (X.shape[0], means.nnz), 8)
        X = X - ones @ means
        X.data /= self.scale[X.indices]
        return X


class UnitNorm(_Scaling):
    """x/‖x‖. See `unit_norm`."""

    @property
    def norm_bound(self) -> Any:
        return 1.0

    def _apply(self, X: Any) -> Array:
        return divide(X, norm(X)[:, None])

    def _apply_sparse(self, X: Any) -> Any:
        counts = np.diff(X.indptr)
        norms = np.hypot.reduceat(np.abs(X.data), X.indptr[:-1][counts > 0])
        X.data /= np.repeat(norms, counts[counts > 0])
        return X


def standardize(X: Any) -> Standardize:
    """Centre each column and scale it to unit variance, as measured on X.

    A column that is constant on X is only centred. In a SciPy sparse matrix, a column that is less
    than half full is only scaled, so that it stays sparse. The map has no norm bound.

    >>> print(je.features.standardize([[1.0, 7.0], [3.0, 7.0]])([[5.0, 8.0]]))
    [[3. 1.]]
    """
    names, X = names_of(X), _checked(X)
    if isinstance(X, Array):
        mean, scale = _compiled_moments(cast(X, design_dtype(X.dtype)))
        return Standardize(mean, scale, names)
    with using_numpy():
        moments = _moments if isinstance(X, np.ndarray) else _sparse_moments
        return Standardize(*moments(X.astype(np.float64)), names)


def unit_norm() -> UnitNorm:
    """Scale each row to norm 1, leaving a zero row at zero. It has nothing to fit.

    >>> print(je.features.unit_norm()([[3.0, 4.0], [0.0, 0.0]]))
    [[0.6 0.8]
     [0.  0. ]]
    """
    return UnitNorm()


def _checked(X: Any) -> Any:
    """Return a finite JAX array, NumPy array or new CSR array, without rounding it."""
    if hasattr(X := from_tensors(X), "tocsr"):
        return sparse_finite(to_scipy(X, "X"))
    require([finite("X", X := as_exact_design(X))])
    return X


def _moments(X: Any) -> tuple[Any, Any]:
    shifted = X - X[:1]  # Exactly zero in a constant column, however large its value.
    offset = shifted.mean(0)
    scale = norm(shifted - offset[None], axis=0) / math.sqrt(len(X))
    return X[0] + offset, xp.where(scale == 0, 1, scale)


_compiled_moments = jax.jit(_moments)


def _sparse_moments(X: Any) -> tuple[Any, Any]:
    n, d = X.shape
    largest = abs(X).max(axis=0).toarray().ravel()
    unit = np.where(largest > 0, largest, 1)  # In these units, squares cannot overflow.
    values = X.data / unit[X.indices]
    first, second = (np.bincount(X.indices, powers, d) / n for powers in (values, values**2))
    mean, scale = np.zeros(d), unit * np.sqrt(np.maximum(second - first**2, 0))
    full = np.flatnonzero(2 * np.bincount(X.indices, minlength=d) >= n)
    mean[full], scale[full] = _moments(X[:, full].toarray())
    return mean, np.where(scale > 0, scale, 1)
