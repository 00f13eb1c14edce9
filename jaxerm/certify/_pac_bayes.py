"""PAC-Bayes bounds for a Gaussian around a linear classifier, with and without a margin."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import as_shaped, cast, is_traced, require, within
from jaxerm._core.control import select
from jaxerm._core.labels import as_labels, two_classes
from jaxerm._core.module import static
from jaxerm._core.names import Names, by_name, check_rows, names_of
from jaxerm._core.predictors import rows_for
from jaxerm._core.result import Result
from jaxerm._designs.matrices import row_norms
from jaxerm._fitting import Fit, Status
from jaxerm.certify._certificate import (
    FIXED_FEATURES,
    INDEPENDENT_ROWS,
    Certificate,
    Evidence,
    certify_each,
    gather,
    has_intercept,
    with_intercept,
)
from jaxerm.certify._kl import largest_mean
from jaxerm.solvers._fista import Momentum, fista_step, proximal_step

_PRIOR_LENGTHS = np.append(0, 2.0 ** np.arange(1, 10))
"""How far along a learnt direction the prior may be centred. Each gets an equal share of delta."""
_MARGINS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5)
_SEARCH_POINTS = 13
_SEARCH_ROUNDS = 5
_SHARPEST = 1e6
_CENTRE_STEPS = 150


def pac_bayes(
    theta: Any, X: Any, y: Any, *, delta: Any = 0.05, prior: Any = None, mu: Any = None
) -> Certificate:
    """Bound the 0-1 risk by twice the PAC-Bayes bound on a randomised copy of the classifier.

    The copy draws its coefficients from Q = Normal(σ mu θ/‖θ‖, σ²I). It errs with probability at
    least ½ wherever sign(θᵀx) errs, and by the theorem of Seeger (2002) and Maurer (2004)

        kl(its empirical risk ‖ its risk) <= (KL(Q ‖ P) + log(2√n/delta))/n.

    That holds for all Q at once, so θ, mu, σ and the regularizer may be chosen from these rows.
    The copy's errors do not depend on σ, which is set to minimise the divergence. With no `prior`
    and d coefficients, that leaves KL(Q ‖ P) = (d/2) log(1 + mu²/d). An intercept counts as the
    coefficient of a constant feature 1. The result's `randomized_value` is the bound on the copy
    itself, which is what papers print.

    Args:
        theta: A `Fit` or coefficients, or a batch of either.
        X: The rows, which may be those that theta was trained on.
        y: Their labels.
        delta: The probability of failure.
        prior: A `Fit` or coefficients learnt on *other* rows, which theta may have seen too.
            P is then centred along it, at the best of ten lengths. By default P = Normal(0, I).
        mu: The length of Q's centre in units of σ. By default the best is searched for.

    >>> X, y = je.distributions.ShiftedSphere([0.8, 0.0], 0.2).sample(jax.random.key(0), 2000)
    >>> certificate = je.certify.pac_bayes([1.0, 0.0], X, y, delta=0.05)
    >>> bool(certificate.value < 0.02), bool(certificate.beats_constant)
    (True, True)
    """
    return certify_each(_pac_bayes_bound, *_read(theta, X, y, delta, prior, mu, margins=0))


def pac_bayes_margin(
    theta: Any,
    X: Any,
    y: Any,
    *,
    delta: Any = 0.05,
    prior: Any = None,
    mu: Any = None,
    margins: Any = _MARGINS,
) -> Certificate:
    """Bound the 0-1 risk by the PAC-Bayes bound on a margin loss, which spares the factor 2.

    Wherever sign(θᵀx) errs, the randomised copy has a margin of at most γ‖x‖ with probability at
    least N(γ/σ), where N is the normal distribution function. So the bound on that event is divided
    by N(γ/σ) (Langford and Shawe-Taylor, 2002). The `margins` γ are fixed in advance, and share
    delta; with 0 alone this is `pac_bayes`, whose other arguments it takes.

    >>> X, y = je.distributions.ShiftedSphere([0.8, 0.0], 0.2).sample(jax.random.key(0), 2000)
    >>> bool(je.certify.pac_bayes_margin([1.0, 0.0], X, y).value < 0.015)
    True
    """
    return certify_each(_pac_bayes_margin_bound, *_read(theta, X, y, delta, prior, mu, margins))


class Centre(Result):
    """A linear classifier, which `je.risk` and the certificates take in place of a `Fit`."""

    theta: Array
    intercept: Array
    feature_names: Names | None = static(default=None)
    through_origin: bool = static(default=False)
    labels: Array | None = None
    label_names: Names | None = static(default=None)

    outputs: ClassVar[None] = None

    @property
    def status(self) -> Array:
        """`Status.INVALID_INPUT` if a traced argument was invalid, and otherwise 0."""
        return jnp.where(jnp.isnan(self.intercept), Status.INVALID_INPUT.value, 0)

    @property
    def classes(self) -> Any:
        """The two labels, as in `Fit.classes`."""
        return self._as_fit().classes

    def predict(self, X: Any) -> Any:
        """Return the predicted label of each row."""
        return self._as_fit().predict(X)

    def _as_fit(self) -> Fit:
        unused: Any = dict.fromkeys(["objective", "gap", "steps"], self.status)
        return Fit(**vars(self), **unused, status=self.status, link="sign")

    def columns(self) -> dict[str, Any]:
        return {"theta": self.theta}

    def _details(self) -> str:
        return "" if self.through_origin else f"\nintercept {self.intercept}"


def pac_bayes_centre(
    theta: Any, X: Any, y: Any, *, delta: Any = 0.05, prior: Any = None, margins: Any = _MARGINS
) -> Centre:
    """Train a new classifier from theta, by local descent on `pac_bayes_margin` with these options.

    That bound holds for all classifiers at once, so it may then be applied to the same rows.

    >>> X, y = je.distributions.ShiftedSphere([0.8, 0.0], 0.2).sample(jax.random.key(0), 2000)
    >>> centre = je.certify.pac_bayes_centre([1.0, 3.0], X, y)
    >>> bool(je.certify.pac_bayes_margin(centre, X, y).value < 0.015)
    True
    """
    (_, evidence, prior, _, margins), as_centre = read_start(theta, X, y, delta, prior, margins)
    return as_centre(_best_centre(*lax.stop_gradient((evidence, prior, margins))))


def read_start(
    theta: Any, X: Any, y: Any, delta: Any, prior: Any = None, margins: Any = 0
) -> tuple[tuple, Callable[[Array], Centre]]:
    """Do as `_read` for a classifier to train from. Also return a maker of classifiers like it."""
    classes = getattr(theta, "labels", None), getattr(theta, "label_names", None)
    if classes[0] is None:
        check_rows(X, y=y)
        y, classes = two_classes(as_labels(y))
    _, evidence, *_ = arguments = _read(theta, X, y, delta, prior, None, margins)
    if evidence.theta.ndim != 1:
        raise ValueError("theta must be one classifier, not a batch. Use jax.vmap for a batch.")
    names = names_of(theta) or names_of(X)
    shifted = has_intercept(theta) or (not is_traced(evidence.constant) and bool(evidence.constant))
    return arguments, lambda centre: Centre(centre[:-1], centre[-1], names, not shifted, *classes)


def _read(theta: Any, X: Any, y: Any, delta: Any, prior: Any, mu: Any, margins: Any) -> tuple:
    """Return the assumptions, the evidence, and the checked prior, mu and margins."""
    X = rows_for(theta, X, y=y)
    evidence = gather(theta, X, y, delta)
    assumptions: tuple[str, ...] = INDEPENDENT_ROWS, FIXED_FEATURES
    valid = evidence.valid
    if prior is not None:
        prior = by_name(prior, names_of(theta) or names_of(X), "prior", "theta")
        prior, allowed = with_intercept(prior, evidence.X, "prior")
        if prior.ndim != 1:
            raise ValueError("prior must be one classifier, not a batch. Use jax.vmap for a batch.")
        valid &= allowed
        assumptions += ("The prior was learnt without these rows.",)
    if mu is not None:
        mu = as_shaped(mu, "mu", (), evidence.X.dtype)
        valid &= require([within("mu", mu, 0)])
    margins = cast(to_array(margins, "margins"), evidence.X.dtype).reshape(-1)
    if not len(margins):
        raise ValueError("margins must hold at least one number.")
    valid &= require([within("margins", margins, 0)])
    return assumptions, evidence._replace(valid=valid), prior, mu, margins


class _Choice(NamedTuple):
    """A prior, by the length of its centre, and a margin. The pairs share delta equally.

    Each pair comes with σ = 1, and with the σ of least divergence. The first can be the better,
    because a margin is in the prior's units.
    """

    length: Array
    margin: Array
    has_free_variance: Array


class _Family(NamedTuple):
    evidence: Evidence
    direction: Array
    choices: _Choice
    row_lengths: Array

    @classmethod
    def of(cls, evidence: Evidence, prior: Array | None, margins: Array) -> "_Family":
        lengths = jnp.asarray([0] if prior is None else _PRIOR_LENGTHS, margins.dtype)
        direction = jnp.zeros_like(evidence.theta) if prior is None else divide(prior, norm(prior))
        grid = jnp.meshgrid(lengths, margins, jnp.array([True, False]), indexing="ij")
        choices = _Choice(*(axis.ravel() for axis in grid))
        return cls(
            evidence, direction, choices, jnp.hypot(row_norms(evidence.X), evidence.constant)
        )

    @property
    def share(self) -> Array:
        return self.evidence.delta / (len(self.choices.length) // 2)

    def margins_of(self, centre: Array) -> Array:
        return divide(self.evidence._replace(theta=centre).margins(), self.row_lengths)

    def split(self, centre: Array) -> tuple[Array, Array]:
        """Return a vector's coordinate along the prior's direction, and the square of the rest."""
        along = jnp.sum(self.direction * centre)
        return along, jnp.sum(jnp.square(centre - along * self.direction))

    def terms(self, choice: _Choice, margins: Array, along: Array, across: Array) -> dict:
        """Return the terms for Q = Normal(σw, σ²I), given the `margins_of` and the `split` of w."""
        d = len(self.direction) - 1 + self.evidence.constant
        pull, square = choice.length * along / 2, d + along * along + across
        # The divergence is least at the positive root of (d + ‖w‖²)σ² - 2 pull σ - d.
        best = (pull + jnp.sqrt(pull * pull + d * square)) / square
        sigma = jnp.where(choice.has_free_variance, best, 1)
        distance = jnp.square(sigma * along - choice.length) + sigma * sigma * across
        divergence = (distance + d * variance_cost(sigma * sigma)) / 2
        chosen = {"sigma": sigma, "prior_length": choice.length, "margin": choice.margin}
        return kl_terms(margins - choice.margin / sigma, divergence, self.share) | chosen

    def along_theta(self, mu: Array | None) -> dict[str, Array]:
        """Return the terms of each choice for a w of length mu along θ, or of the best length."""
        unit, n = self.evidence.normalized().theta, len(self.row_lengths)
        cosines, (along, across) = self.margins_of(unit), self.split(unit)

        def terms_at(choice: _Choice, mu: Array) -> dict[str, Array]:
            return self.terms(choice, mu * cosines, mu * along, mu * mu * across) | {"mu": mu}

        def best_at(choice: _Choice) -> dict[str, Array]:
            if mu is not None:
                return terms_at(choice, mu)
            nearest = jnp.maximum(choice.length * along, 0)
            # At σ = 1, the bound is above ½ past √(2n) from the prior's centre.
            reach = jnp.where(choice.has_free_variance, _SHARPEST, math.sqrt(2 * n))
            best = _search(lambda mu: _value(terms_at(choice, mu)), nearest, reach)
            return terms_at(choice, lax.stop_gradient(best))

        return lax.map(best_at, self.choices)


def variance_cost(variance: Array) -> Array:
    """Return 2 KL(Normal(0, variance) ‖ Normal(0, 1))."""
    return (variance - 1) - jnp.log(variance)


def kl_terms(margins: Array, divergence: Array, delta: Array) -> dict[str, Array]:
    """Bound the risk of a normal classifier, given each row's mean margin over its spread."""
    n, gibbs_error = len(margins), ndtr(-margins).mean()
    confidence = math.log(2 * math.sqrt(n)) - jnp.log(delta)
    return {
        "gibbs_error": gibbs_error,
        "divergence": divergence,
        "confidence": confidence,
        "gibbs_bound": largest_mean(gibbs_error, (divergence + confidence) / n),
    }


