"""Barzilai-Borwein steps that share one Gram matrix, so that a batch costs two products a step."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide
from jaxerm._core.control import loop, select
from jaxerm._designs import Design
from jaxerm._problem.gap import measure
from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import is_constraint, is_semismooth
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._metric import Metric

_NOISE_UNITS = 16
"""A change in the objective of this many ε is rounding."""
_BACKTRACK = 4
_GAP_GAIN = 0.9


class _State(NamedTuple):
    trial: Array
    x: Array
    gradient: Array
    ceiling: Array
    """The objective that a trial must beat: it decays towards the latest value."""
    multiple: Array
    best: Incumbent
    trials: Array
    going: Array


class Spectral(Solver):
    """The spectral projected gradient method, and the default for many smooth problems on one X.

    Each step minimises a model whose Hessian is a multiple of the Gram matrix, plus the exact
    regularizer. The multiple is the curvature met along the last step (Barzilai and Borwein,
    1988). The Gram matrix is formed and diagonalised once for the whole batch. A fit gives it 48
    steps, and then hands the member to `Newton`.
    """

    default_steps: ClassVar[int] = 248

    @staticmethod
    def takes(loss: Loss, regularizer: Regularizer) -> bool:
        """Tell whether the pair has a model that is cheap to minimise."""
        penalty = is_semismooth(regularizer) and not is_constraint(regularizer)
        return loss.smooth and (regularizer.isotropic or penalty)

    def check(self, loss: Loss, regularizer: Regularizer) -> None:
        if not self.takes(loss, regularizer):
            raise ValueError(
                f"Spectral needs a smooth loss with a penalty or an L2Ball, but has "
                f"{type(loss).__name__} with {type(regularizer).__name__}. Leave solver=None."
            )

    def _share(self, design: Design, weights: Array, regularizer: Regularizer) -> Solver:
        return _WithMetric(Metric.build(design, weights, regularizer))

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        shared = self._share(problem.design, problem.weights, problem.regularizer)
        return shared.solve(problem, progress, stop)


class _WithMetric(Solver):
    """It carries only vectors of length d, so a batch holds its scores for one step alone."""

    metric: Metric

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        metric, sparse = self.metric, problem.regularizer._zeroes

        def not_rounding(gain: Array, objective: Array) -> Any:
            """Tell whether a step gains more than rounding. A smaller one only spoils zeros."""
            return not sparse or gain > (_NOISE_UNITS * problem.eps) ** 2 * objective

        def step(state: _State) -> _State:
            u = problem.loss_inputs(state.trial)
            objective, gap, _ = measure(problem, state.trial, u)
            gradient = problem.loss_gradient(problem.loss.phi_prime(u))
            first = state.trials == 0
            if sparse:  # A start from elsewhere may lack the zeros that a step would give it.
                gap = jnp.where(first & jnp.any(problem.theta(state.trial) != 0), objective, gap)
            best = state.best.offer(state.trial, objective, gap, steps=jnp.where(first, 0, 1))

            moved = state.trial - state.x
            length = metric.squared_length(problem, moved)
            met = divide(jnp.sum(moved * (gradient - state.gradient)), length)
            accepted = objective <= state.ceiling * (1 + _NOISE_UNITS * problem.eps)
            multiple = jnp.where(met > 0, met, state.multiple / 2)
            multiple = jnp.where(accepted, multiple, _BACKTRACK * state.multiple)
            multiple = jnp.where(first, state.multiple, multiple)
            x, gradient = select(accepted, (state.trial, gradient), (state.x, state.gradient))
            ceiling = jnp.where(first, objective, (state.ceiling + objective) / 2)
            ceiling = jnp.where(accepted, ceiling, state.ceiling)

            wanted = stop.going(problem, best)
            trial = metric.minimise_model(problem, x, gradient, multiple, wanted)
            ahead, size = problem.squared_size(trial - x), problem.squared_size(x)
            # Under a strong regularizer a small gap says little of θ, so steps must shrink too.
            is_moving = (ahead > stop.tol * size) & (gap < _GAP_GAIN * state.best.gap) & (gap > 0)
            is_moving &= not_rounding(multiple * ahead, objective)
            going = wanted | (is_moving & (best.steps < stop.max_steps))
            going &= first | (ahead > problem.eps**2 * size)
            return _State(trial, x, gradient, ceiling, multiple, best, state.trials + 1, going)

        x, unknown = progress.x, jnp.full_like(problem.baseline, jnp.inf)
        progress = progress._replace(duals=None)
        multiple = problem.usual_curvature
        multiple = jnp.where(multiple > 0, multiple, 1)
        zero = jnp.zeros_like(x)
        start = _State(x, x, zero, unknown, multiple, progress, jnp.int32(0), jnp.bool_(True))
        if problem.loss.quadratic:  # The model is exact, and a batch shares its first gradient.
            u, moving = problem.loss_inputs(x), progress.steps < stop.max_steps
            objective = problem.objective(x, u)
            gradient = problem.loss_gradient(problem.loss.phi_prime(u))
            trial = metric.minimise_model(problem, x, gradient, multiple, moving)
            moving &= not_rounding(multiple * metric.squared_length(problem, trial - x), objective)
            trial = jnp.where(moving, trial, x)
            best, trials = progress.record(objective, 0), moving.astype(jnp.int32)
            start = _State(trial, x, gradient, objective, multiple, best, trials, start.going)
        return loop(lambda state: state.going, step, start).best
