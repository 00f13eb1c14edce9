"""Solving on the few columns that a sparse solution needs, with sizes fixed at compile time."""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.control import any_member, loop, select, vary_together, when_any
from jaxerm._core.module import static
from jaxerm._problem.gap import measure
from jaxerm._problem.linear_solvers import Cholesky
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Solver, Stop

_NEWCOMERS = 32
"""A set has room for so many entering columns, beside a quarter more than are in use."""
_ROUND_GAIN = 1e-3
"""A round ends at this share of the gap that it began with, as its columns may be too few."""
_AIM = 0.5
"""The last round ends at this share of `tol`."""
_PATIENCE = 3
"""How many rounds in a row may fail to halve the gap."""


class _Pair(NamedTuple):
    x: Array
    duals: Array


class _Round(NamedTuple):
    pair: _Pair
    best: Incumbent
    idle: Array
    going: Array


class WorkingSet(Solver):
    """Another solver on the columns in use, and on those that most violate the KKT conditions.

    A round is one product with all of X, which gives the gap of the whole problem and ranks the
    columns, and then a run of `inner` on a dense copy of the best. It counts as one step.

    Attributes:
        inner: The solver of each round, which must return its dual variables.
        capacities: The sizes of the sets, rising. A support that outgrows them gets all of X.
        pooled: Whether the members of a `vmap` share one design, and so one copy of its columns.
    """

    inner: Solver = static()
    capacities: tuple[int, ...] = static()
    pooled: bool = static(default=False)

    default_steps: ClassVar[int] = 24

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        def turn(state: _Round) -> _Round:
            x, duals = state.pair
            objective, gap, dual = measure(problem, x, problem.loss_inputs(x), duals)
            best = state.best.offer(x, objective, gap, duals, steps=0)
            best = select(state.going, best, state.best)
            idle = jnp.where(best.gap < state.best.gap / 2, 0, state.idle + 1)
            going = state.going & stop.going(problem, best) & (idle <= _PATIENCE)
            tol = jnp.fmax(_AIM * stop.tol, _ROUND_GAIN * gap / problem.objective_size(objective))
            enough = Stop(tol, jnp.where(going, jnp.int32(self.inner.default_steps), 0), 1)

            def improve(pair: _Pair) -> _Pair:
                return select(going, self._run_inner(problem, x, dual.v, enough), pair)

            best = best._replace(steps=best.steps + going)
            return _Round(when_any(going, improve, state.pair), best, idle, going)

        duals = problem.loss.phi_prime(problem.loss_inputs(progress.x))
        pair = _Pair(progress.x, jnp.broadcast_to(duals, problem.design.scores_shape))
        start = _Round(pair, progress._replace(duals=pair.duals), jnp.int32(0), jnp.bool_(True))
        return loop(lambda state: any_member(state.going), turn, start).best

    def _run_inner(self, problem: Problem, x: Array, v: Array, stop: Stop) -> _Pair:
        def on_all(part: Problem, x: Array) -> _Pair:
            found = self.inner.solve(part, Incumbent.at(x), stop)
            return _Pair(found.x, found.duals)

        def on_some(capacity: int, x: Array) -> _Pair:
            part, places = problem.on_columns(lax.top_k(violation, capacity)[1])
            new, duals = on_all(part.replace(linear_solver=Cholesky()), x[places])
            return _Pair(x.at[places].set(new, unique_indices=True), duals)

        if not self.capacities:
            return on_all(problem, x)
        violation = jnp.where(stop.max_steps > 0, violation_by_column(problem, x, v), 0)
        violation = _largest_in_batch(violation) if self.pooled else violation
        used = jnp.sum(violation == jnp.inf, dtype=jnp.int32)
        needed = jnp.minimum(
            jnp.sum(violation >= 1, dtype=jnp.int32), used + used // 4 + _NEWCOMERS
        )
        size = _largest_in_batches(jnp.sum(needed > np.array(self.capacities, np.int32)))
        branches = [functools.partial(on_some, capacity) for capacity in self.capacities]
        return lax.switch(
            size, [*branches, functools.partial(on_all, problem)], vary_together(x, v)
        )


def violation_by_column(problem: Problem, x: Array, v: Array) -> Array:
    """Rank the columns: infinite for one in use, and from 1 on for one that would enter."""
    theta = problem.theta(x)
    violation = jnp.nan_to_num(problem.regularizer._kkt_violation(theta, v))
    violation = jnp.where(theta != 0, jnp.inf, violation)
    return violation.reshape(math.prod(problem.design.outputs), -1).max(0)


@jax.custom_batching.custom_vmap
def _largest_in_batch(values: Array) -> Array:
    """Return the values, or their maximum over the innermost `vmap`."""
    return values


@_largest_in_batch.def_vmap
def _pool_one(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return values.max(0), False


@jax.custom_batching.custom_vmap
def _largest_in_batches(values: Array) -> Array:
    """Do the same over every `vmap`, so that a `switch` on the result runs one branch."""
    return values


@_largest_in_batches.def_vmap
def _pool_all(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return _largest_in_batches(values.max(0)), False
