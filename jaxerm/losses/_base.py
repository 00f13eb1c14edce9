"""What a loss is, and everything that follows from its one-variable profile."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import as_float, divide, scaled
from jaxerm._core.checks import finite, label_requirement
from jaxerm._core.module import Module, Requirement
from jaxerm._core.namespace import xp
from jaxerm._core.roots import FAR, nearest_minimizer
from jaxerm._core.tensors import from_tensors

Lines = Sequence[tuple[Any, Any]]
Mean = Callable[..., Array]
"""Averages each output over the rows or, given two arrays, the product of each pair of outputs."""

SATURATED_MARGIN = 40.0
"""A margin beyond which a loss that levels off has done so, as far as float64 shows."""


class Loss(Module):
    """A loss phi(u), where u is the margin or the residual of a score.

    Subclass `MarginLoss` or `RegressionLoss`, and define either `phi`, if it is differentiable,
    or `lines`, if it is piecewise linear. It must be non-negative. Derivatives then come from
    autodiff and the conjugate from bisection; override them where a closed form is faster.
    Annotated attributes become fields, which can be batched and differentiated.

    >>> class LogCosh(je.losses.RegressionLoss):
    ...     def phi(self, u):
    ...         return jnp.logaddexp(u, -u) - jnp.log(2)
    >>> float(LogCosh().lipschitz())
    1.0
    """

    convex: ClassVar[bool] = True
    trainable: ClassVar[bool] = True
    """False for a loss that serves evaluation and theory only."""
    quadratic: ClassVar[bool] = False
    """Whether the curvature is constant, so that one Gram matrix is every member's Hessian."""

    link: ClassVar[str] = "identity"
    """How `Fit.predict` reads scores: "identity", "log" or "sigmoid" for a regression, and "sign",
    "logit" or "softmax" for classes."""

    def lines(self) -> Lines:
        """List the (slope, offset) pairs, by rising slope, whose maximum is phi.

        Each line must touch phi. A smooth loss has none.
        """
        return ()

    def corners(self) -> Sequence[Any]:
        """List the u where each of the `lines` meets the next."""
        return [divide(b0 - b1, a1 - a0) for (a0, b0), (a1, b1) in itertools.pairwise(self.lines())]

    def knots(self) -> Sequence[Any]:
        """List any u where a smooth loss's curvature jumps, for the distributions' quadrature."""
        return ()

    @property
    def smooth(self) -> bool:
        """Whether phi is convex and has no kink."""
        return self.convex and not self.lines()

    def phi(self, u: Array) -> Array:
        """Evaluate the profile, elementwise."""
        if not self.lines():
            raise NotImplementedError(f"{type(self).__name__} must define `phi` or `lines`.")
        values = [scaled(slope, u) + offset for slope, offset in self.lines()]
        return functools.reduce(xp.maximum, values)

    def phi_prime(self, u: Array) -> Array:
        """Evaluate the derivative of the profile; at a kink, a subgradient."""
        if lines := self.lines():
            kinks = zip(itertools.pairwise(lines), self.corners(), strict=True)
            rises = ((b - a) * (1 + xp.sign(u - at)) / 2 for ((a, _), (b, _)), at in kinks)
            return sum(rises, lines[0][0])
        return jax.jvp(self.phi, (u,), (jnp.ones_like(u),))[1]

    def phi_second(self, u: Array) -> Array:
        """Evaluate the second derivative of the profile; at a kink, zero."""
        return jax.jvp(self.phi_prime, (u,), (jnp.ones_like(u),))[1]

    def slope_range(self) -> tuple[Any, Any]:
        """Return the ends of the conjugate's domain: the least and the greatest slope of phi."""
        if lines := self.lines():
            return lines[0][0], lines[-1][0]
        slopes = self.phi_prime(jnp.sinh(jnp.linspace(-FAR, FAR, 43)))
        ends, before = jnp.stack([-slopes[0], slopes[-1]]), jnp.stack([-slopes[1], slopes[-2]])
        # A slope that still grows at the last probes is taken to grow without limit.
        grows = ends > 1.001 * jnp.abs(before)
        # But where a loss levels off, its slope is only what rounding leaves of terms that cancel.
        usual = jnp.abs(jnp.append(slopes[19:24], jnp.where(grows, 0, ends)))
        noise = 64 * jnp.finfo(slopes.dtype).eps * jnp.where(usual < jnp.inf, usual, 0).max()
        grows &= ends > noise
        low = jnp.where(grows[0], -jnp.inf, jnp.nanmin(slopes, initial=0))
        high = jnp.where(grows[1], jnp.inf, jnp.nanmax(slopes, initial=0))
        return low, high

    def nearest_slope(self, s: Array) -> Array:
        """Clip s into `slope_range`."""
        low, high = (jnp.asarray(end, s.dtype) for end in self.slope_range())
        return jnp.where(s < low, low, jnp.where(s > high, high, s))

    def phi_conjugate(self, s: Array) -> Array:
        """Evaluate sup_u su - phi(u) for s within `slope_range`."""
        if lines := self.lines():
            chords = [(s - a) * at - b for (a, b), at in zip(lines, self.corners(), strict=False)]
            return functools.reduce(jnp.maximum, chords)
        u = self._where_slope_is(s)
        # Where the search ran out before the slope did, the supremum is not known.
        short = jnp.abs(self.phi_prime(u)) < (1 - 1e-3) * jnp.abs(s)
        return jnp.where(short & (jnp.abs(u) > math.sinh(FAR - 1)), jnp.inf, s * u - self.phi(u))

    def _where_slope_is(self, s: Array) -> Array:
        """Find the u nearest to zero with phi'(u) = s, or a far one if there is none."""
        return nearest_minimizer(lambda u: self.phi_prime(u) - s, s + 0 * self.phi(0 * s))

    def chart(self, y: Array) -> tuple[Any, Any]:
        """Return (sign, shift) such that u = sign * score - shift."""
        raise NotImplementedError(
            "Subclass MarginLoss, RegressionLoss or ScoreLoss, not Loss itself."
        )

    def reach(self, score_bound: ArrayLike, target_bound: ArrayLike) -> Array:
        """Bound |u|, given bounds on |score| and |y|."""
        return as_float(score_bound) + target_bound

    def _argument(self, y: ArrayLike, score: ArrayLike) -> tuple["Loss", Any, Array]:
        """Return the profile, the sign and u."""
        y, score = from_tensors(y), as_float(score)
        y = xp.asarray(y, xp.result_type(xp.asarray(y), score))
        sign, shift = self.chart(y)
        if isinstance(sign, Array | np.ndarray):
            sign = sign.astype(score.dtype)
        return self._profile(y), sign, sign * score - shift

    def __call__(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Evaluate the loss, elementwise."""
        profile, _, u = self._argument(y, score)
        return profile.phi(u)

    def derivative(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Differentiate the loss in the score."""
        profile, sign, u = self._argument(y, score)
        return sign * profile.phi_prime(u)

    def curvature(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Differentiate the loss twice in the score."""
        profile, _, u = self._argument(y, score)
        return profile.phi_second(u)

    def conjugate(self, y: ArrayLike, slope: ArrayLike) -> Array:
        """Evaluate sup_z slope * z - loss(y, z), which is +inf off its domain."""
        profile, sign, at_zero = self._argument(y, jnp.zeros_like(as_float(slope)))
        s = sign * as_float(slope)
        inside = profile.nearest_slope(s)
        value = profile.phi_conjugate(inside) - s * at_zero
        return jnp.where(jnp.abs(s - inside) > 0, jnp.inf, value)

    def lipschitz(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        """Return G, the largest slope for |score| <= score_bound and |y| <= target_bound.

        It is infinite when the loss has no such constant.

        >>> float(je.losses.SquaredHinge().lipschitz(3.0))
        8.0
        """
        reach = self.reach(score_bound, target_bound)
        end = jnp.where(jnp.isinf(reach), 0, reach)
        low, high = self.slope_range()
        local = jnp.maximum(-self.phi_prime(-end), self.phi_prime(end))
        return jnp.where(jnp.isinf(reach), jnp.maximum(-low, high), local).astype(reach.dtype)

    def smoothness(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        """Return the largest curvature in the same range; infinite for a loss with a kink.

        The default searches a grid, which is exact when the peak is at 0, at 1 or at an end.
        """
        reach = self.reach(score_bound, target_bound)
        if not self.smooth:
            return jnp.full_like(reach, jnp.inf)
        grid = jnp.append(jnp.sinh(jnp.arange(-1344, 1345) * (FAR / 1344)), 1 - 1e-7)
        grid = jnp.clip(grid.astype(reach.dtype), -reach[..., None], reach[..., None])
        return jnp.nanmax(self.phi_second(grid), axis=-1)

    def width(self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf) -> Array:
        """Return w, the supremum minus the infimum of the loss in the same range."""
        reach = self.reach(score_bound, target_bound)
        end = jnp.where(jnp.isinf(reach), 0, reach)
        lowest = self.phi(jnp.clip(self._where_slope_is(jnp.zeros_like(end)), -end, end))
        local = jnp.maximum(self.phi(-end), self.phi(end)) - lowest
        return jnp.where(jnp.isinf(reach), jnp.inf, local)

    # What fitting asks of a loss. Subclasses of `MarginLoss` and `RegressionLoss` inherit it all.

    _classifies: ClassVar[bool] = False
    """Whether the targets are class labels."""
    _by_row: ClassVar[bool] = False
    """Whether the profile differs from row to row, so that it takes only whole arrays of inputs."""
    _multiclass: ClassVar[bool] = False
    """Whether each row has one label, and a score for each class."""
    _shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all the scores of a row leaves its loss as it is."""
    _dispersed: ClassVar[bool | None] = None
    """Whether the likelihood that the loss stands for has a dispersion. None if there is none."""

    @property
    def _ignores_outliers(self) -> bool:
        """Whether θ may pay little heed to a far target, which then has most of the objective."""
        return not (self._classifies or self.quadratic)

    @property
    def _scores(self) -> int:
        """How many scores go with one target."""
        return 1

    def _target_requirement(self, y: Any) -> Requirement:
        """Require valid targets, along the last axis."""
        return finite("y", y)

    def _convexity_requirements(self, y: Any) -> list[Requirement]:
        """Probe the convexity on which gaps and calibration rest."""
        name = type(self).__name__
        with jax.ensure_compile_time_eval():
            if not self.lines():
                batch = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(self)))
                holds = slope_rises(self, np.zeros(batch, "f4"))
                return [Requirement(name, None, holds, "convex, and its slope falls somewhere")]
            pairs = list(itertools.pairwise(self.lines()))
            tests = [a0 < a1 for (a0, _), (a1, _) in pairs]
            tests += [
                c0 <= c1 + 1e-6 * jnp.abs(c1) for c0, c1 in itertools.pairwise(self.corners())
            ]
            holds = functools.reduce(operator.and_, tests, len(pairs) > 0)
        wanted = (
            "made of two or more `lines` in order of rising slope, each of which touches the loss"
        )
        return [Requirement(name, None, holds, wanted)]

    def _value_and_derivatives(self, u: Array) -> tuple[Array, Array, Array]:
        """Return phi, phi' and phi'' at inputs not yet normalised. No proof may use them."""
        return self.phi(u), self.phi_prime(u), jnp.maximum(self.phi_second(u), 0)

    def _evaluated(self, u: Array) -> Array:
        """Run the code that a subclass wrote, to see what dtype it gives."""
        return self.phi(u)

    def _for_classes(self, count: int) -> "Loss":
        """Return the form of the loss that takes a label and a score for each class."""
        raise ValueError(
            f"{type(self).__name__} needs a target for each score. With a label for each row, use "
            "'softmax' or 'zero_one'."
        )

    def _at_zero(self, target_bound: Array) -> Array:
        """Bound the loss of a score of zero."""
        finite = jnp.isfinite(target_bound)
        reach = jnp.where(finite & (not self._classifies), target_bound, 0)
        return jnp.where(finite, jnp.maximum(self.phi(reach), self.phi(-reach)), jnp.inf)

    def _majorizing_curvature(self, score: Array) -> Array:
        """Return the curvature of a parabola that touches the loss here and lies above it."""
        return jnp.full_like(score, self.smoothness(jnp.full((), jnp.inf, score.dtype)))

    def _information(self, profile: "Loss", u: Array) -> Array:
        """Return the curvature that each row expects, were the model true."""
        return profile.phi_second(u)

    def _profile(self, y: Array) -> "Loss":
        """Return the loss of the inputs u of these targets. The methods below are asked of that."""
        return self

    def _take_rows(self, chosen: Array) -> "Loss":
        return self

    def _shift_sizes(self, y: Array) -> Any:
        """Return the size of what `chart` rounds. It is a plain zero if the shift is exact."""
        return 0

    def _normalized(self, u: Array) -> Array:
        """Shift each row's scores, if that is free, so that its loss is a sum over the outputs."""
        return u

    def _hessian_diagonal(self, curvature: Array) -> Array:
        """Return the diagonal of each row's Hessian in its scores."""
        return curvature

    def _centred_step(self, curvature: Array, v: Array) -> Array:
        """Take off a step the part that the loss does not see, so that Hv = curvature·v."""
        return v

    def _constant(self) -> Any:
        """Return what was taken off each row's loss to make its infimum zero."""
        return 0

    def _infimum(self, baseline: Array) -> Array:
        """Bound the mean loss from below, given its value at the origin."""
        return -self.phi_conjugate(jnp.zeros_like(baseline))

    def _row_gaps(self, duals: Array, *inputs: Array) -> Array:
        """Return the largest Fenchel-Young gap of each row over these inputs, or a bound on it."""
        values = (self.phi(u) - duals * u for u in inputs)
        return functools.reduce(jnp.maximum, values) + self.phi_conjugate(duals)

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        """Return the one score that minimises `mean` of the loss. Unused rows have sign 0."""

        def slope(level: Array) -> Array:
            return mean(sign * self.phi_prime(sign * level - shift))

        zero = jnp.zeros((), shift.dtype)
        if self.quadratic:
            return -slope(zero) / self.phi_second(zero)
        beyond = SATURATED_MARGIN if self._classifies else 0
        zero = jnp.zeros(jax.eval_shape(slope, zero).shape, shift.dtype)
        return nearest_minimizer(
            slope, zero, lambda side: zero + jnp.max(side * sign * shift) + beyond
        )

    def _dual_feasible(self, duals: Array, sign: Array, mean: Mean | None) -> Array:
        """Move duals into the conjugate's domain and, given a `mean`, orthogonal to an intercept.

        The domain is an interval around 0, so the heavier side can always be scaled down.
        """
        duals = self.nearest_slope(duals)
        if mean is None:
            return duals
        signed = sign * duals
        up, down = mean(jnp.maximum(signed, 0)), mean(jnp.maximum(-signed, 0))
        heavier = jnp.where(signed > 0, up, down)
        return duals * divide(jnp.minimum(up, down), heavier)

    def _escape(self, like: Array) -> Any:
        """Give the side, -1 or +1, to which u lowers a row's loss for ever, or else 0.

        It is a plain 0 where that is certain.
        """
        if not (self._classifies and self.smooth and not self.quadratic):
            return 0
        return (self.phi_prime(jnp.full_like(like, SATURATED_MARGIN)) < 0).astype(like.dtype)


