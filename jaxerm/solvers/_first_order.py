"""Solvers that use gradients alone: accelerated projected gradient, and Optax's optimisers."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.checks import as_count
from jaxerm._core.control import any_member, loop, only_if, select
from jaxerm._core.module import Requirement, static
from jaxerm._problem.active_set import identify
from jaxerm._problem.gap import measure
from jaxerm._problem.kkt import newton_step
from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._fista import Momentum, fista_step

if TYPE_CHECKING:  # Optax is slow to load, and only its users need it.
    import optax

_BLOCK = 10
"""Steps between two evaluations of the gap."""


class _Run(NamedTuple):
    memory: Any
    best: Incumbent
    is_moving: Array
    """Whether the last block of steps moved x by more than `tol` allows."""
    tighten_at: Array


class _Method(NamedTuple):
    """A first-order method, as a function of its own state."""

    advance: Callable[[Any], Any]
    read: Callable[[Any], tuple[Array, Array]]
    """Gives the feasible point x that a state stands for, and its loss inputs u."""
    tightens: bool
    """Whether a Newton step improves the dual point, each time the steps have grown fourfold.

    Without that the gap is large, even at the optimum, if the regularizer is weak or absent.
    """


def _iterate(
    problem: Problem, best: Incumbent, stop: Stop, method: _Method, memory: Any
) -> Incumbent:
    """Take blocks of steps until the gap is small."""

    def duals_at(u: Array) -> Array:
        return jnp.broadcast_to(problem.loss.phi_prime(u), problem.design.scores_shape)

    def measured(run: _Run) -> _Run:
        last, (x, u) = run.best, method.read(run.memory)
        objective, gap, _ = measure(problem, x, u)
        # The dual point that bounded the optimum for the best x does so for a later one too.
        inherited = jnp.maximum(last.gap + (objective - last.objective), 0)
        gap, duals = select(inherited < gap, (inherited, last.duals), (gap, duals_at(u)))
        return run._replace(best=last.offer(x, objective, gap, duals, steps=0))

    def tightened(run: _Run) -> _Run:
        x, u = run.best.x, problem.loss_inputs(run.best.x)
        _, duals = newton_step(problem, *identify(problem, x, problem.loss.phi_prime(u)))
        objective, gap, _ = measure(problem, x, u, duals)
        best = run.best.offer(x, objective, gap, duals, steps=0)._replace(history=run.best.history)
        return run._replace(best=best, tighten_at=4 * run.tighten_at)

    def is_finite(run: _Run) -> Array:
        return jnp.isfinite(method.read(run.memory)[0]).all()

    def going(run: _Run) -> Array:
        # Under a strong regularizer a small gap says little of θ, so steps must shrink too.
        is_moving = run.is_moving & (run.best.steps < stop.max_steps)
        return (stop.going(problem, run.best) | is_moving) & is_finite(run)

    def block(first: _Run) -> _Run:
        wanted = going(first)

        def step(_: Array, run: _Run) -> _Run:
            memory = method.advance(run.memory)
            # Without a history, the objective is never computed.
            best = run.best.record(problem.objective(*method.read(memory)))
            allowed = wanted & (run.best.steps < stop.max_steps)
            return select(allowed, run._replace(memory=memory, best=best), run)

        run = measured(lax.fori_loop(0, _BLOCK, step, first))
        change = problem.squared_size(run.best.x - first.best.x)
        run = run._replace(is_moving=change > stop.tol * problem.squared_size(run.best.x))
        if not method.tightens:
            return run
        due = (run.best.steps >= jnp.minimum(run.tighten_at, stop.max_steps)) | ~is_finite(run)
        return only_if(wanted & due & ~stop.met(problem, run.best), tightened, run)

    best = best._replace(duals=jnp.zeros(problem.design.scores_shape, best.x.dtype))
    start = measured(_Run(memory, best, jnp.bool_(False), jnp.int32(4 * _BLOCK)))
    return loop(lambda run: any_member(going(run)), block, start).best


class _Shift(NamedTuple):
    """A move from the first point, and what it adds to u.

    Steps add to this and not to x, whose rounding would swallow their last digits.
    """

    x: Array
    u: Array


class ProjectedGradient(Solver):
    """Accelerated projected gradient for balls, and proximal gradient for penalties.

    This is FISTA (Beck and Teboulle, 2009), with backtracking and the gradient restarts of
    O'Donoghue and Candès (2015). Under a penalty each feature's step suits its own scale.
    It needs a smooth loss.
    """

    default_steps: ClassVar[int] = 20_000
    _tightens: ClassVar[bool] = True

    def check(self, loss: Loss, regularizer: Regularizer) -> None:
        if not loss.smooth:
            raise ValueError(
                f"ProjectedGradient needs a smooth loss, and {type(loss).__name__} has a kink. "
                "Leave solver=None, or smooth the loss (SmoothedHinge, Huber)."
            )

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        regularizer, theta = problem.regularizer, problem.theta(progress.x)
        start = jnp.broadcast_to(problem.loss_inputs(progress.x), problem.design.scores_shape)
        # The columns' mean squares, averaged wherever `prox` takes only one step length.
        squares = jnp.square(problem.theta(problem.scale))
        by_feature = regularizer.separable or regularizer._semismooth
        squares = regularizer._pooled(squares) if by_feature else squares.mean()
        metric = problem.pad(jnp.where(squares > 0, squares, 1), 1)

        def read(momentum: Momentum) -> tuple[Array, Array]:
            x, u = momentum.here
            return problem.feasible(progress.x + x), problem.normalized(start + u)

        def derivatives(shift: _Shift) -> Array:
            return problem.loss.phi_prime(problem.normalized(start + shift.u))

        def step(ahead: _Shift, length: Array) -> tuple[_Shift, Array]:
            probe = ahead.x - length * problem.loss_gradient(before := derivatives(ahead))
            moved = regularizer._prox_step(theta, problem.theta(probe), problem.theta(length))
            new = _Shift(x := problem.with_theta(probe, moved), problem.input_step(x))
            return new, problem.mean((derivatives(new) - before) * (new.u - ahead.u))

        zero = _Shift(jnp.zeros_like(progress.x), jnp.zeros_like(start))
        loss = problem.mean(problem.loss.phi(start))
        first = Momentum.at(zero, problem.typical_curvature(loss, derivatives(zero)))
        method = _Method(lambda last: fista_step(last, step, metric)[0], read, self._tightens)
        return _iterate(problem, progress, stop, method, first)


class PlainGradient(ProjectedGradient):
    """FISTA, by products with X alone."""

    default_steps: ClassVar[int] = 1000
    _tightens: ClassVar[bool] = False


class Optax(Solver):
    """Any Optax optimiser, including `optax.lbfgs()`, with the same certificate as the others.

    The optimiser sees the gradient of the whole objective, and each step is projected on the
    ball if there is one. That is sound for plain gradient descent. An optimiser that rescales
    the gradient, or any optimiser at a kink, may stop short of the optimum, and the gap says so.

    Attributes:
        optimizer: The gradient transformation. Reuse one object, as each new one recompiles.
        batch_size: If given, each step uses this many rows, drawn by weight with replacement.
        key: The source of those draws; by default `jax.random.key(0)`.
    """

    optimizer: "optax.GradientTransformation" = static()
    batch_size: int | None = static(default=None)
    key: Any = None

    default_steps: ClassVar[int] = 10_000
    _may_hold_tracers: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        import optax

        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise ValueError(
                f"optimizer must be such as optax.adam(0.1), but it is {self.optimizer!r}."
            )
        if self.batch_size is None and self.key is not None:
            raise ValueError("key draws minibatches, so it needs batch_size too.")
        if self.batch_size is not None:
            as_count("batch_size", self.batch_size)
        return ()

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        import optax

        optimizer = optax.with_extra_args_support(self.optimizer)
        totals = jnp.cumsum(jnp.broadcast_to(problem.weights, problem.n))

        def advance(memory: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
            x, state, key = memory
            key, draw = jax.random.split(key)
            seen = problem
            if self.batch_size is not None:
                places = jax.random.uniform(draw, (self.batch_size,), x.dtype) * totals[-1]
                chosen = jnp.searchsorted(totals, places, side="right")
                seen = problem.take_rows(jnp.minimum(chosen, jnp.argmax(totals)))

            def objective(x: Array) -> Array:
                return seen.objective(x, seen.loss_inputs(x))

            value, gradient = jax.value_and_grad(objective)(x)
            update, new_state = optimizer.update(
                gradient, state, x, value=value, grad=gradient, value_fn=objective
            )
            new = (x + update).astype(x.dtype)
            regularizer = problem.regularizer
            if not (regularizer.separable or regularizer._semismooth):
                new = problem.with_theta(new, regularizer.prox(problem.theta(new), value))
            return problem.feasible(new), _like(new_state, state), key

        key = jax.random.key(0) if self.key is None else self.key
        method = _Method(advance, lambda memory: (memory[0], problem.loss_inputs(memory[0])), True)
        return _iterate(
            problem, progress, stop, method, (progress.x, optimizer.init(progress.x), key)
        )


def _like(tree: Any, model: Any) -> Any:
    """Give each leaf the dtype of its model, which Optax does not keep when x64 is on."""
    return jax.tree.map(
        lambda leaf, old: jnp.asarray(leaf).astype(jnp.asarray(old).dtype), tree, model
    )
