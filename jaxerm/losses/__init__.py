"""Pointwise losses, with their derivatives, conjugates and constants."""

import dataclasses
import re

from jaxerm.losses._base import PROVED_CONVEX, Loss, MarginLoss, RegressionLoss
from jaxerm.losses._binomial import Binomial, NegativeBinomial
from jaxerm.losses._log_link import Gamma, Poisson, Tweedie
from jaxerm.losses._margin import (
    Exponential,
    Hinge,
    Logistic,
    ModifiedHuber,
    Perceptron,
    Quadratic,
    Ramp,
    SmoothedHinge,
    SquaredHinge,
    ZeroOne,
)
from jaxerm.losses._regression import Absolute, EpsilonInsensitive, Huber, Pinball, Square
from jaxerm.losses._score import ScoreLoss
from jaxerm.losses._softmax import Softmax

__all__ = [
    "BY_NAME",
    "Absolute",
    "Binomial",
    "EpsilonInsensitive",
    "Exponential",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "MarginLoss",
    "ModifiedHuber",
    "NegativeBinomial",
    "Perceptron",
    "Pinball",
    "Poisson",
    "Quadratic",
    "Ramp",
    "RegressionLoss",
    "ScoreLoss",
    "SmoothedHinge",
    "Softmax",
    "Square",
    "SquaredHinge",
    "Tweedie",
    "ZeroOne",
    "get",
]

BY_NAME: dict[str, type[Loss]] = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower(): kind
    for kind in (
        *(Quadratic, Logistic, Hinge, SquaredHinge, Exponential, ModifiedHuber, SmoothedHinge),
        *(ZeroOne, Ramp, Perceptron, Square, Absolute, Huber, Pinball, EpsilonInsensitive),
        *(Softmax, Poisson, Gamma, Tweedie, Binomial, NegativeBinomial),
    )
}
"""The built-in losses under their snake_case names."""
PROVED_CONVEX.update(BY_NAME.values())


def get(loss: str | Loss) -> Loss:
    """Return a loss as it is, or build the one with this snake_case name.

    >>> je.losses.get("squared_hinge")
    SquaredHinge()
    """
    return _read(loss, "loss")


def _read(loss: str | Loss, argument: str) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise ValueError(
            f"{argument} must be an instance: write {loss.__name__}(...), with brackets."
        )
    if not isinstance(loss, str) or loss not in BY_NAME:
        raise ValueError(
            f"{argument} must be an object from jaxerm.losses or one of {', '.join(BY_NAME)}, "
            f"but it is {loss!r}."
        )
    kind = BY_NAME[loss]
    fields = dataclasses.fields(kind)
    if needed := ", ".join(f.name for f in fields if f.default is dataclasses.MISSING):
        raise ValueError(
            f"The {loss} {argument} needs an argument: pass "
            f"jaxerm.losses.{kind.__name__}({needed})."
        )
    return kind()
