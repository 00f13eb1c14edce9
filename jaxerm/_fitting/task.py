"""A fit's arguments as pytrees, and which of their arrays have a batch axis."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxerm._core.checks import finite, namespace, require, weight_requirements, within
from jaxerm._core.control import select
from jaxerm._core.module import Module, Requirement, static
from jaxerm._designs import Compressed, Design, Form, Matrix, prepare, sparse
from jaxerm._designs.matrices import zero_columns
from jaxerm._fitting.targets import as_given
from jaxerm._problem.linear_solvers import LinearSolver
from jaxerm._problem.problem import Problem
from jaxerm._runtime.chunks import split_marked
from jaxerm._runtime.machine import Machine
from jaxerm.losses import Loss
from jaxerm.losses._base import convexity_requirements
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._bounded import Bounded
from jaxerm.solvers import Solver
from jaxerm.solvers._base import Stop

Unrounded = dict[str, np.ndarray]
"""Those of X, y and the offset that were rounded to float32, as they were given, by name."""


class Data(Module):
    """Everything that the solution depends on, and can be differentiated in.

    The rows are the last axis of y, the weights and the offset.
    """

    X: Matrix
    y: Array
    weights: Array | None
    loss: Loss
    regularizer: Regularizer
    intercept: bool = static()
    outputs: int | None = static(default=None)
    """The number of scores for each row, if there are several."""
    offset: Array | None = None
    bounds: tuple[Array, Array] | None = None
    holds: bool = static(default=False)
    """Whether infinite weights of the regularizer may hold features at zero."""

    @property
    def has_columns(self) -> bool:
        """Whether y has an axis of outputs, before that of the rows."""
        return self.outputs is not None and not self.loss._multiclass

    def with_bounds(self, regularizer: Regularizer, outputs: int = 1) -> Regularizer:
        if self.bounds is None:
            return regularizer
        each = (jnp.tile(a, outputs) if a.ndim and outputs > 1 else a for a in self.bounds)
        return Bounded(regularizer, *each)

    def whole_regularizer(self) -> Regularizer:
        """Return one member's regularizer of the flat θ, with the bounds."""
        regularizer = self.regularizer._finite()
        if self.outputs is None:
            return self.with_bounds(regularizer)
        flat = regularizer._for_outputs(self.X.shape[-1], self.outputs)
        return self.with_bounds(flat, self.outputs)

    def without_held(self, theta: Array) -> Array:
        """Remove what rounding leaves of one member's coefficients that are held at zero."""
        if not self.holds:
            return theta
        held = self.regularizer._held()
        return jnp.where(held[:, None] if self.outputs else held, 0, theta)

    def requirements(self) -> list[Requirement]:
        """List the conditions on all but X, whose check comes free with its column norms."""
        found = [*self.loss.requirements(), *self.regularizer.requirements()]
        found.append(as_given(self.loss._target_requirement(self.y), self.has_columns))
        found += [] if self.weights is None else weight_requirements(self.weights)
        found += convexity_requirements(self.loss, self.y)
        if self.offset is not None:
            found.append(as_given(finite("offset", self.offset), self.outputs is not None))
        return [*found, *self._bound_requirements()]

    def _bound_requirements(self) -> list[Requirement]:
        if self.bounds is None:
            return []
        lower, upper = map(namespace(self.bounds).asarray, self.bounds)
        held = self.regularizer._held() if self.holds else np.False_
        allows_zero = ~held | ((lower <= 0) & (upper >= 0))
        return [
            within("lower", lower, -np.inf),
            within("upper", upper, -np.inf, ends="(]"),
            Requirement("lower", lower, lower <= upper, "at most upper"),
            Requirement("A weight of inf", None, allows_zero, "on a feature whose bounds allow 0"),
        ]

    def with_invalid_replaced(self) -> Self:
        """Replace bad values by valid ones, each argument by itself so that none gains an axis."""

        def mended(part: Any) -> Any:
            half = jax.tree.map(lambda number: jnp.full_like(number, 0.5), part)
            return select(require(part.requirements()), part, half)

        def finite_part(values: Array) -> Array:
            return jnp.where(jnp.isfinite(values), values, 0)

        return self.replace(
            X=jax.tree.map(finite_part, self.X),
            y=jnp.where(require([self.loss._target_requirement(self.y)]), self.y, 1),
            loss=mended(self.loss),
            regularizer=mended(self.regularizer),
            offset=jax.tree.map(finite_part, self.offset),
            bounds=jax.tree.map(
                lambda a: jnp.where(require(self._bound_requirements()), a, 0), self.bounds
            ),
        )

    def row_weights(self) -> Any:
        """Return the weights as they were given, or ones."""
        return np.ones(self.X.shape[-2], self.X.dtype) if self.weights is None else self.weights

    def normalized_weights(self) -> Array:
        """Return the weights scaled to sum to one along the last axis; equal ones if invalid."""
        if self.weights is None:
            return jnp.asarray(1 / self.X.shape[-2], self.X.dtype)
        weights = lax.stop_gradient(self.weights)
        largest = jnp.where(weights >= 0, weights, jnp.inf).max(-1, keepdims=True)
        usable = (largest > 0) & (largest < jnp.inf)
        weights = jnp.where(usable, self.weights, 1) / jnp.where(usable, largest, 1)
        return weights / weights.sum(-1, keepdims=True)

    def design(self, weights: Array, form: Form) -> Design:
        X = zero_columns(self.X, self.regularizer._held()) if self.holds else self.X
        return prepare(X, weights, self.intercept, form, self.outputs)

    def problem(self, design: Design, linear_solver: LinearSolver) -> Problem:
        terms = self.y, self.normalized_weights(), self.loss, self.whole_regularizer()
        return Problem.build(design, linear_solver, *terms, self.offset)


