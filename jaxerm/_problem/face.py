"""The active set at a solution, and the smooth KKT system that holds on it."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._numerics import divide, loop, norm
from jaxerm._problem.limits import Limits
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import bordered, factor


class Point(NamedTuple):
    """The unknowns of the KKT system."""

    x: Array
    forces: Any
    """The multiplier that holds each row on its kink. None for a smooth loss."""
    prices: Array
    """The multiplier of each norm limit."""


class Face(NamedTuple):
    """Which piece of each non-smooth term is in force."""

    line: Any
    """The line of the loss that each row lies on. None for a smooth loss."""
    kinked: Any
    """Whether the row also lies on the next line."""
    signs: Any
    fixed: Array
    """The features held at zero or at the side of a box."""
    binding: Array
    """The norm limits that hold with equality."""

    def same_as(self, other: "Face") -> Array:
        """Compare in all but the signs, whose changes show as changes in `fixed`."""
        parts = jax.tree.map(
            jnp.array_equal, *(face._replace(signs=None) for face in (self, other))
        )
        return jnp.array(jax.tree.leaves(parts)).all()


def knots(problem: Problem) -> list[Any]:
    """List where each line of the loss meets the next."""
    return [(b0 - b1) / (a1 - a0) for (a0, b0), (a1, b1) in pairwise(problem.loss.lines())]


def _pick(index: Any, options: list[Any], like: Array) -> Array:
    chosen = jnp.broadcast_to(jnp.asarray(options[0], like.dtype), index.shape)
    for k, option in enumerate(options[1:], 1):
        chosen = jnp.where(index >= k, option, chosen)
    return chosen


def locate(
    problem: Problem, x: Array, slopes: Array, prices: Array | None = None, lean: Any = 0.0
) -> tuple[Face, Point]:
    """Read the active set off a primal and a dual point, and move them onto it.

    A constraint is active when its multiplier outweighs its slack, in units that the problem's
    stiffness makes comparable. A positive `lean` calls that many more near cases active.
    """
    u, theta = problem.arguments(x), problem.theta(x)
    objective = problem.objective(x, u)
    stiffness = problem.stiffness(objective, slopes)
    typical = lean * jnp.sqrt(jnp.abs(objective) / stiffness)
    line = kinked = forces = None
    if lines := problem.loss.lines():
        probe = u + slopes / stiffness
        spans = list(zip(knots(problem), pairwise(a / stiffness for a, _ in lines), strict=True))
        line = sum((probe >= knot + upper + typical).astype(jnp.int8) for knot, (_, upper) in spans)
        entered = sum(
            (probe > knot + lower - typical).astype(jnp.int8) for knot, (lower, _) in spans
        )
        kinked = (entered > line) & (problem.weights > 0)
        forces = problem.weights * (slopes - _pick(line, [a for a, _ in lines], u))
        forces = jnp.where(kinked, forces, 0)

    limits = Limits.of(problem.regularizer, theta)
    v = -problem.theta(problem.pull(slopes))
    prices = limits.prices(problem.regularizer, v) if prices is None else prices
    spread = problem.spread(theta)
    worth = jnp.minimum(jnp.abs(objective) + problem.eps * problem.baseline, stiffness * spread)
    binding = (
        (prices > -(limits.excess(theta) + lean) * worth)
        & (limits.inverse_radii > 0)
        & (spread > 0)
    )
    prices = jnp.where(binding, jnp.maximum(prices, 0), 0)

    threshold = limits.l1 + limits.kink(prices)
    bend = limits.l2 + limits.ridge(prices)
    rate = stiffness * jnp.square(problem.theta(problem.scale)) + bend
    probe = rate * theta + v - bend * theta
    fixed = limits.pinned | ((threshold > 0) & (jnp.abs(probe) <= threshold * (1 + lean)))
    if limits.box is not None:
        fixed |= jnp.abs(probe) > rate * limits.box * (1 - lean)
    if any(1 < p < 2 for p in limits.exponents):  # Their curvature at zero is infinite.
        fixed |= binding.any() & (theta == 0)
    face = Face(line, kinked, jnp.sign(probe), fixed, binding)
    return face, Point(problem.with_theta(x, _held(limits, face, theta)), forces, prices)


def holds(problem: Problem, face: Face, x: Array, slopes: Array, prices: Array) -> Array:
    """Tell whether a primal and a dual point lie on a face, giving it the benefit of rounding."""
    leans = 4 * problem.eps * jnp.array([-1, 1], x.dtype)
    either = jax.vmap(lambda lean: locate(problem, x, slopes, prices, lean)[0])(leans)
    fits = jax.tree.map(
        lambda own, other: (own == other).any(0).all(),
        *(one._replace(signs=None) for one in (face, either)),
    )
    return jnp.array(jax.tree.leaves(fits)).all()


def strain(problem: Problem, face: Face, x: Array, step: Array) -> Array:
    """Return how far from its kink a Newton step leaves each row: zeros, if rounding explains all.

    Anything else means that the face puts more rows on kinks than can lie there at once.
    """
    off = problem.arguments(x) - _pick(face.line, knots(problem), x) + problem.push(step)
    off = jnp.where(face.kinked, off, 0)
    sizes = problem.design.score_sizes(jnp.abs(x) + jnp.abs(step)) + jnp.abs(problem.shift)
    return off * (norm(off) > problem.eps * norm(jnp.where(face.kinked, sizes, 0)))


def _held(limits: Limits, face: Face, theta: Array) -> Array:
    side = 0 if limits.box is None else face.signs * jnp.where(jnp.isinf(limits.box), 0, limits.box)
    return jnp.where(face.fixed, side, theta)


def lagrangian(problem: Problem, face: Face, point: Point) -> Array:
    """Evaluate a smooth function that is stationary at the solution, and equals the optimum there.

    Unknowns that the face does not use get a square of their own, which keeps them in place.
    """
    limits = Limits.of(problem.regularizer, problem.theta(point.x))
    theta = _held(limits, face, problem.theta(point.x))
    scores = problem.design.reversible_scores(problem.with_theta(point.x, theta))
    u = problem.sign * scores - problem.shift
    if lines := problem.loss.lines():
        slope, offset = (_pick(face.line, list(part), u) for part in zip(*lines, strict=True))
        off_kink = u - _pick(face.line, knots(problem), u)
        total = problem.mean(slope * u + offset)
        total += jnp.sum(point.forces * jnp.where(face.kinked, off_kink, point.forces / 2))
    else:
        overflows = (problem.weights == 0) & ~jnp.isfinite(jnp.square(problem.loss.phi(u)))
        total = problem.mean(problem.loss.phi(jnp.where(overflows, 0, u)))
    excess = limits.excess(theta, face.signs)
    return (
        total
        + jnp.sum(limits.l1 * face.signs * theta + limits.l2 * theta * theta / 2)
        + jnp.sum(point.prices * jnp.where(face.binding, excess, point.prices / 2))
        + jnp.sum(jnp.square(problem.theta(point.x) - theta)) / 2
    )


@jax.jit
def residual(problem: Problem, face: Face, point: Point) -> Point:
    """Evaluate the KKT equations."""
    return jax.grad(lagrangian, argnums=2)(problem, face, point)


def slopes_after(problem: Problem, face: Face, point: Point, step: Point) -> Array:
    """Return the dual point that goes with a Newton step."""
    u = problem.arguments(point.x)
    if lines := problem.loss.lines():
        on_line = _pick(face.line, [a for a, _ in lines], u)
        return on_line + divide(point.forces + step.forces, problem.weights)
    return problem.loss.phi_prime(u) + problem.loss.phi_second(u) * problem.push(step.x)


def _approximate_inverse(problem: Problem, face: Face, point: Point) -> Callable[[Point], Point]:
    """Invert the KKT matrix with stiff springs in place of the rows' equality constraints.

    That needs no independence among those rows, so duplicates on a kink do no harm.
    """
    theta = problem.theta(point.x)
    limits = Limits.of(problem.regularizer, theta)
    diagonal = limits.l2 + limits.curvature(theta, jnp.maximum(point.prices, 0))
    free = problem.pad(~face.fixed, True)
    natural = problem.relative_ridge(theta, diagonal)
    natural = jnp.where(natural > 0, natural, 1)
    if face.kinked is None:
        rows = problem.weights * jnp.maximum(problem.loss.phi_second(problem.arguments(point.x)), 0)
    else:
        share = problem.weights * face.kinked
        rows = divide(share, jnp.sum(share)) * natural / math.sqrt(problem.eps)
    border = problem.pad(limits.normals(theta, face.signs) * face.binding[:, None]) * free
    if limits.exponents:  # A ball may alone decide a coordinate, which `factor` would then drop.
        flat = (problem.design.column_norms(rows) == 0) & (border != 0).any(0)
        spring = math.sqrt(problem.eps) * natural * jnp.square(problem.scale)
        diagonal = jnp.where(diagonal == 0, problem.theta(flat * spring), diagonal)
    solve = bordered(
        factor(problem.design, rows, problem.pad(diagonal), free),
        border,
        -jnp.diag(~face.binding).astype(theta.dtype),
    )

    def inverse(rhs: Point) -> Point:
        top = rhs.x
        if face.kinked is not None:
            top += problem.design.adjoint(problem.sign * rows * rhs.forces)
        x, prices = solve(top, rhs.prices)
        forces = None
        if face.kinked is not None:
            forces = jnp.where(face.kinked, rows * (problem.push(x) - rhs.forces), rhs.forces)
        return Point(jnp.where(free, x, rhs.x), forces, prices)

    return inverse


class _Refinement(NamedTuple):
    solution: Point
    size: Array
    """The largest that the solution has been. At a vertex it tends to zero."""
    change: Array
    """The length of the last correction."""
    previous: Array
    rounds: Array


@jax.jit
def solve_kkt(problem: Problem, face: Face, point: Point, rhs: Point) -> tuple[Point, Array]:
    """Solve the linearised KKT system by iterative refinement; also estimate the relative error."""
    inverse = _approximate_inverse(problem, face, point)
    _, product = jax.linearize(lambda p: residual(problem, face, p), point)
    scale = jnp.where(problem.scale > 0, problem.scale, 1)

    def going(state: _Refinement) -> Array:
        # A singular system without a solution gets the same correction for ever.
        improving = state.change < 0.99 * state.previous
        improving &= state.change > 16 * problem.eps * state.size
        return (state.rounds < 3) | (improving & (state.rounds < 100))

    def refine(state: _Refinement) -> _Refinement:
        step = inverse(jax.tree.map(jnp.subtract, rhs, product(state.solution)))
        solution = jax.tree.map(jnp.add, state.solution, step)
        size = jnp.maximum(state.size, norm(scale * solution.x))
        change = norm(scale * step.x)
        return _Refinement(solution, size, change, state.change, state.rounds + 1)

    unknown = jnp.full_like(problem.baseline, jnp.inf) + 0 * rhs.x[0]
    zero = jax.tree.map(jnp.zeros_like, rhs)
    start = _Refinement(zero, jnp.zeros_like(unknown), unknown, unknown, jnp.int32(0))
    end = loop(going, refine, start)
    return end.solution, divide(end.change, end.size)
