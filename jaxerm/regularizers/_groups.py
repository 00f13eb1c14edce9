"""The group lasso."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import divide, safe_sqrt, times
from jaxerm._core.checks import is_traced, namespace, within
from jaxerm._core.module import Requirement, static
from jaxerm._core.names import Names, by_name, is_pandas, names_of, numbered
from jaxerm._core.roots import falling_root
from jaxerm._core.tensors import from_tensors
from jaxerm.regularizers._base import Regularizer
from jaxerm.regularizers._model import Coupling, RegularizerModel


class Groups:
    """A label for each feature. It is part of a program's structure, so it hashes quickly."""

    def __init__(self, labels: Any) -> None:
        if is_traced(labels):
            raise ValueError("groups must be concrete. Close over them, or pass the whole penalty.")
        distinct, index = numbered(labels, "groups")
        self.labels = labels.copy() if is_pandas(labels) else np.array(from_tensors(labels))
        self.distinct, self.index = tuple(distinct.tolist()), index.astype(np.int32)
        self._key = self.index.tobytes(), self.distinct, names_of(labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Groups) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __repr__(self) -> str:
        return np.array2string(np.asarray(self.labels), separator=", ", threshold=16)


@functools.lru_cache(maxsize=16)
def _tiled(groups: Groups | None, d: int, outputs: int) -> Groups:
    return Groups(np.tile(np.arange(d) if groups is None else groups.index, outputs))


class GroupL1Penalty(Regularizer):
    """lam Σ weights_g ‖θ_g‖₂, which sets whole groups to zero (Yuan and Lin, 2006).

    With several outputs, a group holds its features' coefficients for all of them. It needs a
    smooth loss.

    Attributes:
        lam: The strength, a scalar.
        groups: A label for each feature. By default each feature is a group. New ones recompile.
        weights: One for each group, in the order of the sorted labels or as a Series by label; by
            default 1. A weight of 0 leaves its group free, and a weight of inf holds it at zero.

    >>> float(je.GroupL1Penalty(2.0, ["a", "a", "b"]).penalty(jnp.array([3.0, 4.0, -1.0])))
    12.0
    """

    lam: Any
    groups: Any = static(default=None)
    weights: Any = dataclasses.field(default=None)

    separable: ClassVar[bool] = False
    _semismooth: ClassVar[bool] = True
    _unbatched: ClassVar[tuple[str, ...]] = ("weights",)

    def __post_init__(self) -> None:
        if self.groups is not None and not isinstance(self.groups, Groups):
            object.__setattr__(self, "groups", Groups(self.groups))
        if self.groups is not None and is_pandas(self.weights):
            ordered = by_name(self.weights, self.groups.distinct, "weights", "groups", "groups")
            object.__setattr__(self, "weights", ordered.to_numpy())

    def requirements(self) -> Iterable[Requirement]:
        if self.weights is None:
            return [within("lam", self.lam, 0)]
        return [
            within("lam", self.lam, 0),
            within("the groups' weights", self.weights, 0, ends="[]"),
        ]

    def penalty(self, theta: Array) -> Array:
        return jnp.sum(times(self._strengths, self._norms(theta)), -1)

    def prox(self, v: Array, step: ArrayLike) -> Array:
        """Shrink each group. A vector of steps must be constant within the groups."""
        length, reach = self._each(self._norms(v)), step * self._each(self._strengths)
        return jnp.where((length > reach) | (reach == 0), v - v * divide(reach, length), 0)

    def retract(self, theta: Array) -> Array:
        return theta

    def fenchel_gap(self, theta: Array, v: Array) -> tuple[Array, Array]:
        return self._worst_gap(theta, v, jnp.zeros_like(v))

    def unrestrained(self) -> Any:
        return self.lam == 0 if self.weights is None else self._each(self._strengths == 0)

    def _worst_gap(self, theta: Array, v: Array, error: Array) -> tuple[Array, Array]:
        reach, strengths = self._norms(jnp.abs(v) + error), self._strengths
        factor = jnp.min(jnp.where(reach <= strengths, 1, divide(strengths, reach)))
        objective_size = jnp.sum(v * theta - error * jnp.abs(theta))
        return self.penalty(theta) - factor * objective_size, factor

    def _at_ones(self, ones: Array) -> Array:
        lengths = np.sqrt(np.bincount(self._index(len(ones))), dtype=ones.dtype)
        return (self._strengths * lengths).sum(-1)

    def _scaled(self, factor: Any) -> Self:
        return self.replace(lam=factor * self.lam)

    def _model(self, like: Array) -> RegularizerModel:
        return _GroupModel(self, like)

    def _aligned(self, names: Names | None) -> Self:
        if self.groups is None:
            return self.replace(weights=by_name(self.weights, names, "the groups' weights"))
        return self.replace(groups=np.asarray(by_name(self.groups.labels, names, "groups")))

    def _held(self) -> Any:
        xp = namespace(self.weights)
        return None if self.weights is None else self._each(xp.asarray(self.weights) == np.inf)

    def _finite(self) -> Self:
        if self.weights is None:
            return self
        strengths = jnp.where(jnp.isinf(self._strengths), 1, self._strengths)
        return self.replace(lam=jnp.ones_like(self.lam), weights=strengths)

    def _check_shapes(self, d: int) -> None:
        if self.groups is not None and len(self.groups.index) != d:
            raise ValueError(
                f"groups must have a label for each of the {d} features, but has "
                f"{len(self.groups.index)}."
            )
        count = d if self.groups is None else len(self.groups.distinct)
        if self.weights is not None and np.shape(self.weights)[-1:] != (count,):
            raise ValueError(
                f"The groups' weights must be an array or a Series of shape ({count},), one for "
                f"each group, but have shape {np.shape(self.weights)}."
            )

    def _for_outputs(self, d: int, outputs: int) -> Self:
        return self.replace(groups=_tiled(self.groups, d, outputs))

    def _common_part(self, theta: Array) -> tuple[Array, Any]:
        return theta.mean(0), jnp.ones(theta.shape[1], bool)

    def _pooled(self, values: Array) -> Array:
        return self._each(self._sums(values) / self._sums(jnp.ones_like(values)))

    def _prox_within(self, v: Array, step: ArrayLike, lower: Array, upper: Array) -> Array:
        """Find for each group the c at which clip(cv) is stationary."""
        reach = self._sums(jnp.add(step, 0 * v)) / self._sums(jnp.ones_like(v)) * self._strengths

        def excess(c: Array) -> Array:
            return (1 - c) * self._norms(jnp.clip(self._each(c) * v, lower, upper)) - c * reach

        inward = jnp.where(((v > 0) & (upper > 0)) | ((v < 0) & (lower < 0)), v, 0)
        at_zero = (self._norms(jnp.clip(0 * v, lower, upper)) == 0) & (self._norms(inward) <= reach)
        c = falling_root(excess, 0 * reach, 0 * reach + 1)
        return jnp.clip(self._each(jnp.where(at_zero & (reach > 0), 0, c)) * v, lower, upper)

    def _slope_at(self, theta: Array, ends: Array) -> Array:
        length = jnp.maximum(self._each(self._norms(theta)), jnp.abs(ends))
        return self._each(self._strengths) * divide(ends, length)

    @property
    def _strengths(self) -> Any:
        if self.weights is None:
            return self.lam
        xp = namespace((self.lam, self.weights))
        held = xp.asarray(self.weights) == np.inf
        return xp.where(held, np.inf, xp.asarray(self.lam) * xp.where(held, 1, self.weights))

    def _restricted(self, chosen: Array) -> Regularizer:
        """Number each group by the first of its features that is chosen."""
        if self.groups is None:
            return super()._restricted(chosen)
        index, size = jnp.asarray(self.groups.index)[chosen], len(chosen)
        firsts = jnp.full(self._count, size, jnp.int32).at[index].min(np.arange(size, dtype="i4"))
        weights = None if self.weights is None else self.weights[index]
        return _SomeGroups(self.lam, None, weights, firsts[index])

    def _kkt_violation(self, theta: Array, v: Array) -> Array:
        dual_norm = self._norms(v)
        return self._each(
            dual_norm / jnp.maximum(self._strengths, jnp.finfo(v.dtype).eps * dual_norm.max())
        )

    @property
    def _selects(self) -> bool:
        return True

    @property
    def _group_of(self) -> Any:
        """The number of each feature's group, or None if each is alone."""
        return None if self.groups is None else self.groups.index

    @property
    def _count(self) -> int:
        return len(self.groups.distinct)

    def _index(self, size: int) -> Any:
        return np.arange(size, dtype=np.int32) if self._group_of is None else self._group_of

    def _each(self, values: Any) -> Any:
        """Give each feature its group's value."""
        return (
            values if self._group_of is None or not np.ndim(values) else values[..., self._group_of]
        )

    def _blank(self, like: Array) -> Array:
        return jnp.zeros((*like.shape[:-1], self._count), like.dtype)

    def _sums(self, values: Array) -> Array:
        if self._group_of is None:
            return values
        return self._blank(values).at[..., self._group_of].add(values)

    def _norms(self, values: Array) -> Array:
        """Return each group's length, without overflow, and with a gradient of 0 at 0."""
        unit = jnp.abs(jax.lax.stop_gradient(values))
        unit = (
            unit if self._group_of is None else self._blank(unit).at[..., self._group_of].max(unit)
        )
        return unit * safe_sqrt(self._sums(jnp.square(divide(values, self._each(unit)))))


