"""Newton's method, which becomes Mehrotra's interior-point method where there are inequalities."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._numerics import (
    any_member,
    divide,
    loop,
    matmul,
    only_if,
    select,
    times,
    vary_together,
    when_any,
)
from jaxerm._problem.limits import Limits
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import bordered, factor, method
from jaxerm.solvers._barrier import Envelope, Pairs, Walls, has_kinks
from jaxerm.solvers._base import Progress, Solver, Stop
from jaxerm.solvers._centring import advance, centring_targets, mean_product, room, starting_pairs
from jaxerm.solvers._line_search import line_search
from jaxerm.solvers._multipliers import close_in, suits
from jaxerm.solvers._polish import polish

_TO_BOUNDARY = 0.99
_PATIENCE = 12
"""Steps without progress after which rounding is taken to have won."""


class Newton(Solver):
    """Second-order steps for every convex loss and regularizer.

    A smooth problem gets damped Newton steps. Kinks and limits add primal-dual barriers, with
    Mehrotra's predictor and corrector, and a last step on the active set makes zeros exact.
    A step costs O(nd min(n, d)), or products with X alone when both n and d exceed 4096. On tall
    data, a loss with kinks first gets steps of cost O(nd + d³) by the method of multipliers.
    """

    default_steps: ClassVar[int] = 200

    def solve(self, problem: Problem, progress: Progress, stop: Stop) -> Progress:
        problem = problem.careful()
        # Vertices must be exact for zeros to be; in float64, so are kinks, for users to see.
        exact = has_kinks(problem.regularizer) or (problem.eps < 1e-10 and not problem.loss.smooth)
        tight = stop._replace(tol=stop.tol / 64) if exact else stop
        if suits(problem):
            found = close_in(problem, progress, tight)
            unfinished = tight.going(problem, found[0])
            progress, slopes = only_if(unfinished, lambda at: _resume(problem, at, tight), found)
        else:
            progress, slopes = descend(problem, progress, tight)
        if not exact:
            return progress
        return only_if(
            ((progress.steps > 0) | problem.theta(progress.x).any())
            & (progress.steps < stop.max_steps),
            lambda current: polish(problem, current, slopes, stop).progress,
            progress,
        )


def _resume(problem: Problem, found: tuple[Progress, Array], stop: Stop) -> tuple[Progress, Array]:
    """Continue from another method's point, with barriers wide enough to centre it."""
    old, old_slopes = found
    new, slopes = descend(problem, old._replace(gap=old.gap + old.objective / 100), stop)
    kept = old._replace(steps=new.steps, history=new.history), old_slopes
    return select(new.gap < old.gap, (new, slopes), kept)


class _Iterate(NamedTuple):
    x: Array
    u: Array
    slopes: Array
    pairs: dict[str, Pairs]
    caution: Array
    """Curvature added to every row, raised when the line search cuts steps short."""
    damping: Array
    """Curvature added to every coordinate, raised when rounding has taken some from the Hessian."""
    rough: Array
    """Whether the last step was so long that one more would gain many digits of θ."""


class _State(NamedTuple):
    iterate: _Iterate
    best: Progress
    best_slopes: Array
    lowest: Array
    """The record low of the objective plus the barrier's own gap."""
    idle: Array
    stuck: Array
    """Whether some step has gained nothing, so that the last digits of sums may matter."""
    first: Array
    going: Array


class _Direction(NamedTuple):
    step: Array
    move: Array
    changes: dict[str, Pairs]
    assumed: Array
    """The second derivative along the step, according to the factorisation."""


def descend(problem: Problem, progress: Progress, stop: Stop) -> tuple[Progress, Array]:
    """Take steps until the gap is small, returning the best point and the slopes that prove it.

    Each turn certifies a point and then, if need be, steps: so either is compiled only once.
    """
    constant = problem.loss.quadratic and method(*problem.design.shape) == "columns"
    gram = problem.design.gram(problem.weights) if constant else None

    def turn(state: _State) -> _State:
        iterate = state.iterate
        x, u = iterate.x, iterate.u
        if not problem.regularizer.separable:  # Iterates may stray outside a ball.
            x = problem.feasible(x)
            u = problem.arguments(x)
        objective, gap = problem.careful(state.stuck).certify(x, u, iterate.slopes)
        # Between gaps at the level of rounding, the later point is the better one.
        best = state.best._replace(
            gap=jnp.where(gap <= problem.allowance(objective, 0), jnp.inf, state.best.gap)
        )
        better = (best.improves(gap) & state.going) | state.first
        best_slopes = jnp.where(better, iterate.slopes, state.best_slopes)
        best = best.offer(x, objective, gap, jnp.where(state.first, 0, 1))
        best = select(state.going, best, state.best)

        def opened(_: dict[str, Pairs]) -> dict[str, Pairs]:
            return vary_together(starting_pairs(problem, x, iterate.u, objective, best.gap), gap)

        if iterate.pairs:
            pairs = when_any(state.first, opened, vary_together(iterate.pairs, gap))
            iterate = iterate._replace(pairs=pairs)
        merit = objective + mean_product(problem, iterate.pairs)
        gained = (gap < 0.9 * state.best.gap) | (merit < state.lowest - 8 * problem.eps * objective)
        idle = jnp.where(gained, 0, state.idle + 1)
        stuck = state.stuck | ~gained
        going = ~stop.met(problem, best) | (iterate.rough & gained & (gap > 0))
        going &= state.going & (best.steps < stop.max_steps) & (idle < _PATIENCE)

        def stepped(now: _Iterate) -> _Iterate:
            stiffness = problem.stiffness(best.objective, best_slopes)
            allowed = functools.partial(problem.allowance, best.objective)
            return _step(problem.careful(stuck), gram, now, stiffness, allowed, stop, going)

        iterate, lowest = when_any(going, stepped, iterate), jnp.fmin(merit, state.lowest)
        return _State(iterate, best, best_slopes, lowest, idle, stuck, state.first & False, going)

    x, zero, no = progress.x, jnp.zeros_like(progress.gap), jnp.bool_(False)
    u = problem.arguments(x)
    pairs = jax.eval_shape(starting_pairs, problem, x, u, zero, zero)
    pairs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), pairs)
    # Under a strong regularizer θ = 0 is within tolerance, but has lost the direction of θ.
    blank = ~problem.theta(x).any() & (problem.regularizer.terms().l1 is None)
    iterate = _Iterate(x, u, problem.loss.phi_prime(u), pairs, zero, zero, blank)
    start = _State(iterate, progress, jnp.zeros_like(u), zero + jnp.inf, jnp.int32(0), no, ~no, ~no)
    # One condition for the batch spares `vmap` a copy of the state in each turn. A member that has
    # finished keeps its `best`, and takes steps of length zero.
    end = loop(lambda state: any_member(state.going), turn, start)
    return end.best, end.best_slopes


