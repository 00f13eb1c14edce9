"""A fit's arguments as pytrees, and the problem that they state."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._checks import finite, label_requirement, require, weight_requirements
from jaxerm._module import Module, Requirement, static
from jaxerm._numerics import select
from jaxerm._problem.design import Design
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import method
from jaxerm.losses import Loss, MarginLoss
from jaxerm.losses._base import convexity_requirements
from jaxerm.regularizers import Regularizer
from jaxerm.solvers import Solver
from jaxerm.solvers._base import Stop

UNFINISHED = -1

_FEW_COLUMNS = 16
"""Rows this short make products several times slower than long columns do."""
_FEW_ENTRIES = 2**18
"""A copy this small stays in cache, and costs next to nothing."""


def target_requirement(loss: Loss, y: Any) -> Requirement:
    """Require labels for a margin loss, and finite targets for any other."""
    return label_requirement(y) if isinstance(loss, MarginLoss) else finite("y", y)


class Data(Module):
    """Everything that the solution depends on, and can be differentiated in."""

    X: Array
    y: Array
    weights: Array | None
    loss: Loss
    regularizer: Regularizer
    intercept: bool = static()
    memory: int = static()

    def requirements(self) -> list[Requirement]:
        """List the conditions on all but X, whose check comes free with its column norms."""
        weights = [] if self.weights is None else weight_requirements(self.weights)
        own = [*self.loss.requirements(), *self.regularizer.requirements()]
        own += convexity_requirements(self.loss)
        return [target_requirement(self.loss, self.y), *weights, *own]

    def harmless(self) -> Self:
        """Replace bad values by valid ones, each argument by itself so that none gains an axis."""

        def mended(part: Any, requirements: Any) -> Any:
            half = jax.tree.map(lambda number: jnp.full_like(number, 0.5), part)
            return select(require(requirements), part, half)

        return self.replace(
            X=jnp.where(jnp.isfinite(self.X), self.X, 0),
            y=jnp.where(require([target_requirement(self.loss, self.y)]), self.y, 1),
            loss=mended(self.loss, self.loss.requirements()),
            regularizer=mended(self.regularizer, self.regularizer.requirements()),
        )

    def shares(self) -> Array:
        """Return the weights scaled to sum to one along the last axis; equal ones if invalid."""
        if self.weights is None:
            return jnp.asarray(1 / self.X.shape[-2], self.X.dtype)
        largest = lax.stop_gradient(self.weights).max(-1, keepdims=True)
        usable = (self.weights >= 0).all(-1, keepdims=True) & (largest > 0) & (largest < jnp.inf)
        weights = jnp.where(usable, self.weights, 1) / jnp.where(usable, largest, 1)
        return weights / weights.sum(-1, keepdims=True)

    def design(self, shares: Array, *, narrow: bool, briefly: bool = False) -> Design:
        """Prepare X for these shares. With `narrow`, use the row space where that pays.

        `briefly` says that it is for few products, which may not repay a transposed copy.
        """
        n, d = self.X.shape
        as_given = briefly and d > _FEW_COLUMNS and n * d > _FEW_ENTRIES
        block = self._block() or (n if as_given else None)
        design = Design.build(self.X, shares, self.intercept, block=block)
        return design.narrowed() if narrow and self.narrows else design

    def problem(self, design: Design) -> Problem:
        return Problem.build(design, self.y, self.shares(), self.loss, self.regularizer)

    @property
    def narrows(self) -> bool:
        n, d = self.X.shape[-2:]
        return d > n and self.regularizer.isotropic and method(n, d) != "products"

    @property
    def columns(self) -> int:
        """The number of unknowns that the tuned solvers work with."""
        n, d = self.X.shape[-2:]
        return (n if self.narrows else d) + self.intercept

    def _block(self) -> int | None:
        n, d = self.X.shape[-2:]
        rows = max(self.memory // (8 * (d + 1) * self.X.dtype.itemsize), 1)
        return None if rows >= n else rows

    def design_bytes(self) -> int:
        """Estimate the memory that a prepared design takes beyond X."""
        n, d = self.X.shape[-2:]
        return (
            self.X.dtype.itemsize
            * n
            * d
            * ((self.intercept or not self._block()) + 3 * self.narrows)
        )

    def product_bytes(self) -> int:
        """Estimate the memory of one member's step that uses products with X alone."""
        n, d = self.X.shape[-2:]
        return self.X.dtype.itemsize * (4 * n + 16 * d)

    def newton_bytes(self) -> int:
        """Estimate the memory of one member's Newton step."""
        n, d = self.X.shape[-2:]
        size = self.columns
        copied = (self._block() or n) * size
        matrices = {
            "columns": copied + 4 * size**2,
            "rows": n * size + 4 * n**2,
            "products": copied,
        }
        vectors = (12 if self.loss.smooth else 32) * n + 32 * d
        return self.X.dtype.itemsize * (matrices[method(n, size)] + vectors)

    def lone_bytes(self) -> int:
        """Estimate the memory of a member that has a design of its own."""
        own = self.X.dtype.itemsize * self.X.shape[-2] * self.X.shape[-1]
        return own + self.design_bytes() + self.newton_bytes()


class Task(Module):
    """The data, and how to solve them."""

    data: Data
    solver: Solver | None
    stop: Stop
    init: tuple[Array, Array] | None
    history_length: int | None = static()
    thorough: bool = static(default=True)
    """If False, members that shared steps do not settle are left with the status `UNFINISHED`."""
    typical: Array | None = None
    """Shares that shape the metric of a batch, which then does not depend on who is in it."""


@jax.custom_batching.custom_vmap
def typical_shares(X: Array, shares: Array) -> Array:
    """Return the shares, or their mean over a `vmap` that shares X, which then stays shared."""
    return shares


@typical_shares.def_vmap
def _average(size: int, batched: list[bool], X: Array, shares: Array) -> tuple[Array, bool]:
    if batched[0] or not batched[1]:
        return shares, batched[1]
    return typical_shares(X, shares.mean(0)), False
