"""The limit of the excess as n grows, from the population's moments at its optimum θ°.

With H the Hessian of the objective and S the covariance of the loss's gradient, √n(θ̂ - θ°) tends to
Normal(0, QSQ). Q is H⁻¹, restricted to the tangent space of a ball that binds (Huber, 1967;
Shapiro, 1989). Here θ is flat: with K classes, the K coefficients of each feature in turn.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import divide, epsilon, matmul
from jaxerm._runtime.compilation import Unoptimised
from jaxerm._runtime.linalg import eigh, inverse_cholesky
from jaxerm.losses import Loss

MOST_COEFFICIENTS = 4096
_NEWTON_STEPS = 3
"""They take θ° from a solver's tolerance to rounding, and give it its derivatives."""
_LEAST_DIGITS = 100
"""H counts as singular once rounding may move its inverse by one part in this many."""


class Setup(NamedTuple):
    """A population's problem, in one form for penalties and balls, which so share their code."""

    distribution: Any
    loss: Loss
    lam: Array
    """The l2 strength of each entry of θ."""
    radius: Array
    is_ball: Array


class Moments(NamedTuple):
    gradient: Array
    hessian: Array
    covariance: Array


class Sandwich(NamedTuple):
    """n times the mean excess tends to `objective_constant`, and likewise for L(θ̂) - L(θ°)."""

    theta: Array
    multiplier: Array
    risk: Array
    optimum: Array
    Q: Array
    S: Array
    M: Array
    """The Hessian of a parabola above the risk, for the fast bounds."""
    features: Array
    """E xxᵀ."""
    weights: Array
    """The eigenvalues of QS."""
    objective_constant: Array
    risk_constant: Array
    stationary: Array
    """Whether θ° was found to rounding. This and the next two are the hypotheses of the limit."""
    nonsingular: Array
    strictly_complementary: Array
    """Whether θ° is inside the ball, or on its sphere with a positive multiplier."""


def constrained_step(
    setup: Setup, theta: Array, nu: Array, gradient: Array, inverse: Array, C: Any, fall: float
) -> tuple[Array, Array]:
    """Take a Newton step in the mean θ and the multiplier nu, towards E‖θ̂‖² <= radius².

    C is the covariance of θ̂, and `fall` the share of itself that nu may lose.
    """
    step, q = -matmul(inverse, gradient + (setup.lam + nu) * theta), matmul(inverse, theta)
    size, give = jnp.sum(theta * theta) + jnp.trace(C), jnp.sum(theta * q) + jnp.sum(inverse * C)
    wanted = divide((size - setup.radius**2) / 2 + jnp.sum(theta * step), give)
    most = jnp.maximum(nu, divide(size, 8 * give))
    change = jnp.where(wanted < -fall * nu, -fall * nu, jnp.where(wanted > most, most, wanted))
    change = jnp.where(setup.is_ball, change, -nu)
    return theta + step - change * q, nu + change


def tangential(inverse: Array, theta: Array, binds: Array) -> Array:
    """Restrict an inverse Hessian to the sphere's tangent space, if the ball binds."""
    q = matmul(inverse, theta)
    return inverse - jnp.outer(q, q) * jnp.where(binds, divide(1, jnp.sum(theta * q)), 0)


def inverted(matrix: Array) -> Array:
    root = inverse_cholesky(matrix)
    return matmul(root.T, root)


