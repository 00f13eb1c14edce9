"""The losses of successes among trials: the binomial, and the negative binomial."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.namespace import xp
from jaxerm._core.roots import nearest_minimizer
from jaxerm.losses._base import SATURATED_MARGIN, Loss, Mean, RowwiseLoss
from jaxerm.losses._profiles import PoissonProfile, remainder

_FAR = 30
"""Beyond this input, the formulas avoid eᵘ, which overflows float32 at 88."""


def _sigmoid(v: Array) -> Array:
    return xp.exp(-xp.logaddexp(0, -v))


class BinomialProfile(Loss):
    """m (log(1 + p(eᵘ - 1)) - pu), for m trials of which the share p <= 1/2 had the rarer outcome.

    u is the log-odds of that outcome less logit(p). Where p = 0, u is the log-odds itself, and the
    loss is m log(1 + eᵘ).
    """

    p: Array
    m: Array
    side: Array
    """+1 where success is the rarer outcome, and otherwise -1."""

    _by_row: ClassVar[bool] = True

    @property
    def _ignores_outliers(self) -> bool:
        return False

    def _log_odds(self, u: Array) -> Array:
        p = xp.where(self.p > 0, self.p, 1 / 2)
        return u + xp.log(p) - xp.log1p(-p)

    def _rise(self, u: Array) -> Array:
        near = xp.minimum(u, _FAR)
        return self.p * xp.where(xp.abs(u) < 1, near + remainder(near), xp.exp(near) - 1)

    def phi(self, u: Array) -> Array:
        p, level, small = self.p, xp.log1p(self._rise(u)), xp.where(xp.abs(u) < 1, u, 0)
        far = xp.logaddexp(0, self._log_odds(u)) + xp.where(p > 0, xp.log1p(-p), 0)
        plain = xp.where((p > 0) & (u < _FAR), level, far) - p * u
        # Near zero this equal form has no terms of first order, which would cancel.
        near = p * remainder(small) - remainder(level)
        return self.m * xp.where((p > 0) & (xp.abs(u) < 1), near, plain)

    def phi_prime(self, u: Array) -> Array:
        p, rise = self.p, self._rise(u)
        far = _sigmoid(self._log_odds(u)) - p
        return self.m * xp.where((p > 0) & (u < _FAR), (1 - p) * rise / (1 + rise), far)

    def phi_second(self, u: Array) -> Array:
        return self.m * _sigmoid(self._log_odds(u)) * _sigmoid(-self._log_odds(u))

    def slope_range(self) -> tuple[Any, Any]:
        return -self.m * self.p, self.m * (1 - self.p)

    def phi_conjugate(self, s: Array) -> Array:
        """m KL(p + s/m ‖ p), which is the sum of two of Poisson's conjugates."""
        low, high = self.slope_range()
        both = PoissonProfile(-low).phi_conjugate(s) + PoissonProfile(high).phi_conjugate(-s)
        return both - jnp.where(self.p > 0, 0, s * jnp.log(self.m))

    def _take_rows(self, chosen: Array) -> Loss:
        return BinomialProfile(*(part[..., chosen] for part in (self.p, self.m, self.side)))

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        def slope(level: Array) -> Array:
            return mean(sign * self.phi_prime(sign * level - shift))

        zero = jnp.zeros_like(mean(self.p + shift))
        reach = jnp.abs(shift).max() + SATURATED_MARGIN
        return nearest_minimizer(slope, zero, lambda _: zero + reach)

    def _escape(self, like: Array) -> Any:
        return -(self.p == 0).astype(like.dtype)

    def _infimum(self, baseline: Array) -> Array:
        return jnp.zeros_like(baseline)


class _Trials(RowwiseLoss):
    """The half deviance of y successes beside some failures."""

    _dispersed: ClassVar[bool] = False

    def _failures(self, y: Array) -> Array:
        raise NotImplementedError

    def _level(self, y: Array) -> Array:
        """Return the score that fits y, or where there is none, that at which the odds are even."""
        raise NotImplementedError

    def _profile(self, y: Array) -> BinomialProfile:
        failures = self._failures(y)
        is_common, m = y > failures, y + failures
        side = xp.where(is_common, -1, 1).astype(y.dtype)
        return BinomialProfile(xp.where(is_common, failures, y) / m, m, side)

    def chart(self, y: Array) -> tuple[Any, Any]:
        side = self._profile(y).side
        return side, side * xp.where((y < 0) | (self._failures(y) < 0), xp.nan, self._level(y))

    def _shift_sizes(self, y: Array) -> Any:
        return 1 + jnp.abs(self._level(y))


class Binomial(_Trials):
    """y log(y/μ) + (1 - y) log((1 - y)/(1 - μ)), for the mean μ = 1/(1 + exp(-score)).

    It is half the deviance of a proportion or a soft label y in [0, 1]. For successes out of
    trials, pass y = successes/trials and `weights=trials`. A fit predicts μ.

    >>> round(float(je.losses.Binomial()(0.25, 0.0)), 4)
    0.1308
    """

    link: ClassVar[str] = "sigmoid"

    def _failures(self, y: Array) -> Array:
        return 1 - y

    def _level(self, y: Array) -> Array:
        inside = xp.where((y > 0) & (y < 1), y, 1 / 2)
        return xp.log(inside) - xp.log1p(-inside)

    def _target_requirement(self, y: Any) -> Requirement:
        wanted = "in [0, 1] for the Binomial loss (for counts, pass successes/trials)"
        return within("y", y, 0, 1, "[]")._replace(wanted=wanted)


class NegativeBinomial(_Trials):
    """y log(y/μ) - (y + r) log((y + r)/(μ + r)), for the mean μ = exp(score) and the size r.

    It is half the deviance of counts y >= 0 with variance μ + μ²/r. As r grows it tends to
    `Poisson`. statsmodels' `alpha` is 1/r.

    >>> round(float(je.losses.NegativeBinomial(2.0)(3.0, jnp.log(2.0))), 4)
    0.1007
    """

    size: Any

    link: ClassVar[str] = "log"

    def requirements(self) -> Iterable[Requirement]:
        return [within("size", self.size, 0, ends="()")]

    def _failures(self, y: Array) -> Array:
        return xp.zeros_like(y) + xp.asarray(self.size, y.dtype)

    def _level(self, y: Array) -> Array:
        return xp.log(xp.where(y > 0, y, self._failures(y)))

    def _information(self, profile: Any, u: Array) -> Array:
        return self.size * _sigmoid(profile.side * profile._log_odds(u))

    def _target_requirement(self, y: Any) -> Requirement:
        required = within("y", y, 0)
        return required._replace(wanted=f"{required.wanted} for the NegativeBinomial loss")