def _step(
    problem: Problem,
    gram: Array | None,
    iterate: _Iterate,
    stiffness: Array,
    allowed: Any,
    stop: Stop,
    going: Array,
) -> _Iterate:
    loss, theta, u, pairs = problem.loss, problem.theta(iterate.x), iterate.u, iterate.pairs
    walls = Walls(Limits.of(problem.regularizer, theta), theta, pairs)
    rows = None
    if lines := loss.lines():
        # The d or so rows on a kink need outweigh only the ridge, and that by no more than this.
        ceiling = (problem.relative_ridge(theta, walls.ridge) + stiffness / 512) / problem.eps**0.5
        rows = Envelope(lines, u, pairs["rows"], softness=min(problem.d / problem.n, 1) / ceiling)
        curvature = rows.curvature
    else:
        curvature = loss.phi_second(u) + jnp.maximum(iterate.caution, problem.eps * stiffness)
    free = problem.pad(~walls.limits.pinned, True)
    sizes = problem.mean(curvature) * jnp.square(problem.scale)
    diagonal = problem.pad(walls.diagonal) + times(sizes, iterate.damping)
    border = problem.pad(walls.border)
    gram = None if gram is None else problem.mean(curvature) * gram
    solve = factor(problem.design, problem.weights * curvature, diagonal, free, gram)
    solve_both = bordered(solve, border, walls.corner)

    def direction(targets: dict[str, Any]) -> _Direction:
        slopes = loss.phi_prime(u) if rows is None else rows.slope(rows.respond(0, targets["rows"]))
        gradient, rhs = walls.residuals(targets)
        downhill = -problem.pull(slopes) - problem.pad(gradient)
        step, rise = solve_both(downhill, rhs)
        move = problem.push(step)
        changes = walls.respond(problem.theta(step), rise, targets)
        if rows is not None:
            changes["rows"] = rows.respond(move, targets["rows"])
        return _Direction(step, move, changes, jnp.sum((downhill - matmul(rise, border)) * step))

    step, move, changes, assumed = direction(
        {name: (0,) * len(p.slack) for name, p in pairs.items()}
    )
    longest: Any = 4.0
    dual_length: Any = None
    if pairs:
        floor = allowed(stop.tol) / 16
        if rows is None:
            # Barriers must outlast the error of the loss's quadratic model. That of a limit weighs
            # little, so it must stay wider if it is the only one.
            floor += problem.mean(curvature * move * move) / (32 if "size" in pairs else 1)
        step, move, changes, assumed = direction(centring_targets(problem, pairs, changes, floor))
        longest, dual_length = (_TO_BOUNDARY * r for r in room(pairs, changes, 1 / _TO_BOUNDARY))
        if rows is None:  # The slopes of a smooth loss are tied to x, so prices must keep in step.
            longest = jnp.minimum(longest, dual_length)
        longest = jnp.minimum(longest, walls.longest_step(problem.theta(step)))

    caution, damping = iterate.caution, iterate.damping
    longest = jnp.where(going, longest, 0)
    length, rough = longest, jnp.zeros_like(iterate.rough)
    if rows is None:
        slopes = loss.phi_prime(u) + curvature * move
        bend = problem.mean(curvature * move * move)
        rest = jnp.sum(walls.diagonal * problem.theta(step) * problem.theta(step))
        length = dual_length = line_search(problem, u, move, bend, rest, longest)
        cut = length < jnp.minimum(longest, 1) / 8
        caution = jnp.where(cut, jnp.maximum(8 * caution, stiffness / 1024), caution / 8)
        missing = divide(bend + rest - assumed, jnp.sum(sizes * step * step))
        damping += jnp.where((assumed > 0) & (bend + rest > 1.5 * assumed), 2 * missing, 0)
        if not has_kinks(problem.regularizer):
            rough = bend + rest > allowed(stop.tol**0.7)
    else:
        dual_length = jnp.where(going, dual_length, 0)
        slopes = rows.slope(jax.tree.map(lambda change: dual_length * change, changes["rows"]))
    pairs = advance(pairs, changes, length, dual_length)
    x = iterate.x + length * step
    return _Iterate(x, problem.arguments(x), slopes, pairs, caution, damping, rough)
