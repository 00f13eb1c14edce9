"""The checked arguments that simulations and predictions share."""

from typing import Any, NamedTuple

import numpy as np

from jaxerm import losses
from jaxerm._core.caller import warn
from jaxerm._core.checks import is_traced
from jaxerm.distributions import Distribution
from jaxerm.distributions._checks import checked_regularizer, require_trainable
from jaxerm.distributions._sampled import estimated, is_sampler
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer


class Setting(NamedTuple):
    """A population's problem, in arrays of one dtype, and whether its traced numbers are valid."""

    distribution: Any
    loss: Loss
    regularizer: Regularizer
    valid: Any


def require_distribution(distribution: Any) -> None:
    """Refuse anything but a distribution, with a hint for those who passed their data."""
    if not isinstance(distribution, Distribution):
        raise ValueError(
            f"distribution must come from jaxerm.distributions, but it is a "
            f"{type(distribution).__name__}. For a data set pass Empirical(X, y), and for a "
            "function from_sampler(draw)."
        )


def read_population(distribution: Any) -> Distribution:
    """Return the law on which risks are taken, refusing a user's methods that it would bypass."""
    require_distribution(distribution)
    name = type(distribution).__name__
    if not is_sampler(distribution):
        if distribution._defines("risk"):
            raise ValueError(
                f"{name} replaces the `risk` of a built-in law, which a study cannot use. Change "
                "the loss instead, or subclass jaxerm.distributions.Sampler."
            )
        return distribution
    if distribution._defines("risk"):
        warn(f"A study estimates risks from samples, and does not call the `risk` of {name}.")
    return estimated(distribution)


def read_setting(population: Distribution, loss: str | Loss, regularizer: Any) -> Setting:
    population, loss = population._coded(losses.get(loss))
    population, loss, valid = population._checked_with(loss)
    require_trainable(loss, population)
    regularizer, allowed = checked_regularizer(regularizer, population)
    return Setting(population, loss, regularizer, valid & allowed)


def as_sizes(sizes: Any) -> list[int]:
    if is_traced(sizes):
        raise ValueError("sizes set the shapes of the samples, so they must be concrete.")
    array = np.atleast_1d(sizes)
    is_list = array.ndim == 1 and array.size > 0 and array.dtype.kind in "iuf"
    if not is_list or not np.all((array >= 1) & (array <= 2**30) & (array == np.round(array))):
        raise ValueError(f"sizes must be a list of whole numbers from 1 to 2**30, not {sizes!r}.")
    return [int(n) for n in array]
