"""Bounds for the 0-1 loss on a class of VC dimension d."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.roots import bisect, with_implicit_derivative
from jaxerm.bounds._deviation import hoeffding
from jaxerm.bounds._hypotheses import Range, hypotheses

_TERMS = 256
_LOG_2 = math.log(2)


def _stirling_error(x: Array) -> Array:
    """Return log Γ(x + 1) - (x log x - x), for x >= 1, without cancellation at large x."""
    small = jnp.minimum(x, 20)
    t = 1 / (x * x)
    series = (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t / 1680))) / x
    direct = gammaln(small + 1) - small * (jnp.log(small) - 1)
    return jnp.where(x < 20, direct, jnp.log(2 * math.pi * x) / 2 + series)


def _log_binomial(n: Array, k: Array) -> Array:
    """Return log C(n, k) for 1 <= k <= n - 1. Differences of `gammaln` lose every float32 digit."""
    entropy = k * jnp.log(n / k) - (n - k) * jnp.log1p(-k / n)
    errors = _stirling_error(jnp.stack(jnp.broadcast_arrays(n, k, n - k)))
    return entropy + errors[0] - errors[1] - errors[2]


@hypotheses(static=("relaxed",))
def log_sauer(*, n: Array, d: Array, relaxed: bool = False) -> Array:
    """Bound the log of the number of labelings of n points by log τ, τ = Σ_{i <= d} C(n, i).

    Sauer's lemma, for VC dimension d. The sum is exact, except that for d near n/2 and n in the
    thousands its far terms are bounded from above. If `relaxed`, it is d log(en/d) for n >= d.

    >>> print(jnp.exp(je.bounds.log_sauer(n=10, d=2)).round())
    56.0
    """
    if relaxed:
        return jnp.where(n >= d, d * (1 + jnp.log(n / d)), n * _LOG_2)
    # Beyond the middle, sum the terms that are left out.
    mirrored = 2 * d >= n
    last = jnp.where(mirrored, n - d - 1, d)
    k, rows = jnp.maximum(last, 1), jnp.maximum(n, 3)
    back = jnp.arange(_TERMS, dtype=n.dtype)
    ratios = jnp.maximum(k[..., None] - back, 0) / ((rows - k + 1)[..., None] + back)
    alive = ratios > 0
    terms = jnp.where(alive, jnp.exp(jnp.cumsum(jnp.log(jnp.where(alive, ratios, 1)), -1)), 0)
    rest = jnp.where(mirrored, 0, terms[..., -1] * ratios[..., -1] / (1 - ratios[..., -1]))
    log_sum = _log_binomial(rows, k) + jnp.log1p(terms.sum(-1) + rest)
    log_sum = jnp.where(last < 1, 0, log_sum)
    left_out = jnp.where(mirrored & (last >= 0), jnp.exp(log_sum - n * _LOG_2), 0)
    return jnp.where(mirrored, n * _LOG_2 + jnp.log1p(-left_out), jnp.minimum(log_sum, n * _LOG_2))


@hypotheses()
def vc_rademacher(*, n: Array, d: Array) -> Array:
    """Bound the complexity of the 0-1 losses of a class of VC dimension d by √(log τ/(2n)).

    Massart's lemma with `log_sauer`: Krishnamurthy (2017), after Lemma 6. The ±1-valued class
    itself has twice the complexity of its losses.

    >>> print(je.bounds.vc_rademacher(n=1000, d=5))
    0.1219...
    """
    return jnp.sqrt(log_sauer(n=n, d=d) / (2 * n))


@hypotheses()
def vc_deviation(*, n: Array, d: Array, delta: Array) -> Array:
    """Bound sup (L - L̂) with probability 1 - delta by √(2 log τ/n) + √(log(1/delta)/(2n)).

    Krishnamurthy (2017), Theorem 5 with `vc_rademacher`. Needs the 0-1 loss and VC dimension d.

    >>> print(je.bounds.vc_deviation(n=1000, d=5, delta=0.05))
    0.2826...
    """
    return 2 * vc_rademacher(n=n, d=d) + hoeffding(width=1, n=n, delta=delta)


@hypotheses(static=("realizable",))
def vc_excess_risk(*, n: Array, d: Array, delta: Array, realizable: bool = False) -> Array:
    """Bound the excess of ERM with probability 1 - delta by √(2 log τ/n) + √(2 log(1/delta)/n).

    Needs the 0-1 loss and VC dimension d. If `realizable`, some classifier of the class makes no
    error, and the double-sample argument of Blumer, Ehrenfeucht, Haussler and Warmuth gives
    2 log₂(2τ(2n)/delta)/n.

    >>> print(je.bounds.vc_excess_risk(n=1000, d=5, delta=0.05))
    0.3213...
    """
    if realizable:
        return 2 * (log_sauer(n=2 * n, d=d) + jnp.log(2 / delta)) / (n * _LOG_2)
    return 2 * vc_rademacher(n=n, d=d) + 2 * hoeffding(width=1, n=n, delta=delta)


@hypotheses(static=("realizable",), accuracy=Range(0, 1, "()"))
def vc_sample_size(*, d: Array, accuracy: Array, delta: Array, realizable: bool = False) -> Array:
    """Return the n at which `vc_excess_risk` falls to `accuracy`; round it up.

    This is the sample complexity of Krishnamurthy (2017), section 1, with explicit constants.

    >>> int(jnp.ceil(je.bounds.vc_sample_size(d=5, accuracy=0.1, delta=0.05)))
    13698
    """

    def slack(log_n: Array) -> Array:
        bound = vc_excess_risk(n=jnp.exp(log_n), d=d, delta=delta, realizable=realizable)
        return jnp.log(accuracy / bound)

    # The bound is far below the accuracy at the cube of this scale. Float32 ends near exp(88).
    scale = jnp.log(8 * (d - jnp.log(delta)) / accuracy)
    far = jnp.minimum(3 * scale, math.log(jnp.finfo(scale.dtype).max) - 3)
    log_n = bisect(lambda log_n: slack(log_n) >= 0, 0 * scale, far)
    return jnp.where(log_n < far, jnp.exp(with_implicit_derivative(slack, log_n)), jnp.inf)


def _enough_points(n: Array, d: Array, realizable: bool) -> list[Requirement]:
    if realizable:
        return [Requirement("n", n, 4 * n >= d - 1, "at least (d - 1)/4")]
    return [Requirement("n", n, n > 12.8 * d, "above 12.8 d")]


@hypotheses(_enough_points, static=("realizable",), d=Range(2))
def vc_excess_risk_lower(*, n: Array, d: Array, realizable: bool = False) -> Array:
    """Return an excess risk that every learner exceeds on some distribution: √(d/(320n)).

    Krishnamurthy (2017), Theorem 1, with the textbook constants. It is exceeded with probability
    1/64, and needs d >= 2 and n > 12.8 d. If `realizable`, it is (d - 1)/(32n), with probability
    1/100, for n >= (d - 1)/4. Meant for plots.

    >>> float(je.bounds.vc_excess_risk_lower(n=16, d=5, realizable=True))
    0.0078125
    """
    return (d - 1) / (32 * n) if realizable else jnp.sqrt(d / (320 * n))


def _small_enough(accuracy: Array, delta: Array, realizable: bool, **_: Array) -> list[Requirement]:
    return [
        within("accuracy", accuracy, 0, 1 / 8 if realizable else 1 / 64, "()"),
        within("delta", delta, 0, 1 / 100 if realizable else 1 / 64, "()"),
    ]


@hypotheses(_small_enough, static=("realizable",), d=Range(2), accuracy=Range(0, 1, "()"))
def vc_sample_size_lower(
    *, d: Array, accuracy: Array, delta: Array, realizable: bool = False
) -> Array:
    """Return a sample size below which no learner reaches `accuracy` with probability 1 - delta.

    Krishnamurthy (2017), Theorem 1. With a the accuracy, it is the larger of d/(320a²) and
    log(1/(4 delta))/(2a atanh a), the cost of telling two coins apart; it needs d >= 2 and
    a, delta < 1/64. If `realizable`, it is the larger of (d - 1)/(32a) and
    log(2 delta)/log(1 - a), the cost of seeing a rare point, for a < 1/8 and delta < 1/100.

    >>> round(float(je.bounds.vc_sample_size_lower(d=640, accuracy=0.01, delta=0.01)))
    20000
    """
    if realizable:
        return jnp.maximum((d - 1) / (32 * accuracy), jnp.log(2 * delta) / jnp.log1p(-accuracy))
    coins = -jnp.log(4 * delta) / (2 * accuracy * jnp.arctanh(accuracy))
    return jnp.maximum(d / (320 * accuracy * accuracy), coins)
