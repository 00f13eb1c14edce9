"""A dual point for features with so little penalty that the gradient's rounding spoils the gap.

An unpenalised feature needs Aᵀ(w s) = 0 exactly, which rounded dual variables s never give. So the
proof uses nearby ones that do. Let c be the distance that each entry of s may move, t the error to
remove, and z the solution of Aᵀ diag(w c) A z = t. Then (1 - η)(s + c Az) has no error, and is
feasible if η >= max |Az|. Nearly collinear columns make z large, and then nothing is proved.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.control import loop, select
from jaxerm._core.tolerances import (
    LEAST_ENTRY,
    NULL_UNITS,
    PROBE_MARGIN,
    PROBES,
    RANK_PROBES,
    RESOLVED,
)
from jaxerm._problem.certificate import Dual, Primal, bound_by_entries, gradient_with_error
from jaxerm._problem.conditioning import normal_probes
from jaxerm._problem.linear_solvers import Solve
from jaxerm._problem.problem import Problem

_MOST_ROUNDS = 12
_NEGLIGIBLE_POWER = 0.75
"""A dual variable is tiny below ε to this power, relative to the root mean square of all."""
_DAMPING = 8
"""The correction ignores directions that the rows see by less than this many times their error."""
_BUDGET = 1 / 16
"""The share of the allowance that a feature's regularizer may spend on rounding."""


class _Attempts(NamedTuple):
    gap: Array
    made: Array


def corrected_bound(
    problem: Problem, primal: Primal, duals: Array, gap: Array, allowed: Array
) -> Array:
    """Return the lesser of `gap` and the gap of the corrected dual point.

    If that is more than is `allowed`, the tiny dual variables are dropped for a second try. A third
    counts columns as collinear if they cancel to the rounding of a float32 X.
    """
    duals = problem.dual_feasible(duals)
    least = problem.eps**_NEGLIGIBLE_POWER * jnp.sqrt(problem.mean(duals * duals))

    data_eps = problem.design.form.data_eps
    attempts = 2 + (data_eps > problem.eps)

    def attempt(state: _Attempts) -> _Attempts:
        kept = jnp.where(jnp.abs(duals) >= (state.made == 1) * least, duals, 0)
        kept = problem.loss._dual_feasible(kept, problem.sign, None)
        blur = (state.made == 2).astype(gap.dtype) * (NULL_UNITS * data_eps)
        found = _corrected_gap(problem, primal, kept, _BUDGET * allowed, blur)
        return _Attempts(jnp.fmin(found, state.gap), state.made + 1)

    def going(state: _Attempts) -> Array:
        return (state.made == 0) | ((state.made < attempts) & (state.gap > allowed))

    return loop(going, attempt, _Attempts(gap, jnp.int32(0))).gap


