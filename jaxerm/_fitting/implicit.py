"""The implicit function theorem, for a point that solves a symmetric system of equations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxerm._runtime.chunks import split_marked


class Known(NamedTuple):
    """Which of a member's derivatives can be trusted."""

    coefficients: Array
    objective: Array


class Equations(Protocol):
    """The KKT equations of a problem on an active set, as an engine states and solves them."""

    def residual(self, problem: Any, active: Any, point: Any) -> Any: ...

    def solve_kkt(self, problem: Any, active: Any, point: Any, right: Any) -> Any:
        """Solve the linearised system. It is never differentiated."""


def sparse_jvp(function: Callable[[Any], Any], primal: Any, tangent: Any) -> tuple[Any, Any]:
    """Differentiate in the perturbed leaves only: zeros cost products, and meet infinities."""
    moving = jax.tree.map(lambda leaf: not isinstance(leaf, SymbolicZero), tangent)
    leaves, merge = split_marked(primal, moving)
    return jax.jvp(
        lambda leaves: function(merge(leaves)), (leaves,), (split_marked(tangent, moving)[0],)
    )


def divide(equations: Equations, problem: Any, active: Any, point: Any, right: Any) -> Any:
    """Solve the linearised system, differentiably in everything."""
    # One flat vector, since JAX cannot transpose a solve whose right side has a constant leaf.
    # Empty leaves stay out: an empty slice can make jaxlib 0.10 garble the LAPACK calls after it.
    filled, merge = split_marked(lax.stop_gradient(right), jax.tree.map(jnp.size, right))
    _, unravel = ravel_pytree(filled)

    def unflatten(flat: Array) -> Any:
        return merge(unravel(flat))

    def flatten(point: Any) -> Array:
        return ravel_pytree([leaf for leaf in jax.tree.leaves(point) if leaf.size])[0]

    fixed = lax.stop_gradient((problem, active, point))

    def product(step: Array) -> Array:
        residual = functools.partial(equations.residual, problem, active)
        return flatten(jax.jvp(residual, (point,), (unflatten(step),))[1])

    def inverse(_: Any, flat: Array) -> Array:
        # Zero stays zero, even for a member whose factor is NaN.
        return jnp.where(flat.any(), flatten(equations.solve_kkt(*fixed, unflatten(flat))), 0)

    return unflatten(lax.custom_linear_solve(product, flatten(right), inverse, symmetric=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def root(equations: Equations, problem: Any, active: Any, point: Any) -> Any:
    """Return `point`, as the function of the problem that keeps the residual at zero."""
    return point


def _root_jvp(equations: Equations, primals: Any, tangents: Any) -> tuple[Any, Any]:
    problem, active, _ = primals
    point = root(equations, *primals)  # Itself differentiable, which gives the higher orders.
    _, drift = sparse_jvp(
        lambda moved: equations.residual(moved, active, point), problem, tangents[0]
    )
    return point, divide(equations, problem, active, point, jax.tree.map(jnp.negative, drift))


root.defjvp(_root_jvp, symbolic_zeros=True)
