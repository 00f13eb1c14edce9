"""Classes of losses, and of any function of some parameters."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxerm import bounds, losses
from jaxerm._core.arithmetic import matmul, norm
from jaxerm._core.checks import namespace, within
from jaxerm._core.module import Module, Requirement, static
from jaxerm.classes._base import (
    Extent,
    FunctionClass,
    ball_requirements,
    single_numbers,
)
from jaxerm.classes._linear import Linear
from jaxerm.classes._local import in_row_space
from jaxerm.classes._search import Landscape, Searched
from jaxerm.classes._signs import Signs
from jaxerm.regularizers import Ball


def _loss_requirements(loss: Any) -> list[Requirement]:
    if losses.get(loss)._multiclass:
        raise ValueError(
            "The softmax has several scores. Measure them with VectorLinear: twice its complexity "
            "bounds that of the losses."
        )
    return [*single_numbers(losses.get(loss)), *loss.requirements()]


def _target_requirements(owner: Any, y: Any) -> list[Requirement]:
    if y is None:
        raise ValueError(f"{type(owner).__name__} needs y: call rademacher(key, the_class, X, y).")
    return (
        [owner.loss._target_requirement(y)] if owner.loss._classifies or owner.loss._by_row else []
    )


class LossClass(Searched):
    """The functions (x, y) -> loss(y, θ·x) with θ in a norm ball.

    For the square and quadratic losses in an l2 ball each supremum is a trust-region problem and
    is solved exactly. Any other is not concave, and is sought from θ = 0 and from random starts:
    the result is then a lower estimate, with the contraction bound beside it. There are first
    derivatives only; those of a search hold where it ends at a smooth local maximum.

    Args:
        loss: A loss, or its name.
        ball: A bounded norm ball.
        restarts: The number of starts for each sign vector.
        steps: The number of ascent steps from each.
        optimizer: An Optax optimiser, in place of projected gradient with an adaptive step.

    >>> X, y = jnp.array([[1.0], [2.0]]), jnp.array([1, -1])
    >>> rad = je.rademacher(jax.random.key(0), je.classes.LossClass("hinge", je.L2Ball(1.0)), X, y)
    >>> rad.kind, round(float(rad.value), 6), float(rad.contraction.value)
    ('lower', 0.8125, 1.0)
    """

    loss: Any
    ball: Ball

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            object.__setattr__(self, "loss", losses.get(self.loss))

    @property
    def exact(self) -> bool:
        return type(self.loss) in (losses.Square, losses.Quadratic) and self.ball.isotropic

    @property
    def default_draws(self) -> int:
        return 1024 if self.exact else super().default_draws

    def requirements(self) -> Iterable[Requirement]:
        needed = [
            *super().requirements(),
            *_loss_requirements(self.loss),
            *ball_requirements(self.ball),
        ]
        options = dataclasses.fields(Searched)
        if self.exact and any(getattr(self, field.name) != field.default for field in options):
            raise ValueError(
                "The suprema of this loss in an l2 ball are exact, so there is no search: leave "
                "out restarts, steps and optimizer."
            )
        radii = [radius for _, radius in self.ball.terms().limits]
        return [*needed, within("the ball's radius", namespace(radii).asarray(radii).min(), 0)]

    def data_requirements(self, X: Array, y: Any) -> Iterable[Requirement]:
        return _target_requirements(self, y)

    def extent(self, X: Array, y: Any) -> Extent:
        curvature, slopes = self._parabola(y)
        reach = self.ball.support(X)
        envelope = norm(reach * (curvature * reach + jnp.abs(slopes)))
        lipschitz, predictors = self._contraction(X, y)
        # Bound the operator norm of the signed Gram matrix by its Frobenius norm, and use Jensen.
        ceiling = curvature * norm(reach * reach) + norm(reach * slopes)
        return Extent(lipschitz * predictors.extent(X, y).norm, envelope, ceiling)

    def _parabola(self, y: Array) -> tuple[Array, Array]:
        """Return c and s such that a square loss at the score u is cu² + su and a constant."""
        return self.loss.phi_second(jnp.zeros((), y.dtype)) / 2, self.loss.derivative(y, 0 * y)

    def _prepare(self, X: Array, y: Any) -> Any:
        return in_row_space(X) if self.exact else X, y

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        if not self.exact:
            return super()._suprema(signs, prepared)
        X, y = prepared
        curvature, slopes = self._parabola(y)
        rows = signs.matrix()
        A = curvature * matmul(X.T, rows[:, :, None] * X)
        ((_, radius),) = self.ball.terms().limits
        return bounds.ball_quadratic_max(A, -matmul(rows * slopes, X) / 2, D=radius)

    def _landscape(self, X: Array, y: Any) -> Landscape:
        def start(key: Array, restart: Array) -> Array:
            heading = jax.random.normal(key, X.shape[1:], X.dtype)
            far = 2 * self.ball.support(heading) / jnp.sum(heading * heading) * heading
            return jnp.where(restart == 0, 0, far)

        return Landscape(lambda theta: self.loss(y, matmul(X, theta)), start, self.ball)

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        if self.exact:
            return (2 * n + 6 * min(n, d)) * min(n, d)
        return self.restarts * (4 * n + 12 * d + self.restarts)

    def _contraction(self, X: Array, y: Any) -> tuple[Array, FunctionClass]:
        lipschitz = self.loss.lipschitz(self.ball.support(X).max(), jnp.abs(y).max())
        return lipschitz.astype(X.dtype), Linear(self.ball)


class _Projection(Module):
    """Holds a function where a ball, which is a pytree, may stand instead."""

    function: Callable[[Any], Any] = static()


class Parametric(Searched):
    """The functions x -> function(params, x), for any JAX function of a pytree of parameters.

    The suprema are sought by local search, so the result is a lower estimate. There are first
    derivatives only, which hold where the search ends at a smooth local maximum.

    Args:
        function: Maps the parameters and one row of X to a number.
        init: Maps a random key to parameters, from which a search starts.
        project: Maps parameters to allowed ones. A ball limits all of them, as one vector.
        loss: If given, the class is that of loss(y, function(params, x)).
        restarts: The number of starts for each sign vector.
        steps: The number of ascent steps from each.
        optimizer: An Optax optimiser, in place of projected gradient with an adaptive step. It
            sees the parameters as one vector.

    >>> unit = je.classes.Parametric(
    ...     lambda w, x: jnp.tanh(w @ x), lambda key: jax.random.normal(key, (1,)), je.L2Ball(1.0)
    ... )
    >>> print(je.rademacher(jax.random.key(0), unit, jnp.ones((1, 1))).value)  # tanh(1)
    0.7615...
    """

    function: Callable[[Any, Array], Array] = static()
    init: Callable[[Array], Any] = static()
    project: Any
    loss: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            object.__setattr__(self, "loss", losses.get(self.loss))
        if callable(self.project):
            object.__setattr__(self, "project", _Projection(self.project))

    def requirements(self) -> Iterable[Requirement]:
        if not (callable(self.function) and callable(self.init)):
            raise ValueError("Parametric needs two functions: function(params, x) and init(key).")
        if not isinstance(self.project, Ball | _Projection):
            raise ValueError(
                "project must be a ball, or a function that maps parameters into a bounded set, "
                f"but it is {self.project!r}."
            )
        return [
            *super().requirements(),
            *(ball_requirements(self.project) if isinstance(self.project, Ball) else ()),
            *(() if self.loss is None else _loss_requirements(self.loss)),
        ]

    def data_requirements(self, X: Array, y: Any) -> Iterable[Requirement]:
        return () if self.loss is None else _target_requirements(self, y)

    def _seen(self, X: Array, y: Any) -> Any:
        return X if self.loss is None else (X, y)

    def _landscape(self, X: Array, y: Any) -> Landscape:
        def flatten(params: Any) -> tuple[Array, Callable[[Array], Any]]:
            return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, X.dtype), params))

        _, unflatten = flatten(self.init(jax.random.key(0)))

        def values(point: Array) -> Array:
            scores = jax.vmap(self.function, (None, 0))(unflatten(point), X)
            if scores.size != len(X):
                raise ValueError(
                    f"function must map one row to one number, but gave shape {scores.shape[1:]}."
                )
            scores = scores.reshape(-1).astype(X.dtype)
            return scores if self.loss is None else self.loss(y, scores)

        def project(point: Array) -> Array:
            return flatten(self.project.function(unflatten(point)))[0]

        region = self.project if isinstance(self.project, Ball) else project
        return Landscape(values, lambda key, _: flatten(self.init(key))[0], region)

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        params = jax.eval_shape(self.init, jax.random.key(0))
        row = jax.ShapeDtypeStruct((d,), jnp.float32)
        equations = jax.make_jaxpr(self.function)(params, row).eqns
        inner = sum(var.aval.size for equation in equations for var in equation.outvars)
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        return self.restarts * (2 * n * (inner + 2) + 12 * size + self.restarts)
