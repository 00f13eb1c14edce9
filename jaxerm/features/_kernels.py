"""Maps whose inner products approximate a kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, epsilon, matmul, norm
from jaxerm._core.checks import (
    as_count,
    as_key,
    as_shaped,
    require,
    within,
)
from jaxerm._core.module import Requirement, static
from jaxerm._core.names import Names, names_of
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._runtime.chunks import map_members
from jaxerm._runtime.linalg import eigh, inverse_cholesky
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.features._base import FeatureMap, as_rows, require_width

Kernel = Callable[[Array, Array], Array]

_MEDIAN_ROWS = 512


def _refuse_oversized_output(X: Array, size: int) -> None:
    what = f"A map of {len(X):,} rows to {size:,} features"
    refuse_oversized(what, len(X) * size * X.itemsize, "Use a smaller size, or fewer rows.")


class RandomFourier(FeatureMap):
    """The cosines and sines of (x - center)·frequencies. See `random_fourier`."""

    center: Array
    frequencies: Array
    feature_names: Names | None = static(default=None)

    @property
    def norm_bound(self) -> Any:
        return 1.0

    def _apply(self, X: Array) -> Array:
        require_width(X, len(self.center))
        _refuse_oversized_output(X, 2 * self.frequencies.shape[1])
        phases = matmul(X - self.center[None], self.frequencies)
        return jnp.hstack([jnp.cos(phases), jnp.sin(phases)]) / math.sqrt(phases.shape[1])


class Nystrom(FeatureMap):
    """k(x, landmarks)·whitening, where a `kernel` of None is Gaussian. See `nystrom`."""

    landmarks: Array
    whitening: Array
    bandwidth: Any
    kernel: Kernel | None = static()
    feature_names: Names | None = static(default=None)

    @property
    def norm_bound(self) -> Any:
        return 1.0 if self.kernel is None else math.inf

    def _similarities(self, X: Array) -> Array:
        def gaussian(a: Array, b: Array) -> Array:
            return jnp.exp(-jnp.sum(jnp.square((a - b) / self.bandwidth)) / 2)

        against_landmarks = jax.vmap(self.kernel or gaussian, (None, 0))
        size = self.landmarks.size * X.itemsize
        gram = map_members(lambda x: against_landmarks(x, self.landmarks), X, member_bytes=size)
        if gram.ndim != 2:
            raise ValueError(
                f"kernel must map two rows to a scalar, not to shape {gram.shape[2:]}."
            )
        return gram.astype(X.dtype)

    def _apply(self, X: Array) -> Array:
        require_width(X, self.landmarks.shape[1])
        _refuse_oversized_output(X, len(self.landmarks))
        features = matmul(self._similarities(X), self.whitening)
        # Whitening magnifies rounding, which must not carry a row past the promised bound.
        return features / jnp.maximum(norm(features) / self.norm_bound, 1)[:, None]


def random_fourier(key: Array, X: Any, size: int, *, bandwidth: Any = None) -> RandomFourier:
    """Draw `size` features whose inner products estimate exp(-‖x - x'‖²/(2 bandwidth²)).

    Rahimi and Recht (2007), with a cosine and a sine for each frequency: `size` is even, and
    every row has norm 1. The default bandwidth is the median distance between distinct rows of X.

    >>> phi = je.features.random_fourier(jax.random.key(0), [[0.0], [1.0]], 4096)
    >>> a, b = phi([[0.0], [1.0]])
    >>> bool(abs(a @ b - jnp.exp(-0.5)) < 0.03)
    True
    """
    key, names, X = as_key(key), names_of(X), as_rows(X)
    if as_count("size", size, 2) % 2:
        raise ValueError(f"size must be even, but it is {size}.")
    what = f"A map of {X.shape[1]:,} columns to {size:,} random features"
    refuse_oversized(what, X.shape[1] * int(size) * X.itemsize, "Use a smaller size.")
    for_rows, for_frequencies = jax.random.split(key)
    frequencies = jax.random.normal(for_frequencies, (X.shape[1], size // 2), X.dtype)
    frequencies /= _bandwidth(for_rows, X, bandwidth)
    return RandomFourier(jnp.asarray(X).mean(0), frequencies, names)


def nystrom(
    key: Array, X: Any, size: int, *, kernel: Kernel | None = None, bandwidth: Any = None
) -> Nystrom:
    """Project a kernel's feature space onto `size` rows drawn from X without replacement.

    Inner products equal the kernel whenever one of the two rows is a landmark, and
    ‖φ(x)‖² <= k(x, x) (Williams and Seeger, 2001). The default kernel is Gaussian, with the
    bandwidth of `random_fourier` and norm bound 1. Otherwise `kernel(x, x')` takes two rows and
    must be positive semidefinite.

    >>> X = jnp.array([[0.0], [1.0], [3.0]])
    >>> features = je.features.nystrom(jax.random.key(0), X, 3, bandwidth=1.0)(X)
    >>> bool(jnp.allclose(features @ features.T, jnp.exp(-((X - X.T) ** 2) / 2)))
    True
    """
    key, names, X = as_key(key), names_of(X), as_rows(X)
    size = as_count("size", size, 1, len(X))
    if kernel is not None and (bandwidth is not None or not callable(kernel)):
        raise ValueError("kernel must be a function of two rows, and then takes no bandwidth.")
    what = f"The Gram matrix of {size:,} landmarks, with its factors,"
    refuse_oversized(what, 3 * size**2 * X.itemsize, "Use a smaller size.")
    for_rows, for_landmarks = jax.random.split(key)
    landmarks = jax.random.choice(for_landmarks, X, (size,), replace=False)
    bandwidth = _bandwidth(for_rows, X, bandwidth) if kernel is None else None
    feature_map, least = _whiten(Nystrom(landmarks, landmarks, bandwidth, kernel))
    name = "The kernel's least eigenvalue, relative to its largest,"
    holds = least >= -(epsilon(landmarks) ** 0.5)
    valid = require([Requirement(name, least, holds, "non-negative")])
    whitening = nan_unless(valid, feature_map.whitening, total(feature_map))
    return feature_map.replace(whitening=whitening, feature_names=names)


@jax.jit
def _whiten(feature_map: Nystrom) -> tuple[Nystrom, Array]:
    """Fill in the pseudo-inverse root of the landmarks' Gram matrix."""
    gram = feature_map._similarities(feature_map.landmarks)
    values, vectors = eigh(jax.lax.stop_gradient(gram + gram.T) / 2)
    largest = jnp.abs(values).max()
    kept = values > 16 * epsilon(values) * largest
    inverse_roots = jnp.where(kept, jax.lax.rsqrt(jnp.where(kept, values, 1)), 0)
    fixed = vectors * inverse_roots[None]
    # The derivative of eigh is NaN at repeated eigenvalues. This factor is the identity in value,
    # and keeps the whitening exact as the kernel moves.
    change = matmul(fixed.T, matmul(gram - jax.lax.stop_gradient(gram), fixed))
    whitening = matmul(fixed, inverse_cholesky(jnp.eye(len(gram), dtype=gram.dtype) + change).T)
    return feature_map.replace(whitening=whitening), divide(values[0], largest)


def _bandwidth(key: Array, X: Array, bandwidth: Any) -> Array:
    """Check the bandwidth, or take the median distance among some rows."""
    name = "bandwidth"
    if bandwidth is None:
        name, bandwidth = "bandwidth (pass one, if the rows of X are all equal)", _median(key, X)
    elif np.ndim(bandwidth):
        raise ValueError(f"bandwidth must be one number, but has shape {np.shape(bandwidth)}.")
    bandwidth = as_shaped(bandwidth, "bandwidth", (), X.dtype)
    return nan_unless(require([within(name, bandwidth, 0, ends="()")]), bandwidth, bandwidth)


@jax.jit
def _median(key: Array, X: Array) -> Array:
    if len(X) > _MEDIAN_ROWS:
        X = jax.random.choice(key, X, (_MEDIAN_ROWS,), replace=False)
    distances = jax.lax.map(lambda row: norm(X - row[None]), X)
    return jnp.nanmedian(jnp.where(distances > 0, distances, jnp.nan))
