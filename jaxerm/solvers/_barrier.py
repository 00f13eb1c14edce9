"""Interior-point treatment of kinks and limits, each linearised at the current point.

Every inequality has a slack and a multiplier, both kept positive while their product is driven to
zero. Eliminating them leaves a curvature and a slope, so that Newton's system keeps its size.
"""

from itertools import combinations
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, norm, scaled
from jaxerm.losses._base import Lines
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._terms import TermsModel

_BALL_WEIGHT = 1 / 16
"""A limit's barrier weighs this much against all the rows: more holds θ back, less overshoots."""

_ABSOLUTE = ((-1.0, 0.0), (1.0, 0.0))


class Pairs(NamedTuple):
    """Slacks and multipliers, or changes in them: one array for each family of inequalities."""

    slack: tuple[Array, ...]
    multiplier: tuple[Array, ...]


class EpigraphBarrier:
    """The inequalities top >= slope·q + offset, one for each line, where top has a `cost`.

    `cost_slope` is the derivative of the cost in top. A `ceiling` fixes top instead.
    `softness` lets an inequality yield by that much per unit change in its multiplier, for one
    step. This proximal term caps the curvature, which would bury weak directions in rounding.

    With slack s and multiplier z for each line, of slope a:
        infeasibility = top - (a·q + offset + s)
        rates = z / (s + softness·z)
        compliance = 1 / (Σ rates + cost_slope), by which top yields to a unit of cost
        rigidity = cost_slope·compliance, or 1 if top is fixed
        top_slope = compliance·Σ a·rates, the derivative of top in q
    """

    def __init__(
        self,
        lines: Lines,
        q: Array,
        pairs: Pairs,
        cost: Any = 1,
        cost_slope: Any = 0,
        ceiling: Any = None,
        softness: Any = 0,
    ) -> None:
        self.slopes, self.pairs, self.cost = [a for a, _ in lines], pairs, cost
        tops = [scaled(a, q) + b + slack for (a, b), slack in zip(lines, pairs.slack, strict=True)]
        top = sum(tops) / len(tops) if ceiling is None else ceiling
        self.infeasibility = [top - own for own in tops]
        self.softness = softness
        self.inverse_slacks = [
            1 / (slack + softness * multiplier) for slack, multiplier in zip(*pairs, strict=True)
        ]
        self.rates = [
            multiplier * inverse
            for multiplier, inverse in zip(pairs.multiplier, self.inverse_slacks, strict=True)
        ]
        self.compliance = 1 / (sum(self.rates) + cost_slope) if ceiling is None else 0
        self.rigidity = scaled(cost_slope, self.compliance) if ceiling is None else 1
        terms = list(zip(self.slopes, self.rates, strict=True))
        self.top_slope = self.compliance * sum(a * rate for a, rate in terms)
        self.curvature = scaled(self.rigidity, sum(a * a * rate for a, rate in terms)) + sum(
            self.compliance * r0 * r1 * (a1 - a0) ** 2
            for (a0, r0), (a1, r1) in combinations(terms, 2)
        )

    @staticmethod
    def start(lines: Lines, q: Array, product: Array, cost: Any = 1) -> Pairs:
        """Return pairs whose multipliers sum to `cost`, with products near `product`."""
        values = [a * q + b for a, b in lines]
        top = jnp.stack(values).max(0)
        slack = tuple(top - value + product / cost for value in values)
        total = sum(1 / s for s in slack)
        return Pairs(slack, tuple(cost / (s * total) for s in slack))

    def respond(self, step: Any, targets: tuple[Any, ...], extra_cost: Any = 0) -> Pairs:
        """Return the changes that go with a step in q and aim the products at `targets`."""
        moves = [
            off - scaled(a, step) for a, off in zip(self.slopes, self.infeasibility, strict=True)
        ]
        parts = zip(targets, *self.pairs, self.inverse_slacks, strict=True)
        wanted = [
            (target - slack * multiplier) * inverse for target, slack, multiplier, inverse in parts
        ]
        surplus = sum(wanted) + (sum(self.pairs.multiplier) - self.cost) - extra_cost
        slack, multiplier = [], []
        for k, move in enumerate(moves):
            # Differences of moves come first, since one rate may dwarf the others.
            others = sum(self.rates[j] * (move - moves[j]) for j in range(len(moves)) if j != k)
            opening = scaled(self.compliance, surplus + others) + scaled(self.rigidity, move)
            multiplier.append(wanted[k] - self.rates[k] * opening)
            slack.append(opening + scaled(self.softness, multiplier[k]))
        return Pairs(tuple(slack), tuple(multiplier))

    def slope(self, change: Pairs) -> Any:
        """Return the subgradient that the multipliers stand for after a change."""
        parts = zip(self.slopes, self.pairs.multiplier, change.multiplier, strict=True)
        return sum(scaled(a, multiplier + more) for a, multiplier, more in parts)


