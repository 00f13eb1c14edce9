"""Conjugate gradients on the objective, where `Spectral` is too costly or converges slowly."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide
from jaxerm._core.control import any_member, loop, select
from jaxerm._core.module import static
from jaxerm._designs import Design
from jaxerm._problem.convergence import allowance
from jaxerm._problem.gap import measure
from jaxerm._problem.problem import Problem
from jaxerm._runtime.fusion import folded
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._metric import DiagonalMetric, Metric

_NOISE_UNITS = 16
"""A rise in the objective of this many ε is rounding."""
_KEPT = 1 / 4
"""The share that is left of a step which raised the objective."""
_PATIENCE = 24
"""Steps without a new lowest gap, after which Newton's method takes over."""
_LEAST_CURVATURE = 1e-3
"""No output's curvature counts for less than this share of their mean."""
_AIM = 0.8
"""Steps end at this share of the allowance, since they only estimate the gap."""


class _Point(NamedTuple):
    """What the last accepted point had."""

    objective: Array
    gradient: Array
    preconditioned: Array


class _Search(NamedTuple):
    x: Array
    scores: Array
    """The loss's inputs at x, up to rounding and to a constant for each row."""
    direction: Array
    length: Array
    """How far x is from the last accepted point, along the direction."""
    last: _Point
    lowest: Array
    idle: Array
    best: Incumbent
    going: Array


class _Round(NamedTuple):
    best: Incumbent
    aim: Array
    going: Array


class NonlinearCG(Solver):
    """Polak-Ribière steps, preconditioned by one Gram matrix or its diagonal.

    It takes a smooth loss with one ridge for all features. Scores are carried along, so a step
    costs two products with X, and its length is one Newton step on the line. The gap is measured
    only at the end of a run of steps, at fresh scores.
    """

    kind: type[Metric | DiagonalMetric] = static(default=Metric)
    metric: Any = None

    default_steps: ClassVar[int] = 160

    def _share(self, design: Design, weights: Array, regularizer: Regularizer) -> Self:
        return self.replace(metric=self.kind.build(design, weights, regularizer))

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        if (metric := self.metric) is None:
            metric = self.kind.build(problem.design, problem.weights, problem.regularizer)

        def turn(state: _Round) -> _Round:
            x, best = _search(problem, metric, state, stop)
            objective, gap, _ = measure(problem, x, problem.loss_inputs(x))
            best = select(state.going, best.offer(x, objective, gap, steps=0), state.best)
            going = state.going & stop.going(problem, best) & (best.gap < state.best.gap / 2)
            return _Round(best, state.aim / 4, going)

        progress = progress._replace(duals=None)
        start = _Round(progress, jnp.full_like(problem.baseline, _AIM), jnp.bool_(True))
        return loop(lambda state: any_member(state.going), turn, start).best


def _search(problem: Problem, metric: Any, start: _Round, stop: Stop) -> tuple[Array, Incumbent]:
    """Step until ‖gradient‖²/2λ is small. Members that have finished take steps of length zero."""
    strength = problem.regularizer.terms().l2
    ridge = problem.pad(strength)

    def step(state: _Search) -> _Search:
        x, last = state.x, state.last
        value, duals, curvature = problem.loss._value_and_derivatives(state.scores)
        objective = problem.mean(value) + jnp.sum(ridge * x * x) / 2
        gradient = problem.loss_gradient(duals) + ridge * x
        multiple = problem.output_means(problem.loss._hessian_diagonal(curvature))
        multiple = jnp.maximum(multiple, _LEAST_CURVATURE * multiple.mean())
        preconditioned = metric.solve(problem, gradient, multiple, strength)
        preconditioned = problem.canonical(preconditioned)

        change = jnp.sum(preconditioned * (gradient - last.gradient))
        kept = jnp.maximum(divide(change, jnp.sum(last.preconditioned * last.gradient)), 0)
        direction = kept * state.direction - preconditioned
        direction = jnp.where(jnp.sum(direction * gradient) < 0, direction, -preconditioned)
        noise = _NOISE_UNITS * problem.eps * (objective + problem.baseline)
        accepted = objective - last.objective <= noise
        direction = jnp.where(accepted, direction, state.direction)

        moved = problem.input_step(direction)
        spread = problem.loss._centred_step(curvature, moved)
        each = curvature * spread * spread
        along = problem.mean(folded(jnp.add, each) if problem.design.outputs else each)
        along += jnp.sum(ridge * direction * direction)
        length = divide(-jnp.sum(gradient * direction), along)

        gap = jnp.sum(jnp.square(problem.theta(gradient))) / (2 * strength)
        gap = jnp.maximum(gap, jnp.sum(gradient * preconditioned) / 2)
        idle = jnp.where(gap < state.lowest, 0, state.idle + 1)
        # Under a strong regularizer a small gap says little of θ, so steps must shrink too.
        is_moving = problem.squared_size(length * direction) > stop.tol * problem.squared_size(x)
        is_moving |= False if stop.min_steps is None else state.best.steps < stop.min_steps
        going = (gap > start.aim * allowance(problem, objective, stop.tol)) | is_moving
        going = ((going & (idle < _PATIENCE)) | ~accepted) & state.going
        going &= state.best.steps < stop.max_steps

        ahead = jnp.where(accepted, length, (_KEPT - 1) * state.length)
        x, scores = select(
            going, (x + ahead * direction, state.scores + ahead * moved), (x, state.scores)
        )
        best = select(going, state.best.record(objective, 0).record(objective), state.best)
        length = jnp.where(accepted, length, _KEPT * state.length)
        last = select(accepted, _Point(objective, gradient, preconditioned), last)
        lowest = jnp.fmin(gap, state.lowest)
        return _Search(x, scores, direction, length, last, lowest, idle, best, going)

    x, unknown = start.best.x, jnp.full_like(problem.baseline, jnp.inf)
    zero, scores = jnp.zeros_like(x), problem.input_step(x) - problem.counted(problem.shift)
    memory = zero, jnp.zeros_like(unknown), _Point(unknown, zero, zero), unknown, jnp.int32(0)
    end = loop(
        lambda state: any_member(state.going),
        step,
        _Search(x, scores, *memory, start.best, start.going),
    )
    return end.x, end.best
