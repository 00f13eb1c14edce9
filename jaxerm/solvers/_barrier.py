"""Interior-point treatment of kinks and limits, each linearised at the current point.

Every inequality has a slack and a price, both kept positive while their product is driven to
zero. Eliminating them leaves a curvature and a slope, so that Newton's system keeps its size.
"""

from itertools import combinations
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._numerics import divide, matmul, norm
from jaxerm._problem.limits import Limits
from jaxerm.losses._base import Lines
from jaxerm.regularizers import Regularizer

_LIMIT_WEIGHT = 1 / 16
"""A limit's barrier weighs this much against all the rows: more holds θ back, less overshoots."""

_ABSOLUTE = ((-1.0, 0.0), (1.0, 0.0))


class Pairs(NamedTuple):
    """Slacks and prices, or changes in them: one array for each family of inequalities."""

    slack: tuple[Array, ...]
    price: tuple[Array, ...]


def _product(constant: Any, values: Any) -> Any:
    """Multiply, without work for a plain zero: XLA may not drop that product itself."""
    return 0 if isinstance(constant, int | float) and constant == 0 else constant * values


class Envelope:
    """The inequalities top >= slope·q + offset, one for each line, where top has a `cost`.

    `bend` is the derivative of the cost in top. With `ceiling` given, top is fixed there instead.
    `softness` lets an inequality yield by that much per unit change in its price, for one step.
    This proximal term caps the curvature, which would otherwise bury weak directions in rounding.
    """

    def __init__(
        self,
        lines: Lines,
        q: Array,
        pairs: Pairs,
        cost: Any = 1,
        bend: Any = 0,
        ceiling: Any = None,
        softness: Any = 0,
    ) -> None:
        self.slopes, self.pairs, self.cost = [a for a, _ in lines], pairs, cost
        tops = [
            _product(a, q) + b + slack for (a, b), slack in zip(lines, pairs.slack, strict=True)
        ]
        top = sum(tops) / len(tops) if ceiling is None else ceiling
        self.drift = [top - own for own in tops]
        self.softness = softness
        self.reach = [1 / (slack + softness * price) for slack, price in zip(*pairs, strict=True)]
        self.rates = [price * reach for price, reach in zip(pairs.price, self.reach, strict=True)]
        self.give = 1 / (sum(self.rates) + bend) if ceiling is None else 0
        self.hold = _product(bend, self.give) if ceiling is None else 1
        terms = list(zip(self.slopes, self.rates, strict=True))
        self.follow = self.give * sum(a * rate for a, rate in terms)
        self.curvature = _product(self.hold, sum(a * a * rate for a, rate in terms)) + sum(
            self.give * r0 * r1 * (a1 - a0) ** 2 for (a0, r0), (a1, r1) in combinations(terms, 2)
        )

    @staticmethod
    def start(lines: Lines, q: Array, product: Array, cost: Any = 1) -> Pairs:
        """Return pairs whose prices sum to `cost`, with products near `product`."""
        values = [a * q + b for a, b in lines]
        top = jnp.stack(values).max(0)
        slack = tuple(top - value + product / cost for value in values)
        total = sum(1 / s for s in slack)
        return Pairs(slack, tuple(cost / (s * total) for s in slack))

    def respond(self, step: Any, targets: tuple[Any, ...], extra_cost: Any = 0) -> Pairs:
        """Return the changes that go with a step in q and aim the products at `targets`."""
        moves = [
            drift - _product(a, step) for a, drift in zip(self.slopes, self.drift, strict=True)
        ]
        parts = zip(targets, *self.pairs, self.reach, strict=True)
        wanted = [(target - slack * price) * reach for target, slack, price, reach in parts]
        surplus = sum(wanted) + (sum(self.pairs.price) - self.cost) - extra_cost
        slack, price = [], []
        for k, move in enumerate(moves):
            # Differences of moves come first, since one rate may dwarf the others.
            others = sum(self.rates[j] * (move - moves[j]) for j in range(len(moves)) if j != k)
            opening = _product(self.give, surplus + others) + _product(self.hold, move)
            price.append(wanted[k] - self.rates[k] * opening)
            slack.append(opening + _product(self.softness, price[k]))
        return Pairs(tuple(slack), tuple(price))

    def slope(self, change: Pairs) -> Any:
        """Return the subgradient that the prices stand for after a change."""
        parts = zip(self.slopes, self.pairs.price, change.price, strict=True)
        return sum(_product(a, price + more) for a, price, more in parts)


def has_kinks(regularizer: Regularizer) -> bool:
    """Tell whether the regularizer needs an envelope of |θ|."""
    l1, _, limits = regularizer.terms()
    return l1 is not None or any(p < 2 or p == jnp.inf for p, _ in limits)


