"""A heuristic for small n: θ̂ as Normal(m, C), made consistent with leaving one row out.

A new row's score u is normal, and training on the row moves it to v, where the slope is s:

    κ = xᵀQx/n,   u ~ Normal(x·(m - λQm/n), xᵀCx),   v = u - κs,   s = loss'(v),
    Q = (λI + E[xxᵀ ds/du])⁻¹,   r = E[sx] = -λm,   C = Q(E[s²xxᵀ] - rrᵀ)Q/n.

For a ball, λ >= 0 is the least that keeps E‖θ̂‖² within D². Such equations are theorems for
Gaussian features with n proportional to d (El Karoui et al., 2013; Loureiro et al., 2021).

They take the leverage κ of a row to be the same under every sample. That fails if a sample often
leaves some direction of θ almost undetermined, as it does with polynomial features at small n, or
with n close to d. The mean excess then comes from rare samples, and may be far larger.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxerm._core.arithmetic import divide, epsilon, matmul
from jaxerm._core.control import loop
from jaxerm._fitting.implicit import sparse_jvp
from jaxerm._runtime.compilation import Program
from jaxerm._studies._sandwich import Sandwich, Setup, constrained_step, inverted, tangential
from jaxerm._studies._smoothing import smoothed

_MAX_STEPS = 500
_LEAST_RATE = 0.1
_WANTED = 1e-6
"""A change that float32 goes on to for as long as rounding lets it."""
_MOST_LEVERAGE_VARIANCE = 0.2
"""Set by simulating least squares on polynomial, heavy-tailed, categorical and real features."""
_PROBES = 128
_PATH_NODES, _PATH_WEIGHTS = np.polynomial.legendre.leggauss(5)


class Excess(NamedTuple):
    """The predicted means of F(θ̂) - F(θ°) and L(θ̂) - L(θ°)."""

    objective: Array
    risk: Array
    converged: Array
    has_erratic_leverage: Any = False


class _Law(NamedTuple):
    mean: Array
    Q: Array
    V: Array
    """n times the covariance."""
    multiplier: Array


@Program
def fixed_point(setup: Setup, limit: Sandwich, n: Array) -> Excess:
    """Solve the equations from their limit, with derivatives by the implicit function theorem."""
    law = _solution((setup, limit, n))
    excess = _excess(setup, limit, law.mean, law.V / n)
    variance = _leverage_variance(*lax.stop_gradient((setup, limit, law, n)))
    return excess._replace(has_erratic_leverage=variance > _MOST_LEVERAGE_VARIANCE)


def _leverage_variance(setup: Setup, limit: Sandwich, law: "_Law", n: Array) -> Array:
    """Estimate the variance of a row's leverage over samples, relative to its square.

    It is the larger of two terms. The first, k/(n(n - k)) for k effective coefficients, is large
    when they use up nearly all the rows. The second is large when some directions are rare: a
    sampled row z with curvature c lowers the leverage of x by c(xᵀQz/n)², so the n rows give it the
    variance n E[c²(xᵀQz/n)⁴]. In that, the rows x count in proportion to their leverage.
    """
    nodes, field = smoothed(setup, limit.features, law.mean, law.V / n, law.Q / n)
    hat = matmul(law.Q, nodes.second(field.curvature))
    used = jnp.sum(hat * hat.T)
    crowding = jnp.where(used < n, used / (n * (n - used)), jnp.inf)
    if setup.distribution._continuous:  # Normal and spherical features have no rare directions.
        return crowding
    leverage = nodes.quadratic(law.Q / n)
    mass = jnp.cumsum(nodes.weights * leverage)
    levels = (np.arange(_PROBES, dtype=mass.dtype) + 0.5) / _PROBES * mass[-1]
    probes = jnp.searchsorted(mass, levels, method="compare_all")
    cross = matmul(matmul(nodes.X[probes], law.Q / n), nodes.X.T)
    shares = divide(cross * cross * field.curvature[None], leverage[probes, None])
    return jnp.maximum(crowding, n * matmul(shares * shares, nodes.weights).mean())


_Function = Callable[[Array], Array]


def _solve(find_root: Callable[[_Function, Array], Array], given: tuple[Any, ...]) -> _Law:
    setup, limit, n = given
    binds = limit.multiplier > 0
    start = _Law(limit.theta, limit.Q, matmul(limit.Q, matmul(limit.S, limit.Q)), limit.multiplier)
    units, rebuild = ravel_pytree(lax.stop_gradient(_units(setup, limit)))

    def change(point: Array) -> Array:
        m, Q, V, nu = rebuild(point * units)
        lam = setup.lam + nu
        left_out = m - matmul(Q, lam * m) / n
        nodes, field = smoothed(setup, limit.features, left_out, V / n, Q / n)
        inverse = inverted(nodes.second(field.curvature) + jnp.diag(lam))
        Q = tangential(inverse, m, binds)
        S = nodes.second(field.squared_slope) - jnp.outer(field.gradient, field.gradient)
        V = matmul(Q, matmul(S, Q))
        mean, nu = constrained_step(setup, m, nu, field.gradient, inverse, V / n, 1 / 2)
        return ravel_pytree(_Law(mean, Q, V, nu))[0] / units - point

    first = lax.stop_gradient(ravel_pytree(start)[0] / units)
    return rebuild(find_root(change, first) * units)


def _settle_differentiably(change: _Function, start: Array) -> Array:
    def solve_linear(product: _Function, right: Array) -> Array:
        return _settle(lambda x: product(x) - right, -right)

    def tangent_solve(product: _Function, right: Array) -> Array:
        return lax.custom_linear_solve(product, right, solve_linear, solve_linear)

    return lax.custom_root(change, start, _settle, tangent_solve)


@jax.custom_jvp
def _solution(given: tuple[Any, ...]) -> _Law:
    """Leave `custom_root` to the derivative rule, since it traces its linear solves at once."""
    return _solve(_settle, given)


def _solution_jvp(primals: Any, tangents: Any) -> tuple[_Law, _Law]:
    return sparse_jvp(functools.partial(_solve, _settle_differentiably), primals[0], tangents[0])


_solution.defjvp(_solution_jvp, symbolic_zeros=True)


def _units(setup: Setup, limit: Sandwich) -> _Law:
    """Give each unknown the size against which its changes count."""
    squares = jnp.diagonal(limit.Q) + divide(limit.theta**2, jnp.sum(limit.theta**2)) * jnp.where(
        limit.multiplier > 0, divide(1, limit.multiplier), 0
    )
    spread, noise = jnp.sqrt(squares), limit.weights[-1]
    reach = jnp.max(jnp.abs(limit.theta) / spread) + jnp.sqrt(noise)
    noise += epsilon(noise) * reach**2
    pairs = jnp.outer(spread, spread)
    units = _Law(spread * reach, pairs, pairs * noise, limit.multiplier + 1 / squares.max())
    return jax.tree.map(lambda unit: jnp.where(unit > 0, unit, 1), units)


class _Iterate(NamedTuple):
    point: Array
    change: Array
    rate: Array
    is_closing_in: Array
    steps: Array


def _settle(change: _Function, start: Array) -> Array:
    """Iterate to where `change` vanishes, relaxed as by Irons and Tuck (1969), or give NaN."""
    tolerance = epsilon(start) ** 0.5

    def is_moving(last: _Iterate, tolerance: float = tolerance) -> Array:
        return jnp.abs(last.change).max() > tolerance * jnp.abs(last.point).max()

    def step(last: _Iterate) -> _Iterate:
        new = change(last.point)
        difference = new - last.change
        secant = -last.rate * divide(jnp.sum(last.change * difference), jnp.sum(difference**2))
        rate = jnp.where(last.steps == 0, 1 / 2, jnp.clip(jnp.abs(secant), _LEAST_RATE, 1))
        is_closing_in = jnp.sum(new**2) < jnp.sum(last.change**2)
        return _Iterate(last.point + rate * new, new, rate, is_closing_in, last.steps + 1)

    def going(last: _Iterate) -> Array:
        gains = (last.is_closing_in | (last.steps == 1)) & is_moving(last, _WANTED)
        return (last.steps == 0) | ((is_moving(last) | gains) & (last.steps < _MAX_STEPS))

    first = _Iterate(start, 0 * start, jnp.ones_like(start[0]), jnp.bool_(True), jnp.int32(0))
    end = loop(going, step, first)
    return jnp.where(is_moving(end), jnp.nan, end.point)


def _excess(setup: Setup, limit: Sandwich, mean: Array, C: Array) -> Excess:
    """Integrate the Lagrangian's slope from θ° to θ̂, since its two values would cancel."""
    shift, lam = mean - limit.theta, setup.lam + limit.multiplier
    squares = shift * shift + jnp.diagonal(C)

    def slope(t: Array) -> Array:
        nodes, field = smoothed(setup, limit.features, limit.theta + t * shift, t * t * C)
        curved = jnp.sum(nodes.weights * field.curvature * field.variance) / t
        return jnp.sum((field.gradient + lam * limit.theta) * shift) + curved

    places, weights = (jnp.asarray(a / 2, mean.dtype) for a in (_PATH_NODES + 1, _PATH_WEIGHTS))
    objective = jnp.sum(weights * lax.map(slope, places)) + jnp.sum(lam * squares) / 2
    growth: Any = 2 * limit.theta * shift + squares  # Of each E θ̂ⱼ².
    inside = growth.sum() < -(epsilon(mean) ** 0.25) * setup.radius**2
    objective -= jnp.where(inside, limit.multiplier * growth.sum() / 2, 0)
    return Excess(objective, objective - jnp.sum(setup.lam * growth) / 2, jnp.isfinite(objective))
