"""What solvers, gaps and derivatives need to know of a regularizer."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.module import Module
from jaxerm.regularizers._model import RegularizerModel
from jaxerm.regularizers._terms import Terms, TermsModel


class Regularizer(Module):
    """A convex penalty on θ, or a convex set that θ must lie in.

    To write a separable one of your own, set `separable` and define `penalty`, `prox`, `retract`,
    `fenchel_gap` and `unrestrained`. The penalty must be non-negative.
    """

    separable: ClassVar[bool]
    """Whether it is a sum over the features, whose numbers may then be given per feature."""

    _semismooth: ClassVar[bool] = False
    """Whether, with no `terms`, its model still gives Newton's method all that it needs."""
    _unbatched: ClassVar[tuple[str, ...]] = ()
    """The fields that hold one vector, such as weights by feature, where others hold one number."""

    def terms(self) -> Terms:
        """Spell the regularizer out. Without this it is fitted by `ProjectedGradient`."""
        raise NotImplementedError

    def penalty(self, theta: Array) -> Array:
        """Return what θ adds to the objective."""
        raise NotImplementedError

    def prox(self, v: Array, step: ArrayLike) -> Array:
        """Minimise ‖θ - v‖²/(2 step) plus the regularizer. If separable, step may be a vector."""
        raise NotImplementedError

    def retract(self, theta: Array) -> Array:
        """Make θ feasible cheaply, keeping its zeros."""
        raise NotImplementedError

    def fenchel_gap(self, theta: Array, v: Array) -> tuple[Array, Array]:
        """Return r(θ) + r*(cv) - cv·θ and c, the largest number in [0, 1] that keeps it finite."""
        raise NotImplementedError

    def unrestrained(self) -> Any:
        """Mark the features along which θ can grow without limit at no cost."""
        raise NotImplementedError

    @property
    def isotropic(self) -> bool:
        """Whether the regularizer depends on θ through ‖θ‖₂ alone."""
        if (terms := terms_of(self)) is None:
            return False
        uniform = getattr(terms.l2, "ndim", 0) == 0
        return terms.l1 is None and uniform and all(p == 2 for p, _ in terms.limits)

    @property
    def _zeroes(self) -> bool:
        """Whether it is a penalty that may hold θ exactly at zero."""
        return (terms := terms_of(self)) is None or terms.l1 is not None

    def _worst_gap(self, theta: Array, v: Array, error: Array) -> tuple[Array, Array]:
        """Bound `fenchel_gap` over all vectors within `error` of v, with one factor for them all.

        Each feature's term is convex and not negative, so the two ends together bound it.
        """
        ends = v - error, v + error
        factor = jnp.minimum(*(self.fenchel_gap(theta, end)[1] for end in ends))
        return jnp.add(*(self.fenchel_gap(theta, factor * end)[0] for end in ends)), factor

    def _at_ones(self, ones: Array) -> Array:
        """Return the penalty of a θ whose entries are all 1."""
        return self.penalty(ones)

    def _scaled(self, factor: Any) -> Self:
        """Return the regularizer times a positive factor."""
        raise ValueError(f"This call needs a built-in regularizer, not {type(self).__name__}.")

    def _model(self, like: Array) -> RegularizerModel:
        """Describe the regularizer to the gap and the KKT system, for a θ like this one."""
        return (RegularizerModel if terms_of(self) is None else TermsModel)(self, like)

    def _aligned(self, names: Any) -> Self:
        """Put labelled structure in the order of these features. Strengths are not its concern."""
        return self

    def _weight_fields(self) -> dict[str, Any]:
        """Return the fields that `_unweighted` drops, by name."""
        return {name: getattr(self, name) for name in self._unbatched}

    def _unweighted(self) -> Self:
        """Drop any weights, which leaves the kind of regularizer."""
        return self.replace(**dict.fromkeys(self._unbatched))

    def _held(self) -> Any:
        """Mark the features that an infinite weight holds at zero; None if there are no weights."""
        return None

    def _finite(self) -> Self:
        """Multiply any weights into the strengths, with 1 as the strength of a held feature.

        A fit zeroes those features' columns, so any positive strength keeps them at zero.
        """
        return self

    def _check_shapes(self, d: int) -> None:
        """Raise if the structure does not suit d features."""

    def _for_outputs(self, d: int, outputs: int) -> Self:
        """Return the regularizer of a θ that lists the d coefficients of each output in turn."""
        return self.map_numbers(lambda a: jnp.tile(a, outputs) if a.shape == (d,) else a)

    def _restricted(self, chosen: Array) -> "Regularizer":
        """Return the regularizer of these entries of θ, when the others are zero."""
        return self.map_numbers(lambda a: a[chosen] if a.ndim else a)

    def _kkt_violation(self, theta: Array, v: Array) -> Array:
        """Return |v| over each feature's threshold. From 1 on, zero is not optimal for it."""
        l1 = self.terms().l1
        held = jnp.where(theta != 0, jnp.abs(v), 0).max() if l1 is None else l1
        return jnp.abs(v) / jnp.maximum(held, jnp.finfo(v.dtype).eps * jnp.abs(v).max())

    @property
    def _selects(self) -> bool:
        """Whether it is made to hold most features at zero."""
        terms = terms_of(self) or Terms()
        return terms.l1 is not None or any(p == 1 for p, _ in terms.limits)

    def _common_part(self, theta: Array) -> tuple[Array, Any]:
        """Find what is best taken off all rows of a (K, d) θ; also mark where that is known."""
        return jnp.zeros_like(theta[0]), jnp.zeros(theta.shape[1], bool)

    def _pooled(self, values: Array) -> Array:
        """Average over the features that `prox` can only give one step."""
        return values

    def _prox_step(self, theta: Array, probe: Array, step: Array) -> Array:
        """Return prox(θ + probe) - θ."""
        return self.prox(theta + probe, step) - theta

    def _prox_after(self, theta: Array, probe: Array, step: Array) -> Array:
        """Return prox(θ + probe)."""
        return self.prox(theta + probe, step)

    def _prox_within(self, v: Array, step: ArrayLike, lower: Array, upper: Array) -> Array:
        """Do as `prox` within bounds."""
        return jnp.clip(self.prox(v, step), lower, upper)

    def _slope_at(self, theta: Array, ends: Array) -> Array:
        """Return about the slope that each feature would have, if it alone moved to its end."""
        return self._model(theta).subgradient(ends, *[jnp.zeros_like(theta)] * 2)

    def _blocks(self, direction: Array) -> Any:
        """Mark the `unrestrained` features that cannot go far in this direction."""
        return False


def is_semismooth(regularizer: Regularizer) -> bool:
    """Tell whether second-order solvers take a regularizer."""
    return regularizer._semismooth or terms_of(regularizer) is not None


def without_ridge(regularizer: Regularizer) -> Any:
    """Mark the features that have no ℓ2 strength. With any, there may be many minimisers."""
    terms = terms_of(regularizer)
    return True if terms is None or terms.l2 is None else terms.l2 == 0


def terms_of(regularizer: Regularizer) -> Terms | None:
    """Return a regularizer's terms, if it has any."""
    return None if type(regularizer).terms is Regularizer.terms else regularizer.terms()


def is_constraint(regularizer: Regularizer) -> bool:
    """Tell whether a regularizer is a norm ball, and not a penalty."""
    return bool((terms_of(regularizer) or Terms()).limits)
