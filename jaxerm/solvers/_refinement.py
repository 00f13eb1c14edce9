"""Newton steps on the active set, which turn a near solution into an exact one."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.control import loop, select
from jaxerm._core.tolerances import PROBES
from jaxerm._problem.active_set import ActiveSet, Point, contains, identify
from jaxerm._problem.conditioning import (
    condition,
    derivative_error,
    normal_probes,
    ridge_gradient,
    strength_error,
    unknown_sizes,
)
from jaxerm._problem.convergence import allowance
from jaxerm._problem.gap import measure
from jaxerm._problem.kkt import approximate_inverse, kink_residual, newton_step, residual
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Stop

_MOST_STEPS, _MOST_SMOOTH_STEPS = 10, 30
_RELEASE = 64
"""If too many rows are on kinks, their duals move this many times their range, to free one."""
_FINEST_HALVING = 1 / 128
_STILL_UNITS = 64
"""A step of this many ε moves nothing."""


class Refined(NamedTuple):
    best: Incumbent
    active: ActiveSet
    point: Point
    identified: Array
    """Whether the active set is the point's own."""
    settled: Array
    """Whether, besides, the point solves the KKT system of the active set."""
    error: Any = None
    """The relative error that rounding may leave in a derivative there, if it was estimated."""
    is_separable: Any = None
    """Whether the objective falls for ever, if that was looked into."""


class _Pair(NamedTuple):
    x: Array
    duals: Array
    multipliers: Array


class _State(NamedTuple):
    kept: Refined
    active: ActiveSet
    point: Point
    duals: Array
    whole: Array
    cut: Array
    """How many steps were taken whole, and how many were cut short."""


def refine(problem: Problem, start: Incumbent, stop: Stop, changes: Any = _MOST_STEPS) -> Refined:
    """Alternate between solving on the active set and reading it again.

    This is a semismooth Newton method. It need not descend, so its points are kept only when they
    are certified as converged, or at least as well as the start. It counts as one step. For a
    loss with kinks, `changes` limits how often the active set may change.
    """

    def improve(state: _State) -> _State:
        step, duals = newton_step(problem, state.active, state.point)
        point = jax.tree.map(jnp.add, state.point, step)
        x = problem.feasible(point.x)
        objective, gap, _ = measure(problem, x, problem.loss_inputs(x), duals)
        found = start._replace(x=x, objective=objective, gap=gap, duals=duals).record(objective)
        reached = _Pair(point.x, duals, point.constraint_multipliers)
        if not problem.loss.smooth:
            reached, same = _until_change(problem, state, step, reached)
        active, following = identify(problem, *reached)
        if problem.loss.smooth:
            same = active.same_as(state.active)
        small = _is_small(problem, step.x, x)
        # A point that leaves its active set has tiny entries where zeros belong.
        good = stop.met(problem, found) & same
        good |= state.kept.best.improves(gap) & (same | ~state.kept.identified)
        kept = select(good, Refined(found, state.active, point, same, same & small), state.kept)
        whole = same | problem.loss.smooth
        return _State(
            kept, active, following, reached.duals, state.whole + whole, state.cut + ~whole
        )

    def going(state: _State) -> Array:
        return ~state.kept.settled & (state.whole < _MOST_STEPS) & (state.cut < changes)

    active, point = identify(problem, start.x, start.duals)
    # Should no round succeed, the start still gets its zeros if the certificate can spare them.
    cleaned = start.moved_to(problem, problem.feasible(point.x))
    cleaned, no = select(stop.met(problem, cleaned), cleaned, start), jnp.bool_(False)
    first, none = Refined(cleaned, active, point, no, no), jnp.int32(0)
    return loop(going, improve, _State(first, active, point, start.duals, none, none)).kept


def refine_and_probe(problem: Problem, start: Incumbent, stop: Stop, changes: Any) -> Refined:
    """Do as `refine`, and estimate the error of a derivative at its point."""
    found = refine(problem, start, stop, changes)
    amplification, change = condition(problem, found.active, found.point)
    error = derivative_error(problem, found.point.x, amplification)
    if problem.loss.smooth:
        sizes = unknown_sizes(problem, found.active, found.point)
        error += strength_error(problem, found.point, sizes, amplification)
    return found._replace(error=jnp.maximum(error, change))


