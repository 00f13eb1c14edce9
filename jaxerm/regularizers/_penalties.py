"""Penalties that are a sum over the features."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import divide, soft_threshold
from jaxerm._core.checks import namespace, within
from jaxerm._core.module import Requirement
from jaxerm._core.names import Names, by_name
from jaxerm._core.namespace import xp
from jaxerm.regularizers._base import Regularizer
from jaxerm.regularizers._terms import Terms


class Penalty(Regularizer):
    """l1·|θ| + l2·θ²/2, with the strengths that `terms` gives."""

    separable: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        return [within(name, strength, 0) for name, strength in self._strength_fields().items()]

    def _strength_fields(self) -> dict[str, Any]:
        names = (f.name for f in dataclasses.fields(self) if f.name not in self._unbatched)
        return {name: getattr(self, name) for name in names}

    def strengths(self) -> tuple[Any, Any]:
        """Return (l1, l2), with 0 for one that is absent."""
        l1, l2, _ = self.terms()
        return 0.0 if l1 is None else l1, 0.0 if l2 is None else l2

    def penalty(self, theta: Array) -> Array:
        l1, l2 = self.strengths()
        return xp.sum(l1 * xp.abs(theta) + l2 * theta * theta / 2, axis=-1)

    def prox(self, v: Array, step: ArrayLike) -> Array:
        l1, l2 = self.strengths()
        return soft_threshold(v, step * l1) / (1 + step * l2)

    def _prox_step(self, theta: Array, probe: Array, step: Array) -> Array:
        """Avoid the subtraction, since the rounding of θ would swallow the last digits."""
        l1, l2 = self.strengths()
        moved = (probe - step * (l1 * jnp.sign(theta + probe) + l2 * theta)) / (1 + step * l2)
        return jnp.where(jnp.abs(theta + probe) > step * l1, moved, -theta)

    def _prox_after(self, theta: Array, probe: Array, step: Array) -> Array:
        return theta + self._prox_step(theta, probe, step)

    def _scaled(self, factor: Any) -> Self:
        return self.replace(**{k: factor * a for k, a in self._strength_fields().items()})

    def retract(self, theta: Array) -> Array:
        return theta

    def fenchel_gap(self, theta: Array, v: Array) -> tuple[Array, Array]:
        factor = self._factor(jnp.abs(v))
        return jnp.sum(self._gaps(theta, factor * v)), factor

    def _worst_gap(self, theta: Array, v: Array, error: Array) -> tuple[Array, Array]:
        factor = self._factor(jnp.abs(v) + error)
        ends = (self._gaps(theta, factor * end) for end in (v - error, v + error))
        return jnp.sum(jnp.maximum(*ends)), factor

    def _common_part(self, theta: Array) -> tuple[Array, Any]:
        l1, l2 = (jnp.broadcast_to(a, theta.size)[: theta.shape[1]] for a in self.strengths())
        median = 0 if self.terms().l1 is None else jnp.where(l2 == 0, jnp.median(theta, 0), 0)
        return jnp.where(l1 == 0, theta.mean(0), median), (l1 == 0) | (l2 == 0)

    def _factor(self, sizes: Array) -> Array:
        l1, l2 = self.strengths()
        return jnp.min(jnp.where((l2 > 0) | (sizes <= l1), 1, divide(l1, sizes)))

    def _gaps(self, theta: Array, v: Array) -> Array:
        """Write each feature's gap in non-negative terms, so that none cancel near the optimum."""
        l1, l2 = self.strengths()
        linear = jnp.clip(v, -l1, l1)
        miss = l2 * theta - (v - linear)
        return l1 * jnp.abs(theta) - linear * theta + miss * divide(miss, 2 * l2)

    def unrestrained(self) -> Any:
        l1, l2 = self.strengths()
        return (l1 == 0) & (l2 == 0)


class NoPenalty(Penalty):
    """What `regularizer=None` stands for."""

    def terms(self) -> Terms:
        return Terms()


class WeightedPenalty(Penalty):
    """A penalty whose field `weights`, unless it is None, multiplies its strengths by feature."""

    _unbatched: ClassVar[tuple[str, ...]] = ("weights",)

    if TYPE_CHECKING:

        @property
        def weights(self) -> Any: ...

    def requirements(self) -> Iterable[Requirement]:
        if self.weights is None:
            return super().requirements()
        return [
            *super().requirements(),
            within("the penalty's weights", self.weights, 0, ends="[]"),
        ]

    def penalty(self, theta: Array) -> Array:
        if self.weights is None:
            return super().penalty(theta)
        escapes = xp.any(self._held() & (theta != 0), -1)
        return xp.where(escapes, xp.inf, self._finite().penalty(theta))

    def _weighted(self, strength: Any, if_held: float = np.inf) -> Any:
        if self.weights is None:
            return strength
        own, held = namespace((strength, self.weights)), self._held()
        product = own.asarray(strength) * own.where(held, 1, own.asarray(self.weights))
        return own.where(held, if_held, product)

    def _held(self) -> Any:
        weights = self.weights
        return None if weights is None else namespace(weights).asarray(weights) == np.inf

    def _finite(self) -> Self:
        strengths = {name: self._weighted(a, 1) for name, a in self._strength_fields().items()}
        return self.replace(**strengths, weights=None)

    def _aligned(self, names: Names | None) -> Self:
        return self.replace(weights=by_name(self.weights, names, "the penalty's weights"))

    def _check_shapes(self, d: int) -> None:
        if self.weights is not None and np.shape(self.weights)[-1:] != (d,):
            raise ValueError(
                f"The penalty's weights must have one entry for each of the {d} features, but have "
                f"shape {np.shape(self.weights)}."
            )


class L2Penalty(WeightedPenalty):
    """lam/2 Σ weightsⱼ θⱼ², the penalty of ridge regression.

    Attributes:
        lam: The strength. A vector has one for each member in a call on a batch, such as `sweep`,
            and one for each feature in a call on one problem, such as `fit`.
        weights: One for each feature, by default 1. A weight of 0 leaves its coefficient free, and
            a weight of inf holds it at zero.

    >>> float(je.L2Penalty(2.0, weights=[1.0, 0.0]).penalty(jnp.array([3.0, 4.0])))
    9.0
    """

    lam: Any
    weights: Any = dataclasses.field(default=None, kw_only=True)

    def terms(self) -> Terms:
        return Terms(l2=self._weighted(self.lam))


class L1Penalty(WeightedPenalty):
    """lam Σ weightsⱼ |θⱼ|, the penalty of the lasso. The fields are as for `L2Penalty`."""

    lam: Any
    weights: Any = dataclasses.field(default=None, kw_only=True)

    def terms(self) -> Terms:
        return Terms(l1=self._weighted(self.lam))


class ElasticNetPenalty(WeightedPenalty):
    """Σ weightsⱼ (l1 |θⱼ| + l2/2 θⱼ²). The strengths and weights are as for `L2Penalty`."""

    l1: Any
    l2: Any
    weights: Any = dataclasses.field(default=None, kw_only=True)

    def terms(self) -> Terms:
        return Terms(l1=self._weighted(self.l1), l2=self._weighted(self.l2))
