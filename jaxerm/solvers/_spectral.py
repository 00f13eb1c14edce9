"""Quasi-Newton steps that share one Gram matrix, so that a batch costs two products a step."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._numerics import divide, loop, norm, only_if, select
from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.regularizers import Penalty, Regularizer
from jaxerm.solvers._base import Progress, Solver, Stop
from jaxerm.solvers._metric import Metric
from jaxerm.solvers._newton import Newton

_MOST_STEPS = 48
"""Beyond this, forming a member's own Hessian is the cheaper way to finish."""


class Spectral(Solver):
    """The default for many smooth problems on one design.

    Each step minimises a model whose Hessian is a multiple of the Gram matrix, plus the exact
    regularizer; the multiple is the curvature met along the last step (Barzilai and Borwein,
    1988). The Gram matrix is formed and diagonalised once for the whole batch. Members that it
    serves badly are finished by `Newton`.
    """

    default_steps: ClassVar[int] = Newton.default_steps + _MOST_STEPS

    @staticmethod
    def takes(loss: Loss, regularizer: Regularizer) -> bool:
        """Tell whether the pair has a model that is cheap to minimise."""
        return loss.smooth and (regularizer.isotropic or isinstance(regularizer, Penalty))

    def check(self, loss: Loss, regularizer: Regularizer) -> None:
        if not self.takes(loss, regularizer):
            raise ValueError(
                f"Spectral needs a smooth loss with a penalty or an L2Ball, but has "
                f"{type(loss).__name__} with {type(regularizer).__name__}. Leave solver=None."
            )

    def solve(self, problem: Problem, progress: Progress, stop: Stop) -> Progress:
        metric = Metric.build(problem.design, problem.weights, problem.regularizer.isotropic)
        return finish(problem, approach(problem, metric, progress, stop, own=True), stop)


def finish(problem: Problem, progress: Progress, stop: Stop) -> Progress:
    """Hand a member to Newton's method if it has not converged."""
    return only_if(
        stop.going(problem, progress), lambda start: Newton().solve(problem, start, stop), progress
    )


class _State(NamedTuple):
    trial: Array
    x: Array
    gradient: Array
    ceiling: Array
    """The objective that a trial must beat: it decays towards the latest value."""
    multiple: Array
    best: Progress
    trials: Array
    going: Array


def approach(
    problem: Problem, metric: Metric, progress: Progress, stop: Stop, *, own: bool
) -> Progress:
    """Take shared-metric steps until the gap is small or they stop paying.

    Only vectors of length d are carried, so a batch holds its n×batch arrays for one step alone.
    `own` says that the metric is the Gram matrix under the problem's own weights.
    """
    sparse = problem.regularizer.terms().l1 is not None

    def step(state: _State) -> _State:
        u = problem.arguments(state.trial)
        objective, gap, gradient = problem.certify_by_gradient(state.trial, u)
        first = state.trials == 0
        if sparse:  # A start from elsewhere may lack the zeros that a step would give it.
            gap = jnp.where(first & jnp.any(problem.theta(state.trial) != 0), objective, gap)
        best = state.best.offer(state.trial, objective, gap, jnp.where(first, 0, 1))

        moved = state.trial - state.x
        length = metric.squared_length(problem, moved)
        met = divide(jnp.sum(moved * (gradient - state.gradient)), length)
        accepted = objective <= state.ceiling * (1 + 16 * problem.eps)
        multiple = jnp.where(met > 0, met, state.multiple / 2)
        multiple = jnp.where(accepted, multiple, 4 * state.multiple)
        multiple = jnp.where(first, state.multiple, multiple)
        x, gradient = select(accepted, (state.trial, gradient), (state.x, state.gradient))
        ceiling = jnp.where(first, objective, (state.ceiling + objective) / 2)
        ceiling = jnp.where(accepted, ceiling, state.ceiling)

        wanted = stop.going(problem, best)
        trial = metric.minimise_model(problem, x, gradient, multiple, wanted)
        if own and problem.loss.quadratic:
            best = only_if(
                wanted & accepted,
                lambda best: _offer_nearby(problem, metric, best, x, objective, gradient, trial),
                best,
            )
            wanted = stop.going(problem, best)
        ahead, size = (norm(problem.scale * v) for v in (trial - x, x))
        # A small gap still leaves θ rough when the regularizer is strong, so steps must shrink too.
        rough = (ahead > jnp.sqrt(stop.tol) * size) & (gap < 0.9 * state.best.gap) & (gap > 0)
        going = (wanted | (rough & (best.steps < stop.max_steps))) & (state.trials < _MOST_STEPS)
        going &= first | (ahead > problem.eps * size)
        return _State(trial, x, gradient, ceiling, multiple, best, state.trials + 1, going)

    x, unknown = progress.x, jnp.full_like(problem.baseline, jnp.inf)
    multiple = problem.loss.phi_second(jnp.zeros_like(unknown))
    multiple = jnp.where(multiple > 0, multiple, 1)
    start = _State(x, x, 0 * x, unknown, multiple, progress, jnp.int32(0), jnp.bool_(True))
    if problem.loss.quadratic:  # The model is exact, and a batch shares its gradient at the start.
        u, moving = problem.arguments(x), progress.steps < stop.max_steps
        objective = problem.objective(x, u)
        gradient = problem.pull(problem.loss.phi_prime(u))
        trial = metric.minimise_model(problem, x, gradient, multiple, moving)
        if sparse:  # A step that is all rounding would only spoil zeros.
            gain = multiple * metric.squared_length(problem, trial - x)
            moving &= gain > (16 * problem.eps) ** 2 * objective
        trial = jnp.where(moving, trial, x)
        best, trials = progress.record(objective, 0), moving.astype(jnp.int32)
        start = _State(trial, x, gradient, objective, multiple, best, trials, start.going)
    return loop(lambda state: state.going, step, start).best


def _offer_nearby(
    problem: Problem,
    metric: Metric,
    best: Progress,
    x: Array,
    objective: Array,
    gradient: Array,
    trial: Array,
) -> Progress:
    """Certify a quadratic loss at `trial` from its objective and gradient at x, if x is near.

    The Gram matrix gives both exactly, but for its own rounding. Over a step this short, that is
    less than the rounding of a pass over X.
    """
    step, bend = trial - x, problem.loss.phi_second(jnp.zeros_like(objective))
    change = bend * metric.times(problem, step)
    before, after = (problem.regularizer.penalty(problem.theta(point)) for point in (x, trial))
    reached = objective + (jnp.sum((gradient + change / 2) * step) + (after - before))
    gap = problem.certify_by_moments(trial, reached, gradient + change, metric.centre)
    misfit = reached - after + problem.loss.phi_conjugate(jnp.zeros_like(objective))
    near = bend * jnp.square(64 * norm(problem.scale * step, 1)) < 2 * misfit
    return select(near & ~problem.design.uneven, best.offer(trial, reached, gap), best)