@Unoptimised
def sandwich(setup: Setup, start: Array) -> Sandwich:
    """Refine a minimiser of the population's problem, and take the moments there."""
    loss, dtype, eps = setup.loss, start.dtype, epsilon(start)
    shape, start = start.shape, lax.stop_gradient(start).ravel()

    def refine(point: tuple[Array, Array], is_first: Array) -> tuple[tuple[Array, Array], None]:
        theta, nu = point
        gradient, hessian, _ = _moments(setup, theta)
        guess = jnp.maximum(-divide(jnp.sum(theta * gradient), jnp.sum(theta * theta)), 0)
        nu = jnp.where(is_first & setup.is_ball, lax.stop_gradient(guess), nu)
        inverse = inverted(hessian + jnp.diag(setup.lam + nu))
        return constrained_step(setup, theta, nu, gradient, inverse, 0 * inverse, 1), None

    firsts = jnp.arange(_NEWTON_STEPS, dtype=jnp.int32) == 0
    theta, nu = lax.scan(refine, (start, jnp.zeros((), dtype)), firsts)[0]
    (gradient, hessian, S), change = jax.linearize(lambda at: _moments(setup, at), theta)
    lam = setup.lam + nu
    root = inverse_cholesky(hessian := hessian + jnp.diag(lam))
    inverse, normal = matmul(root.T, root), matmul(root, theta)
    Q = tangential(inverse, theta, nu > 0)
    root -= jnp.outer(normal, matmul(normal, root)) * divide(1.0 * (nu > 0), jnp.sum(normal**2))
    weights = jnp.maximum(eigh(matmul(root, matmul(S, root.T)))[0], 0)
    V, constant = matmul(Q, matmul(S, Q)), jnp.sum(Q * S) / 2

    # θ̂ has a bias b/n, and λθ°·b is half the derivative of tr(QS - VH) along Qλθ°
    # (Rilstone, Srivastava and Ullah, 1996).
    along = change(matmul(Q, setup.lam * theta))
    bias = jnp.sum(Q * along.covariance - V * along.hessian) / 2
    risk_constant = constant - bias - jnp.sum(setup.lam * jnp.diagonal(V)) / 2

    risk = setup.distribution._risk(theta.reshape(shape), jnp.zeros(shape[1:], dtype), loss)
    optimum = risk + jnp.sum(setup.lam * theta * theta) / 2
    residual = gradient + lam * theta
    stationary = matmul(residual, matmul(inverse, residual)) <= eps**0.5 * (jnp.abs(optimum) + eps)
    nonsingular = jnp.max(jnp.diagonal(inverse) * jnp.diagonal(hessian)) * eps * _LEAST_DIGITS < 1
    # On the sphere with no multiplier, θ̂ is inside half of the time and the limit is not normal.
    slack = setup.radius**2 - jnp.sum(theta * theta) + nu * jnp.sum(normal**2)
    strictly_complementary = ~setup.is_ball | (slack > eps**0.5 * setup.radius**2)
    hypotheses = stationary, nonsingular, strictly_complementary
    M, features = _majorant(setup, theta)
    return Sandwich(
        theta, nu, risk, optimum, Q, S, M, features, weights, constant, risk_constant, *hypotheses
    )


def _moments(setup: Setup, theta: Array) -> Moments:
    distribution, loss, zero = setup.distribution, setup.loss, jnp.zeros((), theta.dtype)
    if loss._multiclass:
        return _class_moments(setup, theta)

    def shifted(shift: Array) -> tuple[Array, tuple[Array, Array]]:
        nodes = distribution._nodes(theta, loss, shift)
        slopes = loss.derivative(nodes.y, matmul(nodes.X, theta) + shift)
        return nodes.second(slopes), (nodes.first(slopes), nodes.second(slopes * slopes))

    # The nodes move with the shift, so this derivative finds the curvature in a kink too.
    _, hessian, (gradient, second) = jax.jvp(shifted, (zero,), (zero + 1,), has_aux=True)
    return Moments(gradient, hessian, second - jnp.outer(gradient, gradient))


def _class_moments(setup: Setup, theta: Array) -> Moments:
    loss, nodes = setup.loss, setup.distribution._nodes(theta, setup.loss, 0)
    (count, d), p = nodes.X.shape, len(theta)
    scores = matmul(nodes.X, theta.reshape(d, -1))

    def spread(by_class: Array) -> Array:
        return (nodes.X[:, :, None] * by_class[:, None, :]).reshape(count, p)

    def hessian_rows(curvatures: Array) -> Array:
        return matmul(nodes.X.T * nodes.weights[None], spread(curvatures))

    gradients = nodes._replace(X=spread(loss.derivative(nodes.y, scores)))
    gradient = gradients.first(1)
    hessian = lax.map(hessian_rows, loss.curvature(nodes.y, scores).swapaxes(0, 1))
    second = matmul(gradients.X.T * nodes.weights[None], gradients.X)
    return Moments(
        gradient, hessian.swapaxes(0, 1).reshape(p, p), second - jnp.outer(gradient, gradient)
    )


def _majorant(setup: Setup, theta: Array) -> tuple[Array, Array]:
    loss, nodes = setup.loss, setup.distribution._nodes(theta, setup.loss, 0)
    features, classes = nodes.second(1), jnp.eye(loss._scores, dtype=theta.dtype)
    scores = matmul(nodes.X, theta.reshape(len(features), -1))[:, 0]
    return jnp.kron(nodes.second(loss._majorizing_curvature(scores)), classes), features
