"""A step of Newton's method on a smooth loss, with damping and a line search."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, times
from jaxerm._problem.convergence import allowance
from jaxerm._problem.linear_solvers import Solve
from jaxerm._problem.problem import Problem
from jaxerm.solvers._line_search import LONGEST_STEP, line_search

_DAMPING_FACTOR = 8
"""Row damping grows by this after a step that was cut as much, and otherwise falls by it."""
_FIRST_DAMPING = 1 / 1024
"""Its least raised value, relative to the typical curvature, which is its greatest."""
_LOST_CURVATURE = 1.5
"""The true curvature along a step may exceed the factorisation's by this much."""
_FAR_MARGIN = 64
"""Beyond this, a row's damping falls, so that one with huge entries does not hold the others."""
_MOVING_POWER = 0.7
"""After a step that lowers the objective by more than tol to this power, one more is taken."""


class Iterate(NamedTuple):
    x: Array
    u: Array
    duals: Array
    """Those that the last step predicted, which give a smaller gap than phi'(u) does."""
    memory: Any
    """The damping, and any barriers."""
    is_moving: Array
    """Whether the last step was so long that one more would gain many digits of θ."""


class Setting(NamedTuple):
    """What a step is told besides its iterate."""

    factor: Callable[..., Solve]
    """Factorises the Hessian, given each row's curvature, a diagonal, and the free coordinates."""
    typical_curvature: Array
    objective: Array
    tol: Array
    going: Array
    """False for a member that has finished, and takes steps of length zero."""


class Damping(NamedTuple):
    """Levenberg-Marquardt terms that keep Newton steps on a smooth loss sound."""

    rows: Array
    """Curvature added to rows where the loss is a sloping line, raised when a step is cut short.

    Rows where the loss is flat get none. Damping them would outweigh a weak penalty, which is all
    that should move θ in the directions that only they constrain.
    """
    columns: Array
    """Relative curvature added to every coordinate, raised when rounding took some away."""

    @classmethod
    def none(cls, like: Array) -> Self:
        return cls(*jnp.zeros(2, like.dtype))

    def apply(self, problem: Problem, u: Array, typical_curvature: Array) -> "Damped":
        own = problem.curvature(u)
        is_line = (own < _FIRST_DAMPING * typical_curvature) & (problem.loss.phi_prime(u) != 0)
        added = jnp.maximum(jnp.where(is_line, self.rows, 0), problem.eps * typical_curvature)
        if problem.loss._classifies and not problem.loss._shift_invariant:
            added /= 1 + jnp.square(u / _FAR_MARGIN)
        curvature = own + added
        sizes = problem.average(curvature) * jnp.square(problem.scale)
        return Damped(self, curvature, sizes, times(sizes, self.columns))


class Damped(NamedTuple):
    """The loss's Hessian at one point, with a damping applied."""

    damping: Damping
    curvature: Array
    """That of each row."""
    sizes: Array
    """Roughly the Hessian's diagonal."""
    added: Array
    """What the damping of the columns adds to the diagonal."""


class Direction(NamedTuple):
    step: Array
    move: Array
    """The change in u."""
    assumed: Array
    """The second derivative along the step, according to the factorisation."""


def damped_step(
    problem: Problem,
    iterate: Iterate,
    setting: Setting,
    damped: Damped,
    direction: Direction,
    of_rest: Array,
    longest: Any,
) -> tuple[Iterate, Array]:
    """Search along a direction; return the new iterate, with its damping, and the step's length.

    `of_rest` is the second derivative along it of everything but the loss.
    """
    (step, move, assumed), u = direction, iterate.u
    damping, curvature, sizes, _ = damped
    of_loss = problem.mean(curvature * move * move)
    longest = jnp.where(setting.going, longest, 0)
    length = line_search(problem, u, move, of_loss, of_rest, longest)

    cut = length < jnp.minimum(longest, 1) / _DAMPING_FACTOR
    typical = setting.typical_curvature
    raised = jnp.clip(_DAMPING_FACTOR * damping.rows, _FIRST_DAMPING * typical, typical)
    missing = divide(of_loss + of_rest - assumed, jnp.sum(sizes * step * step))
    lost = (assumed > 0) & (of_loss + of_rest > _LOST_CURVATURE * assumed)
    damping = Damping(
        jnp.where(cut, raised, damping.rows / _DAMPING_FACTOR),
        damping.columns + jnp.where(lost, 2 * missing, 0),
    )
    is_moving = of_loss + of_rest > allowance(
        problem, setting.objective, setting.tol**_MOVING_POWER
    )
    x, duals = iterate.x + length * step, problem.loss.phi_prime(u) + curvature * move
    return Iterate(x, problem.loss_inputs(x), duals, damping, is_moving), length


def blank_memory(problem: Problem, x: Array, u: Array) -> Damping:
    return Damping.none(x)


def step(problem: Problem, iterate: Iterate, setting: Setting) -> Iterate:
    """Step under an ℓ2 penalty or none."""
    theta, damping, model = problem.theta(iterate.x), iterate.memory, problem.model
    ridge = model.curvature(theta, theta[:0])
    damped = damping.apply(problem, iterate.u, setting.typical_curvature)
    gradient = problem.loss_gradient(problem.loss.phi_prime(iterate.u))
    downhill = -gradient - problem.pad(ridge * theta)
    step = setting.factor(damped.curvature, problem.pad(ridge) + damped.added, True)(downhill)
    move = problem.linearized(damped.curvature).input_step(step)
    direction = Direction(step, move, jnp.sum(downhill * step))
    of_rest = jnp.sum(ridge * jnp.square(problem.theta(step)))
    return damped_step(problem, iterate, setting, damped, direction, of_rest, LONGEST_STEP)[0]