class Task(Module):
    """The data, and how to solve them."""

    data: Data
    solver: Solver | None
    stop: Stop
    init: tuple[Array, Array | None] | None
    history_length: int | None = static()
    memory: int = static()
    machine: Machine = static()
    float64: bool | None = static(default=None)
    """Whether float32 may fall back on float64. None counts as True."""
    engine: str | None = static(default=None)
    """The engine that the caller chose, if any."""
    metric_weights: Array | None = None
    """Weights that sum to one, for what a batch shares. By default the mean of the members'."""

    def requirements(self) -> list[Requirement]:
        starts = [finite("init", part) for part in jax.tree.leaves(self.init)]
        return [*self.data.requirements(), within("tol", self.stop.tol, 0), *starts]

    def with_data(self, **fields: Any) -> Self:
        return self.replace(data=self.data.replace(**fields))

    def laid_out(self) -> Self:
        """Turn a `Compressed` X, which only the kernels read, into a `SparseMatrix`."""
        X = self.data.X
        return self.with_data(X=sparse(X.to_scipy())) if isinstance(X, Compressed) else self


class Batch(NamedTuple):
    """The members of a task."""

    size: int
    varying: frozenset[str]
    """The arrays with a leading batch axis, by path, such as "data.regularizer.lam"."""
    spread: bool = True
    """Whether the members may be divided among the devices."""

    @classmethod
    def of(cls, task: Task, marks: Task) -> Self:
        """Describe the batch of a `vmap`, which marks the leaves that it maps over."""
        members, _ = split_marked(task, marks)
        varying = (_name(path) for path, mark in jax.tree.leaves_with_path(marks) if mark)
        return cls(len(members[0]), frozenset(varying), spread=False)

    def varies(self, part: str) -> bool:
        """Tell whether any array at or under this path has the batch axis."""
        return any(f"{name}.".startswith(f"{part}.") for name in self.varying)

    def marks(self, tree: Any, under: str = "") -> Any:
        """Mark the leaves that have the batch axis, in a task or its part at the path `under`."""
        prefix = under and f"{under}."
        return jax.tree.map_with_path(lambda path, _: prefix + _name(path) in self.varying, tree)

    def by_member_and_feature(self, regularizer: Regularizer) -> Regularizer:
        """Give each batched number a second axis, to broadcast against the features."""
        marks = self.marks(regularizer, "data.regularizer")
        return jax.tree.map(
            lambda a, mark: a.reshape(len(a), -1) if mark else a, regularizer, marks
        )

    def split(self, task: Task) -> tuple[list[Array], Partial]:
        """Return the arrays with the batch axis, and what builds a task around others like them."""
        return split_marked(task, self.marks(task))

    def take(self, task: Task, chosen: Any) -> Task:
        """Index the batch axis."""
        members, merge = self.split(task)
        return merge([member[chosen] for member in members])


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
