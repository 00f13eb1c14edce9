"""Newton steps on the active set, which turn a near solution into an exact one."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.control import loop, only_if, select
from jaxerm._core.module import static
from jaxerm._problem.active_set import ActiveSet, Point, contains, identify
from jaxerm._problem.certificate import certify
from jaxerm._problem.kkt import kink_residual, newton_step
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Solver, Stop

_MOST_STEPS = 10
_TIGHTER = 64
"""The active set shows only at a gap this many times below the one that counts as converged."""
_RELEASE = 64
"""How far, in ranges of the loss's slope, to move slopes that must let a row go."""
_FINEST_HALVING = 1 / 128
_STILL_UNITS = 64
"""A step of this many ε moves nothing."""


class Crossover(Solver):
    """Newton steps on the active set, which make zeros and kinks exact."""

    methods: tuple[Solver, ...] = static()
    """What comes first, each only if those before it fall short. They must keep their slopes."""

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        tight = stop._replace(tol=stop.tol / _TIGHTER)
        best = self.methods[0].solve(problem, progress, tight)
        for method in self.methods[1:]:
            run = functools.partial(method.solve, problem, stop=tight)
            best = only_if(tight.going(problem, best), run, best)
        moved = (best.steps > 0) | problem.theta(best.x).any()
        return only_if(
            moved & (best.steps < stop.max_steps),
            lambda best: refine(problem.accurate(), best, stop).best,
            best,
        )


class Refined(NamedTuple):
    best: Incumbent
    active: ActiveSet
    point: Point
    identified: Array
    """Whether the active set is the point's own."""
    settled: Array
    """Whether, besides, the point solves the KKT system of the active set."""


class _Pair(NamedTuple):
    x: Array
    slopes: Array
    multipliers: Array


class _State(NamedTuple):
    kept: Refined
    active: ActiveSet
    point: Point
    slopes: Array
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
        step, slopes = newton_step(problem, state.active, state.point)
        point = jax.tree.map(jnp.add, state.point, step)
        x = problem.feasible(point.x)
        objective, gap = certify(problem, x, problem.loss_inputs(x), slopes)
        found = start._replace(x=x, objective=objective, gap=gap, slopes=slopes).record(objective)
        reached = _Pair(point.x, slopes, point.constraint_multipliers)
        if not problem.loss.smooth:
            reached, same = _until_change(problem, state, step, reached)
        active, following = identify(problem, *reached)
        if problem.loss.smooth:
            same = active.same_as(state.active)
        small = norm(problem.scale * step.x) <= math.sqrt(problem.eps) * norm(problem.scale * x)
        # A point that leaves its active set has tiny entries where zeros belong.
        good = stop.met(problem, found) & same
        good |= state.kept.best.improves(gap) & (same | ~state.kept.identified)
        kept = select(good, Refined(found, state.active, point, same, same & small), state.kept)
        whole = same | problem.loss.smooth
        return _State(
            kept, active, following, reached.slopes, state.whole + whole, state.cut + ~whole
        )

    def going(state: _State) -> Array:
        return ~state.kept.settled & (state.whole < _MOST_STEPS) & (state.cut < changes)

    active, point = identify(problem, start.x, start.slopes)
    # Should no round succeed, the start still gets its zeros if the certificate can spare them.
    cleaned = start.moved_to(problem, problem.feasible(point.x))
    cleaned, no = select(stop.met(problem, cleaned), cleaned, start), jnp.bool_(False)
    first, none = Refined(cleaned, active, point, no, no), jnp.int32(0)
    return loop(going, improve, _State(first, active, point, start.slopes, none, none)).kept


def _until_change(problem: Problem, state: _State, step: Point, end: _Pair) -> tuple[_Pair, Array]:
    """Follow a step to just past the first change of active set; also tell whether there is none.

    Rows on kinks are so many constraints on few unknowns that a whole step on a wrong active set
    may land anywhere. Changing one at a time is the path search of Ralph (1994).
    """
    off = kink_residual(problem, state.active, state.point.x, step.x)
    # The slopes can move along that residual without moving x, until one of the rows is let go.
    span = problem.loss.lines()[-1][0] - problem.loss.lines()[0][0]
    end = end._replace(slopes=end.slopes + _RELEASE * span * divide(off, norm(off)))
    start = _Pair(state.point.x, state.slopes, state.point.constraint_multipliers)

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
    still &= jnp.abs(end.slopes - start.slopes).max() <= problem.eps ** (1 / 3) * span
    return along(past), (before == 0) | still
