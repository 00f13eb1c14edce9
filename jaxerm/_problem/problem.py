"""The objective, in the variables that solvers move."""

import math
import sys
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, epsilon, matmul
from jaxerm._core.compensated import add
from jaxerm._core.module import Module, static
from jaxerm._core.roots import bisect
from jaxerm._core.tolerances import (
    CURVATURE_PEAKS,
    GRADIENT_UNITS,
    KINK_UNITS,
    OUTLIER_RATIO,
    SCORE_UNITS,
    ZERO_SQUARED_UNITS,
)
from jaxerm._designs import Design
from jaxerm._designs.preparation import centre_of, in_row_space
from jaxerm._designs.variables import Coefficients
from jaxerm._problem.linear_solvers import LinearSolver, Solve, System
from jaxerm._runtime.fusion import sum_of_costly
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._model import Coupling, RegularizerModel

_MEDIAN_HALVINGS = 12
"""Enough to find a median to within its own size, anywhere in the range of floats."""


class Problem(Module):
    """Minimise Σ wᵢ phi(uᵢ) + r(θ) over x, where u = sign * (design x) - shift.

    The dual variables are `duals`, which equal phi'(u) at the optimum. They and u have shape (n,),
    or (K, n) with K outputs, and sums run over all their entries. x is flat: the d entries of θ,
    output by output, and then any intercepts.
    """

    design: Design
    linear_solver: LinearSolver = static()
    sign: Array
    shift: Array
    weights: Array
    """They sum to one. Equal weights, signs or shifts are one scalar."""
    loss: Loss
    """The profile of the user's loss on these rows."""
    regularizer: Regularizer
    target_centre: Array
    """What was taken off regression targets, and belongs to the intercept."""
    scale: Array
    """The weighted root mean square of each column."""
    origin: Array
    """The point with θ = 0 and the best intercept."""
    baseline: Array
    """The mean loss at the origin."""
    robust_baseline: Array | None = None
    """The same with outliers cut down to size, for a loss that lets θ ignore outlying targets."""
    negligible: Any = 0
    """An objective that counts as zero at any x; 0 if the optimum must be positive."""
    shift_sizes: Array | None = None
    """The size of what was rounded in making the shift, where that is more than the shift's own."""
    entrywise: bool = static(default=True)
    """Whether rounding errors are bounded by products with |A|, and not by the columns' norms."""

    @classmethod
    def build(
        cls,
        design: Design,
        linear_solver: LinearSolver,
        y: Array,
        weights: Array,
        loss: Loss,
        regularizer: Regularizer,
        offset: Array | None = None,
    ) -> Self:
        """Set a problem up, given weights that sum to one."""
        sign, shift = (jnp.asarray(part, y.dtype) for part in loss.chart(y))
        shift_sizes, loss, lost = loss._shift_sizes(y), loss._profile(y), None
        if offset is not None:  # Large targets and offsets may cancel, or be centred away.
            shift, lost = add((shift, 0), (-sign * offset, 0))
        level = centre = jnp.zeros((), y.dtype)
        if design.intercept and shift.ndim:
            centre = centre_of(lax.stop_gradient(sign * shift).T, weights)
            centre = centre[:, None] if centre.ndim else centre
            shift -= sign * centre
        shift = shift if lost is None else shift + lax.stop_gradient(lost)
        scale = lax.stop_gradient(design).column_norms(lax.stop_gradient(weights))
        terms = sign, shift, weights, loss, regularizer
        if (
            design.form.rounded and shift.ndim
        ):  # What centring and the offset cancel was rounded too.
            cancelled = jnp.abs(centre) + (0 if offset is None else 2 * jnp.abs(offset))
            shift_sizes = (0 if shift_sizes is None else shift_sizes) + cancelled / (
                2 * SCORE_UNITS
            )
        draft = cls(design, linear_solver, *terms, centre, scale, scale, level)

        fixed = lax.stop_gradient(draft)
        sign, shift = fixed.counted(fixed.sign), fixed.counted(fixed.shift)
        if design.intercept:
            level = fixed.loss._best_constant(sign, shift, fixed.output_means)
        origin = draft.pad(jnp.zeros((), y.dtype), level)
        losses = fixed.loss.phi(fixed.normalized(sign * level - shift))
        robust = fixed._winsorized_mean(losses) if loss._ignores_outliers else None
        built = draft.replace(origin=origin, baseline=fixed.mean(losses), robust_baseline=robust)
        if isinstance(shift_sizes, Array):
            built = built.replace(shift_sizes=lax.stop_gradient(shift_sizes))
        return built.with_regularizer(regularizer)

    def with_regularizer(self, regularizer: Regularizer) -> Self:
        new = self.replace(regularizer=regularizer)
        return new.replace(negligible=lax.stop_gradient(new).negligible_at(self.eps))

    def _winsorized_mean(self, losses: Array) -> Array:
        """Cap the losses by their median, leaving out of that the rows that tie for the least."""
        least = jnp.min(jnp.where(self.weights > 0, losses, jnp.inf))
        half, kind = self.mean(losses > least) / 2, jnp.finfo(losses.dtype)
        low, high = (jnp.full_like(least, math.log(end)) for end in (kind.tiny, kind.max))
        median = bisect(
            lambda t: self.mean(losses > jnp.exp(t)) <= half, low, high, _MEDIAN_HALVINGS
        )
        return self.mean(jnp.minimum(losses, OUTLIER_RATIO * jnp.exp(median)))

    @property
    def n(self) -> int:
        return self.design.shape[0]

    @property
    def d(self) -> int:
        return self.design.shape[1] - self.design.intercept * math.prod(self.design.outputs)

    @property
    def eps(self) -> float:
        return epsilon(self.scale)

    @property
    def model(self) -> RegularizerModel:
        return self.regularizer._model(self.theta(self.scale))

    # Points.

    def theta(self, x: Array) -> Array:
        """Drop the intercepts."""
        return lax.slice_in_dim(x, 0, self.d, axis=-1)

    def pad(self, values: Any, fill: Any = 0) -> Array:
        """Extend numbers for the features, by `fill` for the intercepts."""
        values = jnp.broadcast_to(values, (*jnp.shape(values)[:-1], self.d))
        if not self.design.intercept:
            return values
        if jnp.ndim(fill):
            return jnp.concatenate([values, fill.ravel()])
        widths = [(0, 0, 0)] * (values.ndim - 1) + [(0, self.design.shape[1] - self.d, 0)]
        return lax.pad(values, jnp.asarray(fill, values.dtype), widths)

    def with_theta(self, x: Array, theta: Array) -> Array:
        """Replace θ in x, keeping the intercepts."""
        return jnp.concatenate([theta, x[self.d :]]) if self.design.intercept else theta

    def feasible(self, x: Array) -> Array:
        """Move x into the regularizer's domain."""
        theta = self.theta(x)
        inside = self.regularizer.retract(theta)
        return x if inside is theta else self.with_theta(x, inside)

    def point(self, theta: Array, intercept: Array) -> Array:
        """Change variables from a user's coefficients to x."""
        return self.design.variables.point(theta, intercept, self.target_centre)

    def coefficients(self, x: Array) -> Coefficients:
        """Change variables back to θ and the intercept."""
        theta, intercept = self.design.variables.coefficients(x, self.target_centre)
        return theta, intercept - intercept.mean() if self.loss._shift_invariant else intercept

    # A shift-invariant loss is blind to what the outputs have in common.

    def canonical(self, x: Array) -> Array:
        """Take off each feature's coefficients what they have in common, if that costs nothing."""
        if not self.loss._shift_invariant:
            return x
        theta = self.theta(x).reshape(*self.design.outputs, -1)
        return self.with_theta(x, (theta - self.regularizer._common_part(theta)[0]).ravel())

    def redundant(self, moving: Array) -> Any:
        """Mark the first output's coordinate, wherever those of all the outputs are `moving`."""
        if not self.loss._shift_invariant:
            return False
        each = self.design.split(moving)
        return self.design.join(jnp.zeros_like(each).at[0].set(each.all(0)))

    def normalized(self, u: Array) -> Array:
        """Give each row the constant at which the loss is a sum over the outputs."""
        if not self.loss._shift_invariant:
            return u
        return self.loss._normalized(jnp.broadcast_to(u, self.design.scores_shape))

    def linearized(self, curvature: Array) -> Self:
        """Return the problem whose design has the Gram matrix that is the Hessian."""
        return (
            self.replace(design=self.design.centred(curvature))
            if self.loss._shift_invariant
            else self
        )

    def factor(
        self,
        rows: Array,
        diagonal: Array,
        free: Any = True,
        gram: Array | None = None,
        coupling: Coupling | None = None,
    ) -> Solve:
        """Return a solver for the Hessian of these weighted curvatures and the regularizer's."""
        design, coupling = self.linearized(rows).design, coupling and coupling.padded(diagonal.size)
        return self.linear_solver.factor(System(design, rows, diagonal, free, gram, coupling))

    # Related problems.

    def in_row_space(self, linear_solver: LinearSolver) -> Self:
        """Return the same problem in a basis of the rows."""
        design = in_row_space(self.design, self.weights)
        scale, origin = design.column_norms(self.weights), design.variables.to_reduced(self.origin)
        return self.replace(design=design, linear_solver=linear_solver, scale=scale, origin=origin)

    def unreduced(self, x: Array) -> tuple[Self, Array]:
        """Return the same problem and point in the user's features."""
        design, space = self.design.unreduced, self.design.variables
        if design is None:
            return self, x
        scale, origin = design.column_norms(self.weights), space.from_reduced(self.origin)
        return self.replace(design=design, scale=scale, origin=origin), space.from_reduced(x)

    def accurate(self) -> Self:
        """Return the same problem on `Design.accurate`."""
        return self.replace(design=self.design.accurate(to_last_digits=self.entrywise))

    def take_rows(self, chosen: Array) -> Self:
        """Return the problem on some of the rows, with equal weights."""
        sign, shift = (a[..., chosen] if a.ndim else a for a in (self.sign, self.shift))
        weights = jnp.full_like(self.baseline, 1 / chosen.size)
        design, loss = self.design.take_rows(chosen), self.loss._take_rows(chosen)
        return self.replace(design=design, sign=sign, shift=shift, weights=weights, loss=loss)

    def on_columns(self, chosen: Array) -> tuple[Self, Array]:
        """Return the problem with all other features at zero, and where its point lies in x."""
        outputs = math.prod(self.design.outputs)
        starts = jnp.arange(0, self.d, self.d // outputs, dtype=np.int32)
        features = (starts[:, None] + chosen).ravel()
        places = jnp.append(features, np.arange(self.d, self.design.shape[1], dtype=np.int32))
        part = self.replace(
            design=self.design.on_columns(chosen),
            regularizer=self.regularizer._restricted(features),
            scale=self.scale[places],
            origin=self.origin[places],
        )
        return part, places

    # The objective and its derivatives.

    def mean(self, values: Any) -> Array:
        """Average over the rows, with their weights, and add the outputs up."""
        if self.weights.ndim == 0:
            shape = jnp.broadcast_shapes(jnp.shape(values), (self.n,))
            return self.weights * jnp.sum(jnp.broadcast_to(values, shape))
        return jnp.sum(self.weights * values)

    def average(self, values: Array) -> Array:
        """Average over the rows and over the outputs."""
        return self.mean(values) / len(values) if values.ndim == 2 else self.mean(values)

    def output_means(self, values: Array, others: Array | None = None) -> Array:
        """Average each output over the rows, or its products with each of the `others`."""
        if others is not None:
            return matmul(self.weights * values, others.T)
        if not self.design.outputs:
            return self.mean(values)
        weighted = jnp.broadcast_to(self.weights * values, self.design.scores_shape)
        return weighted.sum(1, keepdims=True)

    def counted(self, values: Array) -> Array:
        """Zero the rows of weight zero, whose losses might overflow."""
        return jnp.where(self.weights > 0, values, 0) if self.weights.ndim else values

    def loss_inputs(self, x: Array) -> Array:
        """Return u, the margins or residuals at x."""
        return self.normalized(self.counted(self.sign * self.design.matvec(x) - self.shift))

    def input_step(self, step: Array) -> Array:
        """Return the change in u that a step in x makes."""
        return self.counted(self.sign * self.design.matvec(step))

    def input_sizes(self, x: Array) -> Array:
        """Add up the sizes of the terms in each entry of u."""
        return self.counted(self.design.abs_matvec(x) + self.fixed_sizes)

    @property
    def fixed_sizes(self) -> Array:
        """The part of `input_sizes` that x has no share in."""
        sizes = jnp.abs(self.shift)
        return sizes if self.shift_sizes is None else sizes + self.shift_sizes

    @property
    def rounded(self) -> bool:
        """Whether the user's X may have been rounded before its columns were centred."""
        return self.design.form.rounded and self.design.intercept

    @property
    def centre_errors(self) -> Array:
        """Bound the error of each column's entries that comes from rounding its centre's part."""
        return self.eps / 2 * self.design.variables.centre_sizes(self.scale)

    def centre_rounding(self, x: Array) -> Any:
        """Bound the effect of those errors on a score."""
        return jnp.sum(self.centre_errors * jnp.abs(x)) if self.rounded else 0

    @property
    def constant(self) -> Any:
        """What the user's objective has beyond this one."""
        each = self.loss._constant()
        return self.mean(each) if isinstance(each, Array) else 0

    @property
    def constant_rounding(self) -> Any:
        each = self.loss._constant()
        return GRADIENT_UNITS * self.eps * self.mean(abs(each)) if isinstance(each, Array) else 0

    def loss_gradient(self, duals: Array) -> Array:
        """Return Aᵀ(w·sign·duals), which at duals = phi'(u) is the gradient of the mean loss."""
        return self.design.rmatvec(self.weights * self.sign * duals)

    def curvature(self, u: Array) -> Array:
        """Return phi''(u), which autodiff may have rounded to just below zero."""
        return jnp.maximum(self.loss.phi_second(u), 0)

    def objective(self, x: Array, u: Array) -> Array:
        """Evaluate the objective at a feasible x, whose loss inputs are u."""
        return self.mean(self.loss.phi(u)) + self.regularizer.penalty(self.theta(x))

    # The dual.

    def dual_feasible(self, duals: Array) -> Array:
        """Move duals into the conjugate's domain, and make them orthogonal to any intercept."""
        mean = self.output_means if self.design.intercept else None
        return self.loss._dual_feasible(duals, self.sign, mean)

    def row_gap(self, u: Array, duals: Array) -> Array:
        """Return the mean of the rows' Fenchel-Young gaps, none of which is negative."""
        return sum_of_costly(self.weights * self.loss._row_gaps(duals, u))

    @property
    def lacks_minimum(self) -> Any:
        """Whether some row's loss falls for ever. It is a plain False where that is certain."""
        escape = self.loss._escape(self.baseline)
        if not isinstance(escape, Array):
            return False
        return self.mean(escape != 0) > 0 if escape.ndim else escape != 0

    # Scales.

    @property
    def usual_curvature(self) -> Array:
        """A curvature with which to start."""
        if not self.loss._by_row:
            return self.loss.phi_second(jnp.zeros_like(self.baseline))
        return self.average(self.curvature(self.loss_inputs(self.origin)))

    def peak_curvature(self, u: Array) -> Array:
        """Return the largest curvature: near these inputs, if the rows' losses differ."""
        if self.loss._by_row:
            return self.counted(jnp.maximum(self.curvature(u), self.curvature(0 * u))).max()
        return self.loss.phi_second(jnp.array(CURVATURE_PEAKS, self.scale.dtype)).max()

    def score_sizes(self, x: Array) -> tuple[Array, Any]:
        """Bound, with no pass over X, the sum of a score's terms and the size of the intercept."""
        return self.design.variables.sizes(self.scale, x, self.target_centre)

    @property
    def unpenalized(self) -> Array:
        return self.regularizer.penalty(jnp.ones_like(self.theta(self.scale))) == 0

    def negligible_at(self, eps: float) -> Array:
        """Return what `negligible` is for results of this precision."""
        free, unpenalized = jnp.any(self.regularizer.unrestrained()), self.unpenalized
        level = jnp.where(free | unpenalized, ZERO_SQUARED_UNITS * eps**2 * self.baseline, 0)
        if not self.loss.smooth:
            return jnp.where(unpenalized, KINK_UNITS * eps * self.baseline, level)
        # In a ball, a loss that falls for ever has a positive optimum, even far below rounding.
        lacks_minimum = self.lacks_minimum & ~free
        return jnp.where(lacks_minimum, level * (sys.float_info.epsilon / eps) ** 2, level)

    def objective_size(self, objective: Array) -> Array:
        """Return what `tol` is relative to: the objective, with outlying targets capped."""
        size, robust = jnp.abs(objective), self.robust_baseline
        return size if robust is None else jnp.minimum(size, robust)

    def typical_curvature(self, objective: Array, duals: Array) -> Array:
        """Return mean(s²)/objective, which is a curvature, and has meaning for kinks too."""
        mean_square = self.mean(duals * duals)
        size = self.objective_size(objective) + self.eps * self.objective_size(self.baseline)
        return jnp.where((mean_square > 0) & (size > 0), mean_square / size, 1)

    def squared_size(self, x: Array) -> Array:
        """Return the mean square that x's scores would have if the columns were orthogonal."""
        return jnp.sum(jnp.square(self.scale[: x.size] * x))

    def relative_ridge(self, theta: Array, diagonal: Array) -> Array:
        """Express a curvature in θ, along θ, as a curvature in the scores."""
        return divide(jnp.sum(diagonal * theta * theta), self.squared_size(theta))
