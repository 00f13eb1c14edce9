"""Losses of generalised linear models with a log link: the mean is μ = exp(score)."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.namespace import xp
from jaxerm.losses._base import Loss, RowwiseLoss
from jaxerm.losses._profiles import PoissonProfile, TweedieProfile


def _log_where_positive(y: Array) -> Array:
    return xp.where(y < 0, xp.nan, xp.log(xp.where(y > 0, y, 1)))


class _LogLink(RowwiseLoss):
    link: ClassVar[str] = "log"
    _dispersed: ClassVar[bool] = True

    def chart(self, y: Array) -> tuple[Any, Any]:
        return 1, _log_where_positive(y)

    def _shift_sizes(self, y: Array) -> Any:
        return jnp.abs(_log_where_positive(y))

    def _target_requirement(self, y: Any) -> Requirement:
        required = within("y", y, 0)
        return required._replace(wanted=f"{required.wanted} for the {type(self).__name__} loss")


class Poisson(_LogLink):
    """μ - y - y log(μ/y): half the deviance of counts or rates y >= 0.

    >>> round(float(je.losses.Poisson()(3.0, jnp.log(2.0))), 4)
    0.2164
    """

    _dispersed: ClassVar[bool] = False

    def _profile(self, y: Array) -> Loss:
        return PoissonProfile(y)


class Gamma(_LogLink):
    """y/μ - 1 + log(μ/y): half the deviance of amounts y > 0."""

    def chart(self, y: Array) -> tuple[Any, Any]:
        return -1, -xp.log(y)

    def _profile(self, y: Array) -> Loss:
        return PoissonProfile(xp.ones_like(y))

    def _information(self, profile: Loss, u: Array) -> Array:
        return xp.ones_like(u)

    def _target_requirement(self, y: Any) -> Requirement:
        return within("y", y, 0, ends="()")._replace(
            wanted="positive and finite for the Gamma loss (Tweedie takes zeros)"
        )


class Tweedie(_LogLink):
    """Half the deviance of y >= 0 with variance μ^power, from `Poisson` at 1 to `Gamma` at 2.

    With p the power, it is μ^(2-p)/(2-p) + yμ^(1-p)/(p-1) - y^(2-p)/((p-1)(2-p)).
    """

    power: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("power", self.power, 1, 2, "[]")]

    def _profile(self, y: Array) -> Loss:
        return TweedieProfile(y, 2 - xp.asarray(self.power, y.dtype))

    def _information(self, profile: Any, u: Array) -> Array:
        (size, rate), _ = profile._terms()
        return size * xp.exp(rate * u)

    def _target_requirement(self, y: Any) -> Requirement:
        required, takes_zeros = super()._target_requirement(y), within("", self.power, 1, 2).holds
        holds = required.holds & (within("y", y, 0, ends="()").holds | takes_zeros.all())
        return required._replace(holds=holds, wanted=f"{required.wanted}, and positive at power 2")