def _corrected_gap(
    problem: Problem, primal: Primal, duals: Array, budget: Array, blur: Array
) -> Array:
    """Correct the dual point for the features whose rounding would cost more than `budget`.

    `blur` is the relative error of the entries of X, within which columns count as collinear.
    """
    theta, typical = problem.theta(primal.x), jnp.sqrt(problem.average(duals * duals))
    low, high = (jnp.asarray(end, duals.dtype) for end in problem.loss.slope_range())
    room = jnp.minimum(jnp.minimum(duals - low, high - duals), typical)
    room = jnp.maximum(jnp.abs(duals), room)
    rows = problem.weights * room

    gradient, error = gradient_with_error(problem, duals)
    v, rounding = -problem.theta(gradient), problem.theta(error)
    wanted, reach = problem.model.subgradient(theta, v, rounding), rounding
    if problem.loss._shift_invariant:  # What is taken off one output's gradient goes to the others.
        each = (jnp.abs(v - wanted) + rounding).reshape(*problem.design.outputs, -1)
        reach = 2 * jnp.tile(each.sum(0), len(each))
        wanted = problem.model.subgradient(theta, v, reach)
    miss = -gradient - problem.pad(wanted)
    objective = problem.objective(primal.x, primal.u)
    doubt = problem.theta(jnp.abs(miss) + error)
    doubt *= jnp.logical_not(problem.model.absorbs(theta, v, reach))
    costly = problem.model.costly(doubt, objective, budget)
    problem, whole = problem.linearized(rows), problem
    norms = problem.design.column_norms(rows)
    corrected = problem.pad(costly, True) & (norms > 0)
    # The softmax's dual variables add up to zero in each row, and so do the outputs' gradients.
    implied = problem.redundant(problem.pad(costly, True))
    corrected &= jnp.logical_not(implied)
    solve = problem.factor(rows, jnp.square(_DAMPING * blur * norms), corrected)

    def effects(rhs: Array) -> tuple[Array, Array]:
        """Return the relative change of each dual, and the change of the gradient."""
        moves = problem.design.matvec(solve(rhs))
        return jnp.where(rows > 0, jnp.abs(moves), 0).max(), problem.design.rmatvec(rows * moves)

    sides = jnp.concatenate([miss[None], error * normal_probes(PROBES, norms)])
    share, leak = (PROBE_MARGIN * jnp.abs(each).sum(0) for each in jax.vmap(effects)(sides))
    rank = functools.partial(_rank, problem, rows, norms, solve, blur)
    independent, collinear = jax.vmap(rank)(corrected * normal_probes(RANK_PROBES, norms))

    kept, corrected = 1 - share, problem.theta(corrected)
    ends = (problem.loss.nearest_slope(kept * duals + side * share * room) for side in (-1, 1))
    v, rounding = jnp.where(corrected, wanted, v), rounding + problem.theta(leak)
    rounding *= ~corrected
    if problem.loss._shift_invariant:
        v, rounding = _implied_by_others(problem, problem.theta(implied), v, rounding)
    gap = bound_by_entries(whole, primal, Dual(tuple(ends), kept * v, rounding))
    # Along a null direction of X, no dual point can match the regularizer's subgradient.
    gap += jnp.where(independent.all(), 0, jnp.sum(corrected * jnp.abs(wanted * theta)))
    return jnp.where((independent | collinear).all() & (share < 1 / 2), gap, jnp.inf)


def _implied_by_others(
    problem: Problem, implied: Array, v: Array, rounding: Array
) -> tuple[Array, Array]:
    """Give these entries of v what makes the outputs add up to zero, with its rounding."""
    (K,) = problem.design.outputs
    others, errors = (jnp.where(implied, 0, a).reshape(K, -1) for a in (v, rounding))
    errors = errors.sum(0) + K * problem.eps * jnp.abs(others).sum(0)
    return select(implied, (jnp.tile(-others.sum(0), K), jnp.tile(errors, K)), (v, rounding))


class _Unresolved(NamedTuple):
    direction: Array
    seen: Array
    """The size of its scores, before the last round."""
    rounds: Array


def _rank(
    problem: Problem, rows: Array, norms: Array, solve: Solve, blur: Array, probe: Array
) -> tuple[Array, Array]:
    """Tell whether the columns are independent, and if not, whether they are exactly collinear.

    Each round strips a direction of what `solve` resolves. If anything is left, the rows must see
    none of it. Float32 cannot tell that from columns that differ in their last digits.
    """

    def verdicts(state: _Unresolved) -> tuple[Array, Array]:
        sizes = jnp.abs(norms * state.direction)
        if (smallest := problem.design.column_min) is None:
            return norm(sizes) <= RESOLVED, jnp.bool_(False)
        blind = (smallest < LEAST_ENTRY * problem.design.column_max) & (sizes > RESOLVED**2)
        unseen = state.seen <= NULL_UNITS * problem.eps * sizes.sum()
        return norm(sizes) <= RESOLVED, unseen & ~blind.any()

    def strip(state: _Unresolved) -> _Unresolved:
        scores = problem.design.matvec(state.direction)
        rest = state.direction - solve(problem.design.rmatvec(rows * scores))
        if problem.design.form.data_eps > problem.eps:
            scores = jnp.abs(scores) - blur * problem.design.abs_matvec(state.direction)
            scores = jnp.maximum(scores, 0)
        return _Unresolved(rest, norm((jnp.sqrt(rows) * scores).ravel()), state.rounds + 1)

    def going(state: _Unresolved) -> Array:
        return ~jnp.logical_or(*verdicts(state)) & (state.rounds < _MOST_ROUNDS)

    start = _Unresolved(divide(probe, norms), jnp.full_like(norms[0], jnp.inf), jnp.int32(0))
    return verdicts(loop(going, strip, start))
