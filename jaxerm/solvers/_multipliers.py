"""The method of multipliers, which turns a loss with kinks into a series of smooth problems."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.control import any_member, loop, select
from jaxerm._designs import Design
from jaxerm._problem.gap import measure
from jaxerm._problem.problem import Problem
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._augmented_lagrangian import AugmentedLagrangian, Smoothed
from jaxerm.solvers._base import Incumbent, Solver, Stop

_FIRST_TOL = 0.01
_INNER_SHARE = 0.05
"""A smooth problem is solved to this share of the gap that the last one left."""
_NARROWING = 1.5
"""The smoothing shrinks by this factor after each round, or grows by it after one that fails."""


class _Round(NamedTuple):
    x: Array
    lagrangian: AugmentedLagrangian
    tol: Array
    best: Incumbent
    going: Array


class Multipliers(Solver):
    """The method of multipliers (Hestenes, 1969; Powell, 1969), around a solver for smooth losses.

    Each round minimises the `AugmentedLagrangian` by `inner`, and then updates the multipliers.
    A round counts as one step.
    """

    inner: Solver

    default_steps: ClassVar[int] = 40

    def _share(self, design: Design, weights: Array, regularizer: Regularizer) -> Solver:
        return self.replace(inner=self.inner._share(design, weights, regularizer))

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        def turn(state: _Round) -> _Round:
            smoothing, shift = state.lagrangian.smoothing, state.lagrangian.shift
            loss = Smoothed(problem.loss, smoothing)
            smooth = problem.replace(loss=loss, shift=problem.shift - shift, entrywise=False)
            enough = Stop(state.tol, jnp.where(state.going, self.inner.default_steps, 0))
            found = self.inner.solve(smooth, Incumbent.at(state.x), enough)

            u = problem.loss_inputs(found.x)
            duals = loss.phi_prime(u + shift)
            objective, gap, _ = measure(problem, found.x, u, duals)
            best = select(state.going, state.best.offer(found.x, objective, gap, duals), state.best)
            narrowing = jnp.where(enough.met(smooth, found), _NARROWING, 1 / _NARROWING)
            tol = jnp.fmin(_INNER_SHARE * gap / problem.objective_size(objective), state.tol)
            going = state.going & stop.going(problem, best)
            return _Round(
                found.x, AugmentedLagrangian(smoothing / narrowing, duals), tol, best, going
            )

        lagrangian, best = AugmentedLagrangian.start(
            problem, progress, problem.loss_inputs(progress.x)
        )
        tol = jnp.full_like(best.objective, _FIRST_TOL)
        start = _Round(progress.x, lagrangian, tol, best, stop.going(problem, best))
        return loop(lambda state: any_member(state.going), turn, start).best
