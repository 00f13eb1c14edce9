"""The result of every certificate, and the checks and batching that they share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, norm, safe_sqrt
from jaxerm._core.checks import (
    as_shaped,
    cast,
    finite,
    is_traced,
    label_requirement,
    require,
    within,
)
from jaxerm._core.module import static
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._core.predictors import labels_for, read_predictor
from jaxerm._core.result import Result
from jaxerm._designs import Matrix, as_matrix
from jaxerm._designs.matrices import partial_sums
from jaxerm._runtime.chunks import map_members
from jaxerm.losses import Softmax, ZeroOne

INDEPENDENT_ROWS = "The rows are independent draws from the population."
FIXED_FEATURES = (
    "The features, their scaling and whether to fit an intercept were chosen without these rows."
)


class Certificate(Result):
    """With probability 1 - delta, the 0-1 risk of the classifier is at most `value`.

    Attributes:
        value: The bound, at most 1.
        delta: The probability that the rows were so unlucky that it fails.
        empirical_error: The share of the rows that the classifier gets wrong.
        constant_error: The share of the rows outside the largest class.
        constant_floor: With probability 1 - delta, no constant classifier has a lower risk.
        terms: The quantities that make up the bound, by name.
        spending: How delta was divided. The shares add up to it.
        method: The name of the function that gave it.
        assumptions: What must be true for the bound to hold. No code can check it.
    """

    value: Array
    delta: Array
    empirical_error: Array
    constant_error: Array
    constant_floor: Array
    terms: dict[str, Array]
    spending: dict[str, Array]
    method: str = static()
    assumptions: tuple[str, ...] = static()

    @property
    def beats_constant(self) -> Array:
        """Whether the bound is below `constant_floor`. It errs with probability at most 2 delta."""
        return self.value < self.constant_floor

    @property
    def randomized_value(self) -> Array:
        """Of a PAC-Bayes certificate, the bound on the risk of the randomised classifier."""
        if "gibbs_bound" not in self.terms:
            raise AttributeError(f"A {self.method} certificate has no randomised classifier.")
        return self.terms["gibbs_bound"]

    def heading(self) -> str:
        return f"Certificate ({self.method})"

    def columns(self) -> dict[str, Any]:
        names = "value", "delta", "empirical_error", "beats_constant"
        return {name: getattr(self, name) for name in names} | self.terms


class Evidence(NamedTuple):
    """Classifiers and rows. The last coefficient is the intercept, that of the feature `constant`.

    That feature is 1 if an intercept was given, even one of 0, and else 0. The proofs fix the
    features before the rows are seen, so the intercept's value must not decide it. With several
    classes, `theta` has a row for each.
    """

    theta: Array
    constant: Array
    X: Matrix
    y: Array
    delta: Array
    valid: Any

    def margins(self) -> Array:
        """Return y θᵀx for each row."""
        return jnp.where(self.y == 1, 1, -1) * self.scores()

    def scores(self) -> Array:
        return matmul(self.X, self.theta[..., :-1].T) + self.theta[..., -1]

    def errors(self) -> Array:
        """Count the rows that the classifier gets wrong."""
        loss = ZeroOne() if self.theta.ndim == 1 else ZeroOne()._for_classes(len(self.theta))
        return jnp.sum(loss(self.y, self.scores()) > 0, dtype=jnp.int32)

    def normalized(self, p: float = 2) -> "Evidence":
        return self._replace(theta=divide(self.theta, norm(self.theta, p)))


def with_intercept(predictor: Any, X: Matrix, name: str, vector: bool = False) -> tuple[Any, Any]:
    """Return coefficients that end with the intercept. One that is not finite raises if alone."""
    theta, intercept = read_predictor(predictor, X.shape[1], name, vector)
    theta = theta.swapaxes(-1, -2) if vector else theta
    intercept = np.zeros(theta.shape[:-1]) if intercept is None else intercept
    theta, intercept = cast(theta, X.dtype), cast(intercept, X.dtype)
    xp: Any = jnp if is_traced(theta, intercept) else np
    joined = xp.concatenate([theta, xp.asarray(intercept)[..., None]], axis=-1)
    return joined, require([finite(name, joined)]) if joined.ndim == 1 + vector else True


def has_intercept(predictor: Any) -> bool:
    """Tell whether an intercept was given, even one of 0."""
    return not getattr(predictor, "through_origin", getattr(predictor, "intercept", None) is None)


def gather(predictor: Any, X: Any, y: Any, delta: Any, vector: bool = False) -> Evidence:
    """Convert and check the arguments of a certificate."""
    X = as_matrix(X)
    if np.ndim(delta) != 0:
        raise ValueError(f"delta must be one number, but has shape {np.shape(delta)}.")
    delta = as_shaped(delta, "delta", (), X.dtype)
    given = has_intercept(predictor)
    theta, valid = with_intercept(predictor, X, "theta", vector)
    y = as_shaped(labels_for(predictor, y), "y", X.shape[:1], X.dtype)
    # An intercept may have been put into a fit that was made without one.
    constant = cast((theta[..., -1] != 0).any() | given, X.dtype)
    labels = Softmax(theta.shape[-2])._target_requirement(y) if vector else label_requirement(y)
    valid &= require([finite("X", X), labels, within("delta", delta, 0, 1, "()")])
    return Evidence(theta, constant, X, y, delta, valid)


Bound = Callable[..., tuple[Array, dict[str, Array], dict[str, Array]]]
"""Maps one classifier's evidence to its bound, its terms and its spending."""


@functools.partial(jax.jit, static_argnames=("bound", "assumptions", "settings", "vector"))
def certify_each(
    bound: Bound,
    assumptions: tuple[str, ...],
    evidence: Evidence,
    *args: Any,
    settings: tuple = (),
    vector: bool = False,
) -> Certificate:
    """Apply `bound(evidence, *args, *settings)` to each classifier of a batch."""
    X, y, delta = evidence.X, evidence.y, evidence.delta
    batch, own = evidence.theta.shape[: -1 - vector], evidence.theta.shape[-1 - vector :]
    labels = jnp.maximum(y, 0) != jnp.arange(own[0] if vector else 2, dtype=y.dtype)[:, None]
    constant = jnp.mean(labels, 1, dtype=X.dtype).min()
    # Chernoff's bound, with kl(q ‖ p) >= (q - p)²/(2q) for p < q.
    floor = jnp.maximum(constant - safe_sqrt(-2 * constant * jnp.log(delta) / len(y)), 0)

    def one(theta: Array) -> Certificate:
        single = evidence._replace(theta=theta)
        value, terms, spending = bound(single, *args, *settings)
        error = single.errors().astype(X.dtype) / len(y)
        method = bound.__name__.removeprefix("_").removesuffix("_bound")
        value = jnp.minimum(value, 1)
        result = Certificate(
            value, delta, error, constant, floor, terms, spending, method, assumptions
        )
        valid = evidence.valid & jnp.isfinite(theta).all() & jnp.isfinite(single.scores()).all()
        source = total((single, args))
        return jax.tree.map(lambda leaf: nan_unless(valid, leaf, source), result)

    size = (4 * labels.size + len(labels) * partial_sums(X)) * X.dtype.itemsize
    results = map_members(one, evidence.theta.reshape(-1, *own), member_bytes=size)
    return jax.tree.map(lambda leaf: leaf.reshape(batch), results)
