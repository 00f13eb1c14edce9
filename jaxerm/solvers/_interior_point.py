"""A step of Mehrotra's (1992) interior-point method, for kinks, l1 terms, groups and limits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.control import vary_together, when_any
from jaxerm._problem.convergence import allowance
from jaxerm._problem.linear_solvers import Solve, bordered
from jaxerm._problem.problem import Problem
from jaxerm.solvers._barrier import EpigraphBarrier
from jaxerm.solvers._base import Incumbent
from jaxerm.solvers._central_path import (
    advance,
    centring_targets,
    mean_product,
    room,
    starting_pairs,
)
from jaxerm.solvers._damped_step import Damping, Direction, Iterate, Setting, damped_step
from jaxerm.solvers._whole_barrier import Families, RegularizerBarrier

_TO_BOUNDARY = 0.99
_FINAL_BARRIER = 1 / 16
"""Barriers narrow to this share of the gap that counts as converged, and no further."""
_LEAST_RIDGE = 1 / 512
"""In capping the curvature of rows on kinks, the ridge counts as at least this much."""
_MODEL_ERROR = 1 / 32
"""The share of a step's curvature that barriers on |θ| must stay above."""


class _Memory(NamedTuple):
    pairs: Families
    directions: Any
    damping: Damping


class _Corrected(NamedTuple):
    direction: Direction
    changes: Families
    turn: Any
    primal: Array
    dual: Array
    """The longest steps that the slacks and the multipliers allow."""


def blank_memory(problem: Problem, x: Array, u: Array) -> _Memory:
    shapes = jax.eval_shape(starting_pairs, problem, x, u, problem.baseline, problem.baseline)
    pairs, directions = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
    return _Memory(pairs, directions, Damping.none(x))


def review(
    problem: Problem, iterate: Iterate, first: Array, best: Incumbent
) -> tuple[_Memory, Array]:
    """Open the barriers at the first point. Also return their own gap."""

    def opened(_: Any) -> Any:
        pairs = starting_pairs(problem, iterate.x, iterate.u, best.objective, best.gap)
        return vary_together(pairs, best.gap)

    pairs, directions = when_any(first, opened, vary_together(iterate.memory[:2], best.gap))
    return _Memory(pairs, directions, iterate.memory.damping), mean_product(problem, pairs)


def step(problem: Problem, iterate: Iterate, setting: Setting) -> Iterate:
    theta = problem.theta(iterate.x)
    barrier = RegularizerBarrier(problem.regularizer, theta, *iterate.memory[:2])
    return (_smooth_step if problem.loss.smooth else _kinked_step)(
        problem, iterate, setting, barrier
    )


def _smooth_step(
    problem: Problem, iterate: Iterate, setting: Setting, barrier: RegularizerBarrier
) -> Iterate:
    pairs, _, damping = iterate.memory
    damped = damping.apply(problem, iterate.u, setting.typical_curvature)
    curvature, added = damped.curvature, damped.added
    solve = setting.factor(
        curvature, problem.pad(barrier.diagonal) + added, _free(problem, barrier), barrier.coupling
    )

    def model_error(move: Array) -> Array:
        # Barriers must outlast the error of the loss's quadratic model. That of a ball weighs
        # little, so it must stay wider if it is the only one.
        return problem.mean(curvature * move * move) * (_MODEL_ERROR if barrier.kinked else 1)

    duals = problem.loss.phi_prime(iterate.u)
    linear = problem.linearized(curvature)
    direction, changes, turn, primal, dual = _predict_and_correct(
        linear, setting, barrier, solve, lambda _: duals, lambda *_: {}, model_error
    )
    # The duals of a smooth loss are phi'(u), so x and the multipliers take one step length.
    longest = jnp.minimum(primal, dual)
    rest = barrier.second_derivative(problem.theta(direction.step))
    new, length = damped_step(problem, iterate, setting, damped, direction, rest, longest)
    groups: Any = barrier.groups
    directions = groups and groups.turned(length * turn)
    memory = _Memory(advance(pairs, changes, length, length), directions, new.memory)
    return new._replace(memory=memory, is_moving=new.is_moving & (not barrier.kinked))


def _kinked_step(
    problem: Problem, iterate: Iterate, setting: Setting, barrier: RegularizerBarrier
) -> Iterate:
    pairs = iterate.memory.pairs
    # The d or so rows on a kink need outweigh only the ridge, and that by no more than this.
    ridge = problem.relative_ridge(barrier.terms.theta, barrier.terms.ridge)
    ridge += _LEAST_RIDGE * setting.typical_curvature
    softness = min(problem.d / problem.n, 1) * problem.eps**0.5 / ridge
    rows = EpigraphBarrier(problem.loss.lines(), iterate.u, pairs["rows"], softness=softness)
    solve = setting.factor(rows.curvature, problem.pad(barrier.diagonal), _free(problem, barrier))
    direction, changes, _, primal, dual = _predict_and_correct(
        problem,
        setting,
        barrier,
        solve,
        lambda targets: rows.slope(rows.respond(0, targets["rows"])),
        lambda move, targets: {"rows": rows.respond(move, targets["rows"])},
        lambda _: 0,
    )
    primal, dual = (jnp.where(setting.going, length, 0) for length in (primal, dual))
    duals = rows.slope(jax.tree.map(lambda change: dual * change, changes["rows"]))
    x = iterate.x + primal * direction.step
    memory = iterate.memory._replace(pairs=advance(pairs, changes, primal, dual))
    return Iterate(x, problem.loss_inputs(x), duals, memory, jnp.zeros_like(iterate.is_moving))


def _free(problem: Problem, barrier: RegularizerBarrier) -> Array:
    return problem.pad(jnp.logical_not(barrier.pinned), True)


def _predict_and_correct(
    problem: Problem,
    setting: Setting,
    barrier: RegularizerBarrier,
    solve: Solve,
    duals: Callable[[Any], Array],
    respond: Callable[[Array, Any], Families],
    model_error: Callable[[Array], Any],
) -> _Corrected:
    """Aim the products of slacks and multipliers at zero, then at what that step showed feasible.

    For these targets, `duals` gives the rows' duals, and `respond` the changes in the rows' pairs.
    """
    pairs, border = barrier.pairs, problem.pad(barrier.terms.border)
    solve_both = bordered(solve, border, barrier.terms.corner)

    def aim(targets: dict[str, Any]) -> tuple[Direction, Families, Any]:
        gradient, rhs = barrier.residuals(targets)
        downhill = -problem.loss_gradient(duals(targets)) - problem.pad(gradient)
        step, rise = solve_both(downhill, rhs)
        move = problem.input_step(step)
        changes, turn = barrier.respond(problem.theta(step), rise, targets)
        assumed = jnp.sum((downhill - matmul(rise, border)) * step)
        return Direction(step, move, assumed), changes | respond(move, targets), turn

    predictor, changes, _ = aim({name: (0,) * len(family.slack) for name, family in pairs.items()})
    floor = _FINAL_BARRIER * allowance(problem, setting.objective, setting.tol)
    floor += model_error(predictor.move)
    direction, changes, turn = aim(centring_targets(problem, pairs, changes, floor))
    primal, dual = (_TO_BOUNDARY * r for r in room(pairs, changes, 1 / _TO_BOUNDARY))
    primal = jnp.minimum(primal, barrier.terms.longest_step(problem.theta(direction.step)))
    return _Corrected(direction, changes, turn, primal, dual)
