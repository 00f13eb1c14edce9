"""Distributions known only through a sampler, whose risks are estimated on many rows."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arithmetic import matmul, mean_and_stderr
from jaxerm._core.arrays import check_dense_size
from jaxerm._core.checks import (
    as_count,
    as_design,
    as_key,
    as_shaped,
    is_traced,
    namespace,
    require,
    within,
)
from jaxerm._core.labels import Classes, coded
from jaxerm._core.module import static
from jaxerm._core.nan_derivative import with_nan_derivative
from jaxerm._core.pathwise import refuse_derivative_through_jumps
from jaxerm.distributions._base import Distribution
from jaxerm.distributions._checks import refuse_oversized_sample
from jaxerm.distributions._finite import Empirical
from jaxerm.losses import Loss, ZeroOne

_ROWS, _FEWEST_ROWS, _ENTRIES = 2**16, 2**12, 2**25
BLOCKS = 64
"""The standard error of a risk comes from its values on this many equal parts of the rows."""
_SEED = 0x5EED


class Sampler(Distribution):
    """The base of a distribution of your own. Define `sample(key, n)`, in JAX or in NumPy.

    Risks are then means over `evaluation_rows` fixed draws: by default 65,536, or fewer past 512
    features. `risk_stderr` and a study's standard errors say how accurate they are. If you know
    them, define the methods `feature_scale()`, `feature_bound()`, `target_bound()` or
    `bayes_risk(loss)` too, and a study will use them.
    Annotated attributes become fields. A derivative in a field is that of the fixed draws, and
    raises if they are discontinuous in it, as labels are in their probability.

    >>> class Line(je.distributions.Sampler):
    ...     slope: float
    ...     def sample(self, key, n):
    ...         X = jax.random.normal(key, (n, 1))
    ...         return X, self.slope * X[:, 0]
    >>> bool(abs(Line(2.0).risk([0.0], "square") - 2) < 3 * Line(2.0).risk_stderr([0.0], "square"))
    True
    """

    evaluation_rows: ClassVar[int | None] = None

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """Draw n independent rows, as X of shape (n, d) and y of shape (n,), from the key alone."""
        raise NotImplementedError(f"{type(self).__name__} must define `sample`.")

    def bayes_risk(self, loss: str | Loss = "zero_one") -> Array:
        """Raise `NotImplementedError`, since no sample shows the Bayes risk."""
        raise NotImplementedError(f"{type(self).__name__} does not define `bayes_risk`.")

    @property
    def dimension(self) -> int:
        """The number of features."""
        return _width(self)

    def _checked(self, *others: Any) -> tuple[Any, Any]:
        return estimated(self)._checked(*others)

    def _coded(self, loss: Loss) -> tuple[Distribution, Loss]:
        return estimated(self)._coded(loss)

    def _coded_as(self, predictor: Any, loss: Loss, outputs: int | None) -> Distribution:
        return estimated(self)._coded_as(predictor, loss, outputs)


class _Function(Sampler):
    draw: Callable[[Array, int], Any] = static()
    rows: int | None = static()
    least_risk: Any = static(default=None)

    def bayes_risk(self, loss: str | Loss = "zero_one") -> Array:
        loss = losses.get(loss)
        if callable(self.least_risk):
            return jnp.asarray(self.least_risk(loss), self._dtype)
        if self.least_risk is None or isinstance(loss, ZeroOne):
            raise NotImplementedError(
                f"from_sampler was not given the Bayes risk in the {type(loss).__name__} loss."
            )
        return jnp.asarray(self.least_risk, self._dtype)

    @property
    def evaluation_rows(self) -> int | None:  # type: ignore[override]
        return self.rows

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        if (n := as_count("n", n)) > _ROWS:
            refuse_oversized_sample(n, self.dimension, self._dtype)
        return _checked_draw(self.draw, as_key(key), n)


def from_sampler(
    draw: Callable[[Array, int], Any],
    *,
    bayes_risk: float | Callable[[Loss], Any] | None = None,
    evaluation_rows: int | None = None,
) -> Sampler:
    """Make a `Sampler` of a function `draw(key, n)` that returns n independent rows as `(X, y)`.

    Args:
        draw: The function. It must take all its randomness from the key.
        bayes_risk: The least risk of any function of x, in the loss that you will train with. For
            the square loss it is half the variance of the noise. To serve several losses, or the
            0-1 loss, pass a function of the loss object.
        evaluation_rows: How many fixed draws the risks are estimated on.

    >>> def draw(key, n):
    ...     X = jax.random.uniform(key, (n, 1), minval=-1)
    ...     return X, X[:, 0] > 0.5
    >>> round(float(je.distributions.from_sampler(draw).risk([1.0], "zero_one")), 2)
    0.25
    """
    if not callable(draw):
        raise ValueError(f"draw must be a function (key, n) -> (X, y), but it is {draw!r}.")
    if bayes_risk is not None and not callable(bayes_risk):
        if is_traced(bayes_risk):
            raise ValueError("bayes_risk must be concrete. For a traced one, subclass Sampler.")
        bayes_risk = float(as_shaped(bayes_risk, "bayes_risk", (), float))
        require([within("bayes_risk", np.float64(bayes_risk), 0)])
    return _Function(draw, evaluation_rows, bayes_risk)


class Mapped(Sampler):
    """The law of (features(x), y). See `Distribution.map`."""

    base: Distribution
    features: Any

    @property
    def evaluation_rows(self) -> int | None:  # type: ignore[override]
        return getattr(self.base, "evaluation_rows", None)

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        X, y = self.base.sample(key, n)
        return self.features(X), y

    def bayes_risk(self, loss: str | Loss = "zero_one") -> Array:
        return self.base.bayes_risk(loss)

    def feature_bound(self) -> Array:
        return jnp.asarray(getattr(self.features, "norm_bound", np.inf), float)

    def target_bound(self) -> Array:
        return self.base.target_bound()


class Estimated(Empirical):
    """Rows that stand in for a sampler's law, with what its owner knows of that law."""

    scale: Any = None
    largest_norm: Any = None
    largest_target: Any = None
    labels: Any = None
    """The sampler's own label for each class, once y holds codes."""

    def _with_codes(self, codes: Any, classes: Classes | None = None) -> Self:
        return self.replace(y=codes, labels=classes and classes.labels)

    def _codes_of(self, y: Any, loss: Loss) -> Any:
        """Code the targets of further draws as those of these rows were."""
        if self.labels is None:
            return y
        return coded(y, Classes(self.labels), margin=not loss._multiclass).astype(y.dtype)

    def _block_risks(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        return loss(self.y, matmul(self.X, theta) + intercept).reshape(-1, BLOCKS).mean(0)

    def _risk_stderr(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        return mean_and_stderr(self._block_risks(theta, intercept, loss))[1]

    def _with_true_derivative(self, risks: Array, loss: Loss, predictors: Any) -> Array:
        """On fixed rows the 0-1 risk is a step function, whose derivative of 0 is not the law's."""
        inputs = self.X, predictors
        is_step = isinstance(loss, ZeroOne) and is_traced(inputs)
        return with_nan_derivative(risks, inputs) if is_step else risks

    def _feature_scale(self) -> Array:
        return super()._feature_scale() if self.scale is None else self.scale

    def _feature_bound(self) -> Array:
        return jnp.asarray(jnp.inf, self._dtype) if self.largest_norm is None else self.largest_norm

    def _target_bound(self) -> Array:
        if self.largest_target is not None:
            return self.largest_target
        are_labels = jnp.all((self.y == 0) | (jnp.abs(self.y) == 1))
        return jnp.where(are_labels, jnp.ones((), self._dtype), jnp.inf)


def is_sampler(distribution: Distribution) -> bool:
    """Tell whether a distribution has no built-in formulas."""
    return not distribution._defines("_sample")


def estimated(source: Distribution) -> Estimated:
    """Draw the rows on which a sampler's risks are estimated, from a fixed key."""
    if not source._defines("sample"):
        raise ValueError(f"{type(source).__name__} must define `sample(key, n)`.")
    require(source.requirements())
    refuse_derivative_through_jumps(
        lambda key: _checked_draw(source.sample, key, BLOCKS),
        "the sampler",
        "Take finite differences, or use a built-in distribution, whose risk is exact.",
    )
    d, rows = _width(source), getattr(source, "evaluation_rows", None)
    rows = min(_ROWS, max(_ENTRIES // d, _FEWEST_ROWS)) if rows is None else rows
    rows = -(-as_count("evaluation_rows", rows, BLOCKS) // BLOCKS) * BLOCKS
    check_dense_size("The sample of evaluation_rows", (rows, d), 8)
    names = "feature_scale", "feature_bound", "target_bound"
    given = [getattr(source, name) if source._defines(name) else None for name in names]
    known = [value() if callable(value) else value for value in given]
    X, y = _fixed_draw(source, rows)
    if not is_traced(X, y) and (np.ptp(np.asarray(X), axis=0).any() or np.ptp(np.asarray(y))):
        _require_key(not all(map(np.array_equal, (X, y), _fixed_draw(source, rows, _SEED + 1))))
    order = np.random.default_rng(_SEED).permutation(rows)  # The sample may be sorted by label.
    if not is_traced(X, y):
        X, y = np.asarray(X), np.asarray(y)
    return Estimated(X[order], y[order], None, *known)


def draw_each(source: Distribution, keys: Array, n: int) -> tuple[Any, Any]:
    """Draw a sample for each key: one call at a time, which NumPy code can take, unless traced."""
    if is_traced(keys, source):
        return jax.vmap(lambda key: _checked_draw(source.sample, key, n))(keys)
    X, y = zip(*(_checked_draw(source.sample, key, n) for key in keys), strict=True)
    return namespace(X).stack(X), namespace(y).stack(y)


def _require_key(is_used: bool) -> None:
    if not is_used:
        raise ValueError(
            "The sampler gives the same rows for every key. Draw from the key, with jax.random or "
            "with numpy.random.default_rng(jax.random.key_data(key).tolist())."
        )


def _width(source: Distribution) -> int:
    return _fixed_draw(source, BLOCKS)[0].shape[1]


def _fixed_draw(source: Distribution, n: int, seed: int = _SEED) -> tuple[Any, Any]:
    with jax.ensure_compile_time_eval():
        return _checked_draw(source.sample, jax.random.key(seed), n)


def _checked_draw(draw: Callable[[Array, int], Any], key: Array, n: int) -> tuple[Array, Array]:
    sample = draw(key, n)
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise ValueError(f"The sampler must return (X, y), not a {type(sample).__name__}.")
    X = as_design(sample[0], "the sampler's X")
    if len(X) != n:
        raise ValueError(f"The sampler was asked for {n} rows, but its X has shape {X.shape}.")
    _require_key(is_traced(sample) or not is_traced(key))
    return X, as_shaped(sample[1], "the sampler's y", (n,), X.dtype)