class Walls:
    """The regularizer's part of Newton's system.

    Its pairs are "size", for top >= |θ|, and "limits". Limits with p < 2 are written in top,
    where they are smooth. The prices of "size" are d times their true value, which gives the
    family as much weight as all the rows together, and those of "limits" are scaled likewise.
    """

    def __init__(self, limits: Limits, theta: Array, pairs: dict[str, Pairs]) -> None:
        self.limits, self.theta, self.pairs = limits, theta, pairs
        none = Pairs((limits.inverse_radii,), (limits.inverse_radii,))
        (self.slack,), (price,) = pairs.get("limits", none)
        self.price = _LIMIT_WEIGHT * price
        on_top = _on_top(limits)
        self.live = _live(limits)
        top = sum(pairs["size"].slack) / 2 if "size" in pairs else theta
        self.sizes = jnp.where(on_top[:, None], top, theta)
        self.normals = limits.normals(self.sizes)
        self.top_normals = self.normals * on_top[:, None]
        direct = self.price * ~on_top
        self.gradient = limits.l2 * theta + matmul(direct, self.normals)
        self.ridge = self.diagonal = limits.l2 + limits.curvature(self.sizes, direct)
        self.border = self.normals
        self.corner = jnp.diag(self.slack / self.price)
        self.envelope = None
        if "size" in pairs:
            d = theta.size
            cost = d * (limits.l1 + matmul(self.price, self.top_normals))
            bend = d * limits.curvature(self.sizes, self.price * on_top)
            self.envelope = Envelope(
                _ABSOLUTE,
                theta * self.live,
                pairs["size"],
                jnp.where(self.live, cost, 1),
                bend,
                _ceiling(limits),
            )
            self.diagonal += self.live * self.envelope.curvature / d
            self.border += self.top_normals * (self.envelope.follow - 1)
            self.corner += matmul(self.top_normals * (d * self.envelope.give), self.top_normals.T)

    @staticmethod
    def start(
        regularizer: Regularizer, theta: Array, product: Array, most: Array
    ) -> dict[str, Pairs]:
        """Return pairs with products near `product`.

        `most` is the fall in the objective that θ could bring, which no price exceeds.
        """
        limits, pairs = Limits.of(regularizer, theta), {}
        price = limits.inverse_radii
        if limits.exponents:
            # A start on the boundary is taken to belong there, at a price of this order.
            slack = jnp.maximum(-limits.excess(theta), product / (most + 2 * product))
            price = _LIMIT_WEIGHT * product / slack
            pairs["limits"] = Pairs((slack,), (product / slack,))
        if not has_kinks(regularizer):
            return pairs
        q, ceiling = theta * _live(limits), _ceiling(limits)
        if ceiling is None:
            typical = jnp.abs(q) + divide(1, limits.inverse_radii[:, None]) / q.size
            cost = q.size * (limits.l1 + matmul(price * _on_top(limits), limits.normals(typical)))
            pairs["size"] = Envelope.start(_ABSOLUTE, q, product, jnp.where(cost > 0, cost, 1))
        else:
            least = ceiling * jnp.minimum(product / most, 1) / 2
            slacks = tuple(jnp.maximum(ceiling - a * q, least) for a, _ in _ABSOLUTE)
            pairs["size"] = Pairs(slacks, tuple(product / slack for slack in slacks))
        return pairs

    def residuals(self, targets: dict[str, Any]) -> tuple[Array, Array]:
        """Return the gradient in θ, and the right side for the limits."""
        gradient, rhs = self.gradient, -self.limits.excess(self.sizes)
        if "limits" in targets:
            rhs -= _LIMIT_WEIGHT * targets["limits"][0] / self.price
        if self.envelope is not None:
            change = self.envelope.respond(0, targets["size"])
            gradient += self.live * self.envelope.slope(change) / self.theta.size
            rhs -= matmul(self.top_normals, sum(change.slack) / 2)
        return gradient, rhs

    def respond(self, step: Array, rise: Array, targets: dict[str, Any]) -> dict[str, Pairs]:
        """Return the changes that go with a step in θ and a rise in the limits' prices."""
        changes = {}
        if "limits" in targets:
            slack = (
                _LIMIT_WEIGHT * targets["limits"][0] - self.slack * (self.price + rise)
            ) / self.price
            changes["limits"] = Pairs((slack,), (rise / _LIMIT_WEIGHT,))
        if self.envelope is not None:
            extra_cost = step.size * matmul(rise, self.top_normals)
            changes["size"] = self.envelope.respond(step * self.live, targets["size"], extra_cost)
        return changes

    def longest_step(self, step: Array) -> Array:
        """Limit a step that would leave a curved limit far behind, where its tangent misleads."""
        longest = jnp.ones_like(step[0])
        for k, p in enumerate(self.limits.exponents):
            if p > 1:
                now, then = (
                    norm(t, p) * self.limits.inverse_radii[k]
                    for t in (self.theta, self.theta + step)
                )
                allowed = 2 ** (1 / p) * jnp.maximum(now, 1)
                longest = jnp.minimum(
                    longest, jnp.where(then > allowed, (allowed - now) / (then - now), 1)
                )
        return longest


def _on_top(limits: Limits) -> Array:
    return jnp.array([p < 2 for p in limits.exponents], bool)


def _live(limits: Limits) -> Array:
    """Mark the features whose |θ| matters. The pairs of the others idle at θ = 0."""
    if limits.box is not None:
        return jnp.isfinite(limits.box) & (limits.box > 0)
    return (limits.l1 > 0) | jnp.any(_on_top(limits) & (limits.inverse_radii > 0))


def _ceiling(limits: Limits) -> Array | None:
    return None if limits.box is None else jnp.where(_live(limits), limits.box, 1)
