"""Uniform deviations sup (L - L̂), and the excess risks that follow, for any class."""

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm, safe_sqrt
from jaxerm.bounds._hypotheses import Range, hypotheses


@hypotheses()
def hoeffding(*, width: Array, n: Array, delta: Array) -> Array:
    """Bound L - L̂ for one fixed function, with probability 1 - delta: width √(log(1/delta)/(2n)).

    Hoeffding's inequality. Needs n independent losses in an interval of length `width`. It holds
    for L̂ - L too, and for both at once with delta/2. By McDiarmid's inequality the same number
    bounds sup (L - L̂) minus its mean, for any class (Bach 2020, section 4.1).

    >>> print(je.bounds.hoeffding(width=1, n=1000, delta=0.05))
    0.0387...
    """
    return width * jnp.sqrt(-jnp.log(delta) / (2 * n))


@hypotheses(differences=Range(axes=1))
def mcdiarmid(*, differences: Array, delta: Array) -> Array:
    """Bound f - E f with probability 1 - delta by ‖differences‖ √(log(1/delta)/2).

    McDiarmid's inequality. Needs independent arguments, of which the i-th moves f by at most
    differences[i].

    >>> print(je.bounds.mcdiarmid(differences=jnp.full(1000, 1 / 1000), delta=0.05))
    0.0387...
    """
    return norm(differences) * jnp.sqrt(-jnp.log(delta) / 2)


@hypotheses()
def finite_class_deviation(
    *, size: Array, width: Array, n: Array, delta: Array | None = None
) -> Array:
    """Bound sup |L̂ - L| over `size` functions whose losses span at most `width`.

    With probability 1 - delta it is at most width √(log(2 size/delta)/(2n)). Without delta, the
    mean is at most width √(log(2 size)/(2n)). Bach (2020), section 4.3, corrected for the width.

    >>> print(je.bounds.finite_class_deviation(size=100, width=1, n=1000))
    0.0514...
    """
    confidence = 0 if delta is None else -jnp.log(delta)
    return width * jnp.sqrt((jnp.log(2 * size) + confidence) / (2 * n))


@hypotheses()
def finite_class_excess_risk(
    *, size: Array, width: Array, n: Array, delta: Array | None = None, epsilon: Array | float = 0.0
) -> Array:
    """Bound the excess risk of ERM over `size` functions whose losses span at most `width`.

    With probability 1 - delta it is at most width √(2 log((size - 1)/delta)/n) + epsilon. Without
    delta, the mean is at most width √(log(size)/(2n)) + epsilon. Bach (2020), section 4.3,
    corrected for the width. One function has no excess.

    >>> print(je.bounds.finite_class_excess_risk(size=100, width=2, n=1000, delta=0.05))
    0.2464...
    """
    if delta is None:
        return width * safe_sqrt(jnp.log(size) / (2 * n)) + epsilon
    rivals = jnp.log(jnp.maximum(size - 1, 1)) - jnp.log(delta)
    return jnp.where(size > 1, width * jnp.sqrt(2 * rivals / n), 0) + epsilon


@hypotheses()
def covering_deviation(
    *, G: Array, radius: Array, log_covering: Array, width: Array, n: Array
) -> Array:
    """Bound E sup |L̂ - L| by 2G radius + width √((log 2 + log_covering)/(2n)).

    Bach (2020), section 4.4, with the width restored. Needs L and L̂ to be G-Lipschitz in a metric
    in which exp(log_covering) balls of this radius, centred in the class, cover it.

    >>> log_m = je.bounds.log_covering_ball(D=1, radius=0.01, d=5)
    >>> print(je.bounds.covering_deviation(G=1, radius=0.01, log_covering=log_m, width=2, n=10_000))
    0.0937...
    """
    return 2 * G * radius + width * jnp.sqrt((jnp.log(2) + log_covering) / (2 * n))