PROVED_CONVEX: set[type[Loss]] = set()
"""The built-in losses, which need no probe. Their subclasses do."""


def convexity_requirements(loss: Loss, y: Any = None) -> list[Requirement]:
    """List the probes of a user's loss."""
    return [] if type(loss) in PROVED_CONVEX else loss._convexity_requirements(y)


def keeps_float64(loss: Loss) -> bool:
    """Tell whether a loss computes in float64 when given it. A user's may name float32."""
    if type(loss) in PROVED_CONVEX:
        return True
    wide = jax.ShapeDtypeStruct((), "float64")
    with jax.enable_x64(True), contextlib.suppress(TypeError):
        value = jax.eval_shape(type(loss)._evaluated, jax.tree.map(lambda _: wide, loss), wide)
        return value.dtype == wide.dtype
    return False


@jax.jit
def slope_rises(loss: Loss, centre: Array) -> Array:
    """Probe the slope on a grid around each entry of `centre`."""
    grid = centre + jnp.sinh(jnp.linspace(jnp.full(centre.shape, -4, "f4"), 4, 257))
    slopes = jax.vmap(loss.phi_prime)(grid)
    highest = jax.lax.cummax(jnp.where(jnp.isfinite(slopes), slopes, -jnp.inf))
    usual = jnp.abs(slopes[96:161:32]).max(0)
    return ~jnp.any(slopes < highest - 1e-4 * (jnp.abs(highest) + usual))


