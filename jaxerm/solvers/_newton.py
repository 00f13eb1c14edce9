"""Newton's method: the loop that measures the gap and then steps, and the crossover at its end."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.control import any_member, loop, only_if, select, when_any
from jaxerm._problem.convergence import allowance
from jaxerm._problem.gap import measure
from jaxerm._problem.linear_solvers import Solve
from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import is_semismooth, terms_of
from jaxerm.solvers import _damped_step, _interior_point
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._damped_step import Iterate, Setting
from jaxerm.solvers._refinement import refine

_TIGHTER = 64
"""The active set shows only at a gap this many times below the one that counts as converged."""
_PATIENCE = 12
"""After this many steps without a gain, the solver is taken to have stalled at rounding."""
_GAP_GAIN, _MERIT_GAIN_UNITS = 0.9, 8
"""A step gains if it shrinks the gap by this factor, or the merit by this many ε."""


class Newton(Solver):
    """Newton's method on the optimality conditions, for every convex loss and built-in regularizer.

    A smooth problem gets damped steps with a line search. Kinks and constraints add primal-dual
    barriers, which makes it Mehrotra's interior-point method, and a crossover to the active set
    then makes zeros exact. A step costs O(nd min(n, d)), or products with X alone when both n and
    d exceed 4096.
    """

    default_steps: ClassVar[int] = 200

    def check(self, loss: Loss, regularizer: Regularizer) -> None:
        if not is_semismooth(regularizer):
            raise ValueError(
                f"Newton needs a regularizer with `terms`, and {type(regularizer).__name__} has "
                "none. Leave solver=None."
            )

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        terms = terms_of(problem.regularizer)
        # Rows on a loss's kink are put exactly there only if the user's dtype can show it.
        has_exact_kinks = problem.design.form.float64_results
        if terms and not terms.kinked and (problem.loss.smooth or not has_exact_kinks):
            return descend(problem, progress, stop)
        best = descend(problem, progress, stop._replace(tol=stop.tol / _TIGHTER))
        moved = (best.steps > 0) | problem.theta(best.x).any()
        return only_if(
            moved & (best.steps < stop.max_steps),
            lambda best: refine(problem.accurate(), best, stop).best,
            best,
        )


def has_barriers(problem: Problem) -> bool:
    """Tell whether the problem has kinks or constraints."""
    terms = terms_of(problem.regularizer)
    return not problem.loss.smooth or terms is None or terms.kinked or bool(terms.limits)


class _State(NamedTuple):
    iterate: Iterate
    best: Incumbent
    typical_curvature: Array
    lowest: Array
    """The record low of the merit, which is the objective plus the barriers' own gap."""
    idle: Array
    first: Array
    going: Array


def descend(problem: Problem, start: Incumbent, stop: Stop) -> Incumbent:
    """Take Newton's steps. Each turn measures a point and then steps, so each is compiled once."""
    problem, barriers = problem.accurate(), has_barriers(problem)
    rule: Any = _interior_point if barriers else _damped_step
    constant = problem.loss.quadratic and problem.linear_solver.forms_gram
    gram = problem.design.gram(problem.weights) if constant else None

    def factor(curvature: Array, diagonal: Array, free: Any, coupling: Any = None) -> Solve:
        known = None if gram is None else problem.average(curvature) * gram
        return problem.factor(problem.weights * curvature, diagonal, free, known, coupling)

    def turn(state: _State) -> _State:
        iterate = state.iterate
        x = problem.feasible(iterate.x)
        u = iterate.u if x is iterate.x else problem.loss_inputs(x)
        objective, gap, _ = measure(problem, x, u, iterate.duals)
        # Between gaps at the level of rounding, the later point is the better one.
        rounding = gap <= allowance(problem, objective, 0)
        best = state.best._replace(gap=jnp.where(rounding, jnp.inf, state.best.gap))
        curvature = jnp.where(
            (best.improves(gap) & state.going) | state.first,
            problem.typical_curvature(objective, iterate.duals),
            state.typical_curvature,
        )
        best = best.offer(x, objective, gap, iterate.duals, steps=jnp.where(state.first, 0, 1))
        best, merit = select(state.going, best, state.best), objective
        if barriers:
            memory, own_gap = rule.review(problem, iterate._replace(x=x), state.first, best)
            iterate, merit = iterate._replace(memory=memory), objective + own_gap

        gained = gap < _GAP_GAIN * state.best.gap
        gained |= merit < state.lowest - _MERIT_GAIN_UNITS * problem.eps * objective
        idle = jnp.where(gained, 0, state.idle + 1)
        going = stop.going(problem, best) | (iterate.is_moving & gained & (gap > 0))
        going &= state.going & (best.steps < stop.max_steps) & (idle < _PATIENCE)
        setting = Setting(factor, curvature, best.objective, stop.tol, going)
        iterate = when_any(going, lambda now: rule.step(problem, now, setting), iterate)
        lowest = jnp.fmin(merit, state.lowest)
        return _State(iterate, best, curvature, lowest, idle, jnp.bool_(False), going)

    x, one, yes = start.x, jnp.ones_like(start.gap), jnp.bool_(True)
    u = problem.loss_inputs(x)
    iterate = Iterate(x, u, problem.loss.phi_prime(u), rule.blank_memory(problem, x, u), ~yes)
    best = Incumbent.at(x)._replace(steps=start.steps, history=start.history, duals=iterate.duals)
    first = _State(iterate, best, one, one * jnp.inf, jnp.int32(0), yes, yes)
    # One condition for the batch spares `vmap` a copy of the state in each turn.
    return loop(lambda state: any_member(state.going), turn, first).best