class _SomeGroups(GroupL1Penalty):
    """The penalty on a working set, whose groups are known only when it runs."""

    index: Any = None

    @property
    def _group_of(self) -> Any:
        return self.index

    @property
    def _count(self) -> int:
        return len(self.index)


class _GroupModel(RegularizerModel):
    """Off zero, a group's Hessian is (I - uuᵀ) strength/‖θ‖, for the direction u of θ."""

    regularizer: GroupL1Penalty

    def gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        return self._least_gap(theta, v, rounding)

    def subgradient(self, theta: Array, v: Array, rounding: Array) -> Array:
        group = self.regularizer
        length, dual_norm = (group._each(group._norms(a)) for a in (theta, v))
        strength = group._each(group._strengths)
        inside = v * jnp.minimum(divide(strength, dual_norm), 1)
        return jnp.where(length > 0, strength * divide(theta, length), inside)

    def costly(self, error: Array, objective: Array, budget: Array) -> Array:
        group = self.regularizer
        return group._each(group._norms(error) * objective > budget * group._strengths)

    def curvature(self, theta: Array, multipliers: Array) -> Array:
        group = self.regularizer
        return group._each(divide(group._strengths, group._norms(theta)))

    def coupling(self, theta: Array, free: Array) -> Coupling:
        group, curvature = self.regularizer, self.curvature(theta, theta[:0])
        direction = divide(theta, group._each(group._norms(theta)))
        return Coupling(group._index(theta.size), free * direction * jnp.sqrt(curvature))
