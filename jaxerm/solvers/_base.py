"""What every solver takes and returns."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.control import select
from jaxerm._core.module import Module
from jaxerm._designs import Design
from jaxerm._problem.convergence import allowance
from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer

_AIM = 0.9
"""Solvers stop at this share of the allowance, since the certificate rounds its own sums."""


class Incumbent(NamedTuple):
    """A solver's best point so far, and the work done.

    Attributes:
        x: The point.
        objective, gap: The solver's own estimates, by which it stops. A fit does not rely on them.
        steps: How many it has taken.
        history: The objective after each step, or None.
        duals: The dual variables that go with x, one for each row. None stands for phi'(u).
    """

    x: Array
    objective: Array
    gap: Array
    steps: Array
    history: Any
    duals: Any = None

    @classmethod
    def at(cls, x: Array, history_length: int | None = None) -> Self:
        """Start at a feasible point that has not been evaluated."""
        unknown = jnp.full((), jnp.inf, x.dtype)
        history = None if history_length is None else jnp.full(history_length, jnp.nan, x.dtype)
        return cls(x, unknown, unknown, jnp.int32(0), history)

    def improves(self, gap: Array) -> Array:
        return (gap <= self.gap) & jnp.isfinite(gap)

    def offer(
        self, x: Array, objective: Array, gap: Array, duals: Any = None, *, steps: Any = 1
    ) -> Self:
        """Count `steps`, and keep the new point if it has no larger gap."""
        new, old = (x, objective, gap, duals), (*self[:3], self.duals)
        x, best, gap, duals = select(self.improves(gap), new, old)
        return self._replace(x=x, objective=best, gap=gap, duals=duals).record(objective, steps)

    def moved_to(self, problem: Problem, x: Array) -> Self:
        """Move to a nearby feasible point, keeping the lower bound on the optimum."""
        objective = problem.objective(x, problem.loss_inputs(x))
        gap = jnp.maximum(self.gap + (objective - self.objective), 0)
        return self._replace(x=x, objective=objective, gap=gap)

    def record(self, objective: Array, steps: Any = 1) -> Self:
        """Count `steps` that led to this objective, keeping the best point."""
        steps = self.steps + steps
        history = None if self.history is None else self.history.at[steps].set(objective)
        return self._replace(steps=steps, history=history)


class Stop(NamedTuple):
    """When to stop."""

    tol: Array
    max_steps: Array
    min_steps: Any = None
    """How many steps to take from a start that meets `tol` already, unless it is exact."""

    def met(self, problem: Problem, best: Incumbent) -> Array:
        """Tell whether the estimated gap is small enough to stop."""
        allowed = _AIM * allowance(problem, best.objective, self.tol)
        return (best.gap <= allowed) & jnp.isfinite(allowed)

    def going(self, problem: Problem, best: Incumbent) -> Array:
        wanted = ~self.met(problem, best)
        if self.min_steps is not None:
            wanted |= (best.steps < self.min_steps) & (best.gap > 0)
        return wanted & (best.steps < self.max_steps)


class Solver(Module):
    """A method that improves a point until its duality gap is small."""

    default_steps: ClassVar[int]
    _may_hold_tracers: ClassVar[bool] = False
    """Whether a static field may close over traced numbers, which `custom_vmap` cannot take."""

    def check(self, loss: Loss, regularizer: Regularizer) -> None:
        """Raise `ValueError` if the method cannot take this pair."""

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        """Continue from `progress.x`."""
        raise NotImplementedError

    def _share(self, design: Design, weights: Array, regularizer: Regularizer) -> "Solver":
        """Return a solver that holds the work which all members on this design have in common."""
        return self
