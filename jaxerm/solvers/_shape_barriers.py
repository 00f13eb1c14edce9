"""Interior-point treatment of groups and of bounds. Each adds to Newton's system for θ."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm.regularizers import GroupL1Penalty
from jaxerm.regularizers._bounded import Bounded
from jaxerm.regularizers._model import Coupling
from jaxerm.solvers._barrier import Pairs

_SIDES = 1, -1
_LONGEST_DIRECTION = 2**0.5
"""w may leave the unit ball, so that a group at zero can become active. Its length is capped,
because the linearised equations are poor far outside."""


class BoundsBarrier:
    """The inequalities θ >= lower and θ <= upper, with multipliers d times their true value.

    The pairs of an infinite bound, or of two that meet, idle at a slack of 1.
    """

    def __init__(self, bounded: Bounded, theta: Array, pairs: Pairs) -> None:
        self.pairs, self.size = pairs, theta.size
        self.live, self.distances = _distances(bounded, theta)
        rates = (live * z / s for live, s, z in zip(self.live, *pairs, strict=True))
        self.diagonal = sum(rates) / self.size

    @staticmethod
    def start(bounded: Bounded, theta: Array, product: Array, reach: Array) -> Pairs:
        """`reach` is how far each coefficient would have to move to matter."""
        least = jnp.minimum(reach, (bounded.upper - bounded.lower) / 2)
        slacks = tuple(
            jnp.where(live, jnp.maximum(distance, least), 1)
            for live, distance in zip(*_distances(bounded, theta), strict=True)
        )
        return Pairs(slacks, tuple(product / slack for slack in slacks))

    def respond(self, step: Any, targets: tuple[Any, ...]) -> Pairs:
        """Return the changes that go with a step in θ and aim the products at `targets`."""
        slacks, multipliers = [], []
        parts = zip(_SIDES, self.live, self.distances, targets, *self.pairs, strict=True)
        for side, live, distance, target, slack, multiplier in parts:
            slacks.append(opening := live * (side * step + (distance - slack)))
            multipliers.append((target - multiplier * (slack + opening)) / slack)
        return Pairs(tuple(slacks), tuple(multipliers))

    def gradient(self, targets: tuple[Any, ...]) -> Array:
        changes = self.respond(0, targets).multiplier
        parts = zip(_SIDES, self.live, self.pairs.multiplier, changes, strict=True)
        low, high = (-side * (z + more) * live for side, live, z, more in parts)
        return (low + high) / self.size


def _distances(bounded: Bounded, theta: Array) -> tuple[list[Array], list[Array]]:
    distances = theta - bounded.lower, bounded.upper - theta
    live = [jnp.isfinite(each) & (bounded.lower < bounded.upper) for each in distances]
    return live, [jnp.where(*pair, 1) for pair in zip(live, distances, strict=True)]


class GroupBarrier:
    """The dual inequality ‖w‖ <= 1 of each group, whose subgradient is its strength λ times w.

    The multiplier t tends to ‖θ‖, and is kept as the pair's slack, since it moves with θ. With m
    groups, the equations are θ = tw and s = mλ(1 - ‖w‖²)/2. Linearising them in w too, and not in
    θ alone, is what makes the steps long (Chan, Golub and Mulet, 1999).
    """

    def __init__(self, penalty: GroupL1Penalty, theta: Array, pairs: Pairs, w: Array) -> None:
        self.penalty, self.w = penalty, w
        (self.t,), (self.s,) = pairs
        self.cost, self.live = _costs(penalty, self.t)
        self.miss = self.live * (theta - penalty._each(self.t) * w)
        self.squares = penalty._sums(w * w)
        self.compliance = 1 / (self.s + self.cost * self.squares)
        self.strength = penalty._each(penalty._strengths)
        self.diagonal = self.strength / penalty._each(self.t)
        share = penalty._each(self.cost * self.compliance)
        self.coupling = Coupling(penalty._index(theta.size), w * jnp.sqrt(self.diagonal * share))

    @staticmethod
    def start(penalty: GroupL1Penalty, theta: Array, product: Array) -> tuple[Pairs, Array]:
        """Return the point of the central path at θ."""
        cost, live = _costs(penalty, penalty._sums(theta))
        lengths = penalty._norms(theta * live)
        t = product / cost + jnp.hypot(product / cost, lengths)
        return Pairs((t,), (product / t,)), live * theta / penalty._each(t)

    def respond(self, step: Any, targets: tuple[Any, ...]) -> tuple[Pairs, Array]:
        """Return the changes in the pairs and in w."""
        t, s, moved = self.t, self.s, self.miss + self.live * step
        outward = self.penalty._sums(self.w * moved)
        rise = self.compliance * (targets[0] + self.cost * (outward - t * (1 - self.squares) / 2))
        turn = (moved - self.w * self.penalty._each(rise)) / self.penalty._each(t)
        opening = (targets[0] - s * (t + rise)) / t
        return Pairs((rise,), (opening,)), turn

    def gradient(self, targets: tuple[Any, ...]) -> Array:
        return self.strength * (self.w + self.respond(0, targets)[1])

    def turned(self, change: Array) -> Array:
        """Return w after a change."""
        length = self.penalty._each(self.penalty._norms(self.w + change))
        return (self.w + change) / jnp.maximum(length / _LONGEST_DIRECTION, 1)


def _costs(penalty: GroupL1Penalty, like: Array) -> tuple[Array, Array]:
    """Return mλ, and mark the penalised features. The pairs of a free group idle at θ = 0."""
    strengths = jnp.broadcast_to(penalty._strengths, like.shape)
    return jnp.where(strengths > 0, like.size * strengths, 1), penalty._each(strengths > 0)
