"""The part of an l2 ball whose predictions are small."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm import bounds
from jaxerm._core.arithmetic import divide, matmul, safe_sqrt
from jaxerm._core.checks import within
from jaxerm._core.danskin import with_slope_of
from jaxerm._core.module import Requirement
from jaxerm._core.roots import bisect
from jaxerm._runtime.linalg import eigh, qr
from jaxerm.classes._base import Extent, FunctionClass, single_numbers
from jaxerm.classes._heavy import count_for_sums, longest
from jaxerm.classes._signs import Signs


def in_row_space(X: Array) -> Array:
    """Rotate wide data into n columns, which changes no supremum over an l2 ball."""
    if X.shape[1] <= len(X):
        return X
    return matmul(X, qr(lax.stop_gradient(X).T)[0])


def second_moments(X: Array) -> Array:
    """Return the eigenvalues of XᵀX/n, less some zeros if X is wide, in rising order."""
    X = in_row_space(X)
    return jnp.maximum(eigh(matmul(X.T, X) / len(X))[0], 0)


class Local(FunctionClass):
    """The functions θ·x with ‖θ‖₂ <= radius and a mean square of at most r on the sample.

    Its complexity is the local Rademacher complexity of Bartlett, Bousquet and Mendelson. See
    also `jaxerm.local_fixed_point` and `bounds.local_rademacher`. It has first derivatives only.

    >>> small = je.classes.Local(radius=100.0, r=0.25)
    >>> round(float(je.rademacher(jax.random.key(0), small, jnp.eye(3)).value), 9)
    0.5
    """

    radius: Any
    r: Any
    symmetric: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        return [*single_numbers(self), within("radius", self.radius, 0), within("r", self.r, 0)]

    def extent(self, X: Array, y: Any) -> Extent:
        n, eigenvalues = len(X), second_moments(X)
        largest = jnp.minimum(self.r, jnp.square(self.radius) * eigenvalues[-1])
        ceiling = bounds.local_rademacher(eigenvalues=eigenvalues, D=self.radius, r=self.r, n=n)
        return Extent(norm=safe_sqrt(n * largest), ceiling=n * ceiling)

    def _prepare(self, X: Array, y: Any) -> tuple[Array, Array]:
        X = in_row_space(X)
        gram = matmul(X.T, X) / len(X)
        basis = eigh(lax.stop_gradient(gram))[1]
        # The rotated Gram matrix is diagonal, but its derivative is not.
        return matmul(X, basis), matmul(basis.T, matmul(gram, basis))

    def _seen(self, X: Array, y: Any) -> Any:
        return X

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        X, gram = prepared
        return jax.vmap(self._support, (0, None))(signs.times(X), gram)

    def _support(self, v: Array, gram: Array) -> Array:
        """Minimise over t the support of the ellipsoid that mixes the two limits as t to 1 - t."""
        curvature = jnp.square(self.radius) * gram
        v0, r0, axes = lax.stop_gradient((v, self.r, jnp.maximum(jnp.diagonal(curvature), 0)))

        def direction(t: Array) -> Array:
            return divide(v0, t * r0 + (1 - t) * axes)

        zero = jnp.zeros_like(r0)
        t = bisect(lambda t: jnp.sum(jnp.square(direction(t)) * (axes - r0)) >= 0, zero, zero + 1)
        w = direction(t)
        pull = t * self.r * w + (1 - t) * matmul(curvature, w)
        square = with_slope_of(jnp.sum(v0 * w), jnp.sum((2 * v - pull) * w))
        return self.radius * safe_sqrt(self.r) * safe_sqrt(square)

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        return 8 * min(n, d) + (0 if fast else 2 * n)

    def _heavy_count(self, n: int, d: int, draws: int) -> int:
        return count_for_sums(min(n, d), draws)

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        X, gram = prepared
        # Up to a constant factor, the class is the ellipsoid with the inverses of these axes.
        axes = safe_sqrt(self.r + jnp.square(self.radius) * jnp.diagonal(gram))
        return longest(divide(X, axes[None]), count)