def _value(terms: dict[str, Array]) -> Array:
    return terms["gibbs_bound"] / ndtr(terms["margin"] / terms["sigma"])


def _search(bound: Callable[[Array], Array], nearest: Array, reach: Array) -> Array:
    """Zoom in on the best mu, within `reach` of the prior's centre."""
    grid = jnp.linspace(-1, 1, _SEARCH_POINTS, dtype=nearest.dtype)

    def place(t: Array) -> Array:
        return jnp.maximum(nearest + jnp.sinh(t), 0)

    def zoom(best: Array, width: Array) -> tuple[Array, None]:
        tried = best + width * grid
        return tried[jnp.argmin(jax.vmap(bound)(place(tried)))], None

    shares = (2 / (_SEARCH_POINTS - 1)) ** np.arange(_SEARCH_ROUNDS, dtype=grid.dtype)
    return place(lax.scan(zoom, jnp.zeros_like(nearest), jnp.arcsinh(reach) * shares)[0])


def _pac_bayes_margin_bound(
    evidence: Evidence, prior: Array | None, mu: Array | None, margins: Array
) -> tuple[Array, dict, dict]:
    family = _Family.of(evidence, prior, margins)
    candidates = family.along_theta(mu)
    best = jnp.argmin(values := _value(candidates))
    terms = {name: column[best] for name, column in candidates.items()}
    spending = {"this_prior": family.share, "other_priors": evidence.delta - family.share}
    return values[best], terms, spending