class RowwiseLoss(Loss):
    """A loss that is no one function of a margin or a residual. `_profile` gives each row's own."""

    _by_row: ClassVar[bool] = True

    def phi(self, u: Array) -> Array:
        raise ValueError(
            f"This call needs a loss of the margin or of the residual, and {type(self).__name__} "
            "is neither."
        )

    def lipschitz(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        """Return infinity: no constant is known."""
        return jnp.full_like(as_float(score_bound), jnp.inf)

    smoothness = width = lipschitz

    def _at_zero(self, target_bound: Array) -> Array:
        return jnp.full_like(target_bound, jnp.inf)

    def _convexity_requirements(self, y: Any) -> list[Requirement]:
        return []

    def _evaluated(self, u: Array) -> Array:
        return u


class MarginLoss(Loss):
    """A classification loss phi(y * score), for labels -1/+1, 0/1 or booleans.

    Any other label gives NaN.
    """

    link: ClassVar[str] = "sign"
    _classifies: ClassVar[bool] = True

    def _target_requirement(self, y: Any) -> Requirement:
        return label_requirement(y)

    def chart(self, y: Array) -> tuple[Any, Any]:
        return xp.where((y == 1) | (y == -1), y, xp.where(y == 0, y - 1, y * xp.nan)), 0

    def reach(self, score_bound: ArrayLike, target_bound: ArrayLike) -> Array:
        return as_float(score_bound)


class RegressionLoss(Loss):
    """A regression loss phi(score - y)."""

    def chart(self, y: Array) -> tuple[Any, Any]:
        return 1, y