class _Smooth(NamedTuple):
    kept: Point
    objective: Array
    settled: Array
    trial: Point
    amplification: Array
    strength_error: Array
    steps: Array


def refine_smooth(problem: Problem, start: Incumbent, stop: Stop, changes: Any) -> Refined:
    """Do as `refine_and_probe` where there is no active set to find, nor a gap needed to judge by.

    A point is kept unless the objective rose by more than rounding. Probes share a step's factor.
    """

    def improve(state: _Smooth) -> _Smooth:
        at = state.trial
        inverse, sizes = (
            approximate_inverse(problem, active, at),
            unknown_sizes(problem, active, at),
        )
        downhill = -residual(problem, active, at).x
        sides = jnp.vstack(
            [downhill, ridge_gradient(problem, at)[1], sizes * normal_probes(PROBES, sizes)]
        )
        steps = jax.vmap(lambda side: inverse(at._replace(x=side)).x)(sides)
        trial = at._replace(x=(x := at.x + steps[0]))
        objective = problem.objective(x, problem.loss_inputs(x))
        good = objective <= state.objective + allowance(problem, state.objective, stop.tol)
        small = _is_small(problem, steps[0], x)
        kept = select(good | small, (trial, objective), state[:2])
        amplification = norm(sizes * steps[2:]).max()
        error = strength_error(problem, at, sizes, amplification, steps[1])
        return _Smooth(*kept, small, trial, amplification, error, state.steps + 1)

    active, point = identify(problem, start.x, start.duals)
    objective = problem.objective(start.x, problem.loss_inputs(start.x))
    first = _Smooth(point, objective, jnp.bool_(False), point, objective, objective, jnp.int32(0))
    most = jnp.minimum(changes, _MOST_SMOOTH_STEPS)
    end = loop(lambda state: ~state.settled & (state.steps < most), improve, first)
    duals = problem.loss.phi_prime(problem.loss_inputs(end.kept.x))
    best = start._replace(x=end.kept.x, objective=end.objective, duals=duals)
    error = derivative_error(problem, end.kept.x, end.amplification) + end.strength_error
    return Refined(best, active, end.kept, jnp.bool_(True), end.settled, error)


def _is_small(problem: Problem, step: Array, x: Array) -> Array:
    """Tell whether a Newton step was so short that the next would be lost in rounding."""
    loss = problem.loss
    # A solution of zero has no size of its own, so the loss's inputs lend theirs.
    inputs = problem.mean(jnp.square(problem.shift)) + (loss._classifies or loss._by_row)
    still = (_STILL_UNITS * problem.eps) ** 2 * inputs
    return problem.squared_size(step) <= problem.eps * problem.squared_size(x) + still


def _until_change(problem: Problem, state: _State, step: Point, end: _Pair) -> tuple[_Pair, Array]:
    """Follow a step to just past the first change of active set; also tell whether there is none.

    Rows on kinks are so many constraints on few unknowns that a whole step on a wrong active set
    may land anywhere. Changing one at a time is the path search of Ralph (1994).
    """
    off = kink_residual(problem, state.active, state.point.x, step.x)
    # The duals can move along that residual without moving x, until one row leaves its kink.
    span = problem.loss.lines()[-1][0] - problem.loss.lines()[0][0]
    end = end._replace(duals=end.duals + _RELEASE * span * divide(off, norm(off)))
    start = _Pair(state.point.x, state.duals, state.point.constraint_multipliers)

    def along(halvings: Array) -> _Pair:
        return jax.tree.map(lambda a, b: b + (1 - 2**-halvings) * (a - b), start, end)

    def narrow(bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        past, trial, before = bracket
        inside = contains(problem, state.active, *along(trial))
        past, before = jnp.where(inside, past, trial), jnp.where(inside, trial, before)
        return past, (past + before) / 2, before

    zero = jnp.zeros_like(problem.baseline)
    bracket = zero, zero, zero - math.log2(problem.eps)
    past, _, before = loop(
        lambda bracket: bracket[2] - bracket[0] > _FINEST_HALVING, narrow, bracket
    )
    # With rows about to leave their kinks, rounding changes the set for ever but moves nothing.
    still = norm(problem.scale * step.x) <= _STILL_UNITS * problem.eps * norm(problem.scale * end.x)
    still &= jnp.abs(end.duals - start.duals).max() <= problem.eps ** (1 / 3) * span
    return along(past), (before == 0) | still