@hypotheses()
def symmetrization(*, rademacher: Array) -> Array:
    """Bound E sup (L - L̂), and E sup (L̂ - L), by twice the loss class's expected complexity.

    Bach (2020), Proposition 2; Krishnamurthy (2017), Lemma 4. Needs integrable losses.

    >>> float(je.bounds.symmetrization(rademacher=0.25))
    0.5
    """
    return 2 * rademacher


@hypotheses()
def rademacher_excess_risk(
    *, rademacher: Array, G: Array | float = 1.0, epsilon: Array | float = 0.0
) -> Array:
    """Bound the expected excess risk of ERM by 2G rademacher + epsilon.

    The proof of Bach (2020), Proposition 4, before its last step. `rademacher` is the expected
    complexity of the predictors and the loss is G-Lipschitz; or it is that of the losses and G = 1.

    >>> float(je.bounds.rademacher_excess_risk(rademacher=0.125, G=2))
    0.5
    """
    return 2 * G * rademacher + epsilon


@hypotheses()
def rademacher_excess_risk_tail(
    *, rademacher: Array, width: Array, n: Array, delta: Array, epsilon: Array | float = 0.0
) -> Array:
    """Bound the excess risk of ERM with probability 1 - delta.

    The bound is 2 rademacher + width √(2 log(1/delta)/n) + epsilon, by symmetrisation and
    McDiarmid's inequality. Needs the expected complexity of losses that span at most `width`.

    >>> print(je.bounds.rademacher_excess_risk_tail(rademacher=0.04, width=1, n=1000, delta=0.05))
    0.1574...
    """
    return 2 * rademacher + 2 * hoeffding(width=width, n=n, delta=delta) + epsilon


@hypotheses()
def rademacher_deviation(*, rademacher: Array, width: Array, n: Array, delta: Array) -> Array:
    """Bound sup (L - L̂) with probability 1 - delta by 2 rademacher + width √(log(1/delta)/(2n)).

    Krishnamurthy (2017), Theorem 5 (1), with delta in place of delta/2. Needs the *expected*
    complexity of losses that span at most `width`.

    >>> print(je.bounds.rademacher_deviation(rademacher=0.04, width=1, n=1000, delta=0.05))
    0.1187...
    """
    return 2 * rademacher + hoeffding(width=width, n=n, delta=delta)


@hypotheses()
def rademacher_deviation_empirical(
    *, rademacher: Array, width: Array, n: Array, delta: Array
) -> Array:
    """Bound sup (L - L̂) with probability 1 - delta by 2 rademacher + width √(2 log(1/delta)/n).

    Krishnamurthy (2017), Theorem 5 (2), sharpened by using McDiarmid's inequality once. Needs the
    complexity *on the training sample* of losses that span at most `width`. If that comes from
    `.upper(other)`, the failure probability is delta + other.

    >>> bound = je.bounds.rademacher_deviation_empirical
    >>> print(bound(rademacher=0.04, width=1, n=1000, delta=0.05))
    0.1574...
    """
    return 2 * rademacher + 2 * hoeffding(width=width, n=n, delta=delta)


@hypotheses(static=("empirical",))
def rademacher_deviation_published(
    *, rademacher: Array, width: Array, n: Array, delta: Array, empirical: bool = False
) -> Array:
    """Evaluate Krishnamurthy (2017), Theorem 5, with its published constants.

    For |loss| <= c = width/2, form (1) is 2 rademacher + c√(2 log(2/delta)/n), and the empirical
    form (2) is 2 rademacher + 4c√(2 log(4/delta)/n). `rademacher_deviation` and
    `rademacher_deviation_empirical` need the same and are smaller.

    >>> bound = je.bounds.rademacher_deviation_published
    >>> print(bound(rademacher=0.04, width=1, n=1000, delta=0.05))
    0.1229...
    """
    factor, parts = (4, 4) if empirical else (1, 2)
    return 2 * rademacher + factor * hoeffding(width=width, n=n, delta=delta / parts)
