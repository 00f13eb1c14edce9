"""Classes that cut a feature at thresholds. Their suprema come from running sums of the signs."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.module import Requirement
from jaxerm.classes._base import Extent, FunctionClass
from jaxerm.classes._signs import Signs


class _Ordered(FunctionClass):
    """A class that sees only the order of each feature, and cannot tell tied values apart."""

    def _from_sums(self, sums: Array, can_cut: Array) -> Array:
        """Return the suprema on one feature, from the (n, draws) sums of signs up to each cut."""
        raise NotImplementedError

    def _seen(self, X: Array, y: Any) -> Any:
        return jnp.argsort(X, axis=0)

    def _prepare(self, X: Array, y: Any) -> tuple[Array, Array]:
        columns = lax.stop_gradient(X.T)
        rows = lax.broadcasted_iota(jnp.int32, columns.shape, 1)
        values, order = lax.sort_key_val(columns, rows)
        return order, jnp.pad(values[:, :-1] != values[:, 1:], ((0, 0), (0, 1)), constant_values=1)

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        by_row = signs.matrix().T

        def with_feature(best: Array, feature: tuple[Array, Array]) -> tuple[Array, None]:
            order, can_cut = feature
            # Within a tie stands 0, the sum for the cut below every point.
            sums = jnp.where(can_cut[:, None], jnp.cumsum(by_row[order], 0), 0)
            found = self._from_sums(sums, can_cut[:, None])
            return jnp.maximum(best, found), None

        return lax.scan(with_feature, jnp.full_like(by_row[0], -jnp.inf), prepared)[0]

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        return 6 * n


class _Indicators(_Ordered):
    """0/1-valued functions of one feature. They are measured less 1/2, which lowers the noise."""

    def data_requirements(self, X: Array, y: Any) -> Iterable[Requirement]:
        if X.shape[1] != 1:
            raise ValueError(
                f"{type(self).__name__} needs an X of one column, but X has shape {X.shape}. Pass "
                "X[:, [j]], or use Stumps for several features."
            )
        return ()


class Thresholds(_Indicators):
    """The functions 1{x <= t} of one feature.

    >>> float(je.rademacher(jax.random.key(0), je.classes.Thresholds(), [[0.0], [1.0]]).value)
    0.375
    """

    def _from_sums(self, sums: Array, can_cut: Array) -> Array:
        return sums.max(0, initial=0) - sums[-1] / 2

    def extent(self, X: Array, y: Any) -> Extent:
        # By Lévy's inequality a walk's mean peak is at most the mean size of its end.
        root = math.sqrt(len(X))
        return Extent(root / 2, root / 2, root)


class Intervals(_Indicators):
    """The functions 1{a < x <= b} of one feature, the empty interval included.

    >>> float(je.rademacher(jax.random.key(0), je.classes.Intervals(), [[0.0], [1.0]]).value)
    0.5
    """

    def _from_sums(self, sums: Array, can_cut: Array) -> Array:
        gains = sums - jnp.minimum(lax.cummin(sums, 0), 0)
        return gains.max(0, initial=0, where=can_cut) - sums[-1] / 2

    def extent(self, X: Array, y: Any) -> Extent:
        root = math.sqrt(len(X))
        return Extent(root / 2, root / 2, 2 * root)


class Stumps(_Ordered):
    """The ±1-valued functions that threshold any one feature, in either orientation.

    Their 0-1 losses have half this complexity.

    >>> float(je.rademacher(jax.random.key(0), je.classes.Stumps(), [[0.0], [1.0]]).value)
    1.0
    """

    symmetric: ClassVar[bool] = True

    def _from_sums(self, sums: Array, can_cut: Array) -> Array:
        return jnp.abs(2 * sums - sums[-1]).max(0)

    def extent(self, X: Array, y: Any) -> Extent:
        root = math.sqrt(len(X))
        size = 2 * self._prepare(X, y)[1].sum(dtype=X.dtype)
        return Extent(root, root, root * jnp.sqrt(2 * jnp.log(size)))