class TermsBarrier:
    """The `Terms`' part of Newton's system.

    Its pairs are "size", for top >= |θ|, and "limits". Limits with p < 2 are written in top,
    where they are smooth. The multipliers of "size" are d times their true value, which gives the
    family as much weight as all the rows together, and those of "limits" are scaled likewise.
    """

    def __init__(self, regularizer: Regularizer, theta: Array, pairs: dict[str, Pairs]) -> None:
        self.model = model = TermsModel(regularizer, theta)
        self.theta, self.pairs = theta, pairs
        none = Pairs((model.inverse_radii,), (model.inverse_radii,))
        (self.slack,), (multiplier,) = pairs.get("limits", none)
        self.multiplier = _BALL_WEIGHT * multiplier
        on_top = _on_top(model)
        self.live = _live(model)
        top = sum(pairs["size"].slack) / 2 if "size" in pairs else theta
        self.sizes = jnp.where(on_top[:, None], top, theta)
        self.normals = model.normals(self.sizes)
        self.top_normals = self.normals * on_top[:, None]
        direct = self.multiplier * ~on_top
        self.gradient = model.l2 * theta + matmul(direct, self.normals)
        self.ridge = self.diagonal = model.l2 + model.constraint_curvature(self.sizes, direct)
        self.border = self.normals
        self.corner = jnp.diag(self.slack / self.multiplier)
        self.epigraph = None
        if "size" in pairs:
            d = theta.size
            cost = d * (model.l1 + matmul(self.multiplier, self.top_normals))
            cost_slope = d * model.constraint_curvature(self.sizes, self.multiplier * on_top)
            self.epigraph = EpigraphBarrier(
                _ABSOLUTE,
                theta * self.live,
                pairs["size"],
                jnp.where(self.live, cost, 1),
                cost_slope,
                _ceiling(model),
            )
            self.diagonal += self.live * self.epigraph.curvature / d
            self.border += self.top_normals * (self.epigraph.top_slope - 1)
            self.corner += matmul(
                self.top_normals * (d * self.epigraph.compliance), self.top_normals.T
            )

    @staticmethod
    def start(
        regularizer: Regularizer, theta: Array, product: Array, most: Array
    ) -> dict[str, Pairs]:
        """Return pairs with products near `product`.

        `most` is the fall in the objective that θ could bring, which no multiplier exceeds.
        """
        model, pairs = TermsModel(regularizer, theta), {}
        multiplier = model.inverse_radii
        if model.exponents:
            # A start on the boundary is taken to belong there, at a multiplier of this order.
            slack = jnp.maximum(-model.excess(theta), product / (most + 2 * product))
            multiplier = _BALL_WEIGHT * product / slack
            pairs["limits"] = Pairs((slack,), (product / slack,))
        if not model.terms.kinked:
            return pairs
        q, ceiling = theta * _live(model), _ceiling(model)
        if ceiling is None:
            typical = jnp.abs(q) + divide(1, model.inverse_radii[:, None]) / q.size
            cost = q.size * (model.l1 + matmul(multiplier * _on_top(model), model.normals(typical)))
            pairs["size"] = EpigraphBarrier.start(
                _ABSOLUTE, q, product, jnp.where(cost > 0, cost, 1)
            )
        else:
            least = ceiling * jnp.minimum(product / most, 1) / 2
            slacks = tuple(jnp.maximum(ceiling - a * q, least) for a, _ in _ABSOLUTE)
            pairs["size"] = Pairs(slacks, tuple(product / slack for slack in slacks))
        return pairs

    def residuals(self, targets: dict[str, Any]) -> tuple[Array, Array]:
        """Return the gradient in θ, and the right side for the model."""
        gradient, rhs = self.gradient, -self.model.excess(self.sizes)
        if "limits" in targets:
            rhs -= _BALL_WEIGHT * targets["limits"][0] / self.multiplier
        if self.epigraph is not None:
            change = self.epigraph.respond(0, targets["size"])
            gradient += self.live * self.epigraph.slope(change) / self.theta.size
            rhs -= matmul(self.top_normals, sum(change.slack) / 2)
        return gradient, rhs

    def respond(self, step: Array, rise: Array, targets: dict[str, Any]) -> dict[str, Pairs]:
        """Return the changes that go with a step in θ and a rise in the limits' multipliers."""
        changes = {}
        if "limits" in targets:
            slack = (
                _BALL_WEIGHT * targets["limits"][0] - self.slack * (self.multiplier + rise)
            ) / self.multiplier
            changes["limits"] = Pairs((slack,), (rise / _BALL_WEIGHT,))
        if self.epigraph is not None:
            extra_cost = step.size * matmul(rise, self.top_normals)
            changes["size"] = self.epigraph.respond(step * self.live, targets["size"], extra_cost)
        return changes

    def longest_step(self, step: Array) -> Array:
        """Limit a step that would leave a curved limit far behind, where its tangent misleads."""
        longest = jnp.ones_like(step[0])
        for k, p in enumerate(self.model.exponents):
            if p > 1:
                now, then = (
                    norm(t, p) * self.model.inverse_radii[k]
                    for t in (self.theta, self.theta + step)
                )
                allowed = 2 ** (1 / p) * jnp.maximum(now, 1)
                longest = jnp.minimum(
                    longest, jnp.where(then > allowed, (allowed - now) / (then - now), 1)
                )
        return longest


def _on_top(model: TermsModel) -> Array:
    return jnp.array([p < 2 for p in model.exponents], bool)


def _live(model: TermsModel) -> Array:
    """Mark the features whose |θ| matters. The pairs of the others idle at θ = 0."""
    if model.box is not None:
        return jnp.isfinite(model.box) & (model.box > 0)
    return (model.l1 > 0) | jnp.any(_on_top(model) & (model.inverse_radii > 0))


def _ceiling(model: TermsModel) -> Array | None:
    return None if model.box is None else jnp.where(_live(model), model.box, 1)
