"""Distributions on finitely many points, whose risk is a weighted sum."""

import math
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, norm
from jaxerm._core.arrays import check_dense_size, is_sparse
from jaxerm._core.checks import (
    as_count,
    as_design,
    as_shaped,
    as_targets,
    finite,
    is_traced,
    require,
    weight_requirements,
    within,
)
from jaxerm._core.labels import Classes, as_labels, many_classes, two_classes
from jaxerm._core.module import Requirement, static
from jaxerm._core.names import check_rows
from jaxerm._designs import SparseMatrix, as_matrix
from jaxerm._designs.matrices import equal_rows, partial_sums, row_norms, take_rows
from jaxerm._fitting import Fit, read_call, solve, targets_for
from jaxerm._fitting.targets import read_weights
from jaxerm._runtime.compilation import Unoptimised
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.calibration import optimal_risk
from jaxerm.distributions._base import Distribution, signs
from jaxerm.distributions._checks import require_shape
from jaxerm.distributions._nodes import Nodes
from jaxerm.distributions._optimum import Optimum, best_constant, blank_if_absent
from jaxerm.losses import Hinge, Loss, Softmax, ZeroOne
from jaxerm.regularizers import Regularizer


class Atoms(Distribution):
    """A distribution that can list its points."""

    def _atoms(self) -> tuple[Array, Array, Array]:
        """Return the rows, their targets, and their probabilities."""
        raise NotImplementedError

    def _count(self) -> int:
        """Return the number of atoms, without computing anything."""
        raise NotImplementedError

    def _sparse_rows(self) -> SparseMatrix | None:
        """Return the rows, if they are a sparse matrix."""
        return None

    def _choose(self, key: Array, n: int) -> Array:
        """Draw the indices of n atoms."""
        probabilities = self._atoms()[2]
        return jax.random.choice(key, len(probabilities), (n,), p=probabilities)

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        X, y, _ = self._atoms()
        chosen = self._choose(key, n)
        return take_rows(X, chosen), y[chosen]

    def _mean_loss(self, scores: Array, loss: Loss) -> Array:
        _, y, probabilities = self._atoms()
        return jnp.sum(probabilities * loss(y, jnp.where(probabilities > 0, scores.T, 0).T))

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        return self._mean_loss(matmul(self._atoms()[0], theta) + intercept, loss)

    def _risk_size(self) -> int:
        return 4 * self._count() + partial_sums(self._sparse_rows())

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        X, y, probabilities = self._atoms()
        X = X if self._sparse_rows() is None else take_rows(X, jnp.arange(len(y), dtype=jnp.int32))
        return Nodes.of_atoms(X, y, probabilities)

    def _node_count(self) -> int:
        return self._count()

    def _best(
        self, loss: Loss, regularizer: Regularizer, valid: Any, intercept: bool = False
    ) -> Optimum:
        """Fit outside `jit` if the caller is, so that only the stages needed are compiled."""
        X, y, probabilities = _list_atoms(self)
        call = read_call("fit", X, y, loss, regularizer, weights=probabilities, intercept=intercept)
        return _as_optimum(self, solve(call.task), loss, valid)

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        (groups,) = arguments  # Atoms with the same row share a group, and so a score.
        _, y, probabilities = self._atoms()
        if loss._multiclass:  # The logarithms of a group's class frequencies are its best scores.
            mass = jnp.zeros((len(y), loss._scores), y.dtype)
            mass = mass.at[groups, y.astype(jnp.int32)].add(probabilities)
            return self._mean_loss(
                jnp.log(jnp.maximum(mass, jnp.finfo(y.dtype).tiny))[groups], loss
            )
        if loss._classifies:
            mass = jax.ops.segment_sum(probabilities, groups, len(y))
            positive = jax.ops.segment_sum(jnp.where(y == 1, probabilities, 0), groups, len(y))
            return jnp.sum(mass * optimal_risk(loss, divide(positive, mass)))

        def total(scores: Array) -> Array:
            return self._mean_loss(scores[groups], loss)

        return total(best_constant(total, y, 1 if loss.link != "identity" else jnp.abs(y).max()))

    def _feature_scale(self) -> Array:
        probabilities = self._atoms()[2]
        return norm(jnp.sqrt(jnp.where(probabilities > 0, probabilities, 1)) * self._norms())

    def _feature_bound(self) -> Array:
        return self._norms().max()

    def _target_bound(self) -> Array:
        _, y, probabilities = self._atoms()
        return jnp.where(probabilities > 0, jnp.abs(y), 0).max()

    def _norms(self) -> Array:
        X, _, probabilities = self._atoms()
        return jnp.where(probabilities > 0, row_norms(X), 0)


@Unoptimised
def _list_atoms(atoms: Atoms) -> tuple[Array, Array, Array]:
    return atoms._atoms()


