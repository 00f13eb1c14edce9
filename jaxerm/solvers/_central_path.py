"""How an interior-point method opens its barriers, narrows them, and keeps inside them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._problem.problem import Problem
from jaxerm._runtime.fusion import fusion_barrier
from jaxerm.solvers._barrier import EpigraphBarrier, Pairs
from jaxerm.solvers._whole_barrier import RegularizerBarrier


def starting_pairs(
    problem: Problem, x: Array, u: Array, objective: Array, gap: Array
) -> tuple[dict[str, Pairs], Any]:
    """Open the barriers as wide as the gap that is left to close. Also give any directions."""
    most = jnp.maximum(objective, problem.baseline)
    product = jnp.maximum(gap, problem.eps * problem.objective_size(most))
    pairs, directions = RegularizerBarrier.start(problem, problem.theta(x), product, most)
    if lines := problem.loss.lines():
        pairs["rows"] = EpigraphBarrier.start(lines, u, product)
    return pairs, directions


def _products(family: Pairs) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, *family))


def mean_product(problem: Problem, pairs: dict[str, Pairs]) -> Any:
    """Average slack × multiplier, giving each family the same weight."""
    means = [
        (problem.mean if name == "rows" else jnp.mean)(fusion_barrier(_products(family)))
        / len(family.slack)
        for name, family in pairs.items()
    ]
    return sum(means) / max(len(means), 1)


def room(pairs: dict[str, Pairs], changes: dict[str, Pairs], most: float) -> list[Array]:
    """Return the longest steps, up to `most`, that keep all slacks and all multipliers positive."""
    falls = jax.tree.map(lambda old, change: -change / old, pairs, changes)
    worst = [
        [jnp.max(fusion_barrier(functools.reduce(jnp.maximum, side))) for side in sides]
        for sides in zip(*falls.values(), strict=True)
    ]
    return [1 / jnp.maximum(functools.reduce(jnp.maximum, side), 1 / most) for side in worst]


def advance(
    pairs: dict[str, Pairs], changes: dict[str, Pairs], primal: Array, dual: Array
) -> dict[str, Pairs]:
    """Move the slacks and the multipliers, each by their own share of the changes."""

    def move(share: Array, olds: Any, changes: Any) -> Any:
        return jax.tree.map(lambda old, change: old + share * change, olds, changes)

    return {
        name: Pairs(*map(move, (primal, dual), family, changes[name]))
        for name, family in pairs.items()
    }


def centring_targets(
    problem: Problem, pairs: dict[str, Pairs], predicted: dict[str, Pairs], floor: Array
) -> dict[str, Any]:
    """Choose the products to aim at from how far the predictor could go (Mehrotra, 1992)."""
    length = jnp.minimum(*room(pairs, predicted, 1))
    reached = advance(pairs, predicted, length, length)
    now = mean_product(problem, pairs)
    target = jnp.maximum(now * jnp.clip(mean_product(problem, reached) / now, 0, 1) ** 3, floor)
    return {
        name: tuple(
            target - jnp.sqrt(length) * slack * multiplier
            for slack, multiplier in zip(*family, strict=True)
        )
        for name, family in predicted.items()
    }
