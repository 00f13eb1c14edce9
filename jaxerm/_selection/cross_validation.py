"""The public calls of cross-validation."""

from typing import Any, Unpack

from jax import Array

from jaxerm import losses
from jaxerm._core.caller import warn
from jaxerm._fitting import (
    ConvergenceWarning,
    FitOptions,
    takes_fit_options,
)
from jaxerm._selection.many_problems import validate_many
from jaxerm._selection.validation import (
    CrossValidation,
    Procedure,
    validate_one,
)
from jaxerm.regularizers import Regularizer


@takes_fit_options
def cross_validate(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    folds: Any = 5,
    groups: Any = None,
    metric: Any = None,
    one_standard_error: bool = False,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> CrossValidation:
    """Run `sweep` in each fold, and refit the best member. The losses are differentiable.

    A fold is a vector of weights, so X is never copied. The other options are those of `sweep`,
    but the members share the weights.

    Args:
        key: What draws the folds, if `folds` is their number.
        folds: Their number, in which case classes are stratified. Or each row's fold, with -1 for
            a row that is never held out; a scikit-learn splitter; or pairs (training, held-out)
            of index arrays.
        groups: A label for each row. Rows that share one are held out together. A splitter is
            handed them, and decides for itself.
        metric: What scores the held-out rows; by default the training loss. It is "accuracy",
            "auc", "r2", "deviance", a loss, or a function. A function is called as f(y, predicted
            values) for a regression, and as f(y, scores) for classes, and first on a few perfect
            and wrong predictions, which show whether greater is better. It returns a value for
            each row, of which the weighted mean is taken, or one value in all. It gets unequal
            weights as `sample_weight` if it has that parameter.
        one_standard_error: Whether the best member is the strongest regularizer whose metric is
            within one standard error of the best (Breiman et al., 1984).

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> penalties = je.L2Penalty([10.0, 1e-3])
    >>> int(je.cross_validate(jax.random.key(1), X, X[:, 0], "square", penalties).best)
    1
    """
    procedure = Procedure(key, folds, groups, metric, one_standard_error, progress)
    return _reported(*validate_one(procedure, X, y, loss, regularizer, options))


@takes_fit_options
def cross_validate_batch(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    folds: Any = 5,
    groups: Any = None,
    metric: Any = None,
    one_standard_error: bool = False,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> CrossValidation:
    """Do as `cross_validate` for each of B problems, which share the folds.

    As in `fit_batch`, any of these may have a batch axis: y of shape (B, n), X of shape (B, n, d),
    such as the layers of a network, and the weights or the offset, of shape (B, n). Pad narrower
    designs with columns of zeros. The folds are stratified only if the problems share y.

    Problems that differ in y alone are solved together, as many at a time as fit in `memory`.
    Outside `jit`, ridge regression then takes one decomposition for each fold, whatever the number
    of targets and strengths.

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> y = jnp.stack([X[:, 0], jnp.ones(40).at[::2].set(-1)])
    >>> penalties = je.L2Penalty([10.0, 1e-3])
    >>> je.cross_validate_batch(jax.random.key(1), X, y, "square", penalties).best.tolist()
    [1, 0]
    """
    procedure = Procedure(key, folds, groups, metric, one_standard_error, progress)
    return _reported(*validate_many(procedure, X, y, loss, regularizer, options))


def _reported(found: CrossValidation, failures: str) -> CrossValidation:
    if failures:
        warn(failures, ConvergenceWarning)
    return found
