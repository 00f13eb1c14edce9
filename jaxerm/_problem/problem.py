"""The objective and its duality gap."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._module import Module
from jaxerm._numerics import bisect, divide, epsilon, only_if, soft_threshold
from jaxerm._problem.compensated import exact_dot
from jaxerm._problem.design import Design, trimmed_centre
from jaxerm._problem.limits import Limits
from jaxerm.losses import Loss, MarginLoss
from jaxerm.regularizers import Regularizer

ROUNDING_UNITS = 4
"""The rounding allowance, in units of machine epsilon."""

_SATURATED_MARGIN = 40.0


class Problem(Module):
    """Minimise Σ wᵢ phi(uᵢ) + r(θ) over x, where u = sign * (design x) - shift.

    The dual variables are `slopes`, one per row, which equal phi'(u) at the optimum.
    """

    design: Design
    sign: Any
    shift: Any
    weights: Array
    """They sum to one. Equal weights are one scalar."""
    loss: Loss
    regularizer: Regularizer
    target_centre: Any
    """What was taken off regression targets, and belongs to the intercept."""
    scale: Array
    """The weighted root mean square of each column."""
    origin: Array
    """The point with θ = 0 and the best intercept."""
    baseline: Array
    """The objective at the origin."""

    @classmethod
    def build(
        cls, design: Design, y: Array, weights: Array, loss: Loss, regularizer: Regularizer
    ) -> Self:
        """Set a problem up, given weights that sum to one."""
        sign, shift = (jnp.asarray(part, y.dtype) for part in loss.chart(y))
        centre = jnp.zeros((), y.dtype)
        if design.intercept and shift.ndim:
            centre = trimmed_centre(lax.stop_gradient(shift), weights)
        scale = lax.stop_gradient(design).column_norms(lax.stop_gradient(weights))
        zero = jnp.zeros_like(scale)
        draft = cls(
            design, sign, shift - centre, weights, loss, regularizer, centre, scale, zero, centre
        )
        fixed = lax.stop_gradient(draft)
        level = fixed._best_constant() if design.intercept else zero[0]
        baseline = fixed.mean(fixed.loss.phi(fixed._constant_arguments(level)))
        return draft.replace(origin=zero.at[-1].set(level), baseline=baseline)

    def _constant_arguments(self, level: Array) -> Array:
        return self._counted(jnp.broadcast_to(self.sign * level - self.shift, self.n))

    def _best_constant(self) -> Array:
        def slope(level: Array) -> Array:
            return self.mean(self.sign * self.loss.phi_prime(self._constant_arguments(level)))

        zero = jnp.zeros_like(self.scale[0])
        side = -jnp.sign(slope(zero))
        far = jnp.max(side * self._counted(self.shift))
        far = far + _SATURATED_MARGIN if isinstance(self.loss, MarginLoss) else far
        return side * bisect(lambda level: side * slope(side * level) >= 0, zero, far)

    @property
    def n(self) -> int:
        return self.design.shape[0]

    @property
    def d(self) -> int:
        return self.design.shape[1] - self.design.intercept

    @property
    def eps(self) -> float:
        return epsilon(self.scale)

    def theta(self, x: Array) -> Array:
        """Drop the intercept's coordinate."""
        return x[..., : self.d]

    def pad(self, values: Any, fill: Any = 0) -> Array:
        """Extend numbers for the features, by `fill` for the intercept."""
        values = jnp.broadcast_to(values, (*jnp.shape(values)[:-1], self.d))
        last = jnp.full((*values.shape[:-1], int(self.design.intercept)), fill, values.dtype)
        return jnp.concatenate([values, last], axis=-1)

    def with_theta(self, x: Array, theta: Array) -> Array:
        """Replace θ in x, keeping the intercept's coordinate."""
        return jnp.concatenate([theta, x[self.d :]])

    def feasible(self, x: Array) -> Array:
        """Pull x into the regularizer's domain."""
        return self.with_theta(x, self.regularizer.retract(self.theta(x)))

    def on(self, design: Design) -> Self:
        """Return the same problem on a narrowed design."""
        origin = design.narrow(self.origin)
        return self.replace(design=design, scale=design.column_norms(self.weights), origin=origin)

    def careful(self, last_digits: Array | None = None) -> Self:
        """Return the same problem, with long sums over the rows that do not drift.

        Where the traced `last_digits` is true, they take the slower way that loses none.
        """
        return self.replace(design=self.design.replace(careful=True, last_digits=last_digits))

    def point(self, theta: Array, intercept: Array) -> Array:
        """Change variables from a user's coefficients to x."""
        if self.design.centre is not None:
            level = exact_dot(self.design.centre, theta, intercept, -self.target_centre)
            theta = jnp.append(theta, level)
        return self.design.narrow(theta)

    def coefficients(self, x: Array) -> tuple[Array, Array]:
        """Change variables back to θ and the intercept."""
        x = self.design.widen(x)
        if self.design.centre is None:
            return x, jnp.zeros_like(x[0])
        return x[:-1], exact_dot(-self.design.centre, x[:-1], x[-1], self.target_centre)

    def rows(self, chosen: Array) -> Self:
        """Return the problem on some of the rows, with equal weights."""
        sign, shift = (part[chosen] if part.ndim else part for part in (self.sign, self.shift))
        weights = jnp.full_like(self.baseline, 1 / chosen.size)
        return self.replace(
            design=self.design.rows(chosen), sign=sign, shift=shift, weights=weights
        )

    def mean(self, values: Any) -> Array:
        """Average over the rows, with their weights."""
        if self.weights.ndim == 0:
            return self.weights * jnp.sum(jnp.broadcast_to(values, self.n))
        return jnp.sum(self.weights * values)

    def _counted(self, values: Array) -> Array:
        """Zero the rows of weight zero, whose losses might overflow."""
        return jnp.where(self.weights > 0, values, 0) if self.weights.ndim else values

    def arguments(self, x: Array) -> Array:
        """Return u, the margins or residuals at x."""
        return self._counted(self.sign * self.design.scores(x) - self.shift)

    def push(self, step: Array) -> Array:
        """Return the change in u that a step in x makes."""
        return self._counted(self.sign * self.design.scores(step))

    def pull(self, slopes: Array) -> Array:
        """Return the gradient in x of the mean loss, had it these slopes."""
        return self.design.adjoint(self.weights * self.sign * slopes)

    def objective(self, x: Array, u: Array) -> Array:
        """Evaluate the objective at a feasible x, whose arguments are u."""
        return self.mean(self.loss.phi(u)) + self.regularizer.penalty(self.theta(x))

    def allowance(self, objective: Array, tol: Any) -> Array:
        """Return the largest gap that counts as converged."""
        # At a kink the rounding of a score reaches the objective undiminished.
        units = ROUNDING_UNITS * (1 if self.loss.smooth else 4)
        return tol * jnp.abs(objective) + units * self.eps * jnp.abs(self.baseline)

    def stiffness(self, objective: Array, slopes: Array) -> Array:
        """Estimate slope per unit of u: a curvature that has meaning even for a loss with kinks."""
        energy = self.mean(slopes * slopes)
        size = jnp.abs(objective) + self.eps * jnp.abs(self.baseline)
        return jnp.where((energy > 0) & (size > 0), energy / size, 1)

    def spread(self, theta: Array) -> Array:
        """Return the mean square that θ's scores would have if the columns were orthogonal."""
        return jnp.sum(jnp.square(self.theta(self.scale) * theta))

    def relative_ridge(self, theta: Array, diagonal: Array) -> Array:
        """Express a curvature in θ, along θ, as a curvature in the scores."""
        return divide(jnp.sum(diagonal * theta * theta), self.spread(theta))

    def balance(self, slopes: Array) -> Array:
        """Make slopes dual feasible: in the conjugate's domain, and orthogonal to an intercept.

        The domain is an interval around 0, so the heavier side can always be scaled down.
        """
        slopes = self.loss.nearest_slope(slopes)
        if not self.design.intercept:
            return slopes
        signed = self.sign * slopes
        up, down = self.mean(jnp.maximum(signed, 0)), self.mean(jnp.maximum(-signed, 0))
        lighter = jnp.minimum(up, down)
        return slopes * jnp.where(signed > 0, divide(lighter, up), divide(lighter, down))

    def certify(self, x: Array, u: Array, slopes: Array) -> tuple[Array, Array]:
        """Return the objective at a feasible x, and the duality gap that any slopes prove."""
        slopes = self.balance(slopes)
        return self._certify(x, u, slopes, self.pull(slopes), tangent=False)

    def certify_by_gradient(self, x: Array, u: Array) -> tuple[Array, Array, Array]:
        """Certify with the slopes phi'(u), and also return the gradient of the mean loss."""
        slopes = self.loss.phi_prime(u)
        gradient = self.pull(slopes)
        if self.design.intercept:
            return *self.certify(x, u, slopes), gradient
        tangent = self.regularizer.terms().l1 is None or self.loss.quadratic
        return *self._certify(x, u, slopes, gradient, tangent), gradient

    def certify_by_moments(
        self, x: Array, objective: Array, gradient: Array, means: Array
    ) -> Array:
        """Return a quadratic loss's gap from its objective and gradient, without a pass over X.

        `means` are those of the features' columns. No column may be `uneven`.
        """
        zero = jnp.zeros_like(objective)
        bend, ceiling = self.loss.phi_second(zero), objective + self.loss.phi_conjugate(zero)
        energy = 2 * bend * jnp.maximum(ceiling - self.regularizer.penalty(self.theta(x)), 0)
        # Shifting every slope alike makes them orthogonal to the intercept.
        shift = gradient[-1] if self.design.intercept else zero
        rounding = ROUNDING_UNITS * self.eps * self.theta(self.scale) * jnp.sqrt(energy)
        v = shift * means - self.theta(gradient)
        gap, factor = self._regularizer_gap(self.theta(x), v, rounding)
        gap += (jnp.square(1 - factor) * energy + shift * shift) / (2 * bend)
        return jnp.maximum(jnp.fmin(gap, ceiling), 0)

    def _certify(
        self, x: Array, u: Array, slopes: Array, pulled: Array, tangent: bool
    ) -> tuple[Array, Array]:
        """Sum the Fenchel-Young gaps of loss and regularizer, none of which is negative.

        `tangent` says that the slopes are phi'(u), and that scaling them needs no conjugate.
        """
        values = self.loss.phi(u)
        objective = self.mean(values) + self.regularizer.penalty(self.theta(x))
        # The product `pulled` is known only up to its rounding, so any value that near will do.
        # Without this, no equality constraint of the dual could ever be met.
        rounding = ROUNDING_UNITS * self.eps * self.theta(self._pull_sizes(slopes))
        gap, factor = self._regularizer_gap(self.theta(x), -self.theta(pulled), rounding)
        if tangent and self.loss.quadratic:
            bend = self.loss.phi_second(jnp.zeros_like(gap))
            gap += jnp.square(1 - factor) * self.mean(slopes * slopes) / (2 * bend)
        elif tangent:
            gap = jnp.where(factor == 1, gap, jnp.inf)
        else:
            scaled = factor * slopes
            gap += self.mean(values + self.loss.phi_conjugate(scaled) - scaled * u)
        # Slopes of zero are always feasible: the optimum is at least the loss's own infimum.
        trivial = objective + self.loss.phi_conjugate(jnp.zeros_like(objective))
        return objective, jnp.maximum(jnp.fmin(gap, trivial), 0)

    def _pull_sizes(self, slopes: Array) -> Array:
        """Bound the sum of the sizes of the terms in `pull`.

        Cauchy-Schwarz needs no pass over X, but is far too large if huge entries meet no slope.
        """
        bound = self.scale * jnp.sqrt(self.mean(slopes * slopes))

        def summed(bound: Array) -> Array:
            return jnp.minimum(bound, 4 * self.design.adjoint_sizes(self.weights * slopes))

        return only_if(self.design.uneven, summed, bound)

    def _regularizer_gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        limits = Limits.of(self.regularizer, theta)
        prices = limits.prices(self.regularizer, soft_threshold(v, rounding))
        nearest = jnp.clip(limits.subgradient(theta, prices, v), v - rounding, v + rounding)
        gap, factor = self.regularizer.fenchel_gap(theta, nearest)
        if not limits.exponents:
            return gap, factor
        # The prices are only a guess, so v itself may prove more.
        plain, whole = self.regularizer.fenchel_gap(theta, v)
        return jnp.where(whole == 1, jnp.fmin(plain, gap), gap), factor