@Unoptimised
def _as_optimum(atoms: Atoms, best: Fit, loss: Loss, valid: Any) -> Optimum:
    risk = atoms._risk(best.theta, best.intercept, loss)
    numbers = best.theta, best.intercept, risk, best.objective, best.gap
    return blank_if_absent(Optimum(*numbers, best.converged, best.status), valid)


class Empirical(Atoms):
    """A data set as a population: each row is drawn with probability proportional to its weight.

    For a classification loss y may hold any labels that `fit` takes, and the classes are those that
    occur. The risk of a `Fit` reads them through its `classes`.

    >>> population = je.distributions.Empirical([[1.0], [1.0], [-2.0]], [1, -1, -1])
    >>> round(float(population.risk([1.0], "hinge")), 6), round(float(population.bayes_risk()), 6)
    (0.666667, 0.333333)
    """

    X: Any
    y: Any
    weights: Any = None

    @property
    def dimension(self) -> int:
        return (self.X if is_sparse(self.X) else as_design(self.X)).shape[1]

    def requirements(self) -> Iterable[Requirement]:
        X = as_matrix(self.X)
        rows = X.shape[:1]
        yield finite("X", X)
        yield finite("y", as_shaped(self.y, "y", rows, self._dtype))
        if self.weights is not None:
            yield from weight_requirements(as_shaped(self.weights, "weights", rows, self._dtype))

    def _checked(self, *others: Any) -> tuple[Self, Any]:
        check_rows(self.X, y=self.y, weights=self.weights)
        as_targets(self.y, X := as_matrix(self.X))  # It raises if rounding wipes them out.
        weights = read_weights(self.weights, X.shape[:1], X.dtype)
        return super(Empirical, self.replace(X=X, weights=weights))._checked(*others)

    def _mapped(self, features: Any) -> Distribution:
        return self.replace(X=features(self.X if hasattr(self.X, "shape") else np.asarray(self.X)))

    def _frame(self) -> Any:
        return self.X

    def _common_dtype(self, arrays: list[Any]) -> Any:
        return as_matrix(self.X).dtype

    def _coded(self, loss: Any) -> tuple[Distribution, Loss]:
        if not loss._classifies:
            return self, loss
        y, weights = as_labels(self.y), self.weights
        several = isinstance(loss, ZeroOne) and not is_traced(y) and len(np.unique(y)) > 2
        if not (loss._multiclass or several):
            return self._with_codes(*two_classes(y)), loss
        require(loss.requirements())
        by_weight = weights is not None and not is_traced(weights) and np.shape(weights) == y.shape
        counted = np.asarray(weights) > 0 if by_weight else True
        codes, classes = many_classes(y, None if several else loss.classes, counted)
        return self._with_codes(codes, classes), loss._for_classes(len(classes.labels))

    def _coded_as(self, predictor: Any, loss: Loss, outputs: int | None) -> Distribution:
        if getattr(predictor, "labels", None) is not None:
            return self._with_codes(targets_for(predictor, self.y, loss))
        if not loss._classifies:
            return self
        if outputs is None:
            return self._coded(Hinge())[0]
        # Bare coefficients have a column for each label that occurs, unless the labels number them.
        if is_traced(y := as_labels(self.y)) or np.isin(y, np.arange(outputs)).all():
            return self
        law, loss = self._coded(loss if loss._multiclass else Softmax())
        if loss._scores != outputs:
            raise ValueError(f"theta has {outputs} columns, but y holds {loss._scores} classes.")
        return law

    def _with_codes(self, codes: Any, classes: Classes | None = None) -> Self:
        check_rows(self.X, y=self.y, weights=self.weights)
        return self.replace(y=codes)

    def _check_loss(self, loss: Loss) -> None:
        """A sum over the rows covers every loss."""

    def _loss_requirements(self, loss: Loss) -> Iterable[Requirement]:
        return [loss._target_requirement(self.y)]

    def _atoms(self) -> tuple[Array, Array, Array]:
        weights = jnp.ones_like(self.y) if self.weights is None else self.weights
        weights = weights / jax.lax.stop_gradient(weights.max())
        return self.X, self.y, weights / weights.sum()

    def _count(self) -> int:
        return len(self.y)

    def _sparse_rows(self) -> SparseMatrix | None:
        return self.X if isinstance(self.X, SparseMatrix) else None

    def _choose(self, key: Array, n: int) -> Array:
        if self.weights is None:
            return jax.random.randint(key, (n,), 0, len(self.y), jnp.int32)
        return super()._choose(key, n)

    def _bayes_arguments(self, loss: Loss) -> tuple[Any, ...]:
        if is_traced(self.X):
            raise ValueError("bayes_risk groups the equal rows of X, so X must not be traced.")
        return (equal_rows(self.X),)


