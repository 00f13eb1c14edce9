"""What a small surrogate risk says about the 0-1 risk.

Throughout, eta = P(y = 1 | x), and an excess is over the best of *all* functions, so it includes
the approximation error. The results are those of Bartlett, Jordan and McAuliffe (2006), as in
Bach (2020), section 1. Built-in losses use closed forms; any other convex `MarginLoss` is solved
numerically. Every function is elementwise, and works under `jit`, `vmap` and `grad`.

For the softmax, eta and the scores have a last axis of classes. Its ψ is the logistic loss's,
whatever their number (Ávila Pires and Szepesvári, 2016), and h is the lead of the likeliest class.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxerm import losses as _losses
from jaxerm._core.checks import is_traced, require, with_dtype, within
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm.bounds._hypotheses import common_floats
from jaxerm.calibration import _classes, _formulas
from jaxerm.calibration._closed_forms import CLOSED_FORMS
from jaxerm.losses import Loss, MarginLoss, Softmax
from jaxerm.losses._base import convexity_requirements

__all__ = [
    "calibration_function",
    "conditional_excess",
    "conditional_risk",
    "is_calibrated",
    "low_noise_bound",
    "optimal_risk",
    "optimal_score",
    "plug_in_bound",
    "psi",
    "psi_inverse",
]

_RANGES = {
    "eta": (0, 1, "[]"),
    "t": (0, 1, "[]"),
    "h": (0, 1, "(]"),
    "s": (0, math.inf, "[]"),
    "score": (-math.inf, math.inf, "[]"),
}


def is_calibrated(loss: str | Loss) -> Any:
    """Tell whether minimising a convex loss gives the Bayes classifier.

    That is so exactly when phi'(0) exists and is negative (Bach 2020, Proposition 1). The answer
    is a Python bool, unless the loss's numbers are traced or batched. The 0-1 and ramp losses are
    calibrated too; other losses that are not convex are refused.

    >>> je.calibration.is_calibrated("hinge"), je.calibration.is_calibrated("perceptron")
    (True, False)
    """
    loss = _margin_loss(loss)
    valid, known = require(loss.requirements()), type(loss) in CLOSED_FORMS
    with jax.ensure_compile_time_eval():
        verdict = valid & (known or _formulas.has_falling_tangent(loss, jnp.result_type(float)))
    return verdict if is_traced(verdict) or jnp.ndim(verdict) else bool(verdict)


def conditional_risk(loss: str | Loss, eta: ArrayLike, score: ArrayLike) -> Array:
    """Return eta loss(+1, score) + (1 - eta) loss(-1, score): Bach (2020), Definition 1.

    >>> float(je.calibration.conditional_risk("hinge", 0.75, 1.0))
    0.5
    """
    return _conditional("conditional_risk", loss, eta=eta, score=score)


def optimal_score(loss: str | Loss, eta: ArrayLike) -> Array:
    """Return a score that minimises the conditional risk, or ±inf if it falls for ever.

    For a convex loss with several minimisers it is the one nearest to zero.

    >>> print(jnp.exp(je.calibration.optimal_score("logistic", 0.9)).round(9))  # The odds.
    9.0
    """
    return _conditional("optimal_score", loss, eta=eta)


def optimal_risk(loss: str | Loss, eta: ArrayLike) -> Array:
    """Return the infimum of the conditional risk, whose mean over x is the best surrogate risk.

    >>> float(je.calibration.optimal_risk("hinge", 0.75))
    0.5
    """
    return _conditional("optimal_risk", loss, eta=eta)


def conditional_excess(loss: str | Loss, eta: ArrayLike, score: ArrayLike) -> Array:
    """Return `conditional_risk` less `optimal_risk`, whose mean over x is the excess risk.

    For the 0-1 loss it is |2 eta - 1| where the sign is wrong: Bach (2020), Lemma 1.

    >>> float(je.calibration.conditional_excess("zero_one", 0.25, 0.0))
    0.5
    """
    return _conditional("conditional_excess", loss, eta=eta, score=score)


def plug_in_bound(eta: ArrayLike, score: ArrayLike) -> Array:
    """Bound the conditional 0-1 excess by |2 eta - 1 - score|: Bach (2020), Lemma 1.

    Any function of the score that keeps its sign, such as tanh(score/2), may take its place.

    >>> float(je.calibration.plug_in_bound(0.25, 0.25))
    0.75
    """
    return _apply(_formulas.plug_in_bound, _losses.ZeroOne(), eta=eta, score=score)


def psi(loss: str | Loss, t: ArrayLike) -> Array:
    """Return the least surrogate excess that a 0-1 excess of t in [0, 1] allows.

    ψ(t) is the least conditional risk of a score of the wrong sign, less `optimal_risk`, at
    eta = (1 + t)/2. It is zero on some t > 0 exactly when the loss is not calibrated.

    >>> float(je.calibration.psi("squared_hinge", 0.5))
    0.25
    """
    return _apply(_formulas.psi, _margin_loss(loss), t=t)


def psi_inverse(loss: str | Loss, s: ArrayLike) -> Array:
    """Bound the 0-1 excess, given a surrogate excess s: the largest t in [0, 1] with ψ(t) <= s.

    No smaller bound holds for all distributions.

    >>> float(je.calibration.psi_inverse("squared_hinge", 0.25))
    0.5
    """
    return _apply(_formulas.psi_inverse, _margin_loss(loss), s=s)


def calibration_function(loss: str | Loss, s: ArrayLike) -> Array:
    """Return the H of Bach (2020), section 1, such that the 0-1 excess is at most H(s).

    It is s for the hinge, √s for the quadratic loss and √(2s) for the logistic one. For any other
    calibrated loss of curvature at most β, the same argument gives √(2βs)/|phi'(0)|. It is never
    below `psi_inverse`, which is returned for a loss with no such β.

    >>> float(je.calibration.calibration_function("logistic", 0.125))
    0.5
    """
    return _apply(_formulas.calibration_function, _margin_loss(loss), s=s)


def low_noise_bound(loss: str | Loss, s: ArrayLike, h: ArrayLike) -> Array:
    """Bound the 0-1 excess by s h/ψ(h), or by `psi_inverse` where that is less.

    Needs |2 eta - 1| >= h almost surely (Massart's condition). The bound is linear in the
    surrogate excess s, where that of a smooth loss is otherwise of order √s.

    >>> float(je.calibration.low_noise_bound("quadratic", 0.01, h=0.5))
    0.02
    """
    return _apply(_formulas.low_noise_bound, _margin_loss(loss), s=s, h=h)


def _conditional(name: str, loss: Any, **arguments: Any) -> Array:
    """Evaluate a formula in eta, for two classes or for many."""
    if not isinstance(loss := _losses.get(loss), Softmax):
        loss = _margin_loss(loss, convex=name != "conditional_risk")
        return _apply(getattr(_formulas, name), loss, **arguments)
    arguments = common_floats(arguments)
    needed = [within(key, value, *_RANGES[key]) for key, value in arguments.items()]
    require(needed := [*needed, _classes.in_simplex(loss, arguments["eta"])])
    valid = needed[0].holds.all(-1) & needed[-1].holds
    found = getattr(_classes, name)(loss, **arguments)
    valid = valid[..., None] if name == "optimal_score" else valid
    return nan_unless(valid, found, total(arguments))


def _margin_loss(loss: Any, convex: bool = True) -> MarginLoss:
    loss = _losses.get(loss)
    if isinstance(loss, Softmax):
        return _losses.Logistic()
    if not isinstance(loss, MarginLoss):
        raise ValueError(
            f"loss must be a margin loss, but {type(loss).__name__} is for regression."
        )
    if convex and not loss.convex and type(loss) not in CLOSED_FORMS:
        raise ValueError(
            f"loss must be convex, but {type(loss).__name__} is not: only its conditional_risk "
            "can be computed."
        )
    if convex:
        require(convexity_requirements(with_dtype(loss, jnp.result_type(float))))
    return loss


def _apply(formula: Callable[..., Array], loss: MarginLoss, **arguments: Any) -> Array:
    """Check the arguments, and evaluate the formula with NaN for bad entries that are traced."""
    arguments = common_floats(arguments)
    loss = with_dtype(loss, next(iter(arguments.values())).dtype)
    require(loss.requirements())
    require(within(name, value, *_RANGES[name]) for name, value in arguments.items())
    return _evaluate(formula, loss, arguments)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(
    formula: Callable[..., Array], loss: MarginLoss, arguments: dict[str, Array]
) -> Array:
    conditions = [*loss.requirements()]
    if formula is not _formulas.conditional_risk:
        conditions += convexity_requirements(loss)
    conditions += [within(name, value, *_RANGES[name]) for name, value in arguments.items()]
    valid = functools.reduce(jnp.logical_and, [condition.holds for condition in conditions])
    found = formula(loss, **{k: jnp.where(valid, v, 0.5) for k, v in arguments.items()})
    return nan_unless(valid, found, total((loss, arguments)))