def _pac_bayes_bound(*arguments: Any) -> tuple[Array, dict, dict]:
    value, terms, spending = _pac_bayes_margin_bound(*arguments)
    del terms["margin"]
    return value, terms, spending


def isotropic_terms(evidence: Evidence) -> dict[str, Array]:
    """Return the terms of `pac_bayes` at its defaults."""
    return _pac_bayes_bound(evidence, None, None, jnp.zeros(1, evidence.X.dtype))[1]


@jax.jit
def _best_centre(evidence: Evidence, prior: Array | None, margins: Array) -> Array:
    family = _Family.of(evidence, prior, margins)
    movable = jnp.ones_like(evidence.theta).at[-1].set(evidence.constant)

    def descend(choice: _Choice, mu: Array) -> tuple[Array, Array]:
        def bound(centre: Array) -> Array:
            return _value(family.terms(choice, family.margins_of(centre), *family.split(centre)))

        step = proximal_step(lambda centre: jax.grad(bound)(centre) * movable, lambda to, _: to)

        def advance(_: Array, state: tuple) -> tuple:
            momentum, best = fista_step(state[0], step)[0], state[1]
            tried = bound(momentum.here), momentum.here
            return momentum, select(tried[0] < best[0], tried, best)

        start = mu * evidence.normalized().theta
        momentum = Momentum.at(start, jnp.full_like(mu, 1 / len(evidence.y)))
        return lax.fori_loop(0, _CENTRE_STEPS, advance, (momentum, (bound(start), start)))[1]

    values, centres = jax.vmap(descend)(family.choices, family.along_theta(None)["mu"])
    return jnp.where(evidence.valid, centres[jnp.nanargmin(values)], jnp.nan)