class BiasedCoin(Atoms):
    """One constant feature x = `scale`, and labels ±1 with E y = `mean`.

    With the hinge loss on the ball of radius 1/scale, ERM takes a majority vote. For odd n its
    expected excess risk is then 2|mean| P(the vote is wrong): about 0.17 of Proposition 4's
    bound when mean = 0.75/√n.

    >>> float(je.distributions.BiasedCoin(0.5).risk([1.0], "hinge"))
    0.5
    """

    mean: Any
    scale: Any = 1.0

    @property
    def dimension(self) -> int:
        return 1

    def requirements(self) -> Iterable[Requirement]:
        require_shape("mean", self.mean, ())
        require_shape("scale", self.scale, ())
        return [within("mean", self.mean, -1, 1, "[]"), finite("scale", self.scale)]

    def _atoms(self) -> tuple[Array, Array, Array]:
        y = jnp.array([1, -1], self._dtype)
        return jnp.full((2, 1), self.scale), y, (1 + self.mean * y) / 2

    def _count(self) -> int:
        return 2

    def _bayes_arguments(self, loss: Loss) -> tuple[Any, ...]:
        return (np.zeros(2, np.int32),)


class Memorizer(Distribution):
    """A population on which ERM memorises its sample, and Proposition 4 is tight to a factor 2.

    The label is fair. With probability 1 - `rare`, y·x = `shared`·e₀ + e_j for j uniform on
    1..`cells`; otherwise y·x = -`tau`·e₀. Take the hinge loss, shared = 1/√n, the ball of radius
    √n and cells ≫ n. The ball then holds a predictor along e₀ that is nearly always right, but
    ERM spends its norm on the cells it saw.

    >>> hard = je.distributions.Memorizer(cells=100, shared=0.25, rare=0.125, tau=0.0625)
    >>> float(hard.risk(4 * jnp.eye(101)[0], "hinge"))
    0.15625
    """

    cells: int = static()
    shared: Any
    rare: Any = 0.05
    tau: Any = 0.001

    @property
    def dimension(self) -> int:
        return as_count("cells", self.cells) + 1

    def requirements(self) -> Iterable[Requirement]:
        refuse_oversized(
            f"One predictor for {self.dimension:,} features",
            self.dimension * jnp.result_type(float).itemsize,
            "Use fewer cells.",
        )
        for name in ("shared", "rare", "tau"):
            require_shape(name, getattr(self, name), ())
        return [
            finite("shared", self.shared),
            within("rare", self.rare, 0, 1, "[)"),
            within("tau", self.tau, 0, ends="()"),
        ]

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        check_dense_size("The sample", (n, self.dimension), self._dtype.itemsize)
        for_label, for_kind, for_cell = jax.random.split(key, 3)
        y = signs(for_label, 0.5, n, self._dtype)
        is_rare = signs(for_kind, self.rare, n, self._dtype) > 0
        cell = jnp.where(is_rare, -1, jax.random.randint(for_cell, (n,), 0, self.cells, jnp.int32))
        first = jnp.where(is_rare, -self.tau, self.shared)
        rows = jnp.column_stack([first, jax.nn.one_hot(cell, self.cells, dtype=self._dtype)])
        return y[:, None] * rows, y

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        y = jnp.array([[1], [-1]], self._dtype)
        common = loss(y, y * (self.shared * theta[0] + theta[1:]) + intercept).mean()
        rare = loss(y, -y * self.tau * theta[0] + intercept).mean()
        return (1 - self.rare) * common + self.rare * rare

    def _risk_size(self) -> int:
        return 8 * self.dimension

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        return self._listed(merged=False)._nodes(theta, loss, shift)

    def _node_count(self) -> int:
        return 2 * self.dimension

    def _minimizer(self, loss: Loss, regularizer: Regularizer, intercept: bool) -> Optimum:
        # The cells are exchangeable, so a rotation-invariant regularizer treats them as one.
        merged = regularizer.isotropic
        best = self._listed(merged)._best(loss, regularizer, True, intercept)
        cells = best.theta[1:] / math.sqrt(self.cells if merged else 1)
        return best.replace(theta=jnp.append(best.theta[0], jnp.broadcast_to(cells, self.cells)))

    def _listed(self, merged: bool) -> Empirical:
        count = 1 if merged else self.cells
        check_dense_size("The list of atoms", (2 * count + 2, count + 1), self._dtype.itemsize)
        unit = 1 / math.sqrt(self.cells) if merged else 1.0
        rows = (unit * jnp.eye(count + 1, dtype=self._dtype)).at[:, 0].set(self.shared)
        rows = rows.at[0, 0].set(-self.tau)
        weights = jnp.full(count + 1, (1 - self.rare) / count).at[0].set(self.rare)
        y = jnp.repeat(jnp.array([1, -1], self._dtype), count + 1)
        return Empirical(jnp.concatenate([rows, -rows]), y, jnp.tile(weights, 2))

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        return optimal_risk(loss, jnp.ones((), self._dtype))  # x reveals y.

    def _feature_scale(self) -> Array:
        return jnp.sqrt((1 - self.rare) * (1 + self.shared**2) + self.rare * self.tau**2)

    def _feature_bound(self) -> Array:
        return jnp.maximum(jnp.hypot(1, self.shared), jnp.where(self.rare > 0, self.tau, 0))
