"""Suprema by local search from several starts, which give lower estimates."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.checks import as_count
from jaxerm._core.control import select, vary_together
from jaxerm._core.danskin import with_slope_of
from jaxerm._core.module import Requirement, static
from jaxerm.classes._base import FunctionClass
from jaxerm.classes._signs import Signs
from jaxerm.regularizers import Ball

Objective = Callable[[Array], Array]
_LONGEST_STEP = 64
_NUDGE = 1e-3
"""A point within this share of the edge of its region counts as held there."""


class Landscape(NamedTuple):
    """A class on a sample, as a function of one flat vector of parameters."""

    values: Callable[[Array], Array]
    """Maps the parameters to the n values of the function."""
    start: Callable[[Array, Array], Array]
    """Maps a key and the number of a restart to parameters."""
    region: Ball | Callable[[Array], Array]
    """Where the parameters must lie: a ball, or the projection on a set."""

    def against(self, signs: Array) -> Objective:
        """Return the correlation with one sign vector, as a function of the parameters."""
        return lambda point: jnp.mean(signs * self.values(point))

    def project(self, point: Array) -> Array:
        """Return the nearest allowed parameters."""
        return self.region.project(point) if isinstance(self.region, Ball) else self.region(point)

    def scale(self, start: Array) -> Array:
        """Return a length that a first step may have."""
        length = norm(start)
        if isinstance(self.region, Ball):
            length = jnp.maximum(length, self.region.support(jnp.ones_like(start[:1])))
        return jnp.where((length > 0) & jnp.isfinite(length), length, 1)


class Searched(FunctionClass):
    """A class whose suprema are sought by projected ascent.

    Each sign vector is paired with its negative. That cancels whatever all the functions share,
    which would be most of the noise, and keeps the estimate from falling below zero.
    """

    restarts: int = static(default=8, kw_only=True)
    steps: int = static(default=50, kw_only=True)
    optimizer: optax.GradientTransformation | None = static(default=None, kw_only=True)

    @property
    def exact(self) -> bool:
        return False

    @property
    def default_draws(self) -> int:
        return 64

    def requirements(self) -> Iterable[Requirement]:
        as_count("restarts", self.restarts)
        as_count("steps", self.steps, 1, 2**31 - 1)
        if not (self.optimizer is None or isinstance(self.optimizer, optax.GradientTransformation)):
            raise ValueError(
                f"optimizer must be None or one such as optax.adam(0.1), not {self.optimizer!r}."
            )
        return ()

    def _landscape(self, X: Array, y: Any) -> Landscape:
        raise NotImplementedError

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        landscape = self._landscape(*prepared)
        frozen = lax.stop_gradient(self)._landscape(*lax.stop_gradient(prepared))

        def from_one_start(row: Array, key: Array, restart: Array) -> Array:
            start = frozen.project(frozen.start(jax.random.fold_in(key, restart), restart))
            if self.optimizer is None:
                best = _climb(frozen.against(row), frozen, start, self.steps)
            else:
                best = _climb_with(self.optimizer, frozen.against(row), frozen, start, self.steps)
            return len(row) * _value_at(landscape.against(row), landscape, lax.stop_gradient(best))

        def for_one_draw(row: Array, key: Array) -> Array:
            search = jax.vmap(jax.vmap(from_one_start, (None, None, 0)), (0, None, None))
            found = search(jnp.stack([row, -row]), key, jnp.arange(self.restarts, dtype=jnp.uint32))
            so_far = jnp.tri(self.restarts, dtype=bool)
            return jnp.where(so_far, found[:, None], -jnp.inf).max(-1).mean(0)

        return jax.vmap(for_one_draw)(signs.matrix(), signs.keys())


class _Point(NamedTuple):
    position: Array
    value: Array
    gradient: Array


def _visit(objective: Objective, position: Array) -> _Point:
    return _Point(position, *jax.value_and_grad(objective)(position))


def _climb(objective: Objective, landscape: Landscape, start: Array, steps: int) -> Array:
    """Run projected gradient ascent, lengthening the step after a gain and shortening it else."""
    scale = landscape.scale(start)

    def step(_: Array, state: tuple[_Point, Array]) -> tuple[_Point, Array]:
        best, length = state
        heading = divide(best.gradient, norm(best.gradient))
        trial = _visit(objective, landscape.project(best.position + length * heading))
        gained = trial.value > best.value
        length = jnp.where(gained, jnp.minimum(1.5 * length, _LONGEST_STEP * scale), 0.4 * length)
        return select(gained, trial, best), length

    state = vary_together((_visit(objective, start), scale))
    return lax.fori_loop(0, steps, step, state)[0].position


def _climb_with(
    optimizer: optax.GradientTransformation,
    objective: Objective,
    landscape: Landscape,
    start: Array,
    steps: int,
) -> Array:
    """Run an Optax optimiser with a projection after each step, and keep the best point seen."""
    update = optax.with_extra_args_support(optimizer).update

    def step(_: Array, state: tuple[_Point, _Point, Any]) -> tuple[_Point, _Point, Any]:
        best, here, memory = state
        descent = {
            "value": -here.value,
            "grad": -here.gradient,
            "value_fn": lambda p: -objective(p),
        }
        change, memory = update(-here.gradient, memory, here.position, **descent)
        there = _visit(objective, landscape.project(here.position + change.astype(start.dtype)))
        return select(there.value > best.value, there, best), there, memory

    first = _visit(objective, start)
    state = vary_together((first, first, optimizer.init(start)))
    return lax.fori_loop(0, steps, step, state)[0].position


def _value_at(objective: Objective, landscape: Landscape, best: Array) -> Array:
    """Evaluate at a local maximum, with a derivative that counts the movement of the region."""
    value, gradient = jax.value_and_grad(objective)(best)
    gradient = lax.stop_gradient(gradient)
    if isinstance(ball := landscape.region, Ball):
        edges = [norm(best, p) >= (1 - _NUDGE) * radius for p, radius in ball.terms().limits]
        held = jnp.stack(edges).any()
        return with_slope_of(value, value + ball.support(jnp.where(held, gradient, 0)))
    beyond = best + _NUDGE * landscape.scale(best) * divide(gradient, norm(gradient))
    return with_slope_of(value, value + jnp.sum(gradient * landscape.project(beyond)))
