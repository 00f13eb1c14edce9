"""Balls in a reproducing kernel Hilbert space."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm, safe_sqrt, times
from jaxerm._core.checks import within
from jaxerm._core.module import Requirement, static
from jaxerm._runtime.chunks import map_chunks
from jaxerm.classes._base import Extent, FunctionClass, single_numbers
from jaxerm.classes._heavy import heaviest
from jaxerm.classes._signs import Signs

_PANEL_FLOATS = 2**21
"""The kernel matrix is visited in panels of rows whose pairs of points hold so many numbers."""
_ROUNDING = 0.01
"""σᵀKσ has mean tr K. A negative value beyond this share of it is not rounding."""


class Kernel(FunctionClass):
    """The functions of norm at most `radius` in the Hilbert space of a kernel.

    `kernel(x, x')` maps two rows to a number, and must be positive semidefinite. The supremum is
    radius √(σᵀKσ). K is never held whole or factored, and the fast draws cost O(n²) in all. To
    differentiate in a bandwidth, let `kernel` close over it.

    >>> rbf = je.classes.Kernel(lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)), 1.0)
    >>> float(je.rademacher(jax.random.key(0), rbf, 100 * jnp.eye(4)).value)
    0.5
    """

    kernel: Callable[[Array, Array], Array] = static()
    radius: Any
    symmetric: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        if not callable(self.kernel):
            raise ValueError(f"kernel must be a function of two rows, but it is {self.kernel!r}.")
        return [*single_numbers(self), within("radius", self.radius, 0, ends="[]")]

    def extent(self, X: Array, y: Any) -> Extent:
        size = times(self.radius, safe_sqrt(self._trace(X)))
        return Extent(size, size, size)

    def _entry(self, x: Array, z: Array) -> Array:
        entry = jnp.asarray(self.kernel(x, z), x.dtype)
        if entry.ndim:
            raise ValueError(
                f"kernel must map two rows to one number, but gave shape {entry.shape}."
            )
        return entry

    def _trace(self, X: Array) -> Array:
        return jax.vmap(self._entry)(X, X).sum()

    def _seen(self, X: Array, y: Any) -> Any:
        return X

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        X, _ = prepared
        rows = jax.vmap(jax.vmap(self._entry, (None, 0)), (0, None))
        forms = signs.quadratic_form(lambda chosen: rows(X[chosen], X), _PANEL_FLOATS // X.size)
        suprema = times(self.radius, safe_sqrt(jnp.maximum(forms, 0)))
        return jnp.where(forms < -_ROUNDING * self._trace(X), jnp.nan, suprema)

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        return 8 if fast else 4 * n

    def _heavy_count(self, n: int, d: int, draws: int) -> int:
        # With fewer pairs than this, some pair is always heavy. n - 1 heavy rows leave no pair.
        return n if n * n <= 4 * draws else min(n - 1, draws // 2 + 1)

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        """Weigh a row by its largest pair, since σᵀKσ has the variance 2 Σ Kᵢⱼ² over i ≠ j."""
        X, _ = prepared
        indices = jnp.arange(len(X), dtype=jnp.int32)

        def weigh(i: Array) -> tuple[Array, Array]:
            row = jnp.where(indices == i, 0, jax.vmap(self._entry, (None, 0))(X[i], X))
            return jnp.abs(row).max(), norm(row)

        largest, lengths = map_chunks(weigh, indices, max(_PANEL_FLOATS // X.size, 1))
        even = 2 * math.sqrt(draws) * largest.max() <= norm(lengths)
        return heaviest(lambda: largest, even, count, len(X))
